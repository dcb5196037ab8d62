"""JAX's arrays."""

import sys
from typing import Any

import numpy as np

from voxconv._arrays.array import Array
from voxconv._arrays.framework import Allocator, Framework
from voxconv._arrays.tensor import NUMPY_DTYPES


class Jax(Framework):
    allocates = True
    has_strides = False
    has_streams = False

    def find_device(self) -> int | None:
        if isinstance(self.like, sys.modules["jax"].core.Tracer):
            raise TypeError("voxconv needs arrays with values, so it cannot run under jax.jit.")
        return super().find_device()

    def view(self) -> Array:
        return super().view()._replace(writable=False)

    def allocator(self, shape: tuple[int, ...], dtype: str, order: tuple[int, ...]) -> Allocator:
        def allocate() -> tuple[Any, int]:
            # JAX's arrays are immutable, but nobody else has seen this one when we fill it.
            jax = sys.modules["jax"]
            with jax.ensure_compile_time_eval():
                fresh = jax.numpy.empty(shape, NUMPY_DTYPES[dtype], device=self.like.device)
            return fresh.block_until_ready(), fresh.unsafe_buffer_pointer()

        return allocate

    def numpy(self) -> np.ndarray[Any, Any]:
        return np.asarray(self.like)
