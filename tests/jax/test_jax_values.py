"""JAX arrays give PyTorch's values and derivatives, under each of JAX's transforms."""

import numpy as np
import pytest
import torch
from support.cases import BASIC, VARIANTS, each, make, parameters, sampled
from support.evaluation import assert_close, derivatives, evaluate, incoming, tensors
from support.peers import require

import subpixel as sp
from subpixel import catalog

jax = require("jax")
jnp = jax.numpy
QUICK = ("resize", "conv_transpose2d")  # to compile at third order
pytestmark = pytest.mark.usefixtures("quick_compiler")


def arguments(case, dtype="float64"):
    """The case as a function of its differentiable arrays, and those."""
    case = case.to("jax", dtype)
    return case.positional, tuple(case.arrays[name] for name in case.differentiable)


def result_and_gradients(case, dtype="float64"):
    function, arrays = arguments(case, dtype)

    @jax.jit
    def step(*arrays):
        result, pullback = jax.vjp(function, *arrays)
        return result, *pullback(jnp.asarray(incoming(result.shape), result.dtype))

    return dict(zip(("output", *case.differentiable), step(*arrays), strict=True))


@each(VARIANTS)
def test_the_reference_under_jit(case, jax_in_float64, quick_compiler):
    with sp.backend("reference"):
        assert_close(result_and_gradients(case), evaluate(case))


@each(BASIC)
def test_float32_nhwc_without_jit(case):
    moved = case.to("jax", "float32", layout="NHWC")
    result = moved.run()
    assert isinstance(result, jax.Array)
    assert result.dtype == jnp.float32
    assert_close(moved.to_nchw("output", result), case.to_nchw("output", case.run()), 1e-5)


@each({**BASIC, "roi_align-max": make("roi_align", mode="max", box_grad=True)})
def test_jvp_under_vmap(case, jax_in_float64):
    function, arrays = arguments(case)
    stacked = [jnp.stack([array, 0.75 * array]) for array in arrays]
    tangents = [incoming(array.shape) for array in arrays]
    results = jax.jit(jax.vmap(lambda *arrays: jax.jvp(function, arrays, tuple(tangents))))(*stacked)
    for i in range(2):
        primals = tuple(torch.tensor(np.asarray(array[i])) for array in stacked)
        expected = torch.func.jvp(case.to("torch").positional, primals, tuple(map(torch.tensor, tangents)))
        assert_close([part[i] for part in results], expected)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("deform_conv2d", 2),
        ("roi_align-box_grad", 2),
        *(pytest.param(name, 3, marks=() if name in QUICK else pytest.mark.slow) for name in VARIANTS),
    ],
)
def test_higher_derivatives(name, order, jax_in_float64):
    case = VARIANTS[name]
    function, arrays = arguments(case)

    def level(order, *arrays):
        if order == 0:
            return (function(*arrays),)

        def loss(arrays):
            return sum(jnp.mean((part + incoming(part.shape)) ** 2) for part in level(order - 1, *arrays))

        return jax.grad(loss)(arrays)

    names = tuple(case.arrays)
    given = tensors(case, requires_grad=True)
    expected = derivatives(lambda *arrays: case.run(**dict(zip(names, arrays, strict=True))), given, order)
    assert_close(jax.jit(level, static_argnums=0)(order, *arrays), expected[-1], 1e-9)


@pytest.mark.parametrize("convention", ["torchvision", "mmcv", "mxnet"])
def test_slopes_at_whole_pixels(convention):
    row = jnp.array([10.0, 20, 40]).reshape(1, 1, 1, 3)

    def sample(x):
        offset = jnp.array([0.0, x]).reshape(1, 2, 1, 1)
        return sp.deform_conv2d(row, offset, jnp.ones((1, 1, 1, 1)), stride=3, convention=convention).sum()

    slopes = jax.vmap(jax.grad(sample))(jnp.array([-np.inf, -1.5, -1, -0.5, 0, 1, 2, 2.5, 3, 1e30]))
    expected = {
        "torchvision": [0, 0, 10, 10, 10, 20, -40, -40, 0, 0],
        "mmcv": [0, 0, 0, 10, 10, 20, -40, -40, 0, 0],
        "mxnet": [0, 0, 0, 0, 10, 20, 0, 0, 0, 0],
    }
    assert slopes.tolist() == expected[convention]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_half_types_sum_in_float32(mode, dtype):
    result, pullback = jax.vjp(lambda x: sp.interpolate(x, 64, mode=mode), jnp.ones((1, 1, 1, 1), dtype))
    (gradient,) = pullback(jnp.ones_like(result))
    assert result.dtype == gradient.dtype == dtype
    assert gradient.item() == 4096


@pytest.mark.parametrize(("dtype", "mode"), [("int32", "nearest"), ("bool", "nearest"), ("uint8", "cubic")])
def test_resizes_other_dtypes(dtype, mode):
    image = np.random.default_rng(0).integers(0, 256, (5, 4, 3)).astype(dtype)
    options = {"sizes": (7, 9), "mode": mode, "like": "pillow", "data_format": "NHWC"}
    result = sp.resize(jnp.asarray(image), **options)
    np.testing.assert_array_equal(result, sp.resize(image, **options), strict=True)


@pytest.mark.parametrize("operator", BASIC)
def test_an_empty_batch(operator):
    case = BASIC[operator]
    batched = {name: array[:0] for name, array in case.arrays.items() if name not in parameters(case)}
    results = result_and_gradients(case.changed(**batched), "float32")
    assert results["output"].shape[0] == results[sampled(case)].shape[0] == 0
    assert not any(np.asarray(array).any() for array in results.values())


def test_level_shapes_may_be_traced_and_are_checked_when_known():
    case = BASIC["deform_attention"].to("jax", "float32")
    shapes = jnp.asarray(case.options["spatial_shapes"])
    assert_close(jax.jit(lambda shapes: case.run(spatial_shapes=shapes))(shapes), case.run(), 1e-6)
    with pytest.raises(ValueError, match="spatial_shapes"):
        jax.jit(lambda: case.run(spatial_shapes=[[1, 1]] * len(shapes)))()


def test_a_forced_backend_does_not_fall_back():
    with sp.backend("triton"), pytest.raises(RuntimeError, match="triton"):
        sp.resize(jnp.ones(3), [6])


@each(BASIC)
def test_numpy_arrays_go_with_jax_arrays(case):
    expected, plain = case.to("jax", "float32").run(), case.to("numpy", "float32")
    for name, array in plain.arrays.items():
        mixed = jax.jit(lambda array, name=name: plain.run(**{name: array}))(array)
        assert isinstance(mixed, jax.Array)
        assert_close(mixed, expected, 1e-6)


def test_tensors_do_not():
    with pytest.raises(TypeError, match="weight must be a JAX array"):
        sp.conv_transpose2d(jnp.ones((1, 1, 2, 2)), torch.ones((1, 1, 2, 2)))


@pytest.mark.parametrize("operator", catalog.OPERATORS)
def test_bad_calls(operator):
    for bad in catalog.OPERATORS[operator].bad_calls:
        with pytest.raises(bad.error, match=bad.argument):
            bad.case.to("jax", "float32").run()
