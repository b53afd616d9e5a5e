"""PyTorch: the array adapter, and the ``torch.ops.subpixel`` operators with their derivative rules."""
