"""Steps that move or repeat elements: views, joins, padding and upsampling."""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxconv.torch._fusion.graph import FRAMES, Step, itself, permute_by, upsample_by
from voxconv.torch._fusion.recognise.table import are_numbers, aten, integers, recognises
from voxconv.torch._geometry import example_value, fixed, sides_of

SIZES = (int, torch.SymInt)


@recognises(Tensor.view, Tensor.reshape, torch.reshape, aten.view.default, aten.reshape.default)
@recognises(Tensor.flatten, torch.flatten, aten.flatten.using_ints)
@recognises(Tensor.unflatten, torch.unflatten, aten.unflatten.int)
@recognises(Tensor.squeeze, torch.squeeze, aten.squeeze.dim)
@recognises(Tensor.unsqueeze, torch.unsqueeze, aten.unsqueeze.default)
def _reshape(input: Any, *sizes: Any, **named: Any) -> Step | None:
    """The session makes its replay, from the result's shape."""
    if any(isinstance(each, torch.dtype | Tensor) for each in (*sizes, *named.values())):
        return None
    return Step("reshape", (input,), None, itself)


@recognises(Tensor.permute, torch.permute, aten.permute.default)
def _permute(input: Any, *dims: Any) -> Step | None:
    order = integers(dims[0] if len(dims) == 1 else dims, rank := input.dim())
    return permute_by(tuple(a % rank for a in order))._replace(inputs=(input,)) if order else None


