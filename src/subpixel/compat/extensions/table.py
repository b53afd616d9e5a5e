"""What is supplied, and the Python files around it that need mending. Importing this needs no framework."""

from typing import NamedTuple


class Extension(NamedTuple):
    """``ours`` is a module of this package, whose ``__all__`` the stand-in gets.

    It may also have ``EXTRAS``, names that never replace those of a working module, and ``prepare(works)``.
    """

    name: str  # a regular expression
    ours: str
    proof: str  # the real module has this name, and others that are called the same do not
    signs: tuple[str, ...] = ()  # for a common name: patterns for words that its importer's code must have
    compiled: bool = True  # if not, it is supplied only where there is none


class Mend(NamedTuple):
    """Names in ``mends``: a function for the module once it has run, and a context for it to run in."""

    module: str  # a regular expression
    after: str | None = None
    around: str | None = None


_ANYWHERE = r"(?:\w+\.)*"

EXTENSIONS = (
    Extension("MultiScaleDeformableAttention", "attention", "ms_deform_attn_forward"),
    Extension(r"groundingdino\._C", "attention", "ms_deform_attn_forward"),
    Extension("DCNv3", "dcnv3", "dcnv3_forward"),
    Extension("pkg_resources", "metadata", "get_distribution", ("DCNv3", "get_distribution"), compiled=False),
    Extension(r"DCNv4\.ext", "dcnv4", "dcnv4_forward"),
    Extension(_ANYWHERE + "_ext", "dcnv2", "dcn_v2_forward", (r"dcn_v2_\w*(for|back)ward",)),
    Extension("dcn_v2", "dcnv2_layers", "DCN", compiled=False),
    Extension(r"basicsr\.ops\.dcn\.deform_conv_ext", "basicsr", "deform_conv_forward"),
    Extension(r"detectron2\._C", "detectron2", "deform_conv_forward"),
)

MENDS = (
    Mend(r"torchvision\.ops", "old_torchvision"),
    Mend(_ANYWHERE + r"GroundingDINO\.ms_deform_attn", "grounding_dino"),
    Mend(_ANYWHERE + "dcnv3_func", "hub_internimage"),
    Mend(_ANYWHERE + "flash_deform_attn_func", around="any_gpu"),
    Mend(_ANYWHERE + "dcn_v2_func", "centernet"),
    Mend(r"basicsr\.ops\.dcn\.deform_conv", "basicsr", "optional_build"),
    Mend(r"basicsr\.ops\.(?:fused_act\.fused_act|upfirdn2d\.upfirdn2d)", around="optional_build"),
    Mend(r"detectron2\.layers\.deform_conv", "detectron2"),
    Mend(r"detectron2\.layers\.roi_align_rotated", "detectron2_rotated"),
    Mend(r"detectron2\.evaluation\.fast_eval_api", around="only_if_compiled"),
)
