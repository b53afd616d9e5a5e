"""torchvision's RAFT, patched against unpatched: its correlation block, and the whole model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from subpixel.bench import runtimes
from subpixel.bench.race import Contestant, Pace, race
from subpixel.bench.results import FORWARD, NCHW, OURS, Row

RAFT = "raft"
MAPS = (55, 128), (90, 160), (135, 240)  # an eighth of Sintel, 720p and 1080p
CHANNELS, LOOK_UPS = 256, 12

Size = tuple[int, int]
Call = Callable[[], Sequence[Tensor]]


def measure(pace: Pace, maps: Sequence[Size] = MAPS, model_maps: Sequence[Size] = MAPS[:2]) -> Iterator[Row]:
    """Yield a row for the block at each of ``maps``, and for the model at eight times each ``model_maps``.

    A row's ``memory`` is each contestant's peak of tensors. At 135×240 the unpatched block needs over 8 GB.
    """
    try:
        from torchvision.models.optical_flow import raft
    except ImportError:
        yield Row(RAFT, "torchvision's RAFT", FORWARD, left_out={"unpatched": "needs torchvision"})
        return
    torch.manual_seed(0)
    for height, width in maps:
        features = torch.randn(2, 1, CHANNELS, height, width)
        call = partial(_look_up, raft.CorrBlock, features, _positions(height, width))
        yield _race(f"CorrBlock, {LOOK_UPS} look-ups, {CHANNELS}×{height}×{width}", call, pace)
    for height, width in model_maps:
        images = torch.rand(2, 1, 3, 8 * height, 8 * width) * 2 - 1
        call = partial(_estimate, raft.raft_large().eval(), images)
        yield _race(f"raft_large, {LOOK_UPS} updates, {8 * height}×{8 * width}", call, pace)


def _positions(height: int, width: int) -> Tensor:
    """Return each pixel's (x, y), moved by a smooth flow of a few pixels."""
    grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    return grid + torch.nn.functional.interpolate(
        4 * torch.randn(1, 2, 4, 6), (height, width), mode="bicubic"
    )


@torch.no_grad()
def _look_up(block_class: type, features: Tensor, positions: Tensor) -> list[Tensor]:
    block = block_class()
    block.build_pyramid(*features)
    for step in range(1, LOOK_UPS):
        block.index_pyramid(positions + step / 7)
    return [block.index_pyramid(positions)]


@torch.no_grad()
def _estimate(model: torch.nn.Module, images: Tensor) -> list[Tensor]:
    flow = model(*images, num_flow_updates=LOOK_UPS)[-1]
    model.get_submodule("corr_block").corr_pyramid = []  # type: ignore[assignment]
    return [flow]


def _race(name: str, call: Call, pace: Pace) -> Row:
    row = Row(RAFT, name, FORWARD)
    contestants = [
        Contestant("unpatched", NCHW, call),
        Contestant(OURS, NCHW, call, context=runtimes.patched),
    ]
    race(row, contestants, pace, torch.device("cpu"))
    for entry in contestants:
        with entry.context():
            row.memory[entry.name] = {NCHW: _peak(call)}
    return row


def _peak(call: Call) -> int:
    """Return the most bytes that the call's tensors hold at once. Our kernels' scratch is not among them."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
