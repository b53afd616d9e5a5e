"""Small repositories, written here, that build modules at import, import CuPy, or correlate in Python."""

import importlib
import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from support.modules import patched, with_gradients
from support.peers import require
from torch.testing import assert_close

import subpixel

load = importlib.import_module
CUPY_FILE = """
import cupy, torch
KERNEL = "{kernel}"

@cupy.memoize(for_each_device=True)
def launch(): pass

class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, one, two):
        raise NotImplementedError("no GPU", {taps})

def call(one, two):
    return {name}.apply(one, two)
"""


def cupy_file(name, taps=81, kernel="atomicAdd"):
    return CUPY_FILE.format(name=name, taps=taps, kernel=kernel)


def shifted(a, b, dy, dx):
    return a * F.pad(b, [8] * 4).roll((-dy, -dx), (2, 3))[..., 8:-8, 8:-8]


def test_load_answers_for_stylegan2_and_leaves_other_builds_alone(write, monkeypatch):
    def build(name, sources, verbose=False):
        if not verbose:
            raise OSError("CUDA_HOME is not set")
        return "built"

    monkeypatch.setattr("torch.utils.cpp_extension.load", build)
    user = load(write("builder", "from torch.utils.cpp_extension import load"))
    subpixel.patch()
    with pytest.warns(UserWarning, match="upfirdn2d failed to build"):
        module = user.load("upfirdn2d", sources=["op/upfirdn2d.cpp", "op/upfirdn2d_kernel.cu"])
    assert callable(module.upfirdn2d)
    assert user.load("fused", ["op/fused_bias_act.cpp"], verbose=True) == "built"
    with pytest.raises(OSError, match="CUDA_HOME"):
        user.load("fused", ["fused_adam.cpp"])
    subpixel.patch(replace_extensions=True)
    assert callable(user.load("fused", ["op/fused_bias_act.cpp"], verbose=True).fused_bias_act)
    subpixel.unpatch()
    assert user.load is build


def test_basicsr_filters_cpu_tensors_on_subpixel(write):
    text = (
        "def upfirdn2d_native(input, kernel, up_x, up_y, down_x, down_y, pad_x0, pad_x1, pad_y0, pad_y1): 0"
    )
    subpixel.patch()
    native = load(write("basicsr.ops.upfirdn2d.upfirdn2d", text)).upfirdn2d_native
    x = torch.randn(2, 3, 4, 5)
    assert_close(native(x, torch.ones(2, 2), 2, 2, 1, 1, 1, 0, 1, 0), F.interpolate(x, scale_factor=2))


def test_the_cupy_correlation_is_served_and_its_variants_are_not(write):
    subpixel.patch()
    module = load(write("pwc.correlation", cupy_file("_FunctionCorrelation")))
    a, b = (torch.randn(2, 8, 6, 7, requires_grad=True) for _ in range(2))
    expected = torch.stack([shifted(a, b, y, x).mean(1) for y in range(-4, 5) for x in range(-4, 5)], 1)
    assert_close(*(with_gradients(y, [a, b]) for y in (module.call(a, b), expected)))
    with pytest.raises(NotImplementedError, match="no GPU"):
        load(write("unflow.correlation", cupy_file("_FunctionCorrelation", taps=441))).call(a, b)
    with pytest.raises(ModuleNotFoundError, match="cupy"):
        load(write("other.correlation", "import cupy"))


@pytest.mark.parametrize("name", ["softsplat_func", "_FunctionSoftsplat"])
def test_softmax_splatting(write, name):
    subpixel.patch()
    image, flow = (torch.randn(2, channels, 4, 5, requires_grad=True) for channels in (3, 2))
    x, y = flow[:, 0] + torch.arange(5), flow[:, 1] + torch.arange(4)[:, None]
    columns, rows = ((1 - (at[..., None] - torch.arange(n)).abs()).relu() for at, n in ((x, 5), (y, 4)))
    expected = torch.einsum("ncij,nijy,nijx->ncyx", image, rows, columns)
    found = load(write("softsplat", cupy_file(name))).call(image, flow)
    found[:, -1:][found[:, -1:] == 1e9] = 1  # as the copies write into the result
    assert_close(*(with_gradients(y, [image, flow]) for y in (found, expected)))
    with pytest.raises(NotImplementedError, match="no GPU"):
        load(write("max_softsplat", cupy_file(name, kernel="atomicAdd atomicMax"))).call(image, flow)


