import pytest
from support.ranks import Ranks


@pytest.fixture(scope="module")
def launch():
    """Holds the processes that a file's tests share."""
    current = []
    yield current
    for ranks in current:
        ranks.close()


@pytest.fixture
def ranks(launch, tmp_path_factory):
    """Three processes, replaced only if a test has left them dead or out of step."""
    if not launch or not launch[-1].in_step:
        if launch:
            launch.pop().close()
        launch.append(Ranks(tmp_path_factory.mktemp("ranks")))
    return launch[-1]
