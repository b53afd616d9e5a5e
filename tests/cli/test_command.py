import subprocess
import sys

import pytest

import subpixel
from subpixel.cli import COMMANDS, main


def python(code, *arguments):
    return subprocess.run([sys.executable, *code, *arguments], capture_output=True, text=True)


def test_version_through_python_m():
    result = python(["-m", "subpixel"], "--version")
    assert (result.returncode, result.stdout) == (0, f"subpixel {subpixel.__version__}\n")


@pytest.mark.parametrize("words", [[], ["frobnicate"], ["--frobnicate"]])
def test_a_missing_or_unknown_command_shows_the_usage(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert "usage: subpixel" in capsys.readouterr().err


def test_help_loads_no_framework():
    code = """
import contextlib, sys
from subpixel.cli import COMMANDS, main
for words in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
print({"torch", "llvmlite", "matplotlib"} & set(sys.modules))
"""
    printed = python(["-c", code]).stdout
    assert all(f"usage: subpixel {name}" in printed for name in COMMANDS)
    assert printed.endswith("set()\n")


@pytest.mark.parametrize(("command", "absent"), [("demo", "skimage"), ("demo", "PIL"), ("bench", "torch")])
def test_a_missing_extra_is_one_line_with_the_install_command(command, absent):
    code = f"import sys; sys.modules[{absent!r}] = None; from subpixel.cli import main; sys.exit(main())"
    result = python(["-c", code], command)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert absent in line
    assert f"pip install '.[{command}]'" in line


def test_run_passes_every_remaining_argument_to_the_script(tmp_path):
    script = tmp_path / "echo.py"
    script.write_text("import sys; print(sys.argv[1:]); import a_module_that_is_not_there")
    words = ["--version", "-h", "--ver", "bench", "--", "x"]
    result = python(["-m", "subpixel", "run", str(script)], *words)
    assert result.stdout == f"{words}\n"
    assert "No module named 'a_module_that_is_not_there'" in result.stderr
