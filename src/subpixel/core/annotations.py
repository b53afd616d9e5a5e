"""The types in public signatures. Only a type checker imports the libraries that they name.

An argument is ``ArrayT | NDArray`` and the result ``ArrayT``, since NumPy arrays may go with JAX arrays.
The constraints turn a subclass into its base. ``Any`` is what is left for all other input.
"""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

DataFormat = Literal["NCHW", "NHWC"]

if TYPE_CHECKING:
    import jax
    import numpy.typing
    import torch
    import typing_extensions
    from PIL.Image import Image

    NDArray: TypeAlias = numpy.typing.NDArray[Any]
    # A library that is not installed reads as Any, and hides the constraints before it.
    ArrayT = typing_extensions.TypeVar("ArrayT", Any, jax.Array, torch.Tensor, NDArray, default=NDArray)
    ArrayOrImageT = TypeVar("ArrayOrImageT", Any, jax.Array, Image, torch.Tensor, NDArray)
else:
    NDArray, ArrayT, ArrayOrImageT = Any, TypeVar("ArrayT"), TypeVar("ArrayOrImageT")
