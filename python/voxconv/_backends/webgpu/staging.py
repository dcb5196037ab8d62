"""Copies one piece's operands, whatever their strides, into the forms that the kernels read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxconv._arrays import round_up
from voxconv._backends.webgpu.pieces import Cut
from voxconv._ops import Axis, Conv
from voxconv._ops.options import ACTIVATIONS

Host = NDArray[Any]  # NCDHW.
Indices = NDArray[np.int64]


def source_indices(axis: Axis, first: int, outputs: int) -> Indices:
    """For each output and tap, the element that it reads, or -1. cpp/common/padding.h agrees."""
    starts = np.arange(first, first + outputs)[:, np.newaxis] * axis.stride - axis.lo
    at: Indices = (starts + np.arange(axis.filter) * axis.dilation).ravel()
    last = axis.input - 1
    if axis.padding_mode == "replicate":
        return at.clip(0, last)
    if axis.padding_mode == "reflect":
        return last - abs(last - abs(at))
    if axis.padding_mode == "circular":
        return at % axis.input
    return np.where((at >= 0) & (at <= last), at, -1)


def stage_input(
    input: Host, history: Host | None, axes: Sequence[Axis], sources: list[Indices]
) -> tuple[Host, Host, int]:
    """Gives each voxel that is read, once and unpadded; the offsets; and a sample's elements."""
    if history is None:
        sources = list(map(_stored, axes, sources))
    kept = [np.unique(indices[indices >= 0]) for indices in sources]
    shape = (len(input), *map(len, kept), input.shape[1])
    memory = np.zeros(round_up(max(math.prod(shape), 1), 2), input.dtype)
    voxels = np.moveaxis(memory[: math.prod(shape)].reshape(shape), -1, 1)
    frames = 0 if history is None else history.shape[2]
    cached = int(np.searchsorted(kept[0], frames))
    own = [kept[0][cached:] - frames, *kept[1:]]
    if history is not None:
        # It is stored at full size, and one table serves both, so here upsampling copies voxels.
        voxels[:, :, :cached] = _select(history, [kept[0][:cached], *kept[1:]])
        own = list(map(_stored, axes, own))
    voxels[:, :, cached:] = _select(input, own)
    offsets = [
        np.where(indices < 0, -1, np.searchsorted(used, indices) * math.prod(shape[axis + 2 :]))
        for axis, (indices, used) in enumerate(zip(sources, kept, strict=True))
    ]
    return memory, np.concatenate(offsets).astype(np.int32), math.prod(shape[1:])


def _stored(axis: Axis, indices: Indices) -> Indices:
    return np.where((indices >= 0) & (indices % axis.spacing == 0), indices // axis.expansion, -1)


def _select(array: Host, kept: list[Indices]) -> Host:
    if all(len(used) > 0 and (np.diff(used) == 1).all() for used in kept):
        return array[:, :, *(slice(used[0], used[-1] + 1) for used in kept)]
    d, h, w = np.ix_(*kept)
    return array[:, :, d, h, w]


def stage_filters(op: Conv, weight: Host) -> Host:
    """(K, C / groups, T, R, S). Folded taps are summed in float32, and rounded once."""
    if op.filters.transposed:
        by_group = weight.reshape(op.groups, -1, *weight.shape[1:])
        weight = by_group.swapaxes(1, 2).reshape(op.out_channels, -1, *weight.shape[2:])
    folded = weight
    for dim, (length, shift) in enumerate(op.folds, start=2):
        if length > 1:
            starts = np.arange(-shift, weight.shape[dim], length).clip(0)
            folded = np.add.reduceat(folded.astype(np.float32), starts, axis=dim)
    with np.errstate(over="ignore"):
        return folded.astype(weight.dtype, copy=False)


def with_channels_last(array: Host) -> Host:
    """Flat, in whole words."""
    memory = np.zeros(round_up(array.size, 2), array.dtype)
    moved = np.moveaxis(array, 1, -1)
    memory[: array.size].reshape(moved.shape)[...] = moved
    return memory


def with_filters_last(array: Host, axis: int, pitch: int) -> Host:
    """Moves the filters' axis last, and pads it with zeros."""
    moved = np.moveaxis(array, axis, -1)
    staged = np.zeros((*moved.shape[:-1], pitch), array.dtype)
    staged[..., : moved.shape[-1]] = moved
    return staged


def describe_piece(cut: Cut, sample_elements: int, terms: range) -> Host:
    """The struct Piece."""
    op = cut.op
    integers = (
        math.prod(cut.box), *cut.box[1:], *op.filter_shape[2:], sample_elements,
        op.group_in_channels, cut.group_filters, cut.groups * cut.group_filters,
        cut.pitch // 4, terms.start, terms.stop, op.epilogue.residual is not None,
        activation_number(op.epilogue.activation),
    )  # fmt: skip
    return uniform(integers, (op.epilogue.alpha, op.epilogue.slope))


def activation_number(name: str) -> int:
    return ("none", *ACTIVATIONS).index(name)


def uniform(integers: Sequence[int], reals: Sequence[float]) -> Host:
    """A struct of u32 and then f32 fields, in whole vectors."""
    words = [np.array(integers, np.uint32), np.array(reals, np.float32).view(np.uint32)]
    return np.pad(np.concatenate(words), (0, -(len(integers) + len(reals)) % 4))
