"""Each operator once, in plain array code that the host framework differentiates.

It is the oracle for the kernels' hand-written gradients, and the path for JAX and for devices
without kernels. The functions take checked arrays, images as NCHW, and then the options.
"""

from subpixel.reference.conv_transpose import conv_transpose2d
from subpixel.reference.deform_aggregate import deform_aggregate
from subpixel.reference.deform_attention import deform_attention
from subpixel.reference.deform_conv import deform_conv2d
from subpixel.reference.resize import resize
from subpixel.reference.roi_align import roi_align

__all__ = ["conv_transpose2d", "deform_aggregate", "deform_attention", "deform_conv2d", "resize", "roi_align"]
