"""``subpixel run``, on scripts that know nothing of subpixel."""

import socket

import pytest

RUN = ("-m", "subpixel", "run")


def test_the_script_sees_what_python_would_show_it(python, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "sibling.py").write_text("")
    (tmp_path / "code" / "train.py").write_text("""
import atexit, pickle, sys, sibling
class Model: pass
atexit.register(lambda: print(pickle.loads(pickle.dumps(Model))))
print(__name__, __file__, __spec__, sys.argv, sys.path[0])
sys.exit(7)
""")
    command = ("code/train.py", "--", "--cuda", "-h", "two words")
    assert python(*RUN, *command, status=7).stdout == python(*command, status=7).stdout


def test_errors(python, tmp_path):
    assert "'absent.py' is not a file" in python(*RUN, "absent.py", status=2).stderr
    assert "SCRIPT" in python(*RUN, status=2).stderr
    (tmp_path / "train.py").write_text("1 / 0")
    assert "ZeroDivisionError" in python(*RUN, "train.py", status=1).stderr


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_and_their_children_are_patched_before_the_script_loads(python, tmp_path, method):
    (tmp_path / "train.py").write_text(f"""
import multiprocessing
from subpixel.compat.hooks.edits import state
AT_IMPORT = state.active, state.cuda, state.functional, state.replace_extensions

def descend(depth):
    print(*AT_IMPORT, flush=True)
    if depth:
        child = multiprocessing.get_context("{method}").Process(target=descend, args=(depth - 1,))
        child.start()
        child.join()

if __name__ == "__main__":
    descend(2)
""")
    assert (
        python(*RUN, "--cuda", "--functional", "--replace-extensions", "train.py").stdout.split()
        == ["True"] * 12
    )


def test_under_torchrun_with_spawned_workers(python, tmp_path):
    (tmp_path / "train.py").write_text("""
import os, sys, torch
from MultiScaleDeformableAttention import ms_deform_attn_forward

def pool(batch):
    value, levels = torch.tensor([4.0, 6]).view(1, 2, 1, 1), (torch.tensor([[1, 2]]), torch.tensor([0]))
    samples = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
    return ms_deform_attn_forward(value, *levels, *samples, 64).item()

if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if rank else {}
    (value,) = torch.utils.data.DataLoader([0], collate_fn=pool, **workers)
    with open(f"rank{rank}", "w") as file:
        print(value, *sys.argv[1:], file=file)
""")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    python("-m", "torch.distributed.run", *launch, *RUN, "train.py", "--epochs", "3")
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["5.0 --epochs 3\n"] * 2


SEEN = """
import os, sys
loaded = "numpy" in sys.modules
print(loaded, sys.argv, sys.path[0], __name__, __package__, __file__, __spec__ and __spec__.name)
"""


@pytest.mark.parametrize(
    "command", [["tools/train.py"], ["-m", "tools.train"], ["-m", "tools"], ["tools"]], ids=" ".join
)
def test_as_under_python(command, python, tmp_path):
    """NumPy is not loaded yet, so a script can still set variables such as OPENBLAS_NUM_THREADS."""
    (tmp_path / "tools").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "tools" / name).write_text(SEEN)
    expected = python(*command, "-m", "--cuda", "--", "x").stdout
    assert expected.startswith("False")
    assert python(*RUN, *command, "-m", "--cuda", "--", "x").stdout == expected


@pytest.mark.parametrize("command", [["-m"], ["-m", "absent.module"], ["-m", "json"]], ids=" ".join)
def test_no_module_to_run(command, python):
    assert "subpixel run: " in python(*RUN, *command, status=2).stderr
