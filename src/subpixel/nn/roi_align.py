"""RoI Align on one feature map, and on a pyramid of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from subpixel.core.annotations import DataFormat
from subpixel.frameworks.torch import adapter, releases
from subpixel.nn import parts
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.roi_align import checks, roi_align, roi_align3d

# The options that torchvision's layer lacks, with the values at which ours computes the same.
_PLAIN = {"mode": "avg", "position_sensitive": False, "box_grad": False, "data_format": "NCHW"}


class _RoIAlign(nn.Module):
    _rank: int

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        mode: checks.Mode = "avg",
        position_sensitive: bool = False,
        box_grad: bool = False,
        data_format: DataFormat = check.UNSTATED,
    ) -> None:
        super().__init__()
        self.output_size = check.per_axis("output_size", output_size, self._rank)
        self.spatial_scale = check.real("spatial_scale", spatial_scale)
        self.sampling_ratio = check.integer("sampling_ratio", sampling_ratio)
        self.aligned = check.flag("aligned", aligned)
        self.mode = check.choice("mode", mode, checks.MODES)
        self.position_sensitive = check.flag("position_sensitive", position_sensitive)
        self.box_grad = check.flag("box_grad", box_grad)
        self.data_format = parts.data_format(data_format)

    def forward(
        self, input: Tensor, rois: Tensor | Sequence[Tensor], boxes_num: Tensor | Sequence[int] | None = None
    ) -> Tensor:
        pool = roi_align if self._rank == 2 else roi_align3d
        return pool(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned,
            mode=self.mode, position_sensitive=self.position_sensitive, boxes_num=boxes_num,
            box_grad=self.box_grad, data_format=self.data_format,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return parts.describe(self, "output_size", "spatial_scale", "sampling_ratio", "aligned", **_PLAIN)


class RoIAlign(_RoIAlign):
    """:func:`subpixel.roi_align` with fixed options: torchvision's ``RoIAlign``.

    Args:
        output_size: the number of bins on each axis, or one number for all.
        spatial_scale: feature-map pixels per box unit.
        sampling_ratio, aligned, mode, position_sensitive, box_grad, data_format: as for the function.
    """

    _rank = 2

    def __prepare_scriptable__(self) -> nn.Module:
        from torchvision.ops import RoIAlign as Original

        arguments = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        return parts.for_torchscript(self, lambda: Original(*arguments), **_PLAIN)


class RoIAlign3d(_RoIAlign):
    """:func:`subpixel.roi_align3d` with fixed options, which are those of :class:`RoIAlign`."""

    _rank = 3


class MultiScaleRoIAlign(nn.Module):
    """Pool each box from the pyramid level that suits its size: torchvision's ``MultiScaleRoIAlign``.

    1. The maps named in ``featmap_names`` are taken in the dict's order, each half the one before.
    2. A map's scale is the power of two nearest to its height over the tallest image's. The scales
       are found at the first call and kept in ``scales``.
    3. A box belongs to the map of scale 2^−k, or the nearest there is, where
       ``k = floor(canonical_level + log2(sqrt(area) / canonical_scale))``.

    Args:
        featmap_names: the keys of the maps to pool from.
        output_size, sampling_ratio, aligned, box_grad, data_format: as for :func:`subpixel.roi_align`.
        canonical_scale, canonical_level: the side of a square box, and the k that it gets in step 3.
    """

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: IntOrPair,
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
        aligned: bool = False,
        box_grad: bool = False,
        data_format: DataFormat = "NCHW",
    ) -> None:
        super().__init__()
        self.featmap_names = [featmap_names] if isinstance(featmap_names, str) else list(featmap_names)
        self.output_size = check.pair("output_size", output_size)
        self.sampling_ratio = check.integer("sampling_ratio", sampling_ratio)
        self.canonical_scale = check.real("canonical_scale", canonical_scale)
        if self.canonical_scale <= 0:
            raise ValueError(f"canonical_scale must be positive, got {canonical_scale}")
        self.canonical_level = check.real("canonical_level", canonical_level)
        self.aligned = check.flag("aligned", aligned)
        self.box_grad = check.flag("box_grad", box_grad)
        self.data_format = parts.data_format(data_format)
        self._octaves: tuple[int, ...] | None = None  # −log2 of each map's scale

    @property
    def scales(self) -> list[float] | None:
        return None if self._octaves is None else [2.0**-k for k in self._octaves]

    def forward(
        self, x: Mapping[str, Tensor], boxes: Sequence[Tensor], image_shapes: Sequence[Sequence[int]]
    ) -> Tensor:
        """Pool ``boxes``, an (L, 4) tensor for each image, in pixels of images of these (h, w)."""
        maps = _named(x, self.featmap_names, self.data_format)
        octaves = _octaves_of(maps, image_shapes, self._octaves, self.data_format.index("H"))
        if isinstance(octaves, tuple) and not releases.is_exporting():  # nor being traced by torch.fx
            self._octaves = octaves
        names = "output_size", "sampling_ratio", "aligned", "box_grad", "data_format"
        options = {name: getattr(self, name) for name in names}
        return _pooled(maps, boxes, octaves, self.canonical_scale, self.canonical_level, options)

    def __prepare_scriptable__(self) -> nn.Module:
        from torchvision.ops import MultiScaleRoIAlign as Original

        arguments = self.featmap_names, self.output_size, self.sampling_ratio
        canonical = {name: int(getattr(self, name)) for name in ("canonical_scale", "canonical_level")}
        plain = {"aligned": False, "box_grad": False, "data_format": "NCHW", **canonical}
        return parts.for_torchscript(self, lambda: Original(*arguments, **canonical), **plain)

    def extra_repr(self) -> str:
        always = ("featmap_names", "output_size", "sampling_ratio")
        return parts.describe(self, *always, aligned=False, box_grad=False, data_format="NCHW")


# These three branch on their arguments, so each is one node to torch.fx.


@torch.fx.wrap
def _named(x: Mapping[str, Tensor], names: Sequence[str], data_format: str) -> list[Tensor]:
    maps = [feature for name, feature in x.items() if name in names]
    if not maps:
        raise ValueError(f"x has the keys {list(x)}, expected some of featmap_names {names}")
    for feature in maps:
        check.rank("each map of x", feature, 4, ", ".join(data_format))
    return maps


@torch.fx.wrap
def _octaves_of(
    maps: list[Tensor], image_shapes: Sequence[Sequence[int]], known: tuple[int, ...] | None, axis: int
) -> tuple[int, ...]:
    if known is None:
        if len(image_shapes) == 0:
            raise ValueError("image_shapes must have the (height, width) of each image, got none")
        tallest = max([check.integer("image_shapes", shape[0], 1) for shape in image_shapes])
        return tuple([_octave(feature.shape[axis], tallest) for feature in maps])
    if len(known) != len(maps):
        raise ValueError(f"x has {len(maps)} of the named maps, but had {len(known)} at first")
    return known


@torch.fx.wrap
def _pooled(
    maps: list[Tensor],
    boxes: Sequence[Tensor],
    octaves: tuple[int, ...],
    canonical_scale: float,
    canonical_level: float,
    options: dict[str, Any],
) -> Tensor:
    def pool(level: int, rows: Tensor) -> Tensor:
        return roi_align(maps[level], rows, spatial_scale=2.0 ** -octaves[level], **options)

    rows = _numbered(boxes, maps[0])
    if len(maps) == 1:
        return pool(0, rows)

    # Each box's map. A negative area gives NaN, which is no map; a NaN box goes to the first.
    fixed = rows.detach()
    area = (fixed[:, 3] - fixed[:, 1]) * (fixed[:, 4] - fixed[:, 2])
    octave = torch.floor(canonical_level + torch.log2(area.sqrt() / canonical_scale) + 1e-6)
    levels = torch.where(area.isnan(), 0.0, octave.clamp(octaves[0], octaves[-1]) - octaves[0])
    if adapter.values(levels) is None:
        # Shapes that do not depend on the boxes: a negative image index skips a box.
        result = None
        for level in range(len(maps)):
            index = torch.where(levels == level, rows[:, 0], -1.0)
            pooled = pool(level, torch.cat([index[:, None], rows[:, 1:]], 1))
            result = pooled if result is None else result + pooled.to(result.dtype)
        return result  # type: ignore[return-value]

    chosen = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
    pieces = [pool(level, rows[own]) for level, own in enumerate(chosen)]
    result = pieces[0].new_zeros(len(rows), *pieces[0].shape[1:])
    for own, piece in zip(chosen, pieces, strict=True):
        result[own] = piece.to(result.dtype)
    return result


def _octave(height: int, image_height: int) -> int:
    """Find ``round(log2(image_height / height))`` by comparisons, so that symbolic sizes give an int."""
    for octave in range(-8, 32):
        if image_height < height * 2 ** (octave + 0.5):
            return octave
    raise ValueError(f"the maps of x must be at least one pixel high, got {height}")


def _numbered(boxes: Sequence[Tensor], feature: Tensor) -> Tensor:
    """Join the boxes of all images into (K, 5), in at least float32."""
    if not isinstance(boxes, (list, tuple)) or not 0 < len(boxes) <= feature.shape[0]:
        raise ValueError(f"boxes must be a list with a tensor for each of the {feature.shape[0]} images")
    rows = []
    for image, corners in enumerate(boxes):
        if corners.ndim != 2 or corners.shape[1] != 4:
            raise ValueError(f"boxes[{image}] has shape {tuple(corners.shape)}, expected (L, 4)")
        corners = corners.to(torch.promote_types(corners.dtype, torch.float32))
        rows.append(torch.cat([torch.full_like(corners[:, :1], image), corners], 1))
    return torch.cat(rows)
