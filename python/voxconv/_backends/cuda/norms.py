"""Shares a norm, or its statistics, among the blocks of the kernels in cpp/cuda/norm.

The split fixes the order of every sum, so it follows from the shapes alone, and not from the GPU.
"""

import math
from typing import NamedTuple

from voxconv._arrays import Tensor, ceil_div, round_up
from voxconv._backends.base import Step
from voxconv._backends.cuda.models import GpuModel
from voxconv._ops import Norm, Statistics
from voxconv._ops.features import features

KERNELS = {
    "norm": features(
        "rms l2 layer group groups per_frame mean factor scale shift residual "
        "relu leaky_relu slope silu gelu gelu_tanh"
    )
}
PARTIAL_MOMENTS = "partial moments"

# As in cpp/cuda/norm.
THREADS = 128
PARTIAL_FLOATS = 4

CHANNEL_STEPS = 4  # That a block of the pass takes, to pay for finding its positions.
TILES_PER_THREAD = 16  # That a block of statistics takes, to pay for storing its partial moments.
ENOUGH_BLOCKS = 1024


class Split(NamedTuple):
    """cpp/cuda/norm/norm.h says what these mean."""

    channel_lanes: int
    channels: int
    slices: int
    by_frame: bool


class NormLaunch(NamedTuple):
    op: Norm | Statistics
    split: Split | None  # The trilinear kernel needs none.
    workspaces: dict[str, Tensor]


def norm_step(op: Norm | Statistics, model: GpuModel) -> Step:
    if isinstance(op, Norm) and op.trilinear:
        launch = NormLaunch(op, None, {})
        return Step(op, 0, f"1 launch on {model.name}", "it is the one kernel for this", launch)
    batch, channels, depth, height, width = op.shape
    side = (op.input or op.destination).vector
    lanes, by_frame = _channel_lanes(op, side), _is_by_frame(op)
    domains = batch * (depth if by_frame else 1)
    tiles = (1 if by_frame else depth) * height * ceil_div(width, side)
    slices, own, workspaces = ceil_div(tiles, THREADS // lanes), lanes * side, {}
    if isinstance(op, Statistics):
        most = ceil_div(ENOUGH_BLOCKS, domains * ceil_div(channels, own))
        slices = min(ceil_div(slices, TILES_PER_THREAD), most)
        shape = (domains, channels, slices, PARTIAL_FLOATS)
        workspaces[PARTIAL_MOMENTS] = Tensor.packed(shape, "float32")
    else:
        own = channels if op.normalization.measure else own * CHANNEL_STEPS
    blocks = domains * slices * ceil_div(channels, own)
    launches = "2 launches" if workspaces else "1 launch"
    return Step(
        op,
        sum(tensor.nbytes for tensor in workspaces.values()),
        f"{launches} on {model.name}, in {blocks:,} block{'s' * (blocks > 1)}",
        "it is the one kernel for norms",
        NormLaunch(op, Split(lanes, own, slices, by_frame), workspaces),
    )


def _channel_lanes(op: Norm | Statistics, side: int) -> int:
    """Enough that each operand is read in whole sectors, and then as few idle ones as can be."""
    tensors = [op.input] if isinstance(op, Statistics) else [op.input, op.destination]
    vectors = ceil_div(op.shape[1], side)
    per_position = isinstance(op, Norm) and op.normalization.measure is not None
    if not per_position and all(tensor.strides[1] != 1 for tensor in tensors if tensor):
        # Long runs of positions, unless there are too few of those for a block.
        tiles = math.prod(op.shape[2:]) // side
        return next((n for n in (1, 2, 4) if tiles * n >= THREADS or n >= vectors), 8)
    # With more lanes a block has fewer positions, whose second reading the cache can then serve.
    # With fewer, it reads each channel's coefficients for more of them.
    choices = (8, 4, 2) if per_position else (4, 2)
    return 1 if vectors == 1 else min(choices, key=lambda lanes: round_up(vectors, lanes))


def _is_by_frame(op: Norm | Statistics) -> bool:
    """Whether what a block takes as the same for all its positions changes between frames."""
    if isinstance(op, Statistics):
        return op.measure.per_frame
    norm = op.normalization
    constants = [norm.factor, norm.scale, norm.shift]
    return any(tensor.shape[2] > 1 for tensor in constants if tensor)
