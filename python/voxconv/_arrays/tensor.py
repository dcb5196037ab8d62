"""The description of an array, apart from its values and its address."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from voxconv._scalars import dtype_name, integer

VECTOR_BYTES = 16
MAX_ARRAY_BYTES = 2**47  # A process's whole address space.
NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
}

# Orders in memory, as the axes of an NCDHW shape from the slowest to the fastest.
CONTIGUOUS = (0, 1, 2, 3, 4)
CHANNELS_LAST = (0, 2, 3, 4, 1)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def packed_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def has_channels_innermost(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    """Such an (N)CDHW array is channels-last, unless it is contiguous. Sizes may be symbolic."""
    return bool(len(shape) >= 4 and shape[-4] > 1 and strides[-4] == 1)


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    dtype: str
    aligned: bool = True  # Whether the first element is on a 16-byte boundary.
    # In an op, the first element lies `offset` bytes into the buffer of this name.
    buffer: str = ""
    offset: int = 0

    @classmethod
    def packed(
        cls, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None, buffer: str = ""
    ) -> Self:
        return cls(tuple(shape), packed_strides(shape, order), dtype, buffer=buffer)

    @property
    def itemsize(self) -> int:
        return NUMPY_DTYPES[self.dtype].itemsize

    @property
    def vector(self) -> int:
        """The elements in one 16-byte load."""
        return VECTOR_BYTES // self.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def order(self) -> tuple[int, ...]:
        """The axes, from the slowest in memory to the fastest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def bounds(self) -> tuple[int, int]:
        """The bytes from the lowest element to the end of the highest, counted from the first."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low = sum(reach for reach in reaches if reach < 0)
        high = sum(reach for reach in reaches if reach > 0)
        return low * self.itemsize, (high + 1) * self.itemsize

    def part(self, corner: Sequence[int], shape: Sequence[int]) -> Self:
        """The box of this shape whose first element is at `corner`."""
        moved = sum(i * step for i, step in zip(corner, self.strides, strict=True)) * self.itemsize
        aligned = self.aligned and moved % VECTOR_BYTES == 0
        return self._replace(shape=tuple(shape), aligned=aligned, offset=self.offset + moved)

    def stepped(self, corner: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> Self:
        """Like `part`, with its elements so many of ours apart. A step may be negative."""
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        return self.part(corner, shape)._replace(strides=strides)

    def merged_stride(self, axes: Iterable[int]) -> int | None:
        """The one stride that steps through `axes`, slowest first, or None if there is none."""
        stride, count = 0, 1
        for axis in reversed([axis for axis in axes if self.shape[axis] > 1]):
            if count == 1:
                stride = self.strides[axis]
            elif self.strides[axis] != stride * count:
                return None
            count *= self.shape[axis]
        return stride

    def is_packed(self, order: Sequence[int]) -> bool:
        """Whether the axes in `order`, slowest first, make one block with no gaps."""
        return math.prod(self.shape[axis] for axis in order) <= 1 or self.merged_stride(order) == 1

    def repacked(self) -> "Tensor":
        """A fresh array of the same shape and memory order, without gaps."""
        return Tensor.packed(self.shape, self.dtype, self.order, self.buffer)


@dataclass(frozen=True, init=False)
class Spec:
    """Stands for an array in `plan`. Strides are in elements, and contiguous by default."""

    __module__ = "voxconv"

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]

    def __init__(
        self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None
    ) -> None:
        for given in (shape, strides):
            if given is not None and not isinstance(given, Iterable):
                raise TypeError(f"a Spec's shape and strides are sequences, but one is {given!r}.")
        sizes = tuple(integer("an extent of a Spec", size, minimum=0) for size in shape)
        steps = tuple(
            integer("a stride of a Spec", step, -MAX_ARRAY_BYTES, MAX_ARRAY_BYTES)
            for step in (packed_strides(sizes) if strides is None else strides)
        )
        if len(steps) != len(sizes):
            raise ValueError(f"a Spec needs one stride for each axis of {sizes}, but has {steps}.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "strides", steps)
