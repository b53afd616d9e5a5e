"""A record of the choices and the programs that are made while ``explain`` runs a call."""

from typing import Any

# One for each ``explain`` in progress. They are not kept by thread, since backward passes have their own.
pages: dict[object, list[Any]] = {}


def note(entry: object) -> None:
    for page in [*pages.values()]:
        page.append(entry)
