"""Chooses a kernel, and cuts an op into pieces that are within an adapter's limits."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from voxconv._arrays import ceil_div, round_up
from voxconv._backends.webgpu.adapter import Limits
from voxconv._ops import Conv
from voxconv._ops.tiling import even_share, largest_box

KERNELS = ("tiled", "direct")
QUAD = 4  # Filters that an invocation computes.
TILE = 64  # Positions, and filters, of a workgroup of `tiled`.
DIRECT_INVOCATIONS = 256
MIN_TILED_FILTERS = 12

# An operating system resets a GPU that is busy for two seconds, and Mesa's software driver ends an
# invocation's loops, in silence, after 65,535 turns. So one dispatch does no more than this.
MAX_MULTIPLY_ADDS = 1 << 34
MAX_TERMS = 1 << 13


def candidates(op: Conv) -> tuple[str, ...]:
    filters = op.group_out_channels
    if op.groups > 1 and filters % QUAD != 0:
        return ("direct",)
    return KERNELS if filters >= MIN_TILED_FILTERS else KERNELS[::-1]


class Share(NamedTuple):
    """Some output channels: whole groups, or a part of one."""

    filters: slice
    channels: slice
    groups: int


class Cut(NamedTuple):
    """The largest piece."""

    op: Conv
    kernel: str
    groups: int
    group_filters: int
    box: tuple[int, ...]  # Along N, Z, P and Q.

    @property
    def terms(self) -> int:
        return self.op.taps * self.op.group_in_channels

    @property
    def pitch(self) -> int:
        return round_up(self.groups * self.group_filters, QUAD)

    @property
    def pieces(self) -> int:
        op = self.op
        whole = (op.groups, op.group_out_channels, *op.extents)
        return math.prod(map(ceil_div, whole, (self.groups, self.group_filters, *self.box)))

    def shares(self) -> Iterator[Share]:
        op = self.op
        channels, filters = op.group_in_channels, op.group_out_channels
        starts = range(0, op.groups, self.groups), range(0, filters, self.group_filters)
        for group, first in itertools.product(*starts):
            end = min(group + self.groups, op.groups)
            last_filter = (end - 1) * filters + min(first + self.group_filters, filters)
            own_channels = slice(group * channels, end * channels)
            yield Share(slice(group * filters + first, last_filter), own_channels, end - group)

    def grid(self) -> tuple[int, ...]:
        positions = math.prod(self.box)
        if self.kernel == "tiled":
            return ceil_div(positions, TILE), ceil_div(self.group_filters, TILE), self.groups
        return ceil_div(positions * self.pitch // QUAD, DIRECT_INVOCATIONS), 1, 1

    def buffer_bytes(self) -> dict[str, int]:
        op, (samples, *outputs) = self.op, self.box
        spans = (min(axis.input, axis.span(n)) for axis, n in zip(op.axes, outputs, strict=True))
        inputs = samples * math.prod(spans) * self.groups * op.group_in_channels
        sums = math.prod(self.box) * self.pitch
        return {
            "offsets": 4 * sum(n * axis.filter for n, axis in zip(outputs, op.axes, strict=True)),
            "input": round_up(inputs * op.input.itemsize, 4),
            "weight": self.terms * self.pitch * op.weight.itemsize,
            "bias": 4 * self.pitch,
            "output": sums * op.destination.itemsize,
            "partial sums": 4 * (sums if self.terms > MAX_TERMS else QUAD),
        }

    def fits(self, limits: Limits) -> bool:
        work = math.prod(self.box) * self.pitch * min(self.terms, MAX_TERMS)
        return (
            max(self.buffer_bytes().values()) <= limits.binding_bytes
            and max(self.grid()) <= limits.workgroups
            and work <= MAX_MULTIPLY_ADDS
        )


def cut_to_fit(op: Conv, kernel: str, limits: Limits) -> Cut:
    """First the weight is cut, as little as one position needs, and then the positions."""
    cut = Cut(op, kernel, op.groups, op.group_out_channels, (1, 1, 1, 1))
    while not cut.fits(limits) and cut.groups > 1:
        cut = cut._replace(groups=even_share(op.groups, cut.groups // 2))
    while not cut.fits(limits) and cut.group_filters > QUAD:
        cut = cut._replace(group_filters=round_up(cut.group_filters // 2, QUAD))
    if not cut.fits(limits):
        raise ValueError(
            f"the webgpu back end needs {QUAD} filters to fit in a buffer of "
            f"{limits.binding_bytes:,} bytes, but each has {cut.terms:,} weights."
        )
    return cut._replace(box=largest_box(op, lambda box: cut._replace(box=box).fits(limits)))
