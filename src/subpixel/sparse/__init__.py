"""Row-sparse tensors: PyTorch COO tensors with one sparse dimension, and arithmetic on them."""

from subpixel.sparse.arithmetic import add, multiply, subtract
from subpixel.sparse.construction import row_sparse

__all__ = ["add", "multiply", "row_sparse", "subtract"]
