"""The CPU backend. Modules here plan the work on NumPy arrays; ``kernels`` holds the native code.

Only a miss in the kernel cache imports ``kernels``, and with it Numba.
"""
