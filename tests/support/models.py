"""One module that calls every operator, so that one compilation or export covers them all."""

import torch

import subpixel as sp
from subpixel.core.record import OPERATORS
from support.cases import make

KERNELS = {f"cpu.{operator}.{direction}" for operator in OPERATORS for direction in ("forward", "backward")}


class EveryOperator(torch.nn.Module):
    def forward(self, image, offset, mask, weight, bias, boxes, value, locations, attention, shapes):
        last = [array.permute(0, 2, 3, 1) for array in (image, offset, mask)]
        volume, points = image[:, :, None], 2 + last[1][..., :2]
        moves = torch.cat([offset[:, :9], offset], 1)[:, :, None]
        corners = torch.cat([boxes[:, :3], 0.1 * boxes[:, 1:2], boxes[:, 3:], 1 + boxes[:, 3:4].abs()], 1)
        return (
            sp.deform_conv2d(image, offset, weight, bias, padding=1, mask=mask),
            sp.deform_conv2d(*last[:2], weight, padding=(1, 1), convention="mxnet", data_format="NHWC"),
            sp.deform_aggregate(*last, 3, padding=1, offset_scale=2.0),
            sp.roi_align(image, boxes, (2, 3), 0.5, aligned=True, box_grad=True),
            sp.roi_align(image, [boxes[:, 1:]], 2, 0.5, 2, mode="max"),
            sp.interpolate(image, scale_factor=2.0, mode="bilinear"),
            sp.interpolate(image, size=(image.shape[2] + 3, 2 * image.shape[3] - 1)),
            sp.resize(last[0], (4, 9), mode="cubic", antialias=True, data_format="NHWC"),
            sp.conv_transpose2d(image, weight, bias, stride=2, padding="same_upper"),
            sp.conv_transpose2d(
                image, weight, None, 2, 1, output_size=(2 * image.shape[2], 2 * image.shape[3])
            ),
            sp.deform_attention(value, shapes, locations, attention),
            sp.deform_conv1d(image[:, :, 0], offset[:, :3, 0], weight[:, :, 0], padding="same"),
            sp.deform_conv3d(volume, moves, weight[:, :, None], bias, padding=(0, 1, 1)),
            sp.roi_align3d(volume, corners, 2, 0.5, 1),
            sp.sample(image, points, mode="spline3", border="mirror"),
            sp.splat(image, points, (image.shape[2] + 1, 4)),
            sp.warp(last[0], last[1][..., :2], border="clamp", data_format="NHWC"),
            sp.warp(image, matrix=weight[0, 0, :2], size=(3, image.shape[3]), fill=1.0),
            sp.correlate(image, image.flip(1), 2 + offset[:, :2], radius=(1, (1, 0)), groups=2),
            sp.forward_warp(image, offset[:, :2], 1 + mask[:, :1].abs(), reduce="mean"),
            sp.grid_sample(image, points / 4, align_corners=True),
        )


def arguments(batch=2, size=(5, 6), count=7, requires_grad=False):
    """float64 arguments for :class:`EveryOperator`, with ``count`` boxes and queries."""
    attention = make("deform_attention", batch=batch, size=size, queries=count, heads=3)
    arrays = [
        *make("deform_conv2d", batch=batch, size=size, kernel=3, outputs=4).arrays.values(),
        make("roi_align", batch=batch, size=size, boxes=count, box_grad=True).arrays["boxes"],
        *attention.arrays.values(),
    ]
    floats = [torch.tensor(array, requires_grad=requires_grad) for array in arrays]
    return *floats, torch.tensor(attention.options["spatial_shapes"])


def train(model, arrays):
    """The model's results, and the gradients of a loss of them."""
    outputs = model(*arrays)
    loss = sum(output.sin().sum() for output in outputs)
    return outputs, torch.autograd.grad(loss, [array for array in arrays if array.requires_grad])


def train_reference(arrays):
    with sp.backend("reference"):
        return train(EveryOperator(), arrays)


class Checked(torch.nn.Module):
    """Only strict export takes its ``assert``, which pytest would rewrite in a test file."""

    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def forward(self, image, boxes):
        assert boxes.isfinite().all()
        return self.pool(image, boxes, 2, 1.0, 2)
