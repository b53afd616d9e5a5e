"""Export as RoiAlign by the TorchScript exporter, from opset 11 on."""

from typing import Any

import torch
from torch import Tensor

from subpixel.ops.roi_align.record import RoIAlign


def forward(input: Tensor, boxes: Tensor, jet: None, selector: Tensor | None, options: RoIAlign) -> Tensor:
    if input.ndim == 5:
        raise NotImplementedError("subpixel does not export roi_align3d with dynamo=False: pass dynamo=True")
    sizes = (*options.output_size, options.spatial_scale, options.sampling_ratio)
    if options.mode != "avg" or options.position_sensitive or any(isinstance(size, Tensor) for size in sizes):
        raise NotImplementedError(
            "subpixel exports roi_align with dynamo=False only for mode='avg' and fixed sizes, without "
            "position_sensitive: pass dynamo=True"
        )
    pooled = _Node.apply(input, boxes[:, 1:].to(input.dtype), boxes[:, 0].clamp(min=0).long(), options)
    return pooled.masked_fill(boxes[:, 0, None, None, None] < 0, 0)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, corners: Tensor, images: Tensor, options: RoIAlign) -> Tensor:
        boxes = torch.cat([images[:, None].float(), corners.float()], 1)
        return torch.ops.subpixel.roi_align(input, boxes, None, None, *options, "auto")

    @staticmethod
    def symbolic(graph: Any, input: Any, corners: Any, images: Any, options: Any) -> Any:
        (rows, columns), scale, ratio, aligned, *_ = options
        attributes = {"output_height_i": rows, "output_width_i": columns, "sampling_ratio_i": ratio}
        if graph.opset >= 16:
            attributes["coordinate_transformation_mode_s"] = "half_pixel" if aligned else "output_half_pixel"
        elif aligned:  # as torchvision and mmcv do; these opsets widen a box of under a pixel to one
            shift = graph.op("Constant", value_t=torch.tensor(0.5 / scale, dtype=corners.type().dtype()))
            corners = graph.op("Sub", corners, shift)
        return graph.op("RoiAlign", input, corners, images, spatial_scale_f=scale, **attributes)
