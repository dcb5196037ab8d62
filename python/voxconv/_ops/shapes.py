"""The rules that shapes obey, for every back end, the reference and the checker."""

from collections.abc import Sequence
from typing import NamedTuple

from voxconv._ops.conv import Axis
from voxconv._ops.layouts import AXIS_NAMES, Shape, check_extents, from_ncdhw, to_ncdhw
from voxconv._ops.norm import Normalization
from voxconv._ops.operands import Operands
from voxconv._ops.options import Options
from voxconv._ops.parts import resolve_parts
from voxconv._scalars import INT_LIMIT


class Shapes(NamedTuple):
    axes: tuple[Axis, ...]
    history_frames: int  # How many of the history's last frames are read.
    output_shape: Shape  # In the caller's layout.
    norms: tuple[Normalization, ...]  # One for each part, without its tensors.


def resolve_shapes(options: Options, shapes: Operands[Shape]) -> Shapes:
    """Checks shapes that are in the caller's layout, and works out the padding and the output."""
    joined, norms = resolve_parts(options, shapes)
    if options.convolves:
        resolved = Shapes(*_convolution(options, shapes._replace(input=joined)), norms)
    else:
        if options.trilinear:
            joined = (*joined[:-3], *(2 * extent for extent in joined[-3:]))
            check_extents("the doubled input", joined, ())
        axes = tuple(map(Axis, to_ncdhw(joined, options.channels_last, 1)[2:]))
        resolved = Shapes(axes, 0, joined, (_norm_alone(options, shapes, *norms),))
    shape = resolved.output_shape
    for name, given in (("residual", shapes.residual), ("out", shapes.out)):
        if given is not None and given != shape:
            raise ValueError(f"{name} must have the result's shape {shape}, but has {given}.")
    return resolved


def _norm_alone(options: Options, shapes: Operands[Shape], norm: Normalization) -> Normalization:
    if shapes.bias is not None or shapes.history is not None:
        raise ValueError("without a weight this is a norm, which takes no bias or history.")
    if norm.activation == "none":
        return norm._replace(activation=options.epilogue.activation, slope=options.epilogue.slope)
    if shapes.residual is not None or options.epilogue.activation != "none":
        raise ValueError(
            "a norm has one activation, which follows its residual, but the Normed already has "
            f"{norm.activation!r}. Give that as `activation`, beside the Normed."
        )
    return norm


def _convolution(options: Options, shapes: Operands[Shape]) -> tuple[tuple[Axis, ...], int, Shape]:
    if shapes.weight is None:
        raise TypeError("weight must be a NumPy, PyTorch or DLPack array, but is None.")
    filters, expected = check_weight(options, shapes.weight, shapes.bias)
    batch, channels, *extents = to_ncdhw(shapes.input, options.channels_last, 1)
    if channels != expected:
        raise _channel_mismatch(options, shapes.input, shapes.weight, expected)

    filter_extents = to_ncdhw(shapes.weight, options.channels_last, 1)[2:]
    depth, *rest = make_axes(
        options, extents, filter_extents, resolve_padding(options, filter_extents)
    )
    frames = _history_frames(options, shapes, (batch, channels, *(a.input for a in rest)), depth.lo)
    axes = (depth._replace(input=depth.input + frames, lo=depth.lo - frames), *rest)
    for name, axis in zip(AXIS_NAMES, axes, strict=True):
        if options.transposed and axis.output < 1:
            raise ValueError(
                f"a transposed convolution's padding is cut off its output, and {options.padding} "
                f"leaves a {name} of {axis.output} for input of shape {shapes.input}. Lower it."
            )
        if options.transposed and _extent(axis) >= INT_LIMIT:
            raise ValueError(
                f"a transposed output and its filter must span less than 2^31, but in {name}, "
                f"stride {options.stride} and dilation {options.dilation} make that "
                f"{_extent(axis)}."
            )
        _check_axis(name, axis)
    shape = from_ncdhw((batch, filters, *(axis.output for axis in axes)), options.channels_last)
    return axes, frames, shape[-len(shapes.input) :]


