"""An array of any library, reduced to what a kernel needs."""

from typing import Any, NamedTuple

import numpy as np

from voxconv._arrays.overlap import raw_view
from voxconv._arrays.tensor import NUMPY_DTYPES, VECTOR_BYTES, Tensor


class Array(NamedTuple):
    tensor: Tensor
    address: int  # The tensor's offset counts from here.
    device: int | None = None  # A CUDA device, or None for the host.
    writable: bool = True
    owner: object = None  # Keeps the memory alive.
    converted: bool = False  # Whether `owner` is a copy, because kernels cannot read the original.

    def numpy(self) -> np.ndarray[Any, Any]:
        """A view of a host array, valid while this one lives."""
        tensor = self.tensor
        return raw_view(tensor, self.address + tensor.offset).view(NUMPY_DTYPES[tensor.dtype])


def tensor_at(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
    tensor = Tensor(shape, strides, dtype, address % VECTOR_BYTES == 0)
    readable = tensor.aligned or dtype not in NUMPY_DTYPES or 0 in shape
    if not readable and address % tensor.itemsize != 0:
        raise ValueError(
            f"a {dtype} array must start on a multiple of {tensor.itemsize} bytes, "
            f"but one of shape {shape} starts at {address:#x}. Copy it."
        )
    return tensor


def host_array(tensor: Tensor) -> Array:
    """Uninitialised host memory for a packed `tensor`, starting on a cache line."""
    cache_line = 64
    memory = np.empty(tensor.nbytes + cache_line, np.uint8)
    address = memory.ctypes.data
    return Array(tensor, address + -address % cache_line, None, True, memory)
