"""The one validator: from a call's options and array descriptions to an op."""

import functools
from typing import NamedTuple

from voxconv._arrays import NUMPY_DTYPES, Tensor
from voxconv._arrays.overlap import overlaps_itself
from voxconv._arrays.tensor import CONTIGUOUS, has_channels_innermost
from voxconv._ops.conv import Conv, Filters, Geometry, Prologue
from voxconv._ops.layouts import check_size, to_ncdhw
from voxconv._ops.norm import Norm, Normalization
from voxconv._ops.operands import Operands, part_names
from voxconv._ops.options import Options
from voxconv._ops.shapes import resolve_shapes


class Result(NamedTuple):
    """What a fresh one is made from."""

    shape: tuple[int, ...]  # In the caller's layout.
    dtype: str
    order: tuple[int, ...]  # Those axes, the slowest in memory first.


@functools.lru_cache(maxsize=512)
def validate(
    options: Options, given: Operands[Tensor], order_from: tuple[Tensor, ...]
) -> tuple[Conv | Norm, Result]:
    """`order_from` are the arrays that set a fresh result's memory order."""
    out_dtype = check_dtypes(options, given)
    axes, frames, shape, norms = resolve_shapes(options, given.map(lambda tensor: tensor.shape))

    if options.result_channels_last is None:
        options = options._replace(result_channels_last=any(map(_is_channels_last, order_from)))
    order = options.result_order(len(shape))
    out = given.out or Tensor.packed(shape, out_dtype, order)
    _check_output(out)

    named = given._replace(out=out).items()
    tensors = {name: canonical(t, options.channels_last)._replace(buffer=name) for name, t in named}
    parts = Operands.named(tensors).parts(len(norms))
    norms = tuple(
        norm._replace(scale=part.scale, shift=part.shift)
        for norm, part in zip(norms, parts, strict=True)
    )
    result, residual = Result(shape, out_dtype, order), tensors.get("residual")
    if not options.convolves:
        return Norm(tensors["input"], norms[0], tensors["out"], residual, options.trilinear), result

    weight, filters = tensors["weight"], Filters()
    if options.transposed:
        weight, filters = _flipped(weight, options.groups)
    history = _last_frames(tensors["history"], frames) if frames > 0 else None
    op = Conv(
        sources=tuple(part.input for part in parts),
        weight=weight,
        geometry=Geometry(axes, options.groups),
        destination=tensors["out"],
        prologue=Prologue(history, norms if set(norms) != {Normalization()} else ()),
        epilogue=options.epilogue._replace(bias=tensors.get("bias"), residual=residual),
        fast_math=options.fast_math,
        filters=filters,
        float16_sums=options.accumulate == weight.dtype == "float16",
        winograd=options.winograd,
    )
    return op, result


def _flipped(weight: Tensor, groups: int) -> tuple[Tensor, Filters]:
    """A transposed weight with its taps reversed, and as ordinary filters if a view can be."""
    channels, group_filters, *taps = weight.shape
    weight = weight.stepped((0, 0, *(n - 1 for n in taps)), weight.shape, (1, 1, -1, -1, -1))
    by_channel, by_filter, *by_tap = weight.strides
    by_group = channels // groups * by_channel
    step = Tensor((groups, group_filters), (by_group, by_filter), "").merged_stride((0, 1))
    if step is None:
        return canonical(weight), Filters(transposed=True)
    shape = (groups * group_filters, channels // groups, *taps)
    return canonical(weight._replace(shape=shape, strides=(step, by_channel, *by_tap))), Filters()


def check_dtypes(options: Options, given: Operands[Tensor], first: str = "input") -> str:
    """Returns the result's dtype. `first` is what messages call the input."""
    for name, tensor in given.items():
        if tensor.dtype not in NUMPY_DTYPES:
            name = first if name == "input" else name
            raise TypeError(
                f"{name} must be float16, bfloat16 or float32, but is {tensor.dtype}. Convert it "
                'with .astype("float32"), or in PyTorch with .float().'
            )
    dtype = given.input.dtype
    out_dtype = options.out_dtype or dtype
    wide = tuple(dict.fromkeys((dtype, "float32")))
    same, either = f"the {first}'s dtype", f"the {first}'s dtype or float32"
    rules = {"weight": ((dtype,), same), "history": ((dtype,), same), "bias": (wide, either)}
    for index in range(count := len(options.norms)):
        name, scale, shift = part_names(index, count)
        rules[name] = (dtype,), "the first part's dtype"
        rules[scale] = rules[shift] = wide, either
    rules["out_dtype"] = (wide, either) if options.convolves else ((dtype,), same)
    setter = "set by out_dtype" if options.convolves else same
    rules["residual"] = rules["out"] = (out_dtype,), setter
    found = {name: tensor.dtype for name, tensor in given.items()} | {"out_dtype": out_dtype}
    for name, (allowed, rule) in rules.items():
        if found.get(name, allowed[0]) not in allowed:
            raise TypeError(
                f"{name} must be {' or '.join(allowed)} ({rule}), but is {found[name]}. Convert it."
            )
    return out_dtype


def canonical(tensor: Tensor, channels_last: bool = False) -> Tensor:
    """The tensor as NCDHW. An axis of one element may have any stride, so it gets a fixed one."""
    if len(tensor.shape) <= 2:  # A value for each channel, or each sample and channel.
        tensor = tensor._replace(shape=(*tensor.shape, 1, 1, 1), strides=(*tensor.strides, 0, 0, 0))
        channels_last = False
    shape = to_ncdhw(tensor.shape, channels_last, 1)
    strides = to_ncdhw(tensor.strides, channels_last, 0)
    fixed = tuple(strides[axis] if shape[axis] > 1 else int(axis == 1) for axis in CONTIGUOUS)
    return tensor._replace(shape=shape, strides=fixed)


def _is_channels_last(tensor: Tensor) -> bool:
    return has_channels_innermost(*tensor[:2]) and not tensor.is_packed(range(len(tensor.shape)))


def _last_frames(history: Tensor, frames: int) -> Tensor:
    batch, channels, depth, *rest = history.shape
    return canonical(history.part((0, 0, depth - frames, 0, 0), (batch, channels, frames, *rest)))


def _check_output(output: Tensor) -> None:
    check_size(output.shape, output.itemsize)
    if overlaps_itself(output):
        raise ValueError(
            f"out must have an address of its own for each element, but with shape {output.shape} "
            f"and strides {output.strides} it overlaps itself."
        )
