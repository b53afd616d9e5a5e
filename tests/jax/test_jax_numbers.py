"""Plain numbers and NumPy arrays among the arguments of eager calls."""

from unittest.mock import Mock

import numpy as np
import pytest
from support.evaluation import assert_close
from support.peers import require

import subpixel as sp
from subpixel import ndimage

jax = require("jax")
jnp = jax.numpy
adapter, primitives = (require(f"subpixel.frameworks.jax.{name}") for name in ("adapter", "primitives"))
pytestmark = pytest.mark.usefixtures("quick_compiler")

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.random((2, 2, 6, 7), np.float32)
OFFSET, MASK = RANDOM.random((2, 6, 7, 2), np.float32), RANDOM.random((2, 6, 7, 1), np.float32)
BOXES = np.array([[0, 1, 1, 4, 5], [1, 0.5, 2, 3, 4]], np.float32)
CROP = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}

# Each is linear in the image, but for a fill. An axis that ndimage can leave alone would be another program.
CALLS = {
    "nan": lambda x, t: sp.sample(x, 9 * OFFSET, fill=float("nan")),
    "matrix": lambda x, t: sp.warp(x, matrix=[[1, t, 0], [0, 1, -t]], fill=t),
    "rotate": lambda x, t: ndimage.rotate(x[0, 0], 40 * t, reshape=False, order=1, cval=t),
    "affine": lambda x, t: ndimage.affine_transform(x[0, 0], np.array([[1, t], [0.1, 1]]), t, order=1),
    "diagonal": lambda x, t: ndimage.affine_transform(x[0, 0], np.array([2 + t, 0.5]), t, order=1),
    "shift": lambda x, t: ndimage.shift(x[0, 0], (t + 0.1, -0.3), order=1),
    "crop": lambda x, t: sp.resize(x, (4, 5), roi=(-t, 0, 1, 1 + t), extrapolation_value=t, **CROP),
    "scales": lambda x, t: sp.interpolate(x, scale_factor=1.5 + t / 20, mode="bilinear"),
    "spatial_scale": lambda x, t: sp.roi_align(x, BOXES, 2, 0.5 + t),
    "offset_scale": lambda x, t: sp.deform_aggregate(
        x.transpose(0, 2, 3, 1), OFFSET, MASK, 1, offset_scale=1 + t
    ),
}


@pytest.fixture
def compilations():
    seen = []

    class Listener:
        is_on = True

        def __call__(self, event, duration, **details):
            if self.is_on and event.endswith("backend_compile_duration"):
                seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener := Listener())
    yield seen
    listener.is_on = False


@pytest.mark.parametrize("name", CALLS)
def test_a_new_number_compiles_nothing(name, compilations):
    image, stack = jnp.asarray(IMAGE), jnp.stack([IMAGE, 1 - IMAGE])
    jax.clear_caches()
    for turn, t in enumerate([0.0, 0.3, 0.7]):

        def call(x, t=t):
            return CALLS[name](x, t)

        compilations.clear()
        result, pullback = jax.vjp(call, image)
        plain, mapped, (gradient,) = call(image), jax.vmap(call)(stack), pullback(jnp.ones_like(result))
        assert bool(compilations) == (turn == 0)
        expected, other = call(IMAGE), call(1 - IMAGE)
        for found, wanted in [(plain, expected), (result, expected), (mapped, [expected, other])]:
            np.testing.assert_allclose(found, wanted, atol=1e-6)
        if name != "nan":
            slope = (np.asarray(gradient) * (2 * IMAGE - 1)).sum()
            assert slope == pytest.approx((expected - other).sum(), abs=1e-4)


def test_second_derivatives_of_a_projective_matrix_with_a_fill(jax_in_float64):
    def loss(matrix):
        return jnp.sin(sp.warp(IMAGE.astype(float), matrix=matrix, fill=0.4)).sum()

    matrix = jnp.array([[1, 0.13, 0.21], [0.07, 1, -1.3], [0.01, 0.02, 1]])

    def product(matrix):
        return jax.jvp(jax.grad(loss), [matrix], [matrix + 1])[1]

    with sp.backend("reference"):
        expected = jax.jit(product)(matrix)
    assert_close(product(matrix), expected)


def test_plain_numbers_keep_their_precision():
    """In float32 this shift would be half a pixel, and the tie would go upwards."""
    found = ndimage.shift(jnp.arange(4.0), -0.5 + 1e-12, order=0, mode="nearest")
    assert found.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["nan", "diagonal", "scales", "spatial_scale", "offset_scale"])
def test_nor_does_it_in_the_reference(name, compilations):
    image = jnp.asarray(IMAGE)
    for t in 0.3, 0.7:
        compilations.clear()
        with sp.backend("reference"):
            found = CALLS[name](image, t)
        np.testing.assert_allclose(found, CALLS[name](IMAGE, t), atol=1e-6)
    assert not compilations


def test_nor_on_a_device_without_kernels(compilations, monkeypatch, kernel_calls):
    image, crop = jnp.asarray(IMAGE), CALLS["crop"]
    expected = {t: (crop(IMAGE, t), crop(0 * IMAGE, t)) for t in (0.3, 0.7)}
    monkeypatch.setattr(adapter, "_is_on_cpu", lambda call: False)
    monkeypatch.setattr(primitives, "backends", Mock(choose=lambda request: "reference"))
    kernel_calls.clear()
    for t, (values, fills) in expected.items():
        compilations.clear()
        result, pullback = jax.vjp(lambda x, t=t: crop(x, t), image)
        slope = (np.asarray(pullback(jnp.ones_like(result))[0]) * IMAGE).sum()
        np.testing.assert_allclose(result, values, atol=1e-6)
        assert slope == pytest.approx((values - fills).sum(), abs=1e-4)
    assert not compilations and not kernel_calls


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_a_fill_of_zero_keeps_its_sign(wrap):
    def both(x):
        return [sp.resize(x, (4, 5), roi=(2, 2, 3, 3), extrapolation_value=z, **CROP) for z in (0.0, -0.0)]

    positive, negative = wrap(both)(jnp.asarray(IMAGE))
    assert not np.signbit(positive).any() and np.signbit(negative).all()


def aligned(array):
    """A copy at an address from which XLA reads in place."""
    block = np.empty(array.nbytes + 64, np.uint8)
    copy = block[-block.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_numpy_arguments_may_change_once_the_call_has_returned():
    def pulled_back(spoil):
        positions = aligned(5 * OFFSET)
        result, pullback = jax.vjp(lambda x: sp.sample(x, positions), jnp.asarray(IMAGE))
        positions *= spoil
        return result, pullback(jnp.ones_like(result))

    assert_close(pulled_back(0), pulled_back(1), 0)


@pytest.mark.parametrize("counts", [[2, 1], [-1, 3]])
def test_traced_counts_that_cannot_be_right_spoil_every_box(counts):
    pool = jax.jit(lambda counts: sp.roi_align(IMAGE, BOXES[:, 1:], 2, boxes_num=counts))
    assert np.isnan(pool(jnp.array(counts))).all()
