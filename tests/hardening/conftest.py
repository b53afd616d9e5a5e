import pytest
from support.worker import Worker


@pytest.fixture(scope="session")
def worker():
    """Shared, because importing PyTorch and loading the kernels takes seconds."""
    process = Worker()
    yield process
    process.close()


@pytest.fixture
def fresh_worker():
    process = Worker()
    yield process
    process.close()
