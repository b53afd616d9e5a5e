"""``subpixel run``, on scripts that know nothing of subpixel."""

import os
import socket
import sys

import pytest
from support.peers import posix, require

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


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=posix)])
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
    assert [(tmp_path / f"rank{rank}").read_text("utf-8") for rank in (0, 1)] == ["5.0 --epochs 3\n"] * 2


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


@pytest.mark.skipif(sys.platform == "win32", reason="its commands are no scripts")
def test_an_installed_command(python, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "segment").mkdir()  # as a clone of the command's repository would be
    seen = "import sys, subpixel; print(sys.argv, sys.path[0]); exit(subpixel.patch_report().seconds and 3)"
    for name, text in [("segment", f"#!{sys.executable}\n{seen}"), ("in_shell", "#!/bin/sh\nexit 0")]:
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    folder = (tmp_path / "bin").resolve()
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    done = python(*RUN, "segment", "-d", "1", status=3, PATH=path)
    assert done.stdout == f"{[str(folder / 'segment'), '-d', '1']} {folder}\n"
    assert "another kind of program" in python(*RUN, "in_shell", status=2, PATH=path).stderr


WORK = """
import multiprocessing, os

def work(_):
    import numpy as np, scipy.ndimage, subpixel
    from subpixel.cpu import threads

    counts, count = set(), threads.count
    threads.count = lambda: counts.add(count()) or count()
    with subpixel.backend("cpu"):  # The call is too small otherwise.
        scipy.ndimage.zoom(np.ones((9, 9)), 2)
    return os.getpid(), counts

if __name__ == "__main__":
    {}
    assert all(process != os.getpid() and counts == {{1}} for process, counts in results), results
"""
POOL = "with multiprocessing.get_context('{}').Pool(1) as pool: results = pool.map(work, range(2))"
POOLS = {
    "fork": POOL.format("fork"),
    "spawn": POOL.format("spawn"),
    "joblib": "import joblib; results = joblib.Parallel(2)(joblib.delayed(work)(n) for n in range(2))",
    "distributed": """import distributed
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        results = client.gather(client.map(work, range(2)))""",
}


@pytest.mark.parametrize(
    "kind", ["fork", "spawn", "joblib", pytest.param("distributed", marks=pytest.mark.slow)]
)
def test_workers_run_scipy_on_one_thread_and_are_in_the_report(kind, python, tmp_path, monkeypatch):
    require("scipy" if kind in ("fork", "spawn") else kind)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "job.py").write_text(WORK.format(POOLS[kind]))
    (scratch := tmp_path / "scratch").mkdir()
    report = python(*RUN, "--report", "job.py", TMPDIR=str(scratch), LOKY_MAX_CPU_COUNT="2").stderr
    assert "subpixel: 2 calls ran on subpixel" in report and "are included" in report
    assert not list(scratch.glob("subpixel-*"))
