"""Run a case forward and backward in any framework, and compare the numbers."""

import ml_dtypes
import numpy as np
import torch

import subpixel as sp
from subpixel.catalog import RECORDS
from support.peers import require

DTYPES = ("float64", "float32", "float16", "bfloat16")


def convert(array, kind="torch", dtype="float64"):
    """A copy of a NumPy array, in the same memory order, for ``"torch"``, ``"numpy"`` or ``"jax"``."""
    if kind == "jax":
        return require("jax").numpy.asarray(convert(array, "numpy", dtype))
    if kind == "torch":
        return torch.from_numpy(np.array(array, np.float64)).to(getattr(torch, dtype))
    return np.array(array, ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def widen(array):
    """Any array as float64 in NumPy."""
    return array.detach().double().numpy() if torch.is_tensor(array) else np.asarray(array, np.float64)


def dtype_name(array):
    return str(array.dtype).removeprefix("torch.")


def tensors(case, dtype="float64", requires_grad=False):
    return tuple(
        convert(array, "torch", dtype).requires_grad_(requires_grad and name in case.differentiable)
        for name, array in case.arrays.items()
    )


def incoming(shape):
    """A seeded gradient for a result, exact in every dtype."""
    return np.random.default_rng(99).integers(-64, 65, tuple(shape)) / 32


def evaluate(case, kind="torch", dtype="float64", *, grad=incoming, prepare=None, function=None):
    """The result, under "output", and the gradient of each differentiable argument, under its name.

    ``dtype`` is one name, or a dict of names by argument. ``grad`` is the result's gradient or makes it
    from its shape. ``prepare(name, array)`` may replace each converted array, the gradient ("output")
    among them. ``function`` stands in for the operator.
    """

    def given(name, array, dtype):
        array = convert(array, kind, dtype)
        return prepare(name, array) if prepare else array

    dtypes = dtype if isinstance(dtype, dict) else dict.fromkeys(case.arrays, dtype)
    arrays = {name: given(name, array, dtypes[name]) for name, array in case.arrays.items()}
    if kind == "torch":
        wanted = {name: arrays[name].requires_grad_() for name in case.differentiable}
        output = (function or case.function)(**arrays, **case.options)
    elif kind == "jax":
        wanted = {name: arrays[name] for name in case.differentiable}
        output, pullback = require("jax").vjp(
            lambda own: case.function(**arrays | own, **case.options), wanted
        )
    else:
        output, pullback = sp.vjp(case.function, **arrays, **case.options)
    grad = given("output", grad(output.shape) if callable(grad) else grad, dtype_name(output))
    if kind == "numpy":
        return {"output": output, **pullback(grad)}
    if kind == "jax":
        return require("jax").block_until_ready({"output": output, **pullback(grad)[0]})
    grads = torch.autograd.grad(output, list(wanted.values()), grad)
    return {"output": output.detach(), **dict(zip(wanted, grads, strict=True))}


def reference(case, **options):
    """What ``evaluate`` gives on the reference backend, which PyTorch differentiates."""
    with sp.backend("reference"):
        return evaluate(case, **options)


def derivatives(function, arrays, order):
    """Gradients of a loss, then of a loss of those gradients, and so on: ``order`` tuples of them."""
    wanted = [array for array in arrays if array.requires_grad]
    levels = [(function(*arrays),)]
    for level in range(order):
        loss = sum((part + convert(incoming(part.shape))).square().mean() for part in levels[-1])
        levels.append(torch.autograd.grad(loss, wanted, create_graph=level + 1 < order))
    return levels


def assert_close(actual, expected, tolerance=1e-11, rtol=0.0, where=""):
    """Compare arrays, or dicts and lists of them, within ``tolerance`` of the largest expected value."""
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected), where
        for name in expected:
            assert_close(actual[name], expected[name], tolerance, rtol, f"{where} {name}")
    elif isinstance(expected, (list, tuple)):
        for index, parts in enumerate(zip(actual, expected, strict=True)):
            assert_close(*parts, tolerance, rtol, f"{where}[{index}]")
    else:
        actual, expected = widen(actual), widen(expected)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
        assert_strictly_close(actual, expected, rtol, tolerance * scale, err_msg=where)


def assert_strictly_close(actual, expected, rtol, atol, err_msg=""):
    """``assert_allclose(strict=True)``, which NumPy 1 lacks."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), err_msg
    np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=err_msg)


def assert_identical(actual, expected, where=""):
    assert_close(actual, expected, 0, where=where)


def kernel_name(operator):
    return RECORDS[operator].name


def assert_kernels_ran(calls, case, directions=("forward", "backward")):
    """``calls``, from the ``kernel_calls`` fixture, shows the CPU kernels of the case's operator."""
    assert all(calls[f"cpu.{kernel_name(case.operator)}.{direction}"] for direction in directions), calls
