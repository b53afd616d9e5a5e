"""``deform_conv_cuda``, mmdetection's first extension, as in EDVR and DB. BasicSR renamed its functions."""

from types import ModuleType

from subpixel.compat.targets import basicsr

FUNCTIONS = {
    "deform_conv_forward_cuda": basicsr.deform_conv_forward,
    "deform_conv_backward_input_cuda": basicsr.deform_conv_backward_input,
    "deform_conv_backward_parameters_cuda": basicsr.deform_conv_backward_parameters,
    "modulated_deform_conv_cuda_forward": basicsr.modulated_deform_conv_forward,
    "modulated_deform_conv_cuda_backward": basicsr.modulated_deform_conv_backward,
}


def edit(module: ModuleType) -> None:
    """Let the layers take CPU tensors."""
    if "deform_conv_cuda" in vars(module):
        basicsr.bypass_device_checks(module, module.deform_conv_cuda)
