"""An op as the driver takes it: whole, or as phases that share a window.

cpp/cpu/driver/phases.h says how their outputs are interleaved.
"""

import functools
import math
from typing import NamedTuple

from voxconv._lowering.phases import phases_of
from voxconv._ops import Conv, Norm
from voxconv._ops.conv import Filters


class Form(NamedTuple):
    op: Conv  # It has the taps of all the phases, and as many outputs as the first.
    periods: tuple[int, ...]
    outputs: tuple[int, ...]  # Of the whole.
    phases: tuple[tuple[tuple[int, ...], Conv], ...]  # Those that have taps, with their places.
    taps: int  # Of all the phases together.
    most_taps: int  # Of any one.

    @property
    def places(self) -> int:
        return math.prod(map(min, self.periods, self.outputs))

    @property
    def sources(self) -> list[Norm]:
        """Each as a norm, which has nowhere else to write."""
        return list(map(Norm, self.op.sources, self.op.norms, self.op.sources))


def whole(op: Conv) -> Form:
    return Form(op, (1, 1, 1), op.extents[1:], (((0, 0, 0), op),), op.taps, op.taps)


@functools.lru_cache(maxsize=8)  # Every instruction set asks.
def interleaved(op: Conv) -> Form:
    """Or whole, if it has no phases."""
    phases = phases_of(op) if op.folds == Filters().folds else None
    if phases is None or (axes := phases.shared_axes()) is None:
        return whole(op)
    steps = ((place, phases.step(place)) for place in phases.places())
    own = tuple((place, step) for place, step in steps if isinstance(step, Conv))
    shape = (op.batch, op.out_channels, *(axis.output for axis in axes))
    shared = op.with_axes(axes)._replace(destination=op.destination._replace(shape=shape))
    taps = [step.taps for _, step in own]
    return Form(shared, phases.periods, op.extents[1:], own, sum(taps), max(taps))
