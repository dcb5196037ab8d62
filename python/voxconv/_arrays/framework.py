"""What differs between array libraries: reading, allocating, and the current stream."""

import contextlib
import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from voxconv._arrays import dlpack
from voxconv._arrays.array import Array
from voxconv._arrays.tensor import NUMPY_DTYPES, Tensor, ceil_div

# Makes a result, and gives its address too.
Allocator = Callable[[], tuple[Any, int]]
NO_CHANGE = contextlib.nullcontext()


class Framework:
    """The library of one array, on that array's device and one stream.

    This base class serves any DLPack producer, whose arrays it can read but not make.
    """

    allocates = False
    allocates_anywhere = True  # Or else only on its current device, which `on_stream` sets.
    has_strides = True
    has_graph_pools = False  # Whether what it allocates during a capture stays the graph's own.
    has_openmp = False  # Whether its own work on the host keeps an OpenMP runtime's threads busy.
    has_streams = True  # Whether it orders its own work after what we queue on `stream`.

    def __init__(self, like: Any, stream: int | None) -> None:
        self.like = like
        self.device = self.find_device()
        if stream is None:
            stream = 0 if self.device is None else self.current_stream()
        self.stream = stream

    def find_device(self) -> int | None:
        return dlpack.device_of(self.like)

    def current_stream(self) -> int:
        return 0

    def on_stream(self) -> AbstractContextManager[object]:
        """Makes the library allocate for `stream`, so that it recycles memory in stream order."""
        return NO_CHANGE

    def view(self) -> Array:
        return dlpack.view(self.like, self.stream)

    def for_later(self, stream: int) -> Self:
        """One that can allocate on this stream, and does not keep the array alive."""
        other = copy.copy(self)
        other.like, other.stream = None, stream
        return other

    @staticmethod
    def was_written(array: Any) -> None:
        """Tells the library that we have changed the array."""

    def scratch(self, nbytes: int) -> tuple[Any, int]:
        """An owner of so much memory, and its address."""
        return self.allocator((ceil_div(nbytes, 4),), "float32", (0,))()

    def empty(self, shape: tuple[int, ...], dtype: str, order: tuple[int, ...]) -> Any:
        return self.allocator(shape, dtype, order)()[0]

    def allocator(self, shape: tuple[int, ...], dtype: str, order: tuple[int, ...]) -> Allocator:
        raise TypeError(
            f"voxconv can read a {type(self.like).__name__} through DLPack, but cannot make one. "
            "Pass the array to write to as `out`."
        )

    def numpy(self) -> np.ndarray[Any, Any]:
        array = self.view()
        if array.device is not None:
            raise TypeError(f"copy this {type(self.like).__name__} from its GPU to the host first.")
        if array.tensor.dtype in NUMPY_DTYPES:
            return array.numpy().copy()
        return np.from_dlpack(self.like)


class Described(Framework):
    """A Spec, which `plan` takes for a host array that has no address."""

    allocates = True

    def find_device(self) -> int | None:
        return None

    def view(self) -> Array:
        spec = self.like
        return Array(Tensor(spec.shape, spec.strides, spec.dtype), 0, None, True, spec)
