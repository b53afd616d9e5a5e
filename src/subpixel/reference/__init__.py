"""What the operators' references share: plain array code, which the host framework differentiates.

A reference is the oracle for the kernels and their rules, and the path for devices without kernels. Its
``forward`` takes the operands, images as NCHW, and then the options.
"""
