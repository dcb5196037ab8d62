"""Leaves out the taps that only ever meet zero padding, and the padding that no tap meets."""

from voxconv._arrays import ceil_div
from voxconv._ops import Axis, Conv, canonical


def drop_idle_taps(op: Conv) -> list[Conv]:
    """The first frame of a causal video, or a still image, needs a third of the filter."""
    firsts, axes = zip(*map(_trimmed, op.axes), strict=True)
    shape = (*op.weight.shape[:2], *(axis.filter for axis in axes))
    weight = canonical(op.weight.part((0, 0, *firsts), shape))
    return [op.with_axes(axes)._replace(weight=weight)]


def _trimmed(axis: Axis) -> tuple[int, Axis]:
    """The first tap that is needed, and the axis from there on."""
    if axis.lo == axis.hi == 0:
        return 0, axis._replace(padding_mode="zeros")
    first = max(ceil_div(axis.lo - (axis.output - 1) * axis.stride, axis.dilation), 0)
    last = min((axis.lo + axis.input - 1) // axis.dilation, axis.filter - 1)
    if axis.padding_mode != "zeros" or first > last:
        return 0, axis
    lo, hi = axis.lo - first * axis.dilation, axis.hi - (axis.filter - 1 - last) * axis.dilation
    return first, axis._replace(filter=last - first + 1, lo=lo, hi=hi)