def make_axes(
    options: Options,
    extents: Sequence[int],
    filter_extents: Sequence[int],
    sides: Sequence[Sequence[int]],
) -> list[Axis]:
    """Without a history. Nothing is checked or compared, so the sizes may be symbolic."""
    axes = []
    for i, (size, taps, (lo, hi)) in enumerate(zip(extents, filter_extents, sides, strict=True)):
        stride, dilation, factor = options.stride[i], options.dilation[i], options.upsample[i]
        if options.transposed:
            full = dilation * (taps - 1)
            lo, hi = full - lo, full - hi + options.output_padding[i]
            axes.append(Axis((size - 1) * stride + 1, taps, 1, dilation, lo, hi, spacing=stride))
        else:
            mode = options.padding_mode[i]
            axes.append(Axis(size * factor, taps, stride, dilation, lo, hi, mode, factor))
    return axes


def weight_channels(options: Options, weight: Shape) -> tuple[int, int]:
    """The output's, and the input's."""
    whole, of_group = to_ncdhw(weight, options.channels_last, 1)[:2]
    both = whole, of_group * options.groups
    return both[::-1] if options.transposed else both


def check_weight(options: Options, weight: Shape, bias: Shape | None) -> tuple[int, int]:
    """Returns its `weight_channels`."""
    if len(weight) != 5:
        raise ValueError(f"weight must have 5 axes, but its shape is {weight}.")
    check_extents("weight", weight, weight)
    if weight[0] % options.groups != 0:
        raise ValueError(
            f"groups={options.groups} must divide the {weight[0]} "
            f"{'input' if options.transposed else 'output'} channels of weight, "
            f"whose shape is {weight}."
        )
    filters, channels = weight_channels(options, weight)
    if filters >= INT_LIMIT:
        raise ValueError(f"the output's channels must be fewer than 2^31, but are {filters}.")
    if bias is not None and bias != (filters,):
        raise ValueError(
            f"bias must have one value for each output channel, so the shape {(filters,)}, "
            f"but has {bias}."
        )
    return filters, channels


def _channel_mismatch(options: Options, input: Shape, weight: Shape, expected: int) -> ValueError:
    grouping = f" in {options.groups} groups" if options.groups > 1 else ""
    found = to_ncdhw(input, options.channels_last, 1)[1]
    message = (
        f"weight of shape {weight} expects {expected} input channels{grouping}, "
        f"but {'the joined ' * (len(options.norms) > 1)}input of shape {input} has {found}."
    )
    swapped = options._replace(channels_last=not options.channels_last)
    other = to_ncdhw(input, swapped.channels_last, 1)[1]
    if other in (expected, weight_channels(swapped, weight)[1]):
        axis, layout = ("last", "NDHWC") if swapped.channels_last else ("leading", "NCDHW")
        message += f' Its {axis} axis has {other}: did you mean layout="{layout}"?'
    elif options.transposed and found == weight_channels(options, weight)[0]:
        message += " A transposed weight has the input's channels first: swap its channel axes."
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


def _history_frames(
    options: Options, shapes: Operands[Shape], without_depth: Shape, front_padding: int
) -> int:
    """`without_depth` is N, C, H and W of the input, after it is joined and upsampled."""
    if shapes.history is None:
        return 0
    if options.transposed:
        raise ValueError(
            "a history takes the place of padding, and a transposed convolution has none: its "
            "`padding` is cut off the output. Join the frames to the input."
        )
    same_rank = len(shapes.history) == len(shapes.input)
    given = to_ncdhw(shapes.history, options.channels_last, 1) if same_rank else ()
    if given[:2] + given[3:] != without_depth:
        upsampled = f", upsampled by {options.upsample}," * (max(options.upsample) > 1)
        raise ValueError(
            f"history must have input's shape {shapes.input}{upsampled} on every axis but depth, "
            f"but has {shapes.history}."
        )
    frames = given[2]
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


def _extent(axis: Axis) -> int:
    return max(axis.lo, 0) + axis.input + max(axis.hi, 0)


def _check_axis(name: str, axis: Axis) -> None:
    padded = f"{axis.input} with padding ({axis.lo}, {axis.hi})"
    if axis.reach(1) > axis.padded:
        raise ValueError(
            f"the filter must fit in the padded input, but in {name} it spans {axis.reach(1)} "
            f"(extent {axis.filter}, dilation {axis.dilation}), and the input is {padded}."
        )
    if _extent(axis) >= INT_LIMIT:
        raise ValueError(f"a padded axis must be shorter than 2^31, but the {name} is {padded}.")
    if axis.padding_mode == "reflect" and max(axis.lo, axis.hi) >= axis.input:
        raise ValueError(
            f"reflect padding must be shorter than its axis, but the {name} is {padded}."
        )
