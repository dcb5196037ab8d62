"""Whether strided arrays share memory. It works on descriptions, so also for device arrays."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from voxconv._arrays.tensor import Tensor

# The question is NP-complete. Arrays that take more steps than this count as overlapping.
MAX_WORK = 100_000


def raw_view(tensor: Tensor, address: int) -> np.ndarray[Any, Any]:
    """A NumPy array of unsigned integers over the elements at `address`. It owns nothing."""
    interface = {
        "version": 3,
        "shape": tensor.shape,
        "strides": tuple(step * tensor.itemsize for step in tensor.strides),
        "typestr": f"=u{tensor.itemsize}",
        "data": (address, False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@functools.lru_cache(maxsize=512)
def _bounds(tensor: Tensor) -> tuple[int, int]:
    return tensor.bounds()


def overlap(first: Tensor, second: Tensor, distance: int) -> bool:
    """`distance` is in bytes, from the first element of `first` to that of `second`."""
    first_low, first_high = _bounds(first)
    second_low, second_high = _bounds(second)
    if distance + second_low >= first_high or distance + second_high <= first_low:
        return False
    origin = 2**62  # Never read.
    views = raw_view(first, origin), raw_view(second, origin + distance)
    try:
        return bool(np.shares_memory(*views, max_work=MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(tensor: Tensor) -> bool:
    if 0 in tensor.shape or tensor.is_packed(tensor.order):
        return False
    # If two elements collide, shift both until, on the first axis where they differ, one is at 0.
    for axis, size in enumerate(tensor.shape):
        head = tensor._replace(shape=tensor.shape[axis + 1 :], strides=tensor.strides[axis + 1 :])
        rest = tensor._replace(shape=(size - 1, *head.shape), strides=tensor.strides[axis:])
        if size > 1 and overlap(head, rest, tensor.strides[axis] * tensor.itemsize):
            return True
    return False
