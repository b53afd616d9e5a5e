"""Resize a PIL image of bytes in Pillow's own memory, since copying it out takes longer than the kernel."""

import ctypes

from PIL import Image

from subpixel import settings
from subpixel.core.cache import cached
from subpixel.cpu import threads
from subpixel.ops.resize.cpu.elastic import Elastic, Layout
from subpixel.ops.resize.options import Resize

# The bytes of a pixel in memory. In the other modes some are special, or more than one belong to a value.
_BYTES = {"L": 1} | dict.fromkeys(("LA", "La", "RGB", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV"), 4)
_PREMULTIPLIED = {"LA": "La", "RGBA": "RGBa"}

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Imaging(ctypes.Structure):
    """This is the start of ``ImagingMemoryInstance`` in the file ``Imaging.h`` of Pillow 12 and 13."""

    _fields_ = (
        *[(name, ctypes.c_int) for name in ("mode", "type", "depth", "bands", "xsize", "ysize")],
        *[(name, ctypes.c_size_t) for name in ("palette", "image8", "image32", "image", "block", "blocks")],
        *[(name, ctypes.c_int) for name in ("pixelsize", "linesize")],
    )


def resized(image: Image.Image, options: Resize) -> Image.Image | None:
    """Return the image with colours weighed by their alpha, or None if it has to be copied to an array."""
    if image.mode not in _BYTES or len(options.sizes) != 2 or settings.choice.backend not in ("auto", "cpu"):
        return None
    threads.use_own("NumPy")
    source, size = image.getim(), _BYTES[image.mode]  # The capsule keeps the memory alive.
    elastic, rows = _elastic(options, threads.count(), image.mode), _rows(source, image.size, size)
    if not (elastic and rows and (found := elastic.program(*_layout(image.height, image.width, size), rows))):
        return None
    result = Image.new(_PREMULTIPLIED.get(image.mode, image.mode), elastic.shape[1::-1], None)
    if not (target := _rows(result.getim(), result.size, size)):
        return None
    found[0].run([target, *found[1]])
    return result if result.mode == image.mode else result.convert(image.mode)


@cached
def _elastic(options: Resize, threads: int, mode: str) -> Elastic | None:
    lengths, size = dict(zip(options.axes, options.sizes, strict=True)), _BYTES[mode]
    source, target = _layout(2, 2, size), _layout(lengths[0], lengths[1], size)
    return Elastic.of(options, threads, target, source, "uint8", mode)


def _layout(height: int, width: int, size: int) -> Layout:
    return [height, width, size], [width * size, size, 1]


def _rows(capsule: object, size: tuple[int, int], pixel_bytes: int) -> int:
    """Return the address of the table of an image's rows, or 0 if Pillow's structure is not as expected."""
    if type(capsule).__name__ != "PyCapsule" or not Image.__version__.startswith(("12.", "13.")):
        return 0
    found = _Imaging.from_address(_contents(capsule, b"Pillow Imaging"))
    described = found.xsize, found.ysize, found.pixelsize, found.linesize, found.image8 or found.image32
    return found.image if described == (*size, pixel_bytes, size[0] * pixel_bytes, found.image) else 0
