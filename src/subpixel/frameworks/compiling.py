"""Tell whether ``torch.compile`` is tracing the caller, without importing PyTorch."""

import sys


def is_concrete() -> bool:
    """Say whether sizes may be compared freely. While PyTorch compiles, a comparison constrains a size."""
    torch = sys.modules.get("torch")
    return torch is None or not torch.compiler.is_compiling()
