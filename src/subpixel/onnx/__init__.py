"""Run and fine-tune ONNX models in PyTorch, and export models that use subpixel to ONNX."""

try:
    import subpixel.frameworks.torch.operators  # noqa: F401
    from subpixel.frameworks.torch.export import translation_table
    from subpixel.onnx import backend
    from subpixel.onnx.loader import load
except ModuleNotFoundError as error:
    if error.name not in ("onnx", "torch", "google", "google.protobuf"):
        raise
    raise ModuleNotFoundError(
        f"subpixel.onnx needs {error.name}: install subpixel with its [onnx] extra", name=error.name
    ) from error

__all__ = ["backend", "load", "translation_table"]
