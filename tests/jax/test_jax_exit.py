"""A script may end while XLA still has our kernels to run."""

import pytest
from support.peers import require

require("jax")

START = """
import atexit, faulthandler, sys, threading
faulthandler.dump_traceback_later(200, exit=True)
import jax, jax.numpy as jnp, subpixel as sp
atexit.register(lambda: print(float(f(x).mean())))  # before our first call, so it runs after our own
f = jax.jit(lambda x: sp.resize(x @ x, (64, 64), mode="linear"))
x = jnp.ones((1, 1, 1024, 1024))
"""
TRAINING = """
step = jax.jit(lambda x: x - 1e-9 * jax.grad(lambda x: f(x).sum())(x))
def train(w):
    for _ in range(5):
        w = step(w)
"""
ENDINGS = {
    "unread": ("y = f(x)", 0),
    "eager": ("y = jax.grad(lambda x: sp.resize(x @ x, (64, 64), mode='linear').sum())(x); sys.exit(3)", 3),
    "exception": (TRAINING + "train(x); raise KeyError", 1),
    "thread": (TRAINING + "threading.Thread(target=train, args=[x]).start()", 0),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "unread")) for n in ENDINGS]
)
def test_the_process_exits(name, python):
    script = "".join(line for line in START.splitlines(True) if not line.startswith("atexit"))
    python("-c", script + ENDINGS[name][0], status=ENDINGS[name][1])


def test_functions_that_run_at_exit_may_still_compute(python):
    assert python("-c", START + "y = f(x)").stdout.strip() == "1024.0"
