"""A repeated call skips its checks, and must still notice all that could change its result."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.peers import require
from torch.utils._python_dispatch import TorchDispatchMode

import subpixel as sp
from subpixel.core import cache
from subpixel.core.call import Call
from subpixel.frameworks import adapters, shortcut
from subpixel.frameworks.torch import keys
from subpixel.ops.conv_transpose import host


@pytest.fixture
def checked(monkeypatch):
    """An entry for each call whose arguments were checked."""
    seen, of = [], adapters.of
    cache.clear()
    shortcut._seen.clear()
    monkeypatch.setattr(adapters, "of", lambda *arguments: seen.append(1) or of(*arguments))
    return seen


def repeated(call):
    return [call() for _ in range(4)][-1]


@pytest.mark.parametrize("kind", [torch.asarray, np.asarray], ids=["torch", "numpy"])
def test_a_repeated_call_is_not_checked_and_sees_every_edit(kind, checked):
    x, offset, weight = torch.randn(1, 96, 5, 5), torch.zeros(1, 18, 5, 5), torch.randn(96, 96, 3, 3)
    repeated(lambda: sp.deform_conv2d(*map(kind, (x, offset, weight)), padding=1))
    checked.clear()
    for edit in (lambda: weight.data.mul_(2), lambda: weight.numpy()[3].fill(1), x.neg_):
        edit()
        result = sp.deform_conv2d(*map(kind, (x, offset, weight)), padding=1)
        torch.testing.assert_close(
            torch.asarray(result), F.conv2d(x, weight, padding=1), rtol=1e-4, atol=1e-3
        )
    assert not checked


@pytest.mark.parametrize("stride", [2.0, True, (2, 2.0)])
def test_an_equal_argument_of_another_type_is_still_refused(stride):
    x, weight = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 2, 2)
    for good in (1, 2, (2, 2)):
        repeated(lambda good=good: sp.conv_transpose2d(x, weight, stride=good))
    with pytest.raises(TypeError, match="stride"):
        sp.conv_transpose2d(x, weight, stride=stride)


def test_a_stated_data_format_does_not_excuse_a_later_call_without_one():
    photo = np.zeros((40, 40, 3), np.float32)
    repeated(lambda: sp.resize(photo, (20, 20), data_format="NCHW"))
    repeated(lambda: sp.resize(photo.T, (20, 20)))
    with pytest.raises(ValueError, match="channels-last"):
        sp.resize(photo, (20, 20))


def test_sizes_in_an_array_are_read_every_time():
    image, sizes = np.zeros((1, 1, 8, 8), np.float32), np.array([4, 4])
    repeated(lambda: sp.resize(image, sizes))
    sizes[0] = 6
    assert sp.resize(image, sizes).shape == (1, 1, 6, 4)


@pytest.mark.parametrize("kind", [torch.asarray, np.asarray], ids=["torch", "numpy"])
@pytest.mark.parametrize("again", [lambda x: x, lambda x: x[:]], ids=["itself", "view"])
def test_an_array_that_was_given_twice_does_not_stand_for_both(kind, again):
    x, other = torch.randn(2, 2, 2, 2), torch.randn(2, 2, 2, 2)
    repeated(lambda: sp.conv_transpose2d(both := kind(x), again(both)))
    found = sp.conv_transpose2d(kind(x), kind(other))
    torch.testing.assert_close(torch.asarray(found), F.conv_transpose2d(x, other))


DISGUISES = {
    "negated": lambda x: torch._neg_view(-x),
    "transposed": lambda x: x.mT.contiguous().mT,
    "float64": torch.Tensor.double,
    "parameter": torch.nn.Parameter,
    "sliced": lambda x: torch.cat([x, x], -1)[..., 4:],
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_tensor_of_a_familiar_shape_is_read_as_it_is(disguise):
    image, grid, grad = torch.randn(1, 2, 4, 4), torch.rand(1, 4, 4, 2), torch.randn(1, 2, 4, 4)

    def step(function, change):
        leaf = change(image.clone()).requires_grad_()
        result = function(leaf, grid.to(leaf.dtype), align_corners=False)
        return result, *torch.autograd.grad(result, leaf, change(grad))

    repeated(lambda: step(sp.grid_sample, torch.clone))
    torch.testing.assert_close(*[step(each, DISGUISES[disguise]) for each in (sp.grid_sample, F.grid_sample)])


def test_a_saved_tensor_that_has_lost_its_memory_is_refused_after_repeated_steps():
    def step(frees):
        image, grid = torch.randn(1, 2, 4, 4), torch.rand(1, 4, 4, 2, requires_grad=True)
        loss = sp.grid_sample(image, grid, align_corners=False).sum()
        if frees:
            image.untyped_storage().resize_(0)
        loss.backward()

    repeated(lambda: step(frees=False))
    with pytest.raises(RuntimeError, match="input has no memory"):
        step(frees=True)


def test_the_modes_of_pytorch_are_noticed():
    x, weight = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 2, 2, requires_grad=True)
    with torch.no_grad():
        assert not repeated(lambda: sp.conv_transpose2d(x, weight)).requires_grad
    assert repeated(lambda: sp.conv_transpose2d(x, weight)).requires_grad
    with torch.autocast("cpu"):
        assert sp.conv_transpose2d(x, weight).dtype == torch.bfloat16
    with sp.backend("triton"), pytest.raises(RuntimeError, match="triton"):
        sp.conv_transpose2d(x.numpy(), weight.detach().numpy())


@pytest.fixture
def described(monkeypatch):
    """An entry for each call or pass whose tensors were described, which a guard would have spared it."""
    seen, describe = [], keys.describe
    monkeypatch.setattr(keys, "describe", lambda *given, **named: seen.append(1) or describe(*given, **named))
    return seen


def trained(function, image, grid, grad):
    leaves = image.detach().requires_grad_(), grid.detach().requires_grad_()
    result = function(*leaves, align_corners=False)
    return result, *torch.autograd.grad(result, leaves, grad)


@pytest.mark.parametrize("variants", [1, 3, 7])
def test_calls_that_take_turns_each_find_their_own_program(variants, described, planned):
    for turn, width in itertools.product(range(5), range(2, 2 + variants)):
        if (turn, width) == (4, 2):
            described.clear()
            planned.clear()
        point = torch.randn(1, 2, 5, 6), torch.rand(1, 3, width, 2), torch.randn(1, 2, 3, width)
        torch.testing.assert_close(trained(sp.grid_sample, *point), trained(F.grid_sample, *point))
    assert not planned
    assert len(described) == max(variants - shortcut._MOST_GUARDS, 0)


@pytest.mark.parametrize("batch", [(), (1,), (2,)], ids=str)
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_a_repeated_call_in_the_users_layout_makes_no_views(data_format, batch, monkeypatch):
    def as_given(image):
        return image.movedim(-3, -1).contiguous() if data_format == "NHWC" else image

    def check():
        x, weight = torch.randn(*batch, 3, 4, 5), torch.randn(3, 2, 2, 2)
        result = sp.conv_transpose2d(as_given(x), weight, stride=2, data_format=data_format)
        torch.testing.assert_close(result, as_given(F.conv_transpose2d(x, weight, stride=2)))
        assert result._base is None
        return result.stride()

    with sp.backend("cpu"):
        strides = check()
        repeated(check)
        monkeypatch.delattr(Call, "to_user")
        assert check() == strides


def test_a_guard_tells_keywords_apart_and_sees_an_edited_list():
    x, weight, stride = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3), [2, 2]
    repeated(lambda: sp.conv_transpose2d(x, weight, stride=stride))
    for options in {"dilation": stride}, {"stride": stride}:
        torch.testing.assert_close(
            *[f(x, weight, **options) for f in (sp.conv_transpose2d, F.conv_transpose2d)]
        )
        stride[0] = 3


def test_a_repeated_backward_pass_tells_its_gradient_from_an_operand():
    image, grid = torch.randn(1, 2, 4, 4), torch.rand(1, 4, 4, 2)
    repeated(lambda: trained(sp.grid_sample, image, grid, image))
    point = image, grid, torch.randn(1, 2, 4, 4)
    torch.testing.assert_close(trained(sp.grid_sample, *point), trained(F.grid_sample, *point))


@contextlib.contextmanager
def _dispatched():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **kwargs or {})

    with Mode():
        yield (names := [])


@contextlib.contextmanager
def _profiled():
    with torch.autograd.profiler.profile() as profile:
        yield (names := [])
    names += [event.name for event in profile.function_events]


@pytest.mark.parametrize("watching", [_dispatched, _profiled])
def test_a_mode_or_a_profiler_sees_both_passes_of_a_repeated_step(watching):
    image, grid = torch.randn(1, 2, 4, 4, requires_grad=True), torch.rand(1, 4, 4, 2)
    results = [sp.grid_sample(image, grid, align_corners=False) for _ in range(5)]
    for result in results[:4]:
        result.backward(torch.ones_like(result))
    with watching() as names:
        results[4].backward(torch.ones_like(result))
        sp.grid_sample(image, grid, align_corners=False)
    ours = {name.replace("::", ".").split(".")[1] for name in names if name.startswith("subpixel")}
    assert ours == {"grid_sample", "grid_sample_backward"}


def test_transforms_and_traces_see_a_repeated_call():
    image, other, grid = torch.randn(1, 2, 4, 4), torch.randn(1, 2, 4, 4), torch.rand(1, 4, 4, 2)

    def sampled(image):
        return sp.grid_sample(image, grid, align_corners=False)

    def tangent(image, direction):
        with torch.autograd.forward_ad.dual_level():
            result = sampled(torch.autograd.forward_ad.make_dual(image, direction))
            return torch.autograd.forward_ad.unpack_dual(result).tangent

    repeated(lambda: sampled(image))
    found = [
        torch.jit.trace(sampled, image, check_trace=False)(other),
        torch.vmap(sampled)(other[None])[0],
        torch.func.jvp(sampled, (image,), (other,))[1],
        torch.func.functionalize(sampled)(other),
        tangent(image, other),
    ]
    torch.testing.assert_close(found, [F.grid_sample(other, grid, align_corners=False)] * len(found))


def test_each_autocast_dtype_and_thread_count_has_its_own_repeats(planned):
    x, weight, threads = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 2, 2), torch.get_num_threads()
    for dtype in torch.bfloat16, torch.float16, torch.float32, torch.bfloat16:
        with torch.autocast("cpu", dtype) if dtype != torch.float32 else torch.inference_mode():
            assert {sp.conv_transpose2d(x, weight).dtype for _ in range(4)} == {dtype}
    try:
        for more, set_threads in enumerate([torch.set_num_threads, sp.set_num_threads], 1):
            repeated(lambda: sp.conv_transpose2d(x, weight))
            planned.clear()
            set_threads(threads + more)
            sp.conv_transpose2d(x, weight)
            assert planned
    finally:
        torch.set_num_threads(threads)
        sp.set_num_threads(None)


@pytest.mark.parametrize("kind", [torch.asarray, np.asarray], ids=["torch", "numpy"])
@pytest.mark.parametrize("shape", [(9,), (7, 9), (4, 5, 6)], ids=str)
def test_new_shifts_and_angles_are_not_checked_and_match_scipy(shape, kind, checked):
    scipy, rng = require("scipy.ndimage"), np.random.default_rng(0)
    choices = [
        {"order": 1, "cval": 2.0},
        {"order": 1, "cval": -0.5},
        {"mode": "mirror"},
        {"output": "float32"},
    ]

    def compare(name, numbers, **options):
        image = rng.standard_normal(shape)
        ours = getattr(sp.ndimage, name)(kind(image), numbers, **options)
        torch.testing.assert_close(
            torch.asarray(ours), torch.asarray(getattr(scipy, name)(image, numbers, **options))
        )

    for form in tuple, list, np.array:
        checked.clear()
        for options in choices:
            compare("shift", form(rng.uniform(-3, 3, len(shape)).tolist()), **options)
            for axes in itertools.pairwise(range(len(shape))):
                compare("rotate", rng.uniform(-180, 180), axes=axes, reshape=False, **options)
        assert bool(checked) == (form is tuple)
    compare("shift", [0.0, 1.5, 0.25][: len(shape)], order=1, cval=2.0)
    with pytest.raises(ValueError, match="shift must be"):
        sp.ndimage.shift(kind(np.zeros(shape)), [0.5] * (len(shape) + 1), order=1, cval=2.0)


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (sp.conv_transpose2d, F.conv_transpose2d, [(2, 3, 5, 16), (3, 4, 3, 3), (4,)]),
        (
            sp.grid_sample,
            lambda *both: F.grid_sample(*both, align_corners=False),
            [(2, 3, 5, 6), (2, 4, 4, 2)],
        ),
        (lambda x: sp.interpolate(x, 9), lambda x: F.interpolate(x, 9), [(2, 3, 3, 3)]),
    ],
    ids=["conv_transpose2d", "grid_sample", "interpolate"],
)
def test_repeated_training_checks_and_plans_nothing(ours, theirs, shapes, checked, planned):
    for step in range(6):
        if step == 4:
            checked.clear()
            planned.clear()
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        results = ours(*leaves), theirs(*leaves)
        grad = torch.randn_like(results[0])
        torch.testing.assert_close(
            *[(y, *torch.autograd.grad(y, leaves, grad)) for y in results], rtol=1e-4, atol=1e-4
        )
    assert not checked and not planned


@pytest.mark.parametrize(
    ("dtype", "form", "options"),
    [
        ("uint8", "HWC", {"mode": "cubic", "like": "pillow"}),
        ("uint8", "NHWC", {"mode": "linear", "like": "opencv"}),
        ("uint8", "CHW", {"mode": "linear", "like": "torch", "antialias": True}),
        ("float32", "NCHW", {"mode": "lanczos"}),
        ("float32", "NCHW", {"mode": "linear", "like": "torch"}),
        ("uint8", "HWC", {"mode": "nearest", "like": "pillow"}),
        ("int64", "NCHW", {"mode": "nearest", "like": "torch"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [torch.from_numpy, np.asarray], ids=["torch", "numpy"])
def test_crops_of_new_sizes_get_the_bits_of_their_own_plans(dtype, form, options, kind, checked):
    rng = np.random.default_rng(0)
    whole = rng.integers(0, 256, [{"N": 2, "C": 3}.get(axis, 100) for axis in form]).astype(dtype)
    crops = []
    for height, width in rng.integers(16, 100, (60, 2)):
        cuts = {"H": slice(-height, None), "W": slice(-width, None)}
        crops.append(kind(whole[tuple(cuts.get(axis, slice(None)) for axis in form)]))
    results = [sp.resize(crop, (32, 40), data_format=form, **options) for crop in crops]
    assert len(checked) < len(crops) / 2
    for crop, result in zip(crops, results, strict=True):
        cache.clear()
        planned = sp.resize(crop, (32, 40), data_format=form, **options)
        torch.testing.assert_close(
            torch.asarray(result), torch.asarray(planned), rtol=0, atol=0, check_stride=True
        )


def test_sizes_that_follow_from_a_scale_follow_each_shape():
    for side in (40, 41, 44, 50):
        image = torch.rand(1, 3, side, side)
        arguments = {"scale_factor": 0.5, "mode": "bilinear", "recompute_scale_factor": True}
        torch.testing.assert_close(sp.interpolate(image, **arguments), F.interpolate(image, **arguments))


def test_pytorch_runs_a_wide_channels_last_layer_on_a_large_map(kernel_calls):
    x, weight = torch.randn(1, 24, 24, 64).movedim(3, 1), torch.randn(64, 64, 2, 2)
    hosted = repeated(lambda: sp.conv_transpose2d(x, weight, stride=2))
    assert bool(kernel_calls) != host.has_quick_kernels()
    with sp.backend("cpu"):
        torch.testing.assert_close(hosted, sp.conv_transpose2d(x, weight, stride=2), rtol=1e-4, atol=1e-4)


def test_pytorch_trains_a_channels_last_layer_unless_our_kernels_are_forced(kernel_calls):
    x = torch.randn(2, 16, 64, 64).contiguous(memory_format=torch.channels_last).requires_grad_()
    weight, options = (
        torch.randn(16, 8, 3, 3, requires_grad=True),
        {"stride": 2, "padding": 1, "output_padding": 1},
    )
    if not host.has_quick_kernels():
        pytest.skip("needs AVX2")
    hosted = repeated(lambda: sp.conv_transpose2d(x, weight, **options))
    assert not kernel_calls
    with sp.backend("cpu"):
        ours = sp.conv_transpose2d(x, weight, **options)
    assert kernel_calls["cpu.conv_transpose2d.forward"] == 1
    grad = torch.randn_like(ours)
    torch.testing.assert_close(hosted, ours, check_stride=True)
    torch.testing.assert_close(
        *[torch.autograd.grad(y, (x, weight), grad) for y in (hosted, ours)], rtol=1e-4, atol=2e-3
    )


def filled(operator, image, fill):
    """A result that holds nothing but ``fill``."""
    if operator == "warp":
        return sp.warp(image, image[:, :2] + 100, fill=fill)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (2, 2, 3, 3)}
    return sp.resize(image, (4, 5), mode="linear", extrapolation_value=fill, **crop)


@pytest.mark.parametrize("operator", ["warp", "resize"])
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_each_new_nan_is_the_same_option(ones, operator):
    image, nans = ones((1, 2, 6, 7)), [float("nan") for _ in range(8)]
    for index, nan in enumerate(nans):
        if index == 4:
            before = len(cache._values)
        assert np.isnan(np.asarray(filled(operator, image, nan))).all()
    assert len(cache._values) == before


@pytest.mark.parametrize("operator", ["warp", "resize"])
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_fill_of_zero_keeps_its_sign(ones, operator):
    image = ones((1, 2, 6, 7))
    for fill in [0.0] * 4 + [-0.0] * 4 + [0.0]:
        assert (np.signbit(np.asarray(filled(operator, image, fill))) == np.signbit(fill)).all()


def test_autograd_notices_an_edit_after_a_repeated_call():
    image, grid = torch.rand(1, 2, 6, 7), torch.rand(1, 3, 3, 2, requires_grad=True)
    for _ in range(5):
        result = sp.sample(image, grid)
        image *= 2
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize("kind", [torch.asarray, np.asarray], ids=["torch", "numpy"])
def test_values_are_checked_in_every_call(kind, checked):
    image, boxes = kind(torch.ones(2, 3, 8, 8)), kind(torch.tensor([[1.0, 0, 0, 4, 4]]))
    value, levels, points = (
        kind(torch.ones(1, 6, 1, 2)),
        kind(torch.tensor([[2, 3]])),
        torch.rand(1, 1, 1, 1, 1, 2),
    )
    calls = {
        "image index 2": lambda: sp.roi_align(image, boxes, 2),
        "spatial_shapes": lambda: sp.deform_attention(value, levels, kind(points), kind(points[..., 0])),
    }
    for call in calls.values():
        repeated(call)
    checked.clear()
    boxes[0, 0], levels[0, 0] = 2, 3
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not checked


def test_levels_in_a_list_are_part_of_the_call(checked):
    value, points = torch.randn(1, 6, 1, 2), torch.rand(1, 5, 1, 1, 1, 2)
    for levels in [[2, 3]], [[3, 2]], [[2, 3]]:
        found = repeated(lambda levels=levels: sp.deform_attention(value, levels, points, points[..., 0] + 1))
        with sp.backend("reference"):
            torch.testing.assert_close(found, sp.deform_attention(value, levels, points, points[..., 0] + 1))


def test_a_tensor_of_symbolic_shape_needs_no_active_mode():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv())
    image, grid = map(mode.from_tensor, (torch.ones(2, 3, 5, 6), torch.ones(2, 7, 4, 2)))
    assert not isinstance(image.shape[2], int)
    assert sp.grid_sample(image, grid, align_corners=False).shape == (2, 3, 7, 4)
