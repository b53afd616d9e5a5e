"""What is replaced: one table a library. Importing this needs no framework.

The module of this package with the library's name has each replacement, ``abilities(module, name)`` and,
for the modules that are ``prepared``, ``prepare(module)``.
"""

from typing import NamedTuple


class Target(NamedTuple):
    module: str  # a regular expression, for what follows the library's name
    name: str  # of a function, a class's method or an ``autograd.Function``, if the module has it
    ours: str
    only_if_broken: bool = False


class Library(NamedTuple):
    prepared: str | None  # a regular expression, for the modules in which a missing extension is supplied
    targets: tuple[Target, ...]


_MODEL = r"models\.[\w.]+\.modeling_\w+"  # every model's file has its own copy

LIBRARIES = {
    "torchvision": Library(
        r"torchvision\.(?:extension|ops\.(?:boxes|deform_conv|roi_align|ps_roi_align))",
        (
            Target(r"ops\.deform_conv", "deform_conv2d", "deform_conv2d"),
            Target(r"ops\.roi_align", "roi_align", "roi_align"),
            Target(r"ops\.ps_roi_align", "ps_roi_align", "ps_roi_align"),
        ),
    ),
    "mmcv": Library(
        "mmcv",
        (
            Target(r"ops\.deform_conv", "DeformConv2dFunction", "deform_conv2d"),
            Target(r"ops\.modulated_deform_conv", "ModulatedDeformConv2dFunction", "modulated_deform_conv2d"),
            Target(r"ops\.roi_align", "RoIAlignFunction", "roi_align"),
            Target(r"ops\.multi_scale_deform_attn", "MultiScaleDeformableAttnFunction", "deform_attention"),
            Target(r"ops\.multi_scale_deform_attn", "multi_scale_deformable_attn_pytorch", "attend"),
            Target(r"ops\.roi_pool", "RoIPoolFunction", "roi_pool", only_if_broken=True),
            Target(r"ops\.focal_loss", "SigmoidFocalLossFunction", "sigmoid_focal_loss", only_if_broken=True),
            Target(r"ops\.masked_conv", "MaskedConv2dFunction", "masked_conv2d", only_if_broken=True),
            Target(r"ops\.carafe", "CARAFEFunction", "carafe", only_if_broken=True),
            Target(r"ops\.carafe", "CARAFENaiveFunction", "carafe", only_if_broken=True),
            Target(r"ops\.deform_roi_pool", "DeformRoIPoolFunction", "deform_roi_pool", only_if_broken=True),
            Target(
                r"ops\.roi_align_rotated", "RoIAlignRotatedFunction", "roi_align_rotated", only_if_broken=True
            ),
        ),
    ),
    "transformers": Library(
        None,
        (
            Target(_MODEL, "MultiScaleDeformableAttention.forward", "forward"),
            Target(_MODEL, "multi_scale_deformable_attention", "attend"),
            Target(_MODEL, "multi_scale_deformable_attention_v2", "attend_unevenly"),
        ),
    ),
}
