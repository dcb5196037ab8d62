"""The WebGPU back end's plans and launches."""

import functools
import math
import operator
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from voxconv._arrays import Array, ceil_div
from voxconv._backends.base import (
    Addresses,
    Backend,
    Context,
    Plan,
    Snapshot,
    Step,
    add_host_temporaries,
)
from voxconv._backends.webgpu import norms, pieces, staging
from voxconv._backends.webgpu.adapter import Device, Limits, open_device
from voxconv._backends.webgpu.pieces import Cut, Share
from voxconv._backends.webgpu.staging import Host
from voxconv._ops import Conv, Norm, Operands, Statistics
from voxconv._ops.features import Features, features
from voxconv._ops.tiling import all_boxes

REASONS = {
    "tiled": "a group has enough filters to share its input in workgroup memory",
    "direct": "a group's filters are too few, or too odd a number, for a tile",
}
# Both kernels get these from staging.py and convolution.wgsl.
FEATURES = features(
    "groups history replicate reflect circular upsample spacing transposed folds "
    "alpha bias residual relu leaky_relu slope silu gelu gelu_tanh"
)
NORM_FEATURES = features(
    "rms l2 layer group groups per_frame mean factor scale shift residual "
    "relu leaky_relu slope silu gelu gelu_tanh"
)


class WebGpuBackend(Backend):
    name = "webgpu"

    def describe(self) -> str:
        device = open_device()
        return device.name + ", a software adapter and not a GPU" * device.is_software

    def kernels(self) -> Mapping[str, Features]:
        return dict.fromkeys(pieces.KERNELS, FEATURES)

    def norm_kernels(self) -> Mapping[str, Features]:
        return {"norm": NORM_FEATURES}

    def target(self, ordinal: int | None, device: str | None) -> Limits:
        self.refuse_device(device)
        return open_device().limits

    def rank(self, op: Conv, offered: Collection[str], target: Limits) -> Mapping[str, str]:
        return {name: name for name in pieces.candidates(op) if name in offered}

    def refusal(self, op: Conv, candidate: str, target: Limits) -> str:
        return "a group's filters must be a multiple of 4"

    def step(self, op: Conv, settings: str, target: Limits) -> Step:
        cut = pieces.cut_to_fit(op, settings, target)
        workspace = sum(cut.buffer_bytes().values())
        return Step(op, workspace, _summary(cut.pieces), REASONS[settings], cut)

    def norm_step(self, op: Norm | Statistics, kernel: str, target: Limits) -> Step:
        box, (batch, channels, *extents) = norms.largest_piece(op, target), op.shape
        count = math.prod(map(ceil_div, (batch, *extents), box))
        workspace = 2 * math.prod(box) * channels * (op.input or op.destination).itemsize
        return Step(op, workspace, _summary(count), "it is the one kernel for norms", box)

    def run(self, plan: Plan, addresses: Addresses, context: Context) -> None:
        device, temporaries = open_device(), add_host_temporaries(plan, addresses)
        with device.in_use():
            for step in plan._steps:
                if isinstance(step.op, Conv):
                    _convolve(device, step.work, addresses, context.snapshot)
                elif isinstance(step.op, Norm):
                    norms.run_norm(device, step.op, step.work, addresses)
                else:
                    norms.run_statistics(device, step.op, step.work, addresses)
        del temporaries


def _summary(count: int) -> str:
    return f"{count} piece{'s' * (count > 1)}, copied to the adapter and back"


def _convolve(device: Device, cut: Cut, addresses: Addresses, snapshot: Snapshot | None) -> None:
    op, bias, residual = cut.op, cut.op.epilogue.bias, cut.op.epilogue.residual
    tensors = Operands(op.input, None, bias, op.history, residual, op.destination)
    arrays = tensors.map(lambda tensor: Array(tensor, addresses[tensor.buffer]).numpy())
    weight = Array(op.weight, addresses[op.weight.buffer]).numpy()
    all_filters = functools.cache(lambda: staging.stage_filters(op, weight))
    for share in cut.shares():
        filters = share.filters.stop - share.filters.start
        part = cut._replace(groups=share.groups, group_filters=filters // share.groups)
        kept: dict[Hashable, Any] = snapshot.packed if snapshot else {}
        if (key := (device, op.weight, op.filters, bias, share.filters.start, filters)) not in kept:
            kept[key] = _upload_filters(device, all_filters(), arrays.bias, share, part.pitch)
        for corner, box in all_boxes(op.extents, cut.box):
            _run_piece(device, part._replace(box=box), share, corner, arrays, kept[key])


def _upload_filters(
    device: Device, filters: Host, bias: Host | None, share: Share, pitch: int
) -> list[Any]:
    weight = np.moveaxis(filters[share.filters], 1, -1)
    bias = np.zeros(0) if bias is None else bias[0, share.filters, 0, 0, 0]
    both = weight, bias.astype(np.float32)
    return [device.upload(staging.with_filters_last(array, 0, pitch)) for array in both]


def _run_piece(
    device: Device,
    cut: Cut,
    share: Share,
    corner: tuple[int, ...],
    arrays: Operands[Host],
    weight_and_bias: list[Any],
) -> None:
    op, sizes = cut.op, cut.buffer_bytes()
    samples, *spatial = map(slice, corner, map(operator.add, corner, cut.box))
    region = samples, share.filters, *spatial
    sources = list(map(staging.source_indices, op.axes, corner[1:], cut.box[1:]))
    history = None if arrays.history is None else arrays.history[samples, share.channels]
    input = arrays.input[samples, share.channels]
    voxels, offsets, sample_elements = staging.stage_input(input, history, op.axes, sources)
    if arrays.residual is None:
        output = device.allocate(sizes["output"])
    else:
        output = device.upload(staging.with_filters_last(arrays.residual[region], 1, cut.pitch))
    inputs = device.upload(offsets), device.upload(voxels)
    buffers = *inputs, *weight_and_bias, output, device.allocate(sizes["partial sums"])

    pipeline = device.pipeline(("convolution", cut.kernel), op.input.dtype, op.destination.dtype)
    for first in range(0, cut.terms, pieces.MAX_TERMS):
        terms = range(first, min(first + pieces.MAX_TERMS, cut.terms))
        piece = device.upload(staging.describe_piece(cut, sample_elements, terms), uniform=True)
        device.dispatch(pipeline, (piece, *buffers), cut.grid())

    assert arrays.out is not None
    target = arrays.out[region]
    result = device.download(output).view(target.dtype).reshape(*cut.box, cut.pitch)
    target[...] = np.moveaxis(result[..., : target.shape[1]], -1, 1)
