"""`subpixel.ndimage` on tensors and JAX arrays: SciPy's values, and its finite differences."""

import numpy as np
import pytest
import torch
from support.peers import require

import subpixel as sp

RANDOM = np.random.default_rng(0)
IMAGE, VOLUME = RANDOM.standard_normal((6, 7)), RANDOM.standard_normal((2, 5, 3, 6))
MATRIX, OFFSET = np.array([[0.91, 0.23], [-0.17, 1.13]]), np.array([0.313, -0.427])

# Each takes a library and then arrays. No position is within a step of where "constant" and "wrap" jump.
CALLS = {
    "points": (lambda n, x, p: n.map_coordinates(x, p), IMAGE, RANDOM.uniform(-1, 7, (2, 4, 3))),
    "parts": (lambda n, x, y: n.map_coordinates(x, [y, [0.4, 8.2]], mode="wrap"), IMAGE, 9 * OFFSET),
    "matrix": (lambda n, x, m, o: n.affine_transform(x, m, o, cval=2), IMAGE, MATRIX, OFFSET),
    "diagonal": (lambda n, x, m: n.affine_transform(x, m, 0.3, mode="nearest"), IMAGE, MATRIX[0]),
    "joined": (lambda n, x, m: n.affine_transform(x, m, mode="grid-wrap"), IMAGE, np.c_[MATRIX, OFFSET]),
    "line": (lambda n, x, m: n.affine_transform(x, m, 0.2, (5,)), IMAGE, MATRIX[:, 1:]),
    "more axes": (lambda n, x, m: n.affine_transform(x, m, 0.3, (2, 3, 1, 2)), IMAGE, RANDOM.random((2, 4))),
    "angle": (lambda n, x, a: n.rotate(x, a, mode="grid-constant", cval=1), IMAGE, np.array(-123.4)),
    "no angle": (lambda n, x, a: n.rotate(x, a, (1, 3), False, mode="mirror"), VOLUME, np.array(0.0)),
    "shift": (lambda n, x, s: n.shift(x, s, prefilter=False), IMAGE, OFFSET),
    "two shifts": (lambda n, x, s: n.shift(x, (0, s[0], 0, s[1])), VOLUME, OFFSET),
    "zoom": (lambda n, x: n.zoom(x, (1.5, 0.8), mode="nearest", grid_mode=True), IMAGE),
}


def expected(name):
    """SciPy's result, a gradient for it, a step of each array, and the slope along each step."""
    (call, *arrays), scipy, random = CALLS[name], require("scipy.ndimage"), np.random.default_rng(1)
    result = call(scipy, *arrays)
    grad, steps, slopes = random.standard_normal(result.shape), [], []
    for index, array in enumerate(arrays):
        steps.append(random.standard_normal(array.shape))
        ends = [
            call(scipy, *arrays[:index], array + h * steps[-1], *arrays[index + 1 :]) for h in (1e-6, -1e-6)
        ]
        slopes.append(np.vdot(grad, ends[0] - ends[1]) / 2e-6)
    return result, grad, steps, slopes


def assert_agrees(result, grads, want, steps, slopes):
    np.testing.assert_allclose(result, want, atol=1e-12)
    np.testing.assert_allclose(
        [np.vdot(*pair) for pair in zip(grads, steps, strict=True)], slopes, 1e-6, 1e-7
    )


@pytest.mark.parametrize("name", CALLS)
def test_tensors(name, kernel_calls):
    (call, *arrays), (want, grad, steps, slopes) = CALLS[name], expected(name)
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = call(sp.ndimage, *tensors)
    assert result.is_contiguous()
    assert_agrees(
        result.detach(), torch.autograd.grad(result, tensors, torch.tensor(grad)), want, steps, slopes
    )
    assert kernel_calls["cpu.sample.backward"] + kernel_calls["cpu.warp.backward"]


@pytest.mark.parametrize("name", ["parts", "matrix", "more axes", "angle", "two shifts", "zoom"])
def test_jax(name, jax_in_float64, quick_compiler):
    jax, (call, *arrays), (want, grad, steps, slopes) = require("jax"), CALLS[name], expected(name)

    def both(*arrays):
        result, pullback = jax.vjp(lambda *arrays: call(sp.ndimage, *arrays), *arrays)
        return result, pullback(grad)

    assert_agrees(*(both if name == "angle" else jax.jit(both))(*arrays), want, steps, slopes)


