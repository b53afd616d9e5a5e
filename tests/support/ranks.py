"""Real processes in one Gloo group on loopback, which run functions from test files."""

import functools
import multiprocessing.connection
import pickle
import runpy
import traceback

import torch

from subpixel.bench.kvstore import join_on_loopback
from support.peers import require_posix

SIZE = 3
PATIENCE = 600  # seconds
DIED = "died"


class Ranks:
    """A context manager for `SIZE` processes. They are forks of one server, so PyTorch loads only once."""

    def __init__(self, folder):
        require_posix()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["subpixel.distributed", "torch._dynamo", "pytest"])
        self.pipes, self.processes = [], []
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, folder, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        self.in_step = True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def run(self, function, *args):
        """Call a top-level ``function(rank, *args)`` everywhere; list the results, `DIED` for a dead rank."""
        self.in_step = False
        for pipe in self.pipes:
            pipe.send((function.__code__.co_filename, function.__name__, args))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            assert ready, "the ranks hang"
            for pipe in ready:
                try:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    failure, results[pipe] = None, DIED
                assert failure is None, f"rank {self.pipes.index(pipe)} failed:\n{failure}"
        self.in_step = not any(result is DIED for result in results.values())
        return [results[pipe] for pipe in self.pipes]

    def check(self, function, *args):
        """Like `run`, but no rank may die."""
        results = self.run(function, *args)
        assert self.in_step, "a rank died"
        return results

    def close(self, grace=0):
        """Give the ranks ``grace`` seconds to leave, kill those that stay, and return the exit codes."""
        for pipe in self.pipes:
            pipe.close()
        for process in self.processes:
            process.join(grace)
            process.kill()
            process.join()
        return [process.exitcode for process in self.processes]


def _serve(rank, folder, pipe):
    torch.set_num_threads(1)
    join_on_loopback(rank, SIZE, folder)
    load = functools.cache(runpy.run_path)
    while True:
        try:
            path, name, args = pipe.recv()
        except EOFError:
            return
        try:
            reply = None, load(path)[name](rank, *args)
        except BaseException:  # pytest's own failures are not Exceptions
            reply = traceback.format_exc(), None
        pipe.send_bytes(pickle.dumps(reply))  # by value: `send` would share a tensor's memory