@recognises(Tensor.transpose, torch.transpose, aten.transpose.int)
def _transpose(input: Any, dim0: Any, dim1: Any) -> Step | None:
    order = list(range(input.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(input, order)


@recognises(Tensor.movedim, torch.movedim, aten.movedim.int)
def _movedim(input: Any, source: Any, destination: Any) -> Step | None:
    order = list(range(input.dim()))
    destination = order[destination]
    order.insert(destination, order.pop(source))
    return _permute(input, order)


@recognises(Tensor.__getitem__)
def _index(input: Any, index: Any) -> Step | None:
    """The setting has the first element and the count for each of the input's axes."""
    entries = index if isinstance(index, tuple) else (index,)
    unnamed = input.dim() - sum(each is not None and each is not ... for each in entries)
    whole = [slice(None)] * unnamed
    spelled = [one for each in entries for one in (whole if each is ... else [each])]
    box = []
    for size, each in zip(input.shape, [e for e in spelled if e is not None] + whole, strict=False):
        if type(each) in SIZES:
            box.append((_bound(each, size, 0), 1))
        elif _is_run(each):
            first = _bound(each.start, size, 0)
            box.append((first, _bound(each.stop, size, size) - first))
        else:
            return None
    return Step("slice", (input,), tuple(box), lambda x: x[index])


def _is_run(entry: Any) -> bool:
    if not isinstance(entry, slice):
        return False
    are_sizes = all(e is None or type(e) in SIZES for e in (entry.start, entry.stop, entry.step))
    return are_sizes and entry.step in (None, 1)


def _bound(given: Any, size: Any, default: Any) -> Any:
    return default if given is None else max(given + size, 0) if given < 0 else min(given, size)


@recognises(Tensor.select, torch.select, aten.select.int)
def _along(input: Any, dim: Any, index: Any) -> Step | None:
    return _index(input, (slice(None),) * range(input.dim())[dim] + (index,))


@recognises(aten.slice.Tensor)
def _slice(input: Any, dim: Any = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return _along(input, dim, slice(start, end, step))


@recognises(Tensor.split, torch.split, aten.split.Tensor, aten.split_with_sizes.default)
def _split(input: Any, split_size: Any, dim: Any = 0) -> list[Any] | None:
    sizes = split_size
    if not isinstance(split_size, tuple | list):
        if type(split_size) is not int or split_size < 1 or type(input.shape[dim]) is not int:
            return None
        sizes = [split_size] * len(range(0, input.shape[dim], split_size))
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    parts = [_along(input, dim, slice(*pair)) for pair in bounds]
    return parts if parts and all(parts) else None


@recognises(Tensor.expand_as, aten.expand_as.default)
def _expand_as(input: Any, other: Any) -> Step:
    shape = other.shape
    return Step("expand", (input,), None, lambda x: x.expand(shape))


@recognises(Tensor.contiguous, aten.contiguous.default)
def _contiguous(input: Any, *, memory_format: Any = torch.contiguous_format) -> Any:
    if memory_format not in (torch.contiguous_format, 0):  # The latter is TorchScript's.
        return None
    return input if input.is_contiguous() else Step("copy", (input,), None, itself, format_of=())


@recognises(Tensor.clone, torch.clone, aten.clone.default)
def _clone(input: Any, *, memory_format: Any = None) -> Step | None:
    return Step("clone", (input,), None, itself) if memory_format is None else None


@recognises(Tensor.repeat, aten.repeat.default)
def _repeat(input: Any, *sizes: Any) -> Step | None:
    counts = integers(sizes[0] if len(sizes) == 1 else sizes, 5)
    if not counts or input.dim() != 5 or counts[:FRAMES] + counts[FRAMES + 1 :] != (1,) * 4:
        return None
    return Step("repeat", (input,), None, lambda x: x.repeat(counts))


@recognises(F.pad, torch._C._nn.pad, aten.pad.default)
def _pad(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Step | None:
    widths: Any = tuple(fixed(width) if type(width) in SIZES else None for width in pad)
    if None in widths or not 0 < len(widths) <= 2 * (input.dim() - 2) or min(widths) < 0:
        return None
    if value is not None and (not are_numbers(value) or value != 0):
        return None
    keeps_format = mode == "constant" or (mode != "circular" and input.is_cpu)
    replay = functools.partial(F.pad, pad=widths, mode=mode)
    return Step("pad", (input,), (sides_of(widths), mode), replay, format_of=(0,) * keeps_format)


@recognises(aten.constant_pad_nd.default)
def _constant_pad(input: Any, pad: Any, value: Any = 0) -> Step | None:
    return _pad(input, pad, value=value)


@recognises(torch.cat, torch.concat, torch.concatenate)
@recognises(aten.cat.default, aten.concat.default, aten.concatenate.default)
def _cat(tensors: Any, dim: Any = 0) -> Step | None:
    rank, dtype = tensors[0].dim(), tensors[0].dtype
    axis = range(rank)[dim]
    if any((tensor.dim(), tensor.dtype) != (rank, dtype) for tensor in tensors):
        return None
    parts = tuple(tensor for tensor in tensors if tensor.shape[axis] > 0)
    kind = "join" if axis == 1 else "frames" if (axis, rank) == (FRAMES, 5) else "cat"
    replay: Any = itself if len(parts) == 1 else lambda *arrays: torch.cat(arrays, axis)
    step = Step(kind, parts, None, replay, format_of=tuple(range(len(parts))))
    return None if not parts else step._replace(kind="copy") if len(parts) == 1 else step


@recognises(torch.stack, aten.stack.default)
def _stack(tensors: Any, dim: Any = 0) -> Step:
    axis = range(tensors[0].dim() + 1)[dim]
    return Step("stack", tuple(tensors), axis, lambda *arrays: torch.stack(arrays, axis))


def _factors(input: Any, size: Any, scale_factor: Any) -> tuple[int, ...] | None:
    """For depth, height and width. PyTorch finds a source in floating point, which only powers of
    two get right at any size."""
    extents = input.shape[2:]
    given = scale_factor if size is None else size
    given = given if isinstance(given, tuple | list) else [given] * len(extents)
    if size is not None:
        pairs = list(zip(given, extents, strict=False))
        given = [example_value(new) // max(example_value(old), 1) for new, old in pairs]
        if scale_factor or any(new != f * old for f, (new, old) in zip(given, pairs, strict=True)):
            return None
    if len(given) != len(extents) or not are_numbers(*given) or any(f % 1 or f < 1 for f in given):
        return None
    factors = (1, 1, *map(int, given))[-3:]
    return factors if all(factor.bit_count() == 1 for factor in factors) else None


@recognises(F.interpolate)
@recognises(aten.upsample_nearest3d.vec, aten.upsample_nearest2d.vec)
@recognises(aten._upsample_nearest_exact3d.vec, aten._upsample_nearest_exact2d.vec)
def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
) -> Step | None:
    factors = _factors(input, size, scale_factor)
    if factors and mode in ("nearest", "nearest-exact"):  # By whole factors, the two agree.
        return upsample_by(factors)._replace(inputs=(input,), format_of=(0,))
    if mode != "trilinear" or factors != (2, 2, 2) or align_corners or antialias:
        return None
    replay = functools.partial(F.interpolate, scale_factor=2, mode="trilinear")
    return Step("trilinear", (input,), None, replay, format_of=(0,))


@recognises(aten.upsample_trilinear3d.vec)
def _trilinear(input: Any, size: Any, align_corners: Any, scale_factors: Any) -> Step | None:
    return _interpolate(input, size, scale_factors, "trilinear", align_corners)


@recognises(Tensor.repeat_interleave, torch.repeat_interleave, aten.repeat_interleave.self_int)
def _repeat_interleave(
    input: Any, repeats: Any, dim: Any = None, *, output_size: None = None
) -> Step | None:
    axes = range(2, input.dim())
    if (axis := range(input.dim())[dim]) not in axes:
        return None
    step = _interpolate(input, None, [repeats if each == axis else 1 for each in axes])
    return step and step._replace(format_of=())
