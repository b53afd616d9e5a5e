"""The examples of the README and the docs run, their commands parse, and their links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from support.peers import older

import subpixel
from subpixel import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, languages):
    """The page's blocks in these languages, padded so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    found = (match for match in FENCE.finditer(text) if match[1] in languages)
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


def commands(page):
    """The arguments of each `subpixel ...` line in the page's shell blocks."""
    lines = "".join(blocks(page, ("sh", "bash", "shell", "console"))).replace("\\\n", " ").splitlines()
    found = (
        re.match(r"(?:\$ )?(?:\w+=\S+ )*(?:\S*/|.* -m |.*--no-python )?subpixel (.*)", line) for line in lines
    )
    return [match[1] for match in found if match]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, ("python",))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name == "onnx.md" and older("torch", "2.9"):
        pytest.skip("needs torch 2.9 or later")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in blocks(page, ("python",)):
            exec(compile(block, str(page), "exec"), namespace)
    finally:
        subpixel.unpatch()
        subpixel.set_num_threads(None)


@pytest.mark.parametrize("command", sorted({command for page in PAGES for command in commands(page)}))
def test_commands_parse(command, monkeypatch):
    words = shlex.split(command, comments=True)
    if words[0] in cli.COMMANDS:
        monkeypatch.setattr(f"subpixel.cli.{words[0]}.main", lambda args: 0)
    with pytest.raises(SystemExit) as stop:  # --help and a wrong option exit by themselves
        sys.exit(cli.main(words))
    assert stop.value.code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
