"""A program that worked before ``patch()``, or with the layers that ours replace, gives the same after."""

import contextlib
import functools

import pytest
import torch
from programs.models import Attention, Decoder, Deformable, Detector, Mmdet, Pooling
from programs.programs import PROGRAMS
from support.modules import patched, randomise
from support.peers import needs, older, require
from torch.utils._pytree import tree_flatten

PATCHED = {
    "torchvision-pooling": Pooling,
    "torchvision-decoder": Decoder,
    "torchvision-deformable": Deformable,
    "mmdet": Mmdet,
    "transformers-attention": Attention,
    "transformers-deformable_detr": functools.partial(Detector, "DeformableDetr"),
    "transformers-d_fine": functools.partial(Detector, "DFine"),
}
# Under patch() the original keeps what is recorded or counted, which shows as no call of ours.
RECORDED = ("jit_trace", "jit_script", "export", "onnx", "onnx_by_torchscript", "flops")
DEAR = ("compiled", "export", "onnx", "onnx_by_torchscript")  # for a whole detector
SLOW = {
    "mmdet": ("compiled",),
    "transformers-deformable_detr": DEAR,
    "transformers-d_fine": (
        *DEAR,
        "jit_trace",
        "checkpointing",
        "ddp",
        "fsdp",
    ),  # the other detector runs these
}
NEEDS = {"fsdp": "2.6", "onnx": "2.9"}  # of PyTorch

pytestmark = pytest.mark.filterwarnings("ignore")


def rows(models):
    return [
        pytest.param(
            build, program, id=f"{name}-{program.__name__}",
            marks=[needs("torch", NEEDS.get(program.__name__, "2.4"))]
            + [pytest.mark.slow] * (program.__name__ in SLOW.get(name, ())),
        )
        for name, build in models.items()
        for program in PROGRAMS
        if program.__name__ not in getattr(build, "func", build).cannot
    ]  # fmt: skip


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def compiled_mmcv(monkeypatch):
    """Makes mmcv's own functions work without the patch."""
    require("mmcv")
    with patched():
        import mmcv.ops  # noqa: F401
        import mmdet.models  # noqa: F401
    for name in ("modulated_deform_conv", "roi_align"):
        monkeypatch.setattr(require(f"mmcv.ops.{name}"), "ext_module", require("support.mmcv_extension"))


def outcome(program, build, context=contextlib.nullcontext, **options):
    """The model is built before ``context`` is entered, as one that exists when ``patch()`` is called."""
    torch.manual_seed(0)
    model = randomise(build(**options), std=0.05).eval()
    model.is_patched = not options
    boxes = torch.tensor([[0, 3.3, 4.1, 20.2, 17.9], [0, 10.6, 1.2, 70.1, 60.7], [0, 30.4, 20.3, 41.0, 50.5]])
    inputs = (torch.randn(1, 3, 64, 96), boxes[:2])[: 1 + model.takes_boxes]
    others = (torch.randn(2, 3, 80, 112), boxes)[: 1 + model.takes_boxes]
    with context():
        return program(model, inputs, others)


def skip_if_unexportable(build, program):
    if build is Deformable and program.__name__ == "export" and older("torch", "2.6"):
        pytest.skip("needs torch 2.6 or later, to export a block under autocast")


def assert_same(actual, expected, program):
    (found, structure), (wanted, wanted_structure) = tree_flatten(actual), tree_flatten(expected)
    assert structure == wanted_structure
    floats = [x.detach().abs().max() for x in wanted if torch.is_tensor(x) and x.is_floating_point()]
    for got, value in zip(found, wanted, strict=True):
        if not (torch.is_tensor(value) and value.is_floating_point()):
            assert torch.equal(got, value) if torch.is_tensor(value) else got == value
            continue
        share = 3e-2 if program.__name__ == "autocast" else 1e-6 if value.dtype == torch.float64 else 1e-4
        scale = value.detach().abs().max() + 1e-3 * max(floats)  # some gradients are 0 in exact arithmetic
        torch.testing.assert_close(got, value, rtol=0, atol=share * float(scale))


@pytest.mark.parametrize(("build", "program"), rows(PATCHED))
def test_patched(build, program, kernel_calls, request):
    if build is Mmdet:
        request.getfixturevalue("compiled_mmcv")
    if "deformable_detr-onnx_by_torchscript" in request.node.name:
        pytest.skip("ONNX Runtime has no kernel for the GridSample that the original exports")
    skip_if_unexportable(build, program)
    expected = outcome(program, build)
    assert not kernel_calls
    assert_same(outcome(program, build, patched), expected, program)
    assert bool(kernel_calls) == (program.__name__ not in RECORDED)


@pytest.mark.parametrize(
    ("build", "program"), rows({each.__name__: each for each in (Pooling, Decoder, Deformable)})
)
def test_replaced(build, program, kernel_calls):
    skip_if_unexportable(build, program)
    expected, actual = outcome(program, build, ours=False), outcome(program, build, ours=True)
    if program.__name__ == "flops":  # torchvision's operators have no formula
        assert actual > expected
    else:
        assert_same(actual, expected, program)
    assert bool(kernel_calls) or program.__name__ in ("jit_script", "onnx", "onnx_by_torchscript")
