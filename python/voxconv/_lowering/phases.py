"""Restates a convolution on an upsampled or spaced input as several on the input as it is stored.

Along an axis that is expanded n times, every n-th output meets the stored elements in the same way.
Those outputs are one *phase*: an ordinary convolution, which writes every n-th element of the
result. On a spaced axis it has only the taps that meet no inserted zero. On an upsampled one, the
taps that meet copies of one element are folded into their sum.
"""

import itertools
import math
from typing import NamedTuple

from voxconv._arrays import Tensor, ceil_div
from voxconv._lowering.norms import with_sources_copied
from voxconv._ops import Axis, Conv, Features, Norm, Normalization, Op, canonical
from voxconv._ops.conv import UNFOLDED

# A kernel that declares this computes all the phases itself, from one copy of their inputs.
INTERLEAVES = "interleaves"
MAX_PHASES = 4096
MAX_FOLDED_TAPS = 64  # So many of the contract's integers still have an exact sum in bfloat16.


class AxisPhase(NamedTuple):
    axis: Axis | None  # None if its outputs meet only inserted zeros.
    taps: range  # Of the weight.
    fold: tuple[int, int] = UNFOLDED


class Phases(NamedTuple):
    """Those of one op. An axis that is left as it is has the period 1."""

    op: Conv
    periods: tuple[int, ...]
    along: tuple[tuple[AxisPhase, ...], ...]  # For each axis, by the place of the first output.

    def places(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*(range(len(phases)) for phases in self.along)))

    def step(self, place: tuple[int, ...]) -> Conv | Norm:
        op = self.op
        phases = [along[index] for along, index in zip(self.along, place, strict=True)]
        counts = map(len, map(range, place, op.extents[1:], self.periods))
        shape = (op.batch, op.out_channels, *counts)
        op = op.writing(
            lambda tensor: canonical(tensor.stepped((0, 0, *place), shape, (1, 1, *self.periods)))
        )
        axes = tuple(phase.axis for phase in phases if phase.axis)
        if len(axes) < len(phases):
            _, activation, slope, bias, residual = op.epilogue
            norm = Normalization(shift=bias, activation=activation, slope=slope)
            return Norm(None, norm, op.destination, residual)
        filters = op.filters._replace(folds=tuple(phase.fold for phase in phases))
        weight = _taps_of(op.weight, [phase.taps for phase in phases])
        return op.with_axes(axes)._replace(weight=weight, filters=filters)

    def shared_axes(self) -> tuple[Axis, ...] | None:
        """Axes whose taps are those of all the phases. None if few of those would be used."""
        axes = []
        for whole, period, along in zip(self.op.axes, self.periods, self.along, strict=True):
            own = [phase.axis for phase in along if phase.axis]
            lo = max(axis.lo for axis in own)
            taps = lo + max(axis.reach(1) - axis.lo for axis in own)
            if period > 1 and taps > 2 * whole.filter + 1:
                return None
            shared = own[0]._replace(filter=taps, dilation=1, lo=lo)
            axes.append(shared.piece(0, ceil_div(whole.output, period)) if period > 1 else whole)
        return tuple(axes)


def phases_of(op: Conv) -> Phases | None:
    """None if no axis can be cut."""
    if op.history:
        return None
    periods, along = [], []
    count = folded = 1
    for axis in op.axes:
        phases = min(axis.expansion, axis.output)
        summed = min(axis.upsample, axis.filter)
        fits = count * phases <= MAX_PHASES and folded * summed <= MAX_FOLDED_TAPS
        if fits and (cut := _cut(axis, phases)):
            count, folded = count * phases, folded * summed
            periods.append(axis.expansion)
            along.append(cut)
        else:
            periods.append(1)
            along.append((AxisPhase(axis, range(axis.filter)),))
    return Phases(op, tuple(periods), tuple(along)) if max(periods) > 1 else None


