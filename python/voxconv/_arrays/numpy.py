"""NumPy's arrays, and CuPy's, which follow them."""

import contextlib
import ctypes
import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import numpy as np

from voxconv._arrays.array import Array, tensor_at
from voxconv._arrays.framework import Allocator, Framework
from voxconv._arrays.tensor import NUMPY_DTYPES, VECTOR_BYTES, packed_strides

_DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


def _address(array: Any) -> int:
    """What NumPy's macro PyArray_DATA reads. `array.ctypes.data` takes five times as long."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class NumPy(Framework):
    allocates = True

    def find_device(self) -> int | None:
        return None

    def view(self) -> Array:
        array = self.like
        if array.dtype.isnative and array.flags.aligned:
            return self._view(array, _address(array), array.flags.writeable)
        # Kernels read only aligned elements in the machine's byte order. Broadcast axes stay so.
        distinct = array[(..., *(slice(None if step else 1) for step in array.strides))]
        copy = distinct.astype(array.dtype.newbyteorder("="))
        if copy.shape != array.shape:
            copy = np.broadcast_to(copy, array.shape)
        return self._view(copy, _address(copy), array.flags.writeable)._replace(converted=True)

    def _view(self, array: Any, address: int, writable: bool) -> Array:
        itemsize = array.itemsize or 1
        strides = tuple(step // itemsize for step in array.strides)
        dtype = _DTYPE_NAMES.get(array.dtype) or str(array.dtype)
        tensor = tensor_at(address, array.shape, strides, dtype)
        return Array(tensor, address, self.device, writable, array)

    @staticmethod
    def fingerprint(array: Any) -> tuple[Hashable, int]:
        """All that `view` depends on but the address, and the address."""
        address = _address(array)
        writable = array.flags.writeable
        return (array.shape, array.strides, array.dtype, address % VECTOR_BYTES, writable), address

    def allocator(self, shape: tuple[int, ...], dtype: str, order: tuple[int, ...]) -> Allocator:
        strides = [step * NUMPY_DTYPES[dtype].itemsize for step in packed_strides(shape, order)]

        def allocate() -> tuple[Any, int]:
            array = np.ndarray(shape, NUMPY_DTYPES[dtype], strides=strides)
            return array, _address(array)

        return allocate

    def numpy(self) -> np.ndarray[Any, Any]:
        array = np.asarray(self.like)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class CuPy(NumPy):
    allocates_anywhere = False
    _place: AbstractContextManager[object]

    def find_device(self) -> int | None:
        self._place = self.like.device
        return int(self.like.device.id)

    def current_stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.device).ptr)

    def on_stream(self) -> AbstractContextManager[object]:
        return self._place if self.stream == self.current_stream() else self._on_another_stream()

    @contextlib.contextmanager
    def _on_another_stream(self) -> Iterator[None]:
        with self._place, self._external_stream():
            yield

    def _external_stream(self) -> Any:
        cuda = sys.modules["cupy"].cuda
        if not hasattr(cuda.Stream, "from_external"):  # Before CuPy 14.
            return cuda.ExternalStream(self.stream, self.device)
        return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, self.stream)))

    def view(self) -> Array:
        return self._view(self.like, self.like.data.ptr, writable=True)

    @staticmethod
    def fingerprint(array: Any) -> tuple[Hashable, int]:
        address, device = array.data.ptr, array.device.id
        return (device, array.shape, array.strides, array.dtype, address % VECTOR_BYTES), address

    def allocator(self, shape: tuple[int, ...], dtype: str, order: tuple[int, ...]) -> Allocator:
        in_memory, back = [shape[axis] for axis in order], [*map(order.index, range(len(order)))]

        def allocate() -> tuple[Any, int]:
            memory = sys.modules["cupy"].empty(in_memory, NUMPY_DTYPES[dtype])
            return memory.transpose(back), memory.data.ptr

        return allocate

    def numpy(self) -> np.ndarray[Any, Any]:
        return np.asarray(self.like.get())
