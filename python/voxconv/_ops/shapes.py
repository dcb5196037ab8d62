"""The rules that shapes obey, for every back end, the reference and the checker."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from voxconv._ops.conv import Axis
from voxconv._ops.operands import Operands
from voxconv._ops.options import Options
from voxconv._scalars import INT_LIMIT

AXIS_NAMES = ("depth", "height", "width")
Shape = tuple[int, ...]
T = TypeVar("T")


class Shapes(NamedTuple):
    axes: tuple[Axis, ...]
    history_frames: int  # How many of the history's last frames are read.
    output_shape: Shape  # In the caller's layout.


def to_ncdhw(values: tuple[T, ...], channels_last: bool, unbatched: T) -> tuple[T, ...]:
    """Reorders one value for each of the caller's axes. `unbatched` stands for a missing N."""
    if len(values) == 4:
        values = (unbatched, *values)
    return (values[0], values[4], *values[1:4]) if channels_last else values


def from_ncdhw(values: tuple[T, ...], channels_last: bool) -> tuple[T, ...]:
    return (values[0], *values[2:], values[1]) if channels_last else values


def resolve_shapes(options: Options, shapes: Operands[Shape]) -> Shapes:
    """Checks shapes that are in the caller's layout, and works out the padding and the output."""
    if len(shapes.input) not in (4, 5):
        raise ValueError(
            f"input must have 5 axes, or 4 for one sample, but its shape is {shapes.input}."
        )
    check_weight(options, shapes.weight, shapes.bias)
    batch, channels, *extents = to_ncdhw(shapes.input, options.channels_last, 1)
    filters, group_channels, *filter_extents = to_ncdhw(shapes.weight, options.channels_last, 1)
    _check_extents("input", shapes.input, (channels, *extents))
    if channels != group_channels * options.groups:
        raise _channel_mismatch(options, shapes, group_channels * options.groups, channels)

    sides = resolve_padding(options, filter_extents)
    frames = _history_frames(options, shapes, sides[0][0])
    extents[0] += frames
    sides[0] = (sides[0][0] - frames, sides[0][1])
    axes = tuple(
        Axis(extents[i], filter_extents[i], options.stride[i], options.dilation[i], *sides[i], mode)
        for i, mode in enumerate(options.padding_mode)
    )
    for name, axis in zip(AXIS_NAMES, axes, strict=True):
        _check_axis(name, axis)

    shape = from_ncdhw((batch, filters, *(axis.output for axis in axes)), options.channels_last)
    shape = shape[-len(shapes.input) :]
    for name, given in (("residual", shapes.residual), ("out", shapes.out)):
        if given is not None and given != shape:
            raise ValueError(f"{name} must have the result's shape {shape}, but has {given}.")
    return Shapes(axes, frames, shape)


def check_weight(options: Options, weight: Shape, bias: Shape | None) -> None:
    if len(weight) != 5:
        raise ValueError(f"weight must have 5 axes, but its shape is {weight}.")
    _check_extents("weight", weight, weight)
    if weight[0] % options.groups != 0:
        raise ValueError(
            f"groups={options.groups} must divide the {weight[0]} output channels of weight, "
            f"whose shape is {weight}."
        )
    if bias is not None and bias != weight[:1]:
        raise ValueError(
            f"bias must have one value for each output channel, so the shape {weight[:1]}, "
            f"but has {bias}."
        )


def _check_extents(name: str, shape: Shape, never_empty: Shape) -> None:
    if 0 in never_empty:
        raise ValueError(f"only the batch may be empty, but {name} has the shape {shape}.")
    if max(shape) >= INT_LIMIT:
        raise ValueError(f"every extent must be below 2^31, but {name} has the shape {shape}.")


def _channel_mismatch(
    options: Options, shapes: Operands[Shape], expected: int, found: int
) -> ValueError:
    grouping = f" in {options.groups} groups" if options.groups > 1 else ""
    message = (
        f"weight of shape {shapes.weight} expects {expected} input channels{grouping}, "
        f"but input of shape {shapes.input} has {found}."
    )
    swapped = not options.channels_last
    other = to_ncdhw(shapes.input, swapped, 1)[1]
    if other in (expected, to_ncdhw(shapes.weight, swapped, 1)[1] * options.groups):
        axis, layout = ("last", "NDHWC") if swapped else ("leading", "NCDHW")
        message += f' Its {axis} axis has {other}: did you mean layout="{layout}"?'
    return ValueError(message)


def same_padding(filter_extents: Sequence[int], dilation: Sequence[int]) -> list[tuple[int, int]]:
    totals = [(size - 1) * step for size, step in zip(filter_extents, dilation, strict=False)]
    return [(total // 2, total - total // 2) for total in totals]


def resolve_padding(options: Options, filter_extents: Sequence[int]) -> list[tuple[int, int]]:
    if not isinstance(options.padding, str):
        return list(options.padding)
    sides = same_padding(filter_extents, options.dilation)
    if options.padding == "causal":
        sides[0] = (sum(sides[0]), 0)
    return sides


def _history_frames(options: Options, shapes: Operands[Shape], front_padding: int) -> int:
    if shapes.history is None:
        return 0
    depth = -4 if options.channels_last else -3

    def without_depth(shape: Shape) -> Shape:
        return shape[:depth] + shape[depth + 1 :]

    same_rank = len(shapes.history) == len(shapes.input)
    if not same_rank or without_depth(shapes.history) != without_depth(shapes.input):
        raise ValueError(
            f"history must have input's shape {shapes.input} on every axis but depth, "
            f"but has {shapes.history}."
        )
    frames = shapes.history[depth]
    if frames > 0 and front_padding == 0:
        raise ValueError(
            f"history takes the place of padding in front of the depth axis, but that padding is "
            f'0, so none of its {frames} frames would be read. Did you mean padding="causal"?'
        )
    if frames > 0 and options.padding_mode[0] in ("reflect", "circular"):
        raise ValueError(
            f'history needs "zeros" or "replicate" padding in depth, '
            f"but the mode there is {options.padding_mode[0]!r}."
        )
    return min(frames, front_padding)


def _check_axis(name: str, axis: Axis) -> None:
    padded = f"{axis.input} with padding ({axis.lo}, {axis.hi})"
    if axis.reach(1) > axis.padded:
        raise ValueError(
            f"the filter must fit in the padded input, but in {name} it spans {axis.reach(1)} "
            f"(extent {axis.filter}, dilation {axis.dilation}), and the input is {padded}."
        )
    if axis.padded >= INT_LIMIT:
        raise ValueError(f"a padded axis must be shorter than 2^31, but the {name} is {padded}.")
    if axis.padding_mode == "reflect" and max(axis.lo, axis.hi) >= axis.input:
        raise ValueError(
            f"reflect padding must be shorter than its axis, but the {name} is {padded}."
        )
