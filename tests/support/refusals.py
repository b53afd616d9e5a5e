"""Bad calls of torchvision's operators. The table of those that crash it starts each key with the culprit."""

import math

import torch

IMAGE, BOXES = torch.ones(2, 4, 6, 6), torch.tensor([[0.0, 1, 1, 4, 4]])
OFFSET, WEIGHT = torch.ones(2, 18, 4, 4), torch.ones(2, 4, 3, 3)


def _call(name, *arguments, **options):
    def call():
        import torchvision

        return getattr(torchvision.ops, name)(*arguments, **options)

    return call


def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("the call was accepted")


REFUSED = {
    "four columns": _call("roi_align", IMAGE, BOXES[:, 1:] + 7, 2),
    "one row": _call("roi_align", IMAGE, BOXES[0], 2),
    "five columns in a list": _call("ps_roi_align", IMAGE, [BOXES], 2),
    "boxes in NumPy": _call("roi_align", IMAGE, BOXES.numpy(), 2),
    "integer image": _call("roi_align", IMAGE.long(), BOXES, 2),
    "fractional size": _call("roi_align", IMAGE, BOXES, 2.5),
    "channels for no bins": _call("ps_roi_align", IMAGE, BOXES, 3),
    "no batch": _call("deform_conv2d", IMAGE[0], OFFSET, WEIGHT),
    "no padding": _call("deform_conv2d", IMAGE, torch.ones(2, 18, 6, 6), WEIGHT),
    "channels last": _call("deform_conv2d", IMAGE.movedim(1, 3), OFFSET.movedim(1, 3), WEIGHT),
    "no offset": _call("deform_conv2d", IMAGE, None, WEIGHT),
    "empty weight": _call("deform_conv2d", IMAGE, OFFSET, WEIGHT[:, :0]),
    "three strides": _call("deform_conv2d", IMAGE, OFFSET, WEIGHT, stride=(1, 1, 1)),
    "boxes with scores": _call("nms", BOXES, BOXES[:, 0], 0.5),
}
CRASHING = {
    "boxes beyond the batch": _call("roi_align", IMAGE, BOXES + 1e8, 2),
    "boxes beyond the batch, and a second fault": _call("roi_align", IMAGE, BOXES + 1e8, 1, 1.0, 4097),
    "boxes for more images": _call("ps_roi_align", IMAGE, [BOXES[:, 1:]] * 3, 2),
    "boxes without values": _call("roi_align", IMAGE, torch.ones(1, 5, 0), 2),
    "input without pixels": _call("roi_align", IMAGE[:, :, :0], BOXES, 2),
    "spatial_scale of NaN": _call("roi_align", IMAGE, BOXES, 2, math.nan, 2),
    "output_size of 0": _call("ps_roi_align", IMAGE, BOXES, (0, 2)),
    "stride of 0": _call("deform_conv2d", IMAGE, OFFSET, WEIGHT, stride=0),
    "input without channels": _call("deform_conv2d", IMAGE[:, :0], OFFSET, WEIGHT),
}
