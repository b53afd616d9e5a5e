"""Small models of real libraries, each a function from an image, and perhaps boxes, to one tensor."""

import torch
import torch.nn.functional as F
from support.peers import OWN_BACKBONE, require
from torch import nn

import subpixel as sp


class Model(nn.Module):
    is_patched = True  # or else built from our layers
    takes_any_size = True  # once traced
    takes_boxes = False
    oldest_opset = 11
    cannot = ()  # the programs that fail with the original


class Pooling(Model):
    """torchvision's feature pyramid, pooler and box head. Its own layers, or ours in their place."""

    takes_boxes = True
    cannot = ("fx", "export", "onnx")  # the pooler branches on its boxes

    def __init__(self, ours=False):
        super().__init__()
        ops, detection = require("torchvision.ops"), require("torchvision.models.detection.faster_rcnn")
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Tanh())
        self.second = nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Tanh())
        self.pool = (sp.nn if ours else ops).MultiScaleRoIAlign(
            ["a", "b"], 2, 2, canonical_scale=40, canonical_level=2
        )
        self.head = detection.TwoMLPHead(16, 5)

    def forward(self, image, boxes):
        first = self.first(image)
        return self.head(self.pool({"a": first, "b": self.second(first)}, [boxes[:, 1:]], [(64, 96)]))


class Decoder(Model):
    """Transposed convolution, upsampling to a size taken from a shape, and RoI Align."""

    takes_boxes = True
    __constants__ = ("ours",)

    def __init__(self, ours=False):
        super().__init__()
        layers = sp.nn if ours else nn
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, 4, 1), nn.BatchNorm2d(4))
        self.up, self.enlarge = (
            layers.ConvTranspose2d(4, 3, 3, 2, 1, 1),
            layers.Upsample(scale_factor=1.5, mode="bilinear"),
        )
        self.pool = (sp.nn if ours else require("torchvision.ops")).RoIAlign((2, 3), 1.0, 2)
        self.ours = ours

    def forward(self, image, boxes):
        enlarged, size = self.enlarge(self.up(self.down(image))), (image.shape[2], image.shape[3])
        enlarged = sp.interpolate(enlarged, size) if self.ours else F.interpolate(enlarged, size)
        boxes = boxes.float() + image.new_zeros(1)  # in float64 if the image is, and else in float32
        return self.pool((enlarged + image).to(boxes.dtype), boxes).to(image.dtype)


class Deformable(Model):
    cannot = ("fx", "onnx", "onnx_by_torchscript")

    def __init__(self, ours=False):
        super().__init__()
        self.stem, self.offsets = (
            nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4)),
            nn.Conv2d(4, 27, 3, 1, 1),
        )
        self.deform = (sp.nn if ours else require("torchvision.ops")).DeformConv2d(4, 2, 3, padding=1)

    def forward(self, image):
        x = self.stem(image).to(image.dtype)
        predicted = self.offsets(x)
        with torch.autocast("cpu", enabled=False):  # ours would follow it, as conv2d does
            return self.deform(x, predicted[:, :18].to(x.dtype), predicted[:, 18:].sigmoid().to(x.dtype))


class Detector(Model):
    """A detector of transformers."""

    takes_any_size = False
    oldest_opset = 16
    cannot = ("fx", "jit_script", "onnx")

    def __init__(self, name):
        super().__init__()
        library = require("transformers")
        small = {"d_model": 32, "num_queries": 4, "num_labels": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
        small |= {
            "encoder_attention_heads": 2,
            "decoder_attention_heads": 2,
            "decoder_layers": 2,
            "dropout": 0.0,
        }
        stages = {"embedding_size": 4, "hidden_sizes": [4, 8, 8], "depths": [1, 1, 1], "out_indices": [2, 3]}
        if name == "DFine":
            levels = {"encoder_in_channels": [8, 8], "decoder_in_channels": [32, 32], "feat_strides": [8, 16]}
            small |= {
                "encoder_hidden_dim": 32,
                "encode_proj_layers": [1],
                "decoder_n_points": [2, 3],
                **levels,
            }
            backbone = library.RTDetrResNetConfig(**stages)
        else:
            small, backbone = small | {"encoder_layers": 1, **OWN_BACKBONE}, library.ResNetConfig(**stages)
        config = getattr(library, f"{name}Config")(backbone_config=backbone, num_feature_levels=2, **small)
        self.model = getattr(library, f"{name}ForObjectDetection")(config)

    def forward(self, image):
        output = self.model(pixel_values=image)
        return torch.cat([output.logits, output.pred_boxes], -1)


class Attention(Model):
    """D-FINE's attention layer, which holds the function that it calls, on levels fresh from a BatchNorm."""

    oldest_opset = 16
    takes_any_size = False
    cannot = ("fx", "jit_script", "onnx")

    def __init__(self):
        super().__init__()
        modeling = require("transformers.models.d_fine.modeling_d_fine")
        config = modeling.DFineConfig(
            d_model=8, decoder_attention_heads=2, num_feature_levels=2, decoder_n_points=[2, 3]
        )
        self.levels = nn.ModuleList(
            nn.Sequential(nn.Conv2d(3, 8, 3, step), nn.BatchNorm2d(8)) for step in (16, 32)
        )
        self.attend = modeling.DFineMultiscaleDeformableAttention(config)

    def forward(self, image):
        levels = [level(image) for level in self.levels]
        value, shapes = (
            torch.cat([x.flatten(2).transpose(1, 2) for x in levels], 1),
            [x.shape[2:] for x in levels],
        )
        boxes = value[:, :3, None, :4].sigmoid()
        return self.attend(value[:, 3:6], None, boxes, value, torch.tensor(shapes), shapes)[0]


class Mmdet(Model):
    """mmdet's deformable residual block, DyHead block and RoI extractor."""

    takes_boxes = True
    takes_any_size = False
    cannot = ("autocast", "fx", "jit_trace", "jit_script", "export", "onnx", "onnx_by_torchscript")

    def __init__(self):
        super().__init__()
        require("mmdet")
        from mmdet.models.backbones.resnet import Bottleneck
        from mmdet.models.necks.dyhead import DyHeadBlock
        from mmdet.models.roi_heads import SingleRoIExtractor

        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 8), nn.BatchNorm2d(16))
        self.block = Bottleneck(16, 4, dcn={"type": "DCNv2", "deform_groups": 2})
        self.head = DyHeadBlock(16, 16)
        layer = {"type": "RoIAlign", "output_size": 2, "sampling_ratio": 0}
        self.pool = SingleRoIExtractor(layer, 16, [8, 16], finest_scale=20)

    def forward(self, image, boxes):
        fine = self.block(self.stem(image))
        return self.pool([level.to(boxes.dtype) for level in self.head([fine, F.avg_pool2d(fine, 2)])], boxes)
