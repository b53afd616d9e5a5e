"""The CPU backend's runtime. ``kernels`` holds the vector language and the native code that engines share.

Only a miss in the kernel cache imports ``kernels``, or an engine's own kernels.
"""
