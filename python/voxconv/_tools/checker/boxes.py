"""Which outputs are checked together, and the part of the input that they read."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxconv._arrays import ceil_div
from voxconv._ops import Axis
from voxconv._ops.host import Float64, HostCall
from voxconv._ops.tiling import all_boxes
from voxconv.reference import _pad

Indices = NDArray[np.intp]
MAX_ELEMENTS = 1 << 20  # Of the input and the output of some boxes, together.
SEED = 0


class Boxes(NamedTuple):
    """Boxes of output positions, all of one size."""

    corners: Indices  # A row of N, Z, P and Q for each.
    size: tuple[int, ...] = (1, 1, 1)

    def positions(self) -> tuple[Indices, ...]:
        """Their N, Z, P and Q, which broadcast to (boxes, *size)."""
        return _grid(self.corners[:, 0], *map(self._along, range(3)))

    def _along(self, axis: int) -> Indices:
        return self.corners[:, axis + 1, np.newaxis] + np.arange(self.size[axis])

    def take(self, array: NDArray[Any]) -> Float64:
        """Their part of an array that broadcasts to the output."""
        positions = zip(self.positions(), array.shape, strict=False)
        return array[*(index if size > 1 else 0 * index for index, size in positions)].astype(float)

    def inputs(self, call: HostCall, margins: tuple[int, ...] = (0, 0, 0)) -> "Patches":
        """What they read, with `margins` more outputs on each side."""
        sources, axes = [], []
        for index, (axis, margin) in enumerate(zip(call.axes, margins, strict=True)):
            slots, local = _slots(axis, self.size[index] + 2 * margin)
            first = (self.corners[:, index + 1, np.newaxis] - margin) * axis.stride
            sources.append(_sources(axis, first + slots))
            axes.append(local)
        n, d, h, w = _grid(self.corners[:, 0], *sources)
        frames = call.history.shape[1]
        values = call.input[n, np.maximum(d - frames, 0), h, w].astype(float)
        if frames > 0 and d.min() < frames:
            earlier = call.history[n, np.minimum(d, frames - 1), h, w]
            np.copyto(values, earlier, "unsafe", where=(d < frames)[..., np.newaxis])
        values[(d < 0) | (h < 0) | (w < 0)] = 0
        return Patches(values, tuple(axes))


class Patches(NamedTuple):
    """The inputs of boxes, as a batch that needs no padding."""

    values: Float64
    axes: tuple[Axis, ...]


def _grid(n: Indices, d: Indices, h: Indices, w: Indices) -> tuple[Indices, ...]:
    return n[:, None, None, None], d[:, :, None, None], h[:, None, :, None], w[:, None, None, :]


def _slots(axis: Axis, outputs: int) -> tuple[Indices, Axis]:
    """The distances of the elements that some outputs read, and the axis that those make."""
    if axis.span(outputs) == axis.reach(outputs):
        local = Axis(axis.reach(outputs), axis.filter, axis.stride, axis.dilation)
        return np.arange(local.input), local
    taps = np.arange(outputs)[:, None] * axis.stride + np.arange(axis.filter) * axis.dilation
    return taps.ravel(), Axis(taps.size, axis.filter, stride=axis.filter)


def _sources(axis: Axis, padded: Indices) -> Indices:
    """The elements that lie at these places of the padded axis, with -1 for a zero."""
    inside = padded - axis.lo
    within = (inside >= 0) & (inside < axis.input)
    if axis.padding_mode == "zeros" or within.all():
        return np.where(within, inside, -1)
    # A negative side, which only a diagnosis tries, cuts elements off.
    widened = axis._replace(lo=max(axis.lo, 0), hi=max(axis.hi, 0))
    table = _pad(np.arange(axis.input), 0, widened)[widened.lo - axis.lo :]
    return np.where((padded >= 0) & (padded < axis.padded), table.take(padded, mode="clip"), -1)


def _elements(call: HostCall, size: tuple[int, ...]) -> int:
    slots = map(Axis.span, call.axes, size)
    return int(math.prod(slots) * call.input.shape[-1] + math.prod(size) * len(call.weight))


def whole_output(call: HostCall) -> Iterator[Boxes]:
    size = call.extents[1:]
    while _elements(call, size) > MAX_ELEMENTS and max(size) > 1:
        longest = size.index(max(size))
        size = (*size[:longest], ceil_div(max(size), 2), *size[longest + 1 :])
    together = max(MAX_ELEMENTS // _elements(call, size), 1)
    for (first, *corner), (count, *box) in all_boxes(call.extents, (together, *size)):
        yield Boxes(np.array([(n, *corner) for n in range(first, first + count)]), tuple(box))


def single_boxes(call: HostCall, positions: Indices) -> Iterator[Boxes]:
    together = max(MAX_ELEMENTS // _elements(call, (1, 1, 1)), 1)
    for first in range(0, len(positions), together):
        yield Boxes(positions[first : first + together])


def sample_positions(extents: tuple[int, ...], count: int) -> Indices:
    """At least `count` positions, with every corner, edge and face of the first and last sample.

    `count` is at most the number of all positions.
    """
    generator = np.random.default_rng(SEED)
    total = math.prod(extents)
    places = [{0, size - 1} for size in extents[:1]]
    places += [{0, size // 2, size - 1} for size in extents[1:]]
    borders = np.ravel_multi_index(tuple(np.array(list(itertools.product(*places))).T), extents)
    # Half of the drawn ones are moved onto a face, where most mistakes are.
    drawn = generator.choice(total, count, replace=False, shuffle=False)
    moved = np.array(np.unravel_index(drawn[: count // 2], extents))
    axes = generator.integers(1, 4, size=(count // 2,))
    ends = (np.array(extents)[axes] - 1) * generator.integers(0, 2, count // 2)
    moved[axes, np.arange(count // 2)] = ends
    fixed: Indices = np.union1d(borders, np.ravel_multi_index(tuple(moved), extents))
    others = generator.permutation(np.setdiff1d(drawn, fixed, assume_unique=True))
    chosen = np.union1d(fixed, others[: max(count - len(fixed), count // 2)])
    return np.array(np.unravel_index(chosen, extents)).T
