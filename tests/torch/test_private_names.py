"""A PyTorch that lacks a private name still gives every derivative, and we say so once."""

import ast
import re
from pathlib import Path

import pytest
from support.private_names import derivatives_without
from support.worker import Worker

import subpixel

SOURCES = {path: path.read_text("utf-8") for path in Path(subpixel.__file__).parent.rglob("*.py")}
NAMES = sorted({name for text in SOURCES.values() for name in re.findall(r'\bfind\("(torch[\w.]+)"\)', text)})


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(NAMES, id="all"),
        pytest.param(["torch.autograd.function._SingleLevelFunction"], id="autograd"),
        *(
            pytest.param([name], id=name, marks=pytest.mark.slow)
            for name in NAMES
            if not re.search("FP32|has_kernel", name)
        ),
    ],
)
def test_without_private_names(names):
    assert len(NAMES) > 12
    worker = Worker()
    try:
        passes, (message,) = worker(derivatives_without, names)
    finally:
        worker.close()
    assert passes == {True, False}  # plain training stays on the kernels
    assert any(name in message for name in names)


def test_private_names_are_reached_only_by_look_up():
    def private(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    used = {name for text in SOURCES.values() for node in ast.walk(ast.parse(text)) for name in private(node)}
    assert not [name for name in used if re.match(r"torch(\.\w+)*\._[a-zA-Z]", name)]


def test_no_global_hook_is_installed(python):
    script = """
import sys, torch
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

def hooks():
    tables = [value for name, value in vars(module).items() if name.startswith("_global") and value]
    return tables, len(sys.meta_path), len(_global_optimizer_pre_hooks), len(_global_optimizer_post_hooks)

before = hooks()
import subpixel.nn
torch.nn.Sequential(subpixel.nn.DeformConv2dPack(2, 2, 3), subpixel.nn.ModulatedDeformConv2dPack(2, 2, 3))
print(hooks() == before)
"""
    assert python("-c", script).stdout.strip() == "True"
