"""Running the Triton kernels on a GPU if there is one, and otherwise under the interpreter."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

import subpixel as sp
from subpixel import settings
from subpixel.frameworks.torch import adapter, internals
from subpixel.gpu.program import Program

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# As a share of a result's largest value. Half types round each sample, and then the result.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def scattered(tensor):
    """The same values, with the axes reversed in memory, gaps between them and an odd first address."""
    order = tuple(reversed(range(tensor.ndim)))
    return torch.stack([tensor.permute(order)] * 2, -1)[..., 1].permute(order)


def derivatives(backend, function, tensors, order=1, wanted=None):
    """The result, its gradients for a seeded incoming gradient, and so on up to ``order``; on the CPU."""
    device = DEVICE if backend in ("triton", None) else "cpu"
    tensors = [_moved(tensor, device) for tensor in tensors]
    leaves = [t.requires_grad_() for i, t in enumerate(tensors) if order and (wanted is None or i in wanted)]
    generator = torch.Generator().manual_seed(1)
    with sp.backend(backend) if backend else contextlib.nullcontext():
        results = latest = [function(*tensors)]
    for step in range(order):
        latest = [value for value in latest if value.requires_grad]
        grads = [torch.randn(value.shape, generator=generator).to(value) for value in latest]
        latest = torch.autograd.grad(
            latest, leaves, grads, create_graph=step + 1 < order, materialize_grads=True
        )
        results = [*results, *latest]
    return [value.detach().cpu() for value in results]


def assert_matches(function, tensors, order=1, wanted=None):
    """The Triton kernels agree with the reference and with the CPU kernels. Returns their results."""
    actual = derivatives("triton", function, tensors, order, wanted)
    for backend in ("reference", "cpu"):
        expected = derivatives(backend, function, tensors, order, wanted)
        assert_close(actual, expected, backend)
    return actual


def assert_close(actual, expected, label=""):
    tolerance = max(TOLERANCE.get(value.dtype, 0) for value in expected)
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        largest = theirs.double().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=0,
            atol=tolerance * largest,
            equal_nan=True,
            msg=f"{label} {number}: {{}}".format,
        )


def run(planner, *arguments):
    """Plan a program for these arguments, and run it on them."""
    device = tree_leaves(arguments)[0].device
    program, tensors = Program(device, internals.allocator(device)), []

    def stand_in(value):
        if isinstance(value, list):
            return [*map(stand_in, value)]
        return tensors.append(value) or program.parameter(value) if torch.is_tensor(value) else value

    program.write(planner, *map(stand_in, arguments))
    program.finish()
    program.run(tensors)


def send_forced_calls_to_gpu(monkeypatch):
    """The tests hold CPU tensors. Calls that force Triton take them to the GPU and back, differentiably."""
    run, describe = adapter.run, adapter.describe

    def moved(call):
        if settings.choice.backend != "triton":
            return run(call)
        return run(call._replace(arrays=tuple(None if x is None else x.cuda() for x in call.arrays))).cpu()

    monkeypatch.setattr(adapter, "run", moved)
    monkeypatch.setattr(
        adapter, "describe", lambda x: None if settings.choice.backend == "triton" else describe(x)
    )


@contextlib.contextmanager
def deterministic(enabled=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _moved(tensor, device):
    """``tensor`` on ``device`` with the same strides, gaps included."""
    if device == "cpu":
        return tensor.detach()
    storage = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
