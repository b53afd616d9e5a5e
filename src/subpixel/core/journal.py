"""A record of the choices and the programs that are made while ``explain`` runs a call."""

pages: list[list[object]] = []  # one for each ``explain`` in progress. Backward passes have other threads


def note(entry: object) -> None:
    for page in pages:
        page.append(entry)
