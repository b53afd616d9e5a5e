"""An operator is one folder, packages import only downwards, and no import is circular."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import subpixel
from subpixel.catalog import RECORDS
from subpixel.cpu import cache

ROOT = Path(subpixel.__file__).parent
FILES = {
    ".".join(("subpixel", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
LAYERS = ["settings", "core", "rules reference cpu gpu", "frameworks", "ops", "catalog"]  # then all others


def imports(module):
    """All that it imports of subpixel, in functions and for type checkers too."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module in FILES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


GRAPH = {module: set(imports(module)) for module in FILES}


def package(module):
    return (module + ".").split(".")[1]


def test_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(FILES) > 100
    between = {}
    for module, imported in GRAPH.items():
        between.setdefault(package(module), set()).update(set(map(package, imported)) - {package(module)})
    graphlib.TopologicalSorter(between).prepare()


def test_packages_import_only_downwards():
    def layer(module):
        return next((n for n, names in enumerate(LAYERS) if package(module) in names.split()), len(LAYERS))

    assert not [
        (module, other) for module in GRAPH for other in GRAPH[module] if layer(other) > layer(module)
    ]


def test_the_kernel_cache_finds_the_imports_that_python_does():
    for module in (module for module in FILES if "cpu" in module.split(".") or package(module) == "core"):
        assert set(cache._scanned(module)[1]) == GRAPH[module], module
        assert not re.search(r"(?m)^ *from \.", FILES[module].read_text("utf-8")), module


def test_the_rules_import_no_framework():
    for module in (module for module in FILES if package(module) in ("rules", "core")):
        tree = ast.parse(FILES[module].read_text("utf-8"))
        names = {
            ast.unparse(node).split()[1].partition(".")[0]
            for node in tree.body
            if isinstance(node, (ast.Import, ast.ImportFrom))
        }
        assert not names & {"torch", "jax", *["numpy"] * (package(module) == "rules")}, module


@pytest.mark.parametrize("name", RECORDS)
def test_at_most_three_other_files_name_an_operator(name):
    folder = RECORDS[name].package
    word = re.compile(rf"\b{name}\b")
    if name in ("sample", "warp", "grid_sample", "correlate"):  # prose has these words: look for modules
        word = re.compile(re.escape(folder))
    own = (f"{folder}.", *["subpixel.ops.forward_warp."] * folder.endswith(".sample"))  # it uses that engine
    naming = [
        module
        for module, path in FILES.items()
        if not f"{module}.".startswith(own)
        and package(module) not in ("bench", "compat", "demo", "ndimage", "nn")
        and word.search(path.read_text("utf-8"))
    ]
    assert "subpixel" in naming and len(naming) <= 3, naming
