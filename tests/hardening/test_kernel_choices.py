"""The CPU kernels that the planners choose only for some shapes, each made to take random ones."""

import pytest
import torch
from support import kernel_choices
from support.planning import planning

import subpixel as sp
from subpixel.cpu import isa


@pytest.fixture(params=["run", *isa.KNOWN])
def launch(request):
    """Runs a call on this processor, or only plans it for one of the instruction sets."""
    if request.param == "run":
        yield request.getfixturevalue("worker")
        return
    with planning(request.param, 1):
        yield lambda function, *arguments: function(*arguments, checks=False)


SEEDS = pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)


@SEEDS
@pytest.mark.parametrize(
    ("strategy", "kernels"),
    [
        ("planes", {"planes:convolve", "planes:correlate"}),
        ("depthwise", {"depthwise:convolve", "depthwise:correlate"}),
        ("forward columns", {"columns:spread"}),
        ("backward columns", {"unpacked:multiply", "columns:correlate"}),
        ("rows", {"rows:spread", "rows:gather", "rows:correlate"}),
        ("windows", {"kernels:forward", "kernels:backward"}),
    ],
)
def test_each_strategy_of_a_transposed_convolution(strategy, kernels, seeds, launch):
    launched = [launch(kernel_choices.transposed_convolution, strategy, seed) for seed in seeds]
    assert sum(kernels <= names for names in launched) > 0.8 * len(seeds)


@SEEDS
def test_depthwise_upsampling(seeds, launch):
    launched = set().union(*[launch(kernel_choices.depthwise_upsampling, seed) for seed in seeds])
    assert {"planes:convolve", "depthwise:convolve"} <= launched


@SEEDS
def test_the_gradient_of_nearest_shrinking_is_placed_among_zeros(seeds, launch):
    assert all("pick:place" in launch(kernel_choices.nearest_shrinking, seed) for seed in seeds)


@SEEDS
def test_a_deformable_convolution_that_leaves_its_weights_in_place(seeds, launch):
    launched = [launch(kernel_choices.small_map, seed) for seed in seeds]
    assert sum("unpacked:multiply" in names for names in launched) > 0.6 * len(seeds)


QUICK = [("uint8", 1), ("uint8", 3), ("uint8", 4), ("float32", 1), ("float32", 2), ("float32", 3)]


@pytest.mark.parametrize(
    ("dtype", "channels"),
    [
        pytest.param(dtype, channels, marks=[pytest.mark.slow] * ((dtype, channels) not in QUICK))
        for dtype in ("uint8", "uint16", "int16", "float16", "bfloat16", "float32")
        for channels in (1, 2, 3, 4)
    ],
)
def test_pictures(dtype, channels, launch):
    launched = [launch(kernel_choices.picture, dtype, channels, seed) for seed in range(64)]
    assert sum("pictures:resize" in names for names in launched) > 30
    assert any("halving:halve" in names for names in launched) == (dtype in ("uint8", "float32"))


@SEEDS
def test_wide_pictures_of_bytes(seeds, launch):
    assert all("pictures:resize" in launch(kernel_choices.wide_picture, seed) for seed in seeds)


@SEEDS
def test_nearest_doubling_of_each_size_of_pixel(seeds, launch):
    assert all("pick:pick" in launch(kernel_choices.doubled_picture, seed) for seed in seeds)


@SEEDS
def test_small_maps(seeds, launch):
    for seed in range(3 * seeds.start, 3 * seeds.stop):
        assert launch(kernel_choices.small_maps, seed) == {"maps:gather", "maps:backward"}


@SEEDS
def test_warped_pictures(seeds, launch):
    launched = [
        launch(kernel_choices.warped_picture, seed) for seed in range(3 * seeds.start, 3 * seeds.stop)
    ]
    for name in ("pictures:blend", "pictures:pick"):
        assert sum(name in names for names in launched) > 0.8 * len(seeds)


@pytest.mark.parametrize(("reach", "kernel"), [(0.98, "kernels:gather"), (1.2, "maps:gather")])
def test_scattered_samples_of_a_large_map_take_squares_if_many_lie_outside(reach, kernel):
    image, grid = torch.randn(2, 3, 70, 90), reach * (2 * torch.rand(2, 220, 210, 2) - 1)
    with kernel_choices.launches() as names:
        result = sp.grid_sample(image, grid, align_corners=True)
    assert kernel in names
    expected = torch.nn.functional.grid_sample(image, grid, align_corners=True)
    torch.testing.assert_close(result, expected)
