"""What the patch did in this process, as data and as text."""

import collections
import dataclasses
import textwrap
from collections.abc import Iterator, Sequence


@dataclasses.dataclass
class Replaced:
    """The calls of one replacement. Times are in seconds, by the wall clock, summed over threads."""

    name: str
    calls: int = 0
    forward: float = 0.0
    backward: float = 0.0
    warm_up: float = 0.0  # whole passes during which a CPU kernel was compiled, or loaded from the cache
    share: float = 0.0  # the three together, over the report's seconds
    gpu_calls: int = 0  # those of the calls whose work was only queued, and so is not in the times
    compiled: bool = False  # it is also in a compiled or exported graph, whose runs are not counted


@dataclasses.dataclass
class Left:
    """What stayed with the original. ``calls`` is 0 where they were not counted."""

    name: str
    why: str
    calls: int = 0


@dataclasses.dataclass
class Report:
    """What the patch did in the ``seconds`` until now or until ``unpatch()``, which are 0 without a patch."""

    seconds: float
    replaced: list[Replaced]
    left: list[Left]
    workers: int | None = None  # how many other processes' calls are included, if those were collected

    def with_workers(self, reports: Sequence["Report"]) -> "Report":
        """Return a report that also has the calls and times of these other processes."""
        rows: dict[str, Replaced] = {}
        left: collections.Counter[tuple[str, str]] = collections.Counter()
        for report in (self, *reports):
            for row in report.replaced:
                total = rows.setdefault(row.name, Replaced(row.name))
                for field in ("calls", "forward", "backward", "warm_up", "gpu_calls"):
                    vars(total)[field] += vars(row)[field]
                total.compiled |= row.compiled
                total.share = (total.forward + total.backward + total.warm_up) / self.seconds
            left.update({(kept.name, kept.why): kept.calls for kept in report.left})
        replaced = sorted(rows.values(), key=lambda row: (-row.share, row.name))
        busy = sum(any(row.calls for row in report.replaced + report.left) for report in reports)
        return Report(self.seconds, replaced, [Left(*key, calls) for key, calls in left.most_common()], busy)

    def __str__(self) -> str:
        return "\n".join(self._lines()) if self.seconds else "subpixel: patch() has not been called."

    def _lines(self) -> Iterator[str]:
        """Yield the text: a summary, the table of calls, what was never run or was left, and notes."""
        called = [row for row in self.replaced if row.calls]
        compiled = [row.name for row in self.replaced if row.compiled]
        yield f"subpixel: {self._summary()}"
        if called:
            yield ""
            yield from _table(called)
        if compiled:
            yield from _names("In compiled graphs, whose calls are neither counted nor timed:", compiled)
        if idle := [row.name for row in self.replaced if not (row.calls or row.compiled)]:
            yield from _names("Replaced, but never run on subpixel:", idle)
        if self.left:
            yield "\nLeft to the original:"
            for row in self.left:
                yield f"  {row.name}{f', {_calls(row.calls)}' if row.calls else ''}: {row.why}"
        yield ""
        if any(row.warm_up for row in called):
            yield "Warm-up is the passes that compiled a kernel or loaded it from the cache."
        if queued := sum(row.gpu_calls for row in called):
            yield f"On a GPU ({_calls(queued)}) only the launch is timed: the work itself runs later."
        if self.workers is None:
            yield "This is one process. Calls in others, such as DataLoader workers, are not included."
        elif self.workers:
            yield f"The calls and times of {self.workers} worker{'s' * (self.workers != 1)} are included."
        else:
            yield "No worker made a call. Programs that were started with subprocess are not included."

    def _summary(self) -> str:
        run = f"{self.seconds:.2f} s"
        if calls := sum(row.calls for row in self.replaced):
            share = sum(row.share for row in self.replaced)
            return f"{_calls(calls)} ran on subpixel, in {share:.1%} of {run}."
        if any(row.compiled for row in self.replaced):
            return f"in {run}, it was called only from compiled graphs."
        if self.replaced:
            return f"no call ran on subpixel in {run}."
        return f"nothing was replaced, and no call ran on subpixel in {run}."


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"


def _names(title: str, names: list[str]) -> Iterator[str]:
    yield f"\n{title}"
    yield textwrap.fill(", ".join(names), 110, initial_indent="  ", subsequent_indent="  ")


def _table(rows: list[Replaced]) -> Iterator[str]:
    """Yield the lines of a table with a row for each replacement."""
    width = max(len(name) for name in ("Replaced", *(row.name for row in rows)))
    line = f"{{:<{width}}} {{:>9}} {{:>11}} {{:>11}} {{:>11}} {{:>7}}".format
    yield line("Replaced", "Calls", "Forward", "Backward", "Warm-up", "Share")
    for row in rows:
        times = [
            f"{seconds:.3f} s" if seconds else "-" for seconds in (row.forward, row.backward, row.warm_up)
        ]
        yield line(row.name, f"{row.calls:,}", *times, f"{row.share:.1%}")
