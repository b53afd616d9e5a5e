"""A second process for code that may crash or hang, so that it fails one test and not the run."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, TimeoutError
from concurrent.futures.process import BrokenProcessPool

from support.peers import require_posix


class Died(AssertionError):
    pass


class Worker:
    """Calls functions of importable modules. It starts on first use, and again after a death."""

    def __init__(self):
        self._pool = None

    def __call__(self, function, *arguments, timeout=600):
        require_posix()
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)
            self._pid = self._pool.submit(os.getpid).result()
        try:
            return self._pool.submit(function, *arguments).result(timeout)
        except (BrokenProcessPool, TimeoutError) as error:
            if isinstance(error, TimeoutError):
                os.kill(self._pid, signal.SIGKILL)
            self.close()
            raise Died(f"{function.__name__}{arguments} ended in {type(error).__name__}") from None

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _prepare():
    import faulthandler
    import resource

    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
