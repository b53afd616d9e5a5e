"""The operators that the targets share, on PyTorch tensors. They work the same with or without a patch."""
