"""Checked options and output sizes of each operator: what every backend agrees on.

Nothing here imports a framework or a kernel. Sizes may be PyTorch's symbolic integers.
"""
