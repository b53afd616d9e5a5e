import pytest
from support.peers import require


@pytest.fixture
def quick_compiler():
    """XLA without most of its optimisations, which take longer than these small calls."""
    config, name = require("jax").config, "jax_disable_most_optimizations"
    before = config.read(name)
    config.update(name, True)
    yield
    config.update(name, before)