def test_comfyui(write):
    write("vfi_models.ops.cupy_ops.utils", "import cupy")
    write("vfi_models.ops.cupy_ops.softsplat", cupy_file("softsplat_func"))
    write(
        "vfi_models.ops.cupy_ops.__init__",
        "from . import utils\nfrom .softsplat import *\ninit = lambda: 1 / 0",
    )
    write("vfi_models.ops.__init__", "from .cupy_ops import call, init")
    subpixel.patch()
    ops, image = load("vfi_models.ops"), torch.randn(1, 3, 4, 5)
    ops.init()
    assert_close(ops.call(image, torch.zeros(1, 2, 4, 5)), image)
    assert "cupy" not in sys.modules


def test_a_module_that_only_has_such_a_name_loads_no_pytorch(python, tmp_path):
    (tmp_path / "correlation.py").write_text("")
    python(
        "-c", "import subpixel, sys; subpixel.patch(); import correlation; assert 'torch' not in sys.modules"
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_old_function_with_settings_runs_again(write):
    text = """
        import correlation_cuda, torch
        class CorrelationFunction(torch.autograd.Function):
            def __init__(self):
                super().__init__()
                self.pad_size = self.kernel_size = self.max_displacement = self.stride1 = self.stride2 = 1
    """
    subpixel.patch()
    a, b = torch.randn(2, 2, 8, 6, 7)
    found = load(write("correlation_package.correlation", text)).CorrelationFunction()(a, b)
    assert_close(found, torch.stack([shifted(a, b, y, x).mean(1) for y in (-1, 0, 1) for x in (-1, 0, 1)], 1))


@pytest.mark.parametrize("form", ["optimized_pytorch1", "triton"])
def test_stereo_by_groups(write, form):
    text = f"def build_gwc_volume_{form}(refimg_fea, targetimg_fea, maxdisp, num_groups, normalize=True): 0"
    subpixel.patch()
    build = getattr(load(write("core.submodule", text)), f"build_gwc_volume_{form}")
    pair = torch.randn(2, 2, 8, 3, 5, generator=torch.Generator().manual_seed(0))
    for normalize in (False, True):
        maps = F.normalize(pair.view(2, 2, 2, 4, 3, 5), dim=3).view(pair.shape) if normalize else pair
        expected = torch.stack([shifted(*maps, 0, -d).reshape(2, 2, 4, 3, 5).sum(2) for d in range(6)], 2)
        assert_close(build(*pair, 6, 2, normalize=normalize), expected, rtol=1e-4, atol=1e-5)


def test_torchvision_raft(monkeypatch, kernel_calls):
    raft = require("torchvision.models.optical_flow.raft")
    block, maps = raft.CorrBlock(num_levels=3, radius=2), torch.randn(2, 2, 8, 9, 13, requires_grad=True)
    coords = (torch.rand(2, 2, 9, 13) * 16 - 2).requires_grad_()

    def look_up(block):
        block.build_pyramid(*maps)
        return with_gradients(block.index_pyramid(coords), [maps, coords])

    expected, names = look_up(block), set(vars(block))
    with patched():
        assert_close(look_up(block), expected, rtol=0, atol=0)
        assert not kernel_calls
        monkeypatch.setattr("subpixel.compat.targets.torchvision_raft.FEWEST_PIXELS", 0)
        found = look_up(block)
        assert kernel_calls["cpu.correlate.forward"] == 3 and found[0].is_contiguous()
        assert_close(found, expected, rtol=1e-3, atol=1e-3)
        with torch.no_grad():
            block.build_pyramid(*maps)
        stored = pickle.dumps(block)
        with pytest.raises(ValueError, match="too small"):
            block.build_pyramid(*maps[..., :7])
    assert b"subpixel" not in stored and set(vars(block)) == names
    assert_close(look_up(pickle.loads(stored)), expected)


@pytest.mark.slow
def test_torchvision_raft_stays_scriptable(monkeypatch):
    model = require("torchvision.models.optical_flow").raft_small().eval().requires_grad_(False)
    images = torch.rand(2, 1, 3, 128, 136)
    with patched():
        monkeypatch.setattr("subpixel.compat.targets.torchvision_raft.FEWEST_PIXELS", 0)
        found = model(*images, 2)
        scripted = torch.jit.script(model)
        torch.jit.save(scripted, io.BytesIO())
        assert_close(scripted(*images, 2), found, rtol=1e-3, atol=1e-3)
    assert "subpixel::" not in str(scripted.inlined_graph)
