"""A first call imports, compiles and loads. Each script here makes one in a fresh process."""

import pytest
from support.peers import posix

START = """
import faulthandler, os, signal, sys, threading, time
faulthandler.dump_traceback_later(300, exit=True)
import numpy as np, subpixel as sp

def call(convert=np.asarray):
    image = convert(np.array([[[[1, 2], [3, 4]]]], np.float32))
    assert sp.interpolate(image, scale_factor=(1, 2)).tolist() == [[[[1, 1, 2, 2], [3, 3, 4, 4]]]]
"""

SIGNALS = """
def handler(*_):
    global turns
    turns += 1
    if turns > 20:
        return call({convert})
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, handler)
turns = 0
while turns <= 20:
    try:
        turn = turns
        signal.setitimer(signal.ITIMER_REAL, 0.001 * max(turn, 1))
        while turns == turn:
            call({convert})
    except KeyboardInterrupt:
        pass
call({convert})
"""

FORKS = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
(thread := threading.Thread(target=call)).start()
children = []
while thread.is_alive() and len(children) < 6:
    time.sleep(0.005)
    if (child := os.fork()) == 0:
        signal.alarm(300)
        call()
        os._exit(0)
    children.append(child)
print({os.waitpid(child, 0)[1] for child in children})
"""

STREAMS = """
class Logger:
    def write(self, text): pass
    def flush(self): pass
{change}
call()
import numba
assert numba.config.DISABLE_JIT == 1 and numba.njit(call) is call
"""


@posix
def test_interrupts_and_a_handler_that_calls_us(python, tmp_path):
    python("-c", START + SIGNALS.format(convert=""), SUBPIXEL_CACHE_DIR=str(tmp_path))


@posix
def test_interrupts_while_pytorchs_operators_are_registered(python):
    python("-c", START + "import torch" + SIGNALS.format(convert="torch.tensor"))


@posix
def test_forks_while_another_thread_makes_it(python, tmp_path):
    done = python("-c", START + FORKS, SUBPIXEL_CACHE_DIR=str(tmp_path))
    assert (done.stdout.strip(), done.stderr) == ("{0}", "")


@pytest.mark.parametrize(
    "change",
    [
        "sys.stdout = sys.stderr = Logger()",
        pytest.param("sys.stdout.close(); sys.stderr.close()", marks=pytest.mark.slow),
        pytest.param("sys.stdout = sys.stderr = None", marks=pytest.mark.slow),
    ],
    ids=["logger", "closed", "none"],
)
def test_any_streams_and_numbas_own_settings(change, python, tmp_path):
    settings = {"DISABLE_JIT": "1", "BOUNDSCHECK": "1", "CPU_NAME": "generic", "OPT": "0", "DEBUGINFO": "1"}
    variables = {f"NUMBA_{name}": value for name, value in settings.items()}
    python("-c", START + STREAMS.format(change=change), SUBPIXEL_CACHE_DIR=str(tmp_path), **variables)
