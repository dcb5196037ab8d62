"""Cuts a norm into patches. They fix the order of every sum, so the threads have no say in them."""

import math
from typing import NamedTuple

from voxconv._arrays import Tensor, ceil_div, round_up
from voxconv._ops import Norm, Statistics
from voxconv._ops.tiling import even_share

LINE = 16  # Floats in a cache line.
BAND = 4  # Rows that the micro-kernels take at once.
PATCH_FLOATS = 4 << 10  # So many stay in the L1 cache between two passes.
# A patch that has to take in every channel of its positions may fill some of the L2 cache.
WIDE_PATCH_FLOATS = 64 << 10
RUN = 256  # The least that is worth reading of a row in one go.
MIN_CHANNELS_LAST = 4  # Rows of fewer channels are slower than positions that lie apart.

ENOUGH_ITEMS = 64
PATCHES_PER_SLICE = 32
ELEMENTS_PER_THREAD = 1 << 16  # Less work than this does not pay for waking a thread.


class Patching(NamedTuple):
    """cpp/cpu/norm/patch.h says what these mean."""

    positions: int
    channels: int
    channels_last: bool
    slices: int
    threads: int


def choose_patching(op: Norm | Statistics, threads: int) -> Patching:
    batch, channels, depth, height, width = op.shape
    measure = op.normalization.measure
    per_position = measure is not None and measure.is_per_position
    last = _is_channels_last(op.input if isinstance(op, Statistics) else op.destination)
    transposes = op.input is not None and _is_channels_last(op.input) != last

    if isinstance(op, Norm) and op.trilinear:
        last, own = True, _share(channels, PATCH_FLOATS // 8)
        positions = _share(width, PATCH_FLOATS // round_up(own, LINE), 2)
    elif transposes or (per_position and not last):
        # Many rows are read at once, each from a stream of its own.
        own = _share(channels, WIDE_PATCH_FLOATS // RUN * (4 if per_position else 1))
        positions = _share(width, max(min(RUN, WIDE_PATCH_FLOATS // own), PATCH_FLOATS // own))
    elif last:
        own = _share(channels, WIDE_PATCH_FLOATS if per_position else PATCH_FLOATS // 8)
        # A channel's moments are merged once for each patch, so there it needs many positions.
        least = 32 if isinstance(op, Statistics) and not per_position else BAND
        positions = _share(width, max(PATCH_FLOATS // round_up(own, LINE), least), BAND)
    else:
        positions = _share(width, PATCH_FLOATS // min(channels, BAND))
        own = _share(channels, PATCH_FLOATS // round_up(positions, LINE), BAND)

    slices = 1
    if measure is not None and not per_position:
        frames = depth if measure.per_frame else 1
        patches = depth // frames * height * ceil_div(width, positions)
        wanted = ceil_div(ENOUGH_ITEMS, batch * frames * ceil_div(channels, own))
        slices = min(wanted, ceil_div(patches, PATCHES_PER_SLICE))
    threads = max(1, min(threads, math.prod(op.shape) // ELEMENTS_PER_THREAD))
    return Patching(positions, own, last, slices, threads)


def _is_channels_last(tensor: Tensor) -> bool:
    (_, channels, *_, width), (_, by_channel, *_, by_position) = tensor.shape, tensor.strides
    if channels < MIN_CHANNELS_LAST or width == 1:
        return channels > width
    return abs(by_channel) < abs(by_position)


def _share(total: int, limit: int, unit: int = LINE) -> int:
    """The size of even parts, in whole units."""
    return min(total, even_share(ceil_div(total, unit), limit // unit) * unit)
