"""Runs a norm, or its statistics, in pieces that are within an adapter's limits."""

import math
from typing import Any

import numpy as np

from voxconv._arrays import Array, Tensor, ceil_div, round_up
from voxconv._backends.base import Addresses
from voxconv._backends.webgpu import staging
from voxconv._backends.webgpu.adapter import Device, Limits
from voxconv._backends.webgpu.pieces import QUAD
from voxconv._backends.webgpu.staging import Host
from voxconv._ops import Measure, Norm, Statistics
from voxconv._ops.tiling import all_boxes, innermost_box

# As in moments.wgsl and norm.wgsl.
RUN = 64
INVOCATIONS = 256
# The most that an element takes in any one buffer: its moments, or its four coefficients.
ELEMENT_BYTES = 16
NEUTRAL = (0.0, 1.0, 1.0, -0.0)  # For an absent mean, factor, scale and shift.


def largest_piece(op: Norm | Statistics, limits: Limits) -> tuple[int, ...]:
    """Along N, D, H and W. It has all the channels."""
    batch, channels, *extents = op.shape
    # The table of offsets has an entry for each index along each of the five axes.
    elements = min(limits.binding_bytes // ELEMENT_BYTES - 4, limits.workgroups * INVOCATIONS)
    if (room := elements // round_up(channels, QUAD)) < 1:
        raise ValueError(
            f"the webgpu back end takes at most {elements // QUAD * QUAD:,} channels in a norm or "
            f"a join, but there are {channels:,}."
        )
    return innermost_box((batch, *extents), room)


def run_norm(device: Device, op: Norm, box: tuple[int, ...], addresses: Addresses) -> None:
    batch, channels, *extents = op.shape
    norm, pitch, dtype = op.normalization, round_up(channels, QUAD), op.destination.dtype
    operands = norm.mean, norm.factor, norm.scale, norm.shift
    coefficients = [
        _view(tensor, addresses) if tensor else np.full((1,) * 5, neutral, np.float32)
        for tensor, neutral in zip(operands, NEUTRAL, strict=True)
    ]
    for corner, size in all_boxes((batch, *extents), box):
        region, positions = _region(corner, size), math.prod(size)
        target = _view(op.destination, addresses)[region]
        values = _view(op.input, addresses)[region] if op.input else np.zeros_like(target)
        input = device.upload(staging.with_channels_last(values))
        statistics = device.allocate(ELEMENT_BYTES)
        if norm.measure:
            statistics = _moments(device, norm.measure, input, dtype, (positions, channels, 1), 1)
        if op.residual:
            residual = _view(op.residual, addresses)[region]
            output = device.upload(staging.with_filters_last(residual, 1, pitch))
        else:
            output = device.allocate(positions * pitch * op.destination.itemsize)
        flags = norm.measure is not None, op.residual is not None
        integers = (
            *size,
            channels,
            pitch // QUAD,
            *flags,
            staging.activation_number(norm.activation),
        )
        job = device.upload(staging.uniform(integers, (norm.slope,)), uniform=True)
        tables = map(device.upload, _stage_coefficients(coefficients, op.shape, corner, size))
        grid = (ceil_div(positions * pitch // QUAD, INVOCATIONS),)
        pipeline = device.pipeline(("norm",), dtype, dtype)
        device.dispatch(pipeline, (job, input, *tables, statistics, output), grid)
        result = device.download(output).view(target.dtype).reshape(*size, pitch)
        target[...] = np.moveaxis(result[..., :channels], -1, 1)


def run_statistics(
    device: Device, op: Statistics, box: tuple[int, ...], addresses: Addresses
) -> None:
    """Of groups. Each piece's moments are merged with those before, which the host only holds."""
    batch, channels, *extents = op.shape
    measure, groups = op.measure, op.measure.groups
    totals = np.zeros((batch, op.destination.shape[2], groups, 4), np.float32)
    for corner, size in all_boxes((batch, *extents), box):
        region = _region(corner, size)
        own = totals[region[0], region[2] if measure.per_frame else slice(None)]
        domains = math.prod(own.shape[:2])
        input = device.upload(staging.with_channels_last(_view(op.input, addresses)[region]))
        shape = domains, math.prod(size) // domains, channels
        moments = _moments(device, measure, input, op.input.dtype, shape, groups)
        found = device.download(moments).view(np.float32).reshape(own.shape)
        if own[0, 0, 0, 0] > 0:
            pairs = device.upload(np.stack([own, found], axis=-2))
            moments = _merged(device, measure, pairs, domains * groups, 2)
            found = device.download(moments).view(np.float32).reshape(own.shape)
        own[...] = found
    both = np.concatenate([totals[..., 1], totals[..., 3]], axis=-1)
    _view(op.destination, addresses)[..., 0, 0] = both.swapaxes(1, 2)


def _view(tensor: Tensor, addresses: Addresses) -> Host:
    return Array(tensor, addresses[tensor.buffer]).numpy()


def _region(corner: tuple[int, ...], size: tuple[int, ...]) -> tuple[slice, ...]:
    samples, *spatial = (slice(i, i + n) for i, n in zip(corner, size, strict=True))
    return samples, slice(None), *spatial


def _moments(
    device: Device, measure: Measure, input: Any, dtype: str, shape: tuple[int, ...], groups: int
) -> Any:
    """Those of each group of lanes in each set, for an input of [set][element][lane]."""
    sets, length, lanes = shape
    partial = _reduce(device, measure, ("measure", dtype), input, sets * lanes, length, lanes)
    return _merged(device, measure, partial, sets * groups, lanes // groups * ceil_div(length, RUN))


def _merged(device: Device, measure: Measure, moments: Any, rows: int, length: int) -> Any:
    while length > 1:
        moments = _reduce(device, measure, ("merge", "float32"), moments, rows, length, 1)
        length = ceil_div(length, RUN)
    return moments


def _reduce(
    device: Device,
    measure: Measure,
    entry_and_dtype: tuple[str, str],
    input: Any,
    rows: int,
    length: int,
    lanes: int,
) -> Any:
    (entry, dtype), runs = entry_and_dtype, ceil_div(length, RUN)
    integers = rows, length, runs, lanes, measure.is_centred, measure.kind == "l2"
    job = device.upload(staging.uniform(integers, (measure.eps,)), uniform=True)
    output = device.allocate(rows * runs * ELEMENT_BYTES)
    pipeline = device.pipeline(("moments",), dtype, "float32", entry)
    device.dispatch(pipeline, (job, input, output), (ceil_div(rows * runs, INVOCATIONS),))
    return output


def _stage_coefficients(
    operands: list[Host], shape: tuple[int, ...], corner: tuple[int, ...], size: tuple[int, ...]
) -> tuple[Host, Host]:
    """The table of offsets, and each operand's elements that the piece needs, once."""
    batch, channels, *extents = shape
    ranges = [np.arange(i, i + n) for i, n in zip((*corner, 0), (*size, channels), strict=True)]
    columns, parts, start = [], [], 0
    for operand in operands:
        operand = np.moveaxis(operand, 1, -1)
        sizes = zip(ranges, (batch, *extents, channels), operand.shape, strict=True)
        indices = [along // (whole // own) for along, whole, own in sizes]
        part = operand[*(slice(along[0], along[-1] + 1) for along in indices)]
        offsets = [(i - i[0]) * math.prod(part.shape[a + 1 :]) for a, i in enumerate(indices)]
        offsets[0] += start
        columns.append(np.concatenate(offsets))
        parts.append(part.astype(np.float32).ravel())
        start += part.size
    return np.stack(columns, axis=-1).astype(np.uint32), np.concatenate(parts)
