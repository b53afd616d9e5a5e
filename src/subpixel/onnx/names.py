"""Turns the names of tensors into names for a module's attributes."""

import re
import unicodedata
from collections.abc import Callable


class FreeNames:
    """Hands out each name once, with as many underscores after it as that takes."""

    def __init__(self, is_taken: Callable[[str], bool]) -> None:
        self._is_taken = is_taken
        self._given: set[str] = set()
        self._latest: dict[str, str] = {}  # where the search for a name goes on

    def like(self, wanted: str) -> str:
        name = self._latest.get(wanted, wanted)
        while name in self._given or self._is_taken(name):
            name += "_"
        self._given.add(name)
        self._latest[wanted] = name
        return name


def identifier(name: str) -> str:
    """Turn ``name`` into a Python identifier, keeping the letters and digits of every script."""
    if name.isascii():
        return name if name.isidentifier() else ascii_identifier(name)
    normal = unicodedata.normalize("NFKC", name)  # as Python's parser does
    kept = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in normal)
    return kept if kept.isidentifier() else f"_{kept}"


def ascii_identifier(name: str) -> str:
    """Turn ``name`` into an ASCII identifier, as a ``state_dict`` of format 1 spells every name."""
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
