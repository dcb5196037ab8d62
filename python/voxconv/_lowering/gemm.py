"""Restates convolutions that are plain GEMMs as such. No operand moves."""

from voxconv._arrays import Tensor
from voxconv._lowering.lines import BATCH, DEPTH, HEIGHT, WIDTH, merged_into_width
from voxconv._ops import Axis, Conv, canonical
from voxconv._scalars import INT_LIMIT


def patch_order(op: Conv) -> list[int] | None:
    """If each output has a patch of its own, whose elements are evenly spaced: the weight's axes
    as they lie in that patch, the slowest first. That is how vision transformers give patches."""
    if op.groups > 1 or op.history or op.taps == 1 or op.taps * op.in_channels >= INT_LIMIT:
        return None
    if op.is_expanded:
        return None
    if any(a.lo or a.hi or (a.output > 1 and a.stride < a.reach(1)) for a in op.axes):
        return None
    patch = _patch(op)
    order = [axis for axis in patch.order if axis != BATCH]
    return None if patch.merged_stride(order) is None else order


def _patch(op: Conv) -> Tensor:
    steps = (step * a.dilation for step, a in zip(op.input.strides[DEPTH:], op.axes, strict=True))
    return op.input._replace(shape=op.weight.shape, strides=(*op.input.strides[:DEPTH], *steps))


def patches_as_channels(op: Conv) -> list[Conv]:
    """Views each such patch as one voxel, if the weight lies in the same order."""
    order = patch_order(op)
    if order is None or (weight_step := op.weight.merged_stride(order)) is None:
        return [op]
    channels = op.taps * op.in_channels
    steps = (step * a.stride for step, a in zip(op.input.strides[DEPTH:], op.axes, strict=True))
    input = op.input._replace(
        shape=(op.batch, channels, *op.extents[1:]),
        strides=(op.input.strides[BATCH], _patch(op).merged_stride(order) or 0, *steps),
    )
    weight = op.weight._replace(
        shape=(op.out_channels, channels, 1, 1, 1),
        strides=(op.weight.strides[0], weight_step, 0, 0, 0),
    )
    axes = tuple(Axis(axis.output) for axis in op.axes)
    return [op.reading(canonical(input), None, axes)._replace(weight=weight)]


def merge_pointwise_axes(op: Conv) -> list[Conv]:
    """Makes one long line of the axes on which each output reads only the input at its place."""
    for outer in (HEIGHT, DEPTH, BATCH):
        pointwise = _is_pointwise(op, WIDTH) and _is_pointwise(op, outer)
        if pointwise and (merged := merged_into_width(op, op.destination.shape, outer)):
            axes = (
                Axis(merged.destination.shape[index]) if index in (outer, WIDTH) else axis
                for index, axis in enumerate(op.axes, start=DEPTH)
            )
            op = merged.with_axes(tuple(axes))
    return [op]


def _is_pointwise(op: Conv, index: int) -> bool:
    if index == BATCH:
        return True
    axis = op.axes[index - DEPTH]
    alone = axis.filter == 1 and axis.lo == axis.hi == 0 and axis.output == axis.input
    return alone and not (index == DEPTH and op.history)
