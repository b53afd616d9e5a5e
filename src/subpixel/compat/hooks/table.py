"""The table of all that ``patch()`` serves. To add a target, write its file and give it a row here."""

import importlib
from types import ModuleType
from typing import Literal, NamedTuple


class Target(NamedTuple):
    """A library or repository. Module names are regular expressions, which must match in full.

    Attributes:
        file: its module in ``compat.targets``, which is imported when one of the names below is.
        edits: the modules that the file's ``edit(module)`` gets, before their importers take names from them.
        surrounds: the modules whose code runs inside the file's context manager ``surround()``.
        supplies: the module that gets a stand-in. That has the file's ``FUNCTIONS``, which the report counts,
            and its ``EXTRAS`` as they are. The file's ``prepare(works)`` runs next. Each is optional.
        kind: what the real module is. A ``"repository"``'s or ``"library"``'s is compiled, and gets a
            stand-in also if it fails to load. A ``"python"`` module gets one only if it is absent.
        marker: an attribute that tells a repository's working module from others of that name. Only a target
            with a marker follows ``replace_extensions``, so each ``patch()`` calls its ``edit`` again.
        importer_words: for a common name, patterns that the importer's code must contain to get the stand-in.
        functional: whether the target is served only under ``patch(functional=True)``.
    """

    file: str
    edits: str = ""
    surrounds: str = ""
    supplies: str = ""
    kind: Literal["repository", "library", "python"] = "repository"
    marker: str = ""
    importer_words: tuple[str, ...] = ()
    functional: bool = False

    def load(self) -> ModuleType:
        """Import the target's file."""
        return importlib.import_module(f"subpixel.compat.targets.{self.file}")


_ANY_PACKAGE = r"(?:\w+\.)*"
_COMFY_OPS = _ANY_PACKAGE + r"vfi_models\.ops\.cupy_ops"

TARGETS = (
    Target("torch_functional", edits="torch", functional=True),
    Target("scipy_ndimage", edits=r"scipy\.ndimage\._interpolation"),
    Target("torchvision", edits=r"torchvision\.(extension|ops|ops\.(boxes|deform_conv|(ps_)?roi_align))"),
    Target("mmcv", edits=r"mmcv|mmcv\.ops\.\w+", supplies=r"mmcv\._ext", kind="library"),
    Target("transformers", edits=r"transformers\.models\.[\w.]+\.modeling_\w+"),
    Target("batchgenerators", edits=r"batchgenerators\.augmentations\.utils"),
    Target(
        "deformable_detr",
        edits=_ANY_PACKAGE + r"GroundingDINO\.ms_deform_attn",
        supplies=r"MultiScaleDeformableAttention|groundingdino\._C",
        marker="ms_deform_attn_forward",
    ),
    Target("internimage", edits=_ANY_PACKAGE + "dcnv3_func", supplies="DCNv3", marker="dcnv3_forward"),
    Target(
        "pkg_resources", supplies="pkg_resources", kind="python", importer_words=("DCNv3", "get_distribution")
    ),
    Target(
        "dcnv4",
        surrounds=_ANY_PACKAGE + "flash_deform_attn_func",
        supplies=r"DCNv4\.ext",
        marker="dcnv4_forward",
    ),
    Target(
        "dcnv2",
        edits=_ANY_PACKAGE + "dcn_v2_func",
        supplies=_ANY_PACKAGE + "_ext",
        marker="dcn_v2_forward",
        importer_words=(r"dcn_v2_\w*(for|back)ward",),
    ),
    Target("fairmot", supplies="dcn_v2", kind="python"),
    Target(
        "basicsr",
        edits=r"basicsr\.ops\.dcn\.deform_conv",
        supplies=r"basicsr\.ops\.dcn\.deform_conv_ext",
        marker="deform_conv_forward",
    ),
    Target(
        "detectron2",
        edits=r"detectron2\.layers\.(deform_conv|roi_align_rotated)",
        surrounds=r"detectron2\.evaluation\.fast_eval_api",
        supplies=r"detectron2\._C",
        marker="deform_conv_forward",
    ),
    Target(
        "old_deform_conv",
        edits=_ANY_PACKAGE + r"dcn\.(functions\.)?deform_conv",
        supplies=_ANY_PACKAGE + "deform_conv_cuda",
        marker="modulated_deform_conv_cuda_forward",
    ),
    Target("cpp_extension", edits=r"torch\.utils\.cpp_extension"),
    Target(
        "upfirdn2d",
        edits=r"basicsr\.ops\.upfirdn2d\.upfirdn2d",
        supplies=_ANY_PACKAGE + "upfirdn2d_ext",
        marker="upfirdn2d",
    ),
    Target("fused_act", supplies=_ANY_PACKAGE + "fused_act_ext", marker="fused_bias_act"),
    Target("torchvision_raft", edits=r"torchvision\.models\.optical_flow\.raft"),
    Target("raft", supplies="alt_cuda_corr", marker="forward"),
    Target("raft_stereo", supplies="corr_sampler", marker="forward"),
    Target("roma", supplies="local_corr", marker="local_corr"),
    Target("foundation_stereo", edits=_ANY_PACKAGE + r"core\.submodule"),
    Target("correlation_sampler", supplies="spatial_correlation_sampler", kind="python"),
    Target("correlation_backend", supplies="spatial_correlation_sampler_backend", marker="forward"),
    Target(
        "flownet2_correlation",
        edits=_ANY_PACKAGE + r"correlation_package\.correlation",
        supplies="correlation_cuda",
        marker="forward",
    ),
    Target("flownet2_resample", supplies="resample2d_cuda", marker="forward"),
    Target("flownet2_norm", supplies="channelnorm_cuda", marker="forward"),
    Target("forward_warp_cuda", supplies="forward_warp_cuda", marker="forward"),
    Target(
        "cupy_files",
        edits=_ANY_PACKAGE + r"\w*(correlation|softsplat)\w*|" + _COMFY_OPS,
        surrounds=_COMFY_OPS,
        supplies="cupy",
        kind="python",
        importer_words=("_FunctionCorrelation|_FunctionSoftsplat|softsplat_func",),
    ),
)
