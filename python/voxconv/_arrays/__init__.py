"""Other libraries' arrays, seen in place.

No library but NumPy is imported here. One whose array we are given has been imported already.
"""

import sys
from typing import Any

import numpy as np

from voxconv._arrays.array import Array, host_array
from voxconv._arrays.framework import Allocator, Described, Framework
from voxconv._arrays.jax import Jax
from voxconv._arrays.numpy import CuPy, NumPy
from voxconv._arrays.pytorch import PyTorch
from voxconv._arrays.tensor import CHANNELS_LAST, NUMPY_DTYPES, Spec, Tensor, ceil_div, round_up
from voxconv._scalars import integer

_LIBRARIES = (("torch", "Tensor", PyTorch), ("cupy", "ndarray", CuPy), ("jax", "Array", Jax))


def framework_of(name: str, array: Any, stream: Any = None) -> Framework:
    handle = None if stream is None else stream_handle(stream)
    if isinstance(array, np.ndarray):
        return NumPy(array, handle)
    for module, class_name, framework in _LIBRARIES:
        if isinstance(array, getattr(sys.modules.get(module), class_name, ())):
            return framework(array, handle)
    if isinstance(array, Spec):
        return Described(array, handle)
    if hasattr(array, "__dlpack__"):
        return Framework(array, handle)
    hint = " To join arrays, give a tuple." * (name == "input" and isinstance(array, list))
    raise TypeError(
        f"{name} must be a NumPy, PyTorch or DLPack array, but is a {type(array).__name__}.{hint}"
    )


def view_of(name: str, array: Any, stream: int) -> Array:
    return framework_of(name, array, stream).view()


def plain_framework(kind: type) -> type[NumPy] | type[PyTorch]:
    """Raises KeyError for other libraries, and for subclasses, which may do anything."""
    if kind is np.ndarray:
        return NumPy
    torch = sys.modules.get("torch")
    if torch is not None and (kind is torch.Tensor or kind is torch.nn.Parameter):
        return PyTorch
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return CuPy
    raise KeyError(kind)


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        stream = int(stream)
    else:
        names = (name for name in ("cuda_stream", "ptr", "native_handle") if hasattr(stream, name))
        stream = getattr(stream, next(names, ""), stream)
    return integer("stream, unless it is a CUDA stream object,", stream, minimum=0, limit=2**64)


def to_numpy(name: str, array: Any) -> np.ndarray[Any, Any]:
    """The values of any array of real numbers, on the host."""
    if isinstance(array, Spec):
        raise TypeError(f"{name} must have values, but is a Spec, which only `plan` takes.")
    values = framework_of(name, array).numpy()
    if values.dtype.kind not in "iuf" and values.dtype != NUMPY_DTYPES["bfloat16"]:
        raise TypeError(f"{name} must hold real numbers, but is {values.dtype}.")
    return values
