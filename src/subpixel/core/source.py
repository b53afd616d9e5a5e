"""Write a function as lines of Python, for the path of a repeated call.

Around a small kernel, loops over arguments and tables take several times as long as the same steps spelt out.
The text holds only names that we make up. Every value is among the function's globals.
"""

import builtins
import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[str, object] = {}

    def name(self, *constants: object) -> str:
        """Return the names under which the lines can use these values, with commas between them."""
        named = {f"c{index}": constant for index, constant in enumerate(constants, len(self._constants))}
        self._constants |= named
        return ", ".join(named)

    def unpack(self, sequence: str, count: int) -> list[str]:
        """Add a line that gives each of a sequence's items a variable, and return those."""
        variables = [f"item{len(self.lines)}_{index}" for index in range(count)]
        if variables:
            self.lines.append(f"[{', '.join(variables)}] = {sequence}")
        return variables

    def give_up_unless(self, *conditions: str) -> None:
        """Add a line that returns None at the first of the conditions that is false."""
        self.lines.append(f"if not ({' and '.join(conditions)}): return None")

    def function(self, *parameters: str) -> Callable[..., Any]:
        text = "\n ".join([f"def generated({', '.join(parameters)}):", *self.lines, "pass"])
        # Python tunes a code object to its globals, so each function gets a copy.
        # Native code that imports a module looks for the built-ins among its caller's globals.
        return FunctionType(_compiled(text).replace(), self._constants | {"__builtins__": builtins})


@functools.lru_cache(512)
def _compiled(text: str) -> CodeType:
    namespace: dict[str, Any] = {}
    exec(compile(text, "<subpixel generated>", "exec"), namespace)
    return namespace["generated"].__code__