def into_phases(op: Conv, taken_in: Features) -> list[Op]:
    if op.history:  # It is stored at full size, so kernels find each element by its indices.
        return [op]
    op = op.with_axes(tuple(map(_without_reflection, op.axes)))
    phases = phases_of(op)
    if phases is None or (INTERLEAVES in taken_in and phases.shared_axes()):
        return [op]
    copies: list[Op] = []
    source = op.sources[0]
    if INTERLEAVES not in taken_in and source.strides[1] != 1 and len(phases.places()) > 1:
        # Or each phase would make such a copy for itself.
        *copies, last = with_sources_copied(op)
        assert isinstance(last, Conv)
        phases = phases._replace(op=last)
    return [*copies, *map(phases.step, phases.places())]


def history_apart(op: Conv, taken_in: Features) -> list[Op]:
    """Leaves the history to the first frames of the output, so that the rest can be phases."""
    depth, frames = op.axes[0], op.history_frames
    first = ceil_div(depth.lo + frames, depth.stride)
    if not op.history or not op.is_expanded or first >= depth.output:
        return [op]
    batch, outputs, *plane = op.extents
    rest = op.piece((0, first, 0, 0), (batch, outputs - first, *plane))
    depth = rest.axes[0]._replace(input=depth.input - frames, lo=rest.axes[0].lo + frames)
    rest = rest.with_axes((depth, *op.axes[1:]))
    rest = rest._replace(prologue=op.prologue._replace(history=None))
    return [op.piece((0, 0, 0, 0), (batch, first, *plane)), rest]


def _without_reflection(axis: Axis) -> Axis:
    """A reflection that stays among the copies of the last element only repeats that."""
    repeats = axis.padding_mode == "reflect" and max(axis.lo, axis.hi) < axis.upsample
    return axis._replace(padding_mode="replicate") if repeats else axis


def _cut(axis: Axis, count: int) -> tuple[AxisPhase, ...]:
    if axis.spacing > 1:
        phases = tuple(_spaced_phase(axis, place) for place in range(count))
        return phases if any(phase.axis for phase in phases) else ()
    is_dense = axis.stride == 1 and (axis.dilation == 1 or axis.filter == 1)
    if axis.upsample > 1 and is_dense and axis.padding_mode != "reflect":
        return tuple(_upsampled_phase(axis, place) for place in range(count))
    return ()


def _spaced_phase(axis: Axis, place: int) -> AxisPhase:
    common = math.gcd(axis.spacing, axis.dilation)
    step = axis.spacing // common
    for tap in range(min(step, axis.filter)):
        start, excess = divmod(place - axis.lo + tap * axis.dilation, axis.spacing)
        if excess == 0:
            taps = range(tap, axis.filter, step)
            return AxisPhase(
                _phase_axis(axis, place, start, len(taps), axis.dilation // common), taps
            )
    return AxisPhase(None, range(0))


def _upsampled_phase(axis: Axis, place: int) -> AxisPhase:
    start, shift = divmod(place - axis.lo, axis.upsample)
    taps = (shift + axis.filter - 1) // axis.upsample + 1
    fold = UNFOLDED if taps == axis.filter else (axis.upsample, shift if taps > 1 else 0)
    return AxisPhase(_phase_axis(axis, place, start, taps, 1), range(axis.filter), fold)


def _phase_axis(axis: Axis, place: int, start: int, taps: int, dilation: int) -> Axis:
    """`start` is the stored element under the first tap of the first output."""
    own = Axis(axis.stored, taps, 1, dilation if taps > 1 else 1, -start, 0, axis.padding_mode)
    return own.piece(0, len(range(place, axis.output, axis.expansion)))


def _taps_of(weight: Tensor, taps: list[range]) -> Tensor:
    corner, steps = (0, 0, *(each.start for each in taps)), (1, 1, *(each.step for each in taps))
    return canonical(weight.stepped(corner, (*weight.shape[:2], *map(len, taps)), steps))
