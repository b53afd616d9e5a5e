"""Reads a model from a path or bytes, or raises an error that says what was given instead."""

import errno
import os
import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from subpixel.onnx.functions import inlined
from subpixel.onnx.order import TOO_DEEP, nested

Source = str | os.PathLike[str] | bytes | onnx.ModelProto

MAX_BYTES = 2**31 - 1  # of a Protocol Buffers message
# What is mistaken for a model, by how it starts.
_LOOKALIKES = {
    rb"\Z": "it is empty",
    rb"PK\x03\x04": "it is a zip archive, such as torch.save writes",
    rb"\x80[\x02-\x05]": "it is a pickle",
    rb"\x1f\x8b": "it is compressed with gzip",
    rb"\x89HDF": "it is an HDF5 file, such as Keras writes",
    rb"....ORTM": "it is in ONNX Runtime's own format",
    rb"....TFL3": "it is a TensorFlow Lite model",
    rb'....\0{4}\{"': "it is a safetensors file, which holds only weights",
    rb"version https://git-lfs": "it is a Git LFS pointer: fetch the file with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "it is a web page",
    rb'[\s<{"]*ir_?[vV]ersion': "it is in a text format: pass what onnx.load reads from it",
}


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """Return the model with its local functions inlined, and its path, which locates external data."""
    path, label, content = None, "the model", None
    if isinstance(source, (str, os.PathLike)):
        label = os.fsdecode(source)
        source, path = _read(label), Path(label).absolute()
    if isinstance(source, bytes):
        _check_size(len(source), label)
        try:
            content, source = source, onnx.load_model_from_string(source)
        except DecodeError as error:
            if "MaxDepth" in str(error):
                raise ValueError(f"{label} is not an ONNX model, or {TOO_DEEP}") from error
            raise _not_a_model(label, _lookalike(source, path is None)) from error
    if not isinstance(source, onnx.ModelProto):
        raise TypeError(
            f"path_or_model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
            + _advice(source)
        )
    if not source.graph.output or not source.opset_import:
        cause = None if content is None else _lookalike(content, path is None)
        raise _not_a_model(label, cause or "it has no outputs or no opset")
    _check_depth(source)
    if source.functions:
        try:
            source = inlined(source)
        except (onnx.checker.ValidationError, RuntimeError) as error:
            raise ValueError(f"the local functions of {label} are malformed: {error}") from error
        except DecodeError as error:
            raise ValueError(f"with its functions inlined, {TOO_DEEP}") from error
        _check_depth(source)
    return source, path


def _check_depth(model: onnx.ModelProto) -> None:
    for owner in (model.graph, *model.functions):
        list(nested(owner.node))


def _read(path: str) -> bytes:
    if re.match(r"\w\w+://", path) and not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "path_or_model is a URL: download the file first", path)
    if re.search(r"[\0\n]", path) and not os.path.exists(path):
        raise ValueError("path_or_model is a str that holds a file's content: pass its path or its bytes")
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        _check_size(size, path)
        return file.read(size or MAX_BYTES + 1) if file.peek(1) else b""  # a pipe has no size


def _check_size(size: int, label: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{label} is not an ONNX model: it has {size:,} bytes, and the format ends at 2 GiB. "
            "A larger model keeps its weights in external data"
        )


def _not_a_model(label: str, cause: str | None) -> ValueError:
    return ValueError(f"{label} is not an ONNX model, or is truncated" + (f": {cause}" if cause else ""))


def _lookalike(content: bytes, may_be_path: bool) -> str | None:
    for pattern, cause in _LOOKALIKES.items():
        if re.match(pattern, content[:64], re.DOTALL):
            return cause
    if may_be_path and len(content) <= 4096 and content.decode(errors="replace").isprintable():
        return (
            f"path_or_model={content!r} looks like a path, but bytes are taken as a file's content. "
            "Pass os.fsdecode(path)"
        )
    return None


def _advice(source: object) -> str:
    if isinstance(source, (bytearray, memoryview)):
        return ": pass bytes() of it"
    if isinstance(source, onnx.GraphProto):
        return ": pass the whole model, which names the opset"
    if hasattr(type(source), "model_proto"):
        return ": pass its model_proto"
    return ": pass its path, or what its read() gives" if hasattr(source, "read") else ""
