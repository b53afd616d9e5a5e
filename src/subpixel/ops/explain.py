"""``explain``."""

from collections.abc import Callable, Iterator
from typing import Any

from subpixel.core import cache, journal
from subpixel.core.backends import Choice
from subpixel.core.program import Program

_BACKENDS = {
    "cpu": "the CPU kernels",
    "gpu": "the GPU kernels",
    "host": "PyTorch's own kernel",
    "reference": "the reference",
}


def explain(function: Callable[..., object], /, *args: Any, **options: Any) -> str:
    """Run a call, and say which backend took it, why the others declined, and which kernels ran.

    >>> text = sp.explain(sp.sample, np.ones((1, 1, 4)), np.array([[[0.5]]]))
    >>> text.partition(" goes to ")[0]
    'sample on NumPy arrays (cpu)'

    Args:
        function: an operator, a layer, or any function that calls them. If it takes gradients, their
            passes are explained too. So is whatever other threads compute in the meantime.
        args, options: its arguments.

    Returns:
        Text for people to read, whose wording may change between releases.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    cache.clear()  # The call is then planned anew.
    page = journal.pages[token := object()] = list[Choice | Program]()
    try:
        getattr(function(*args, **options), "block_until_ready", int)()  # JAX returns before it has run.
    finally:
        del journal.pages[token]
    paragraphs = ["\n".join(_choice(x) if isinstance(x, Choice) else _program(x)) for x in page]
    different = [text for text, before in zip(paragraphs, ["", *paragraphs], strict=False) if text != before]
    return "\n".join(different) or "The call ran no operator of subpixel."


def _choice(choice: Choice) -> Iterator[str]:
    request = choice.request
    forced = "" if request.forced in ("auto", "default") else f", since the backend is {request.forced!r}"
    arrays = (
        f"{request.framework} {'tensors' if request.framework == 'PyTorch' else 'arrays'} ({request.device})"
    )
    yield f"{request.operator.name} on {arrays} goes to {_BACKENDS[choice.backend]}{forced}."
    for backend, reason in choice.declined.items():
        yield f"  The backend {backend!r} {reason}."


def _program(program: Program) -> Iterator[str]:
    if program.step is None:
        yield "  For these values:"
    else:
        direction = "forward" if program.step.is_forward else "backward"
        yield f"  The {direction} pass of {program.step.operator.name}:"
    for line in program.outline:
        yield f"    {line}"