def test_second_derivatives_and_forward_mode():
    def turn(image, angle):
        return sp.ndimage.rotate(image, angle, reshape=False, mode="mirror")

    inputs = [torch.tensor(x, requires_grad=True) for x in (IMAGE[:3, :4], np.array(31.0))]
    assert torch.autograd.gradcheck(turn, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(turn, inputs, fast_mode=True)


def test_vmap_and_compile():
    def call(image, angle):
        turned = sp.ndimage.rotate(image, angle, reshape=False)
        return sp.ndimage.zoom(sp.ndimage.rotate(sp.ndimage.shift(turned, (0.5, 1)), 10), 1.5)

    images, angles = torch.randn(3, 6, 7, dtype=torch.float64), torch.tensor([10.0, 95.0, -40.0])
    each = torch.stack([call(image, angle.item()) for image, angle in zip(images, angles, strict=True)])
    torch.testing.assert_close(torch.vmap(call)(images, angles), each)
    compiled = torch.compile(call, backend="eager", fullgraph=True)
    for index, angle in enumerate([angles[0], 95.0, -40.0]):  # a number that changes becomes symbolic
        torch.testing.assert_close(compiled(images[index], angle), each[index])


def test_rotate_compiles_with_dynamic_shapes():
    turn = torch.compile(
        lambda x: sp.ndimage.rotate(x, 20, order=1), backend="eager", fullgraph=True, dynamic=True
    )
    with sp.backend("reference"):
        found = turn(torch.tensor(IMAGE))
    np.testing.assert_allclose(found, require("scipy.ndimage").rotate(IMAGE, 20, order=1), atol=1e-12)


def test_a_float32_jax_array_has_float64_positions():
    jax, scipy, image = require("jax"), require("scipy.ndimage"), IMAGE.astype(np.float32)
    for angle in (30, 45):
        result = sp.ndimage.rotate(jax.numpy.asarray(image), angle, order=0)
        np.testing.assert_array_equal(result, scipy.rotate(image, angle, order=0))


@pytest.mark.parametrize("kind", ["torch", "jax"])
def test_dtypes(kind, quick_compiler):
    convert, scipy = (
        torch.tensor if kind == "torch" else require("jax.numpy").asarray,
        require("scipy.ndimage"),
    )
    image = (40 * IMAGE).astype(np.float32)
    for array, output in [
        (image.astype(np.int16), None),
        (image.astype(np.int16), np.float32),
        (image, "uint8"),
        (image + 1j * image[::-1], None),
        (image > 0, np.float32),
    ]:
        with sp.backend("reference"):
            got = sp.ndimage.shift(convert(array), np.array([0.313, 1.427]), output, 1)
        want = scipy.shift(array, (0.313, 1.427), output, 1)
        assert np.asarray(got).dtype == want.dtype
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_output_as_a_torch_dtype_or_a_tensor():
    image, output = torch.tensor(IMAGE), torch.empty(6, 7)
    assert sp.ndimage.shift(image, 0.5, output) is output
    torch.testing.assert_close(output, sp.ndimage.shift(image, 0.5, torch.float32))


def test_what_cannot_be_honoured_is_refused():
    jax, image = require("jax"), torch.tensor(IMAGE)
    with pytest.raises(TypeError, match="angle, with reshape=True, decides"):
        jax.jit(lambda angle: sp.ndimage.rotate(IMAGE, angle))(10.0)
    with pytest.raises(TypeError, match="JAX arrays cannot be filled"):
        sp.ndimage.shift(jax.numpy.asarray(IMAGE), 1, IMAGE.copy())
    with pytest.raises(TypeError, match="cval gets no gradient"):
        sp.ndimage.shift(image, 1, cval=torch.ones((), requires_grad=True))
    with pytest.raises(TypeError, match="shift is a tensor that needs a gradient"):
        sp.ndimage.shift(IMAGE, torch.ones(2, requires_grad=True))
    with pytest.raises(ValueError, match="matrix must have the last row"):
        sp.ndimage.affine_transform(image, torch.ones(3, 3, requires_grad=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_shifts_by_numbers_compile(dynamic):
    def shifts(library, image):
        return [library.shift(image, step, order=1) for step in ([0.5, -1.25], (0, 0.75), 2)]

    image = torch.rand(5, 6, dtype=torch.float64)
    expected = shifts(require("scipy.ndimage"), image.numpy())
    compiled = torch.compile(
        lambda x: shifts(sp.ndimage, x), backend="eager", fullgraph=True, dynamic=dynamic
    )
    np.testing.assert_allclose(torch.stack(compiled(image)).numpy(), expected, atol=1e-12)
