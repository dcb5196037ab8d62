"""Which outputs are checked together."""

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

Indices = NDArray[np.intp]
MAX_ELEMENTS = 1 << 20  # Of the input and the output of some boxes, together.
SEED = 0


class Boxes(NamedTuple):
    """Boxes of output positions, all of one size."""

    corners: Indices  # A row of N, Z, P and Q for each.
    size: tuple[int, ...] = (1, 1, 1)

    def positions(self) -> tuple[Indices, ...]:
        """Their N, Z, P and Q, which broadcast to (boxes, *size)."""
        return grid(self.corners[:, 0], *map(self._along, range(3)))

    def _along(self, axis: int) -> Indices:
        return self.corners[:, axis + 1, np.newaxis] + np.arange(self.size[axis])

    def take(self, array: NDArray[Any]) -> Float64:
        """Their part of an array that broadcasts to the output."""
        positions = zip(self.positions(), array.shape, strict=False)
        return array[*(index if size > 1 else 0 * index for index, size in positions)].astype(float)


def grid(n: Indices, d: Indices, h: Indices, w: Indices) -> tuple[Indices, ...]:
    return n[:, None, None, None], d[:, :, None, None], h[:, None, :, None], w[:, None, None, :]


def _elements(call: HostCall, size: tuple[int, ...]) -> int:
    slots = map(Axis.span, call.axes, size)
    return int(math.prod(slots) * call.in_channels + math.prod(size) * call.out_channels)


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
