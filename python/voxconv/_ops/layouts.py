"""Between the caller's order of the axes and NCDHW, and the limits on any shape."""

import math
from typing import TypeVar

from voxconv._arrays.tensor import MAX_ARRAY_BYTES
from voxconv._scalars import INT_LIMIT

AXIS_NAMES = ("depth", "height", "width")
Shape = tuple[int, ...]
T = TypeVar("T")


def to_ncdhw(values: tuple[T, ...], channels_last: bool, unbatched: T) -> tuple[T, ...]:
    """Reorders one value for each of the caller's axes. `unbatched` stands for a missing N."""
    if len(values) == 4:
        values = (unbatched, *values)
    return (values[0], values[4], *values[1:4]) if channels_last else values


def from_ncdhw(values: tuple[T, ...], channels_last: bool) -> tuple[T, ...]:
    return (values[0], *values[2:], values[1]) if channels_last else values


def check_extents(name: str, shape: Shape, never_empty: Shape) -> None:
    if 0 in never_empty:
        raise ValueError(f"only the batch may be empty, but {name} has the shape {shape}.")
    if max(shape) >= INT_LIMIT:
        raise ValueError(f"every extent must be below 2^31, but {name} has the shape {shape}.")


def check_size(result: Shape, itemsize: int) -> None:
    if (nbytes := math.prod(filter(None, result)) * itemsize) >= MAX_ARRAY_BYTES:
        raise ValueError(
            f"the result's shape {result} calls for {nbytes:.3g} bytes, "
            "which no machine can address."
        )
