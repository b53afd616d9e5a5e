"""Kernels for nearest and linear samples of few channels in two dimensions, which need no table of taps.

They load the *square* of four pixels that is nearest to a position and lies within the image. A sample near
the border then costs little more than any other, which decides the speed on small images.
"""
