"""Brings operands to the form that the vector kernels read: channels last, in whole vectors.

im2col along an axis moves its taps into the channels, of the input and of the weight alike, which
leaves a convolution whose filter is one tap long there.
"""

import functools
import math
from typing import NamedTuple

from voxconv._arrays import CHANNELS_LAST, Tensor, round_up
from voxconv._lowering.gemm import patch_order, patches_as_channels
from voxconv._ops import canonical
from voxconv._ops.conv import Axis, Conv, Filters, Geometry, Prologue
from voxconv._ops.features import features

STEP_CHANNELS = 32  # What a tensor-core kernel reads at one tap, used or not.
SPATIAL = (2, 3, 4)
PACKED_INPUT, PACKED_WEIGHT, FOLDED_WEIGHT = "packed input", "packed weight", "folded weight"
# The gather and fold kernels take these in, so the kernel after them need not.
GATHERED_FEATURES = features("history replicate reflect circular upsample spacing transposed folds")

PerAxis = tuple[bool, ...]
NO_AXES: PerAxis = (False, False, False)


class Packing(NamedTuple):
    """What is copied first."""

    weight: Conv | None = None  # The op of the gather kernel's copy.
    input: PerAxis | None = None  # The axes of im2col.
    fold: Conv | None = None  # The op of the fold kernel, which comes before both.


def in_vectors(tensor: Tensor | None) -> bool:
    """Whether each voxel's channels can be read in place as aligned 16-byte vectors."""
    if tensor is None:
        return True
    batch, channel, *spatial = tensor.strides
    whole = all(step % tensor.vector == 0 for step in (tensor.shape[1], batch, *spatial))
    return tensor.aligned and channel == 1 and whole


def reads_in_place(op: Conv) -> bool:
    return in_vectors(op.input) and in_vectors(op.history) and not op.is_expanded


def with_ordinary_filters(op: Conv) -> tuple[Conv, Conv | None]:
    """The op on what the fold kernel writes, and that kernel's op, if the weight needs it."""
    if op.filters == Filters():
        return op, None
    filters = canonical(
        Tensor.packed(op.filter_shape, op.weight.dtype, CHANNELS_LAST, FOLDED_WEIGHT)
    )
    geometry = Geometry(tuple(map(Axis, filters.shape[2:])), op.groups)
    # The kernel reads no source.
    fold = Conv((filters,), op.weight, geometry, filters, filters=op.filters)
    return op._replace(weight=filters, filters=Filters()), fold


@functools.lru_cache(maxsize=8)  # Every row of the table asks.
def for_tensor_cores(op: Conv) -> tuple[Conv, Packing]:
    """The op on its packed weight, if it needs one."""
    if (order := patch_order(op)) is not None:
        # Only the weight's order kept it from being lowered to a GEMM.
        weight = gather_weight(_permuted(op.weight, (0, order[-1], *order[:-1])), (True,) * 3)
        alike = Tensor.packed(op.weight.shape, op.weight.dtype, (0, *order), PACKED_WEIGHT)
        (gemm,) = patches_as_channels(op._replace(weight=alike))
        if in_vectors(gemm.input):
            return gemm, Packing(weight)
    axes = None if reads_in_place(op) else _im2col_axes(op) if op.groups == 1 else NO_AXES
    moves_taps = axes and any(a and axis.filter > 1 for a, axis in zip(axes, op.axes, strict=True))
    if not moves_taps and in_vectors(op.weight) and op.weight.merged_stride(SPATIAL) is not None:
        return op, Packing(input=axes)
    weight = gather_weight(op.weight, axes or NO_AXES)
    return op._replace(weight=weight.destination), Packing(weight, axes)


def _permuted(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    shape, strides = (tuple(each[axis] for axis in order) for each in tensor[:2])
    return tensor._replace(shape=shape, strides=strides)


def _im2col_axes(op: Conv) -> PerAxis:
    """Where windows do not overlap, so that it is free, or where a step is mostly empty."""
    channels = op.in_channels
    chosen = []
    for axis in reversed(op.axes):
        chosen.append(axis.stride >= axis.filter or channels * axis.filter <= STEP_CHANNELS)
        channels *= axis.filter if chosen[-1] else 1
    return tuple(reversed(chosen))


def _gather(source: Tensor, history: Tensor | None, axes: tuple[Axis, ...], buffer: str) -> Conv:
    """The gather kernel's op, whose output has the channels under each tap side by side."""
    channels = source.shape[1] * math.prod(axis.filter for axis in axes)
    shape = (source.shape[0], round_up(channels, source.vector), *(axis.output for axis in axes))
    destination = Tensor.packed(shape, source.dtype, CHANNELS_LAST, buffer)
    # The kernel reads no weight.
    return Conv((source,), source, Geometry(axes), destination, Prologue(history))


def gather_input(op: Conv, im2col: PerAxis) -> Conv:
    """It upsamples, joins the history, and pads. The other axes are copied as they are."""
    axes = tuple(
        axis if chosen else axis._replace(filter=1, stride=1, dilation=1)
        for axis, chosen in zip(op.axes, im2col, strict=True)
    )
    return _gather(op.input, op.history, axes, PACKED_INPUT)


def gather_weight(weight: Tensor, im2col: PerAxis = NO_AXES) -> Conv:
    extents = zip(weight.shape[2:], im2col, strict=True)
    axes = tuple(Axis(n, n if chosen else 1) for n, chosen in extents)
    return _gather(weight, None, axes, PACKED_WEIGHT)


def after_gathering(op: Conv, im2col: PerAxis, keep_channels: bool) -> Conv:
    """The convolution that remains. With `keep_channels` it leaves the added zeros unread."""
    input = gather_input(op, im2col).destination
    axes = tuple(
        Axis(extent) if chosen else Axis(extent, axis.filter, axis.stride, axis.dilation)
        for extent, axis, chosen in zip(input.shape[2:], op.axes, im2col, strict=True)
    )
    if keep_channels:
        input = input._replace(shape=(op.batch, op.in_channels, *input.shape[2:]))
    return op.reading(input, None, axes)
