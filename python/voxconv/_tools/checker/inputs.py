"""The input that boxes of outputs read: normalised, joined, upsampled and padded."""

from typing import NamedTuple

import numpy as np

from voxconv._arrays import NUMPY_DTYPES
from voxconv._ops import Axis
from voxconv._ops.host import Float64, HostCall
from voxconv._tools.checker.boxes import Boxes, Indices, grid
from voxconv._tools.checker.norms import Normaliser, Positions
from voxconv._tools.checker.precision import (
    FLOAT32_ROUNDOFF,
    STEEPEST_ACTIVATION,
    roundoff_of,
    size_of,
)
from voxconv.reference import _activate, _pad


class NormErrors(NamedTuple):
    """How the values that a kernel multiplies may differ from the exact ones."""

    slack: Float64  # At the most, in float32.
    centring: Float64  # What an error in the mean would add.
    rounding: Float64  # What rounding the exact value to the input's dtype would add.
    noise: Float64  # The size of the roundings to that dtype along the way.


class Patches(NamedTuple):
    """The inputs of boxes, as a batch that needs no padding."""

    values: Float64
    axes: tuple[Axis, ...]
    errors: NormErrors | None


class Inputs:
    def __init__(self, call: HostCall) -> None:
        self._parts, self._norms = call.parts, call.norms
        pairs = zip(call.parts, call.norms, strict=True)
        self.normalisers = [norm.measure and Normaliser(part, norm.measure) for part, norm in pairs]
        known = call.input.dtype in NUMPY_DTYPES.values()
        self.dtype = call.input.dtype if known else np.dtype(np.float32)

    def under(self, boxes: Boxes, call: HostCall, margins: tuple[int, ...] = (0, 0, 0)) -> Patches:
        """With `margins` more outputs on each side. The call has our parts, but any axes."""
        sources, axes = [], []
        for index, (axis, margin) in enumerate(zip(call.axes, margins, strict=True)):
            slots, local = _slots(axis, boxes.size[index] + 2 * margin)
            first = (boxes.corners[:, index + 1, np.newaxis] - margin) * axis.stride
            sources.append(_sources(axis, first + slots))
            axes.append(local)
        n, d, h, w = grid(boxes.corners[:, 0], *sources)
        frames = call.history.shape[1]
        own = list(zip((np.maximum(d - frames, 0), h, w), call.axes, strict=True))
        values, errors = self._at((n, *(np.maximum(i, 0) // axis.expansion for i, axis in own)))

        zero = (d < 0) | (h < 0) | (w < 0)
        for indices, axis in own:
            zero |= indices % axis.spacing != 0
        if frames > 0 and d.min() < frames:
            earlier = call.history[n, np.minimum(d, frames - 1), h, w]
            np.copyto(values, earlier, "unsafe", where=(d < frames)[..., np.newaxis])
        values[zero] = 0
        for error in errors or ():
            error[zero | (d < frames)] = 0
        return Patches(values, tuple(axes), errors)

    def _at(self, positions: Positions) -> tuple[Float64, NormErrors | None]:
        if len(self._parts) == 1 and not any(self.normalisers):
            return self._parts[0].input[positions].astype(float), None
        each_part = [self._part_at(index, positions) for index in range(len(self._parts))]
        values, *errors = (np.concatenate(same, axis=-1) for same in zip(*each_part, strict=True))
        return values, NormErrors(*errors) if any(self.normalisers) else None

    def _part_at(self, index: int, positions: Positions) -> tuple[Float64, ...]:
        norm, normaliser = self._norms[index], self.normalisers[index]
        if normaliser is None:
            values = self._parts[index].input[positions].astype(float)
            return values, *(np.zeros_like(values),) * 4
        scaled, shift, slack, centring = normaliser.at(positions)
        before = scaled if shift is None else scaled + shift
        values = _activate(before, norm)
        steepest = max(STEEPEST_ACTIVATION, abs(norm.slope))
        sizes = steepest * np.maximum(size_of(scaled), size_of(before))
        rounding = values.astype(self.dtype).astype(float) - values
        return (
            values,
            steepest * slack + 8 * FLOAT32_ROUNDOFF * sizes,
            steepest * centring,
            np.where(np.isfinite(rounding), rounding, 0),
            roundoff_of(self.dtype) * sizes + steepest * np.abs(centring) / 2,
        )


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
