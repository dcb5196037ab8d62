"""Makes one long line of axes that follow each other in every tensor. No operand moves."""

import math
from typing import TypeVar

from voxconv._arrays import Tensor
from voxconv._ops import Conv, Norm, Statistics, map_tensors, tensors_of
from voxconv._scalars import INT_LIMIT

BATCH, DEPTH, HEIGHT, WIDTH = 0, 2, 3, 4
AnyOp = TypeVar("AnyOp", bound=Conv | Norm | Statistics)


def merged_into_width(op: AnyOp, shape: tuple[int, ...], outer: int) -> AnyOp | None:
    """The op's tensors with their axis `outer` made part of W, or None if one does not allow it.

    Each must have the extents of `shape` on both axes, or be the same all along both.
    """

    def varies(tensor: Tensor) -> bool:
        is_weight = isinstance(op, Conv) and tensor.buffer == op.weight.buffer
        return not is_weight and (tensor.shape[outer], tensor.shape[WIDTH]) != (1, 1)

    def can_merge(tensor: Tensor) -> bool:
        whole = all(tensor.shape[axis] == shape[axis] for axis in (outer, WIDTH))
        return whole and tensor.merged_stride((outer, WIDTH)) is not None

    def merge(tensor: Tensor) -> Tensor:
        if not varies(tensor):
            return tensor
        extents, strides = list(tensor.shape), list(tensor.strides)
        extents[outer], extents[WIDTH] = 1, length
        strides[outer], strides[WIDTH] = 0, tensor.merged_stride((outer, WIDTH)) or 0
        return tensor._replace(shape=tuple(extents), strides=tuple(strides))

    length = shape[outer] * shape[WIDTH]
    # Across another axis, it would leave the outputs out of order in memory.
    neighbours = math.prod(shape[max(outer + 1, DEPTH) : WIDTH]) == 1
    if neighbours and length < INT_LIMIT and all(map(can_merge, filter(varies, tensors_of(op)))):
        return map_tensors(op, merge)
    return None


def merge_norm_axes(op: Norm | Statistics) -> list[Norm | Statistics]:
    """Frames that have statistics of their own stay frames."""
    measure, _, factor, *_ = op.normalization
    per_frame = (measure and measure.per_frame) or (factor and factor.shape[DEPTH] > 1)
    for outer in (HEIGHT,) if per_frame else (HEIGHT, DEPTH):
        op = merged_into_width(op, op.shape, outer) or op
    return [op]
