"""A norm's values at any positions, and how far a correct kernel's may lie from them."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxconv._ops import Measure
from voxconv._ops.host import Float64
from voxconv._ops.operands import Part
from voxconv._ops.tiling import all_boxes, innermost_box
from voxconv._tools.checker.precision import FLOAT32_ROUNDOFF, FLOAT32_TINY, size_of

Positions = tuple[NDArray[np.intp], ...]  # N, D, H and W, which broadcast together.
MAX_ELEMENTS = 1 << 20  # That are read at a time for statistics.
MEAN_ROUNDINGS = 8
SUM_ROUNDINGS = 16


class Normalised(NamedTuple):
    scaled: Float64  # Before the shift.
    shift: Float64 | None
    slack: Float64  # Of `scaled`, from the sums in float32.
    centring: Float64  # More, from the mean's own rounding. It has the sign of the scale.


class Normaliser:
    def __init__(self, part: Part[NDArray[Any]], measure: Measure) -> None:
        self._part = part
        self._measure = measure
        *_, depth, height, width, channels = part.input.shape
        positions = (
            1 if measure.is_per_position else (1 if measure.per_frame else depth) * height * width
        )
        self._count = positions * channels // measure.groups

    def at(self, positions: Positions) -> Normalised:
        """All the channels there."""
        measure, count = self._measure, self._count
        x = self._part.input[positions].astype(float)
        if measure.is_per_position:
            mean = x.mean(-1, keepdims=True) if measure.is_centred else np.zeros(1)
            variance = ((x - mean) ** 2).mean(-1, keepdims=True)
        else:
            mean, variance = (self._repeated(each, positions) for each in self._of_groups)
        if measure.kind == "l2":
            factor = 1 / np.maximum(np.sqrt(count * variance), measure.eps)
        else:
            factor = 1 / np.sqrt(variance + measure.eps)
        normalised = (x - mean) * factor

        # Both errors are relative to the spread. Each partial mean is rounded at the size of the
        # mean, and what it is off by enters the variance too.
        summing = FLOAT32_ROUNDOFF * (SUM_ROUNDINGS + math.sqrt(count))
        centring = FLOAT32_ROUNDOFF * MEAN_ROUNDINGS * np.abs(mean) * factor
        underflow = FLOAT32_TINY * (count if measure.kind == "l2" else 1) * factor**2
        spread = np.sqrt(variance) * factor
        slack = summing * spread * measure.is_centred + np.abs(normalised) * (
            summing + centring * spread + underflow
        )

        scale, shift = (a if a is None else self._repeated(a, positions) for a in self._part[1:])
        if scale is not None:
            normalised, slack, centring = normalised * scale, slack * scale, centring * scale
        centring = np.where(np.isfinite(normalised + centring), centring, 0)
        return Normalised(normalised, shift, size_of(slack), centring)

    def _repeated(self, array: NDArray[Any], positions: Positions) -> Float64:
        *steps, by_channel = (
            n // own for n, own in zip(self._part.input.shape, array.shape, strict=True)
        )
        taken = array[*(index // step for index, step in zip(positions, steps, strict=True))]
        return np.asarray(taken.astype(float).repeat(by_channel, axis=-1))

    @functools.cached_property
    def _of_groups(self) -> tuple[Float64, Float64]:
        """The means and the variances, as (N, frames, 1, 1, groups)."""
        mean = self._average(lambda values, _: values)
        return mean, self._average(lambda values, own: (values - mean[own][..., np.newaxis]) ** 2)

    def _average(self, function: Any) -> Float64:
        input, measure = self._part.input, self._measure
        *extents, channels = input.shape
        box = innermost_box(extents, MAX_ELEMENTS // channels)
        sums = np.zeros((len(input), extents[1] if measure.per_frame else 1, 1, 1, measure.groups))
        for corner, size in all_boxes(extents, box):
            region = tuple(slice(i, i + n) for i, n in zip(corner, size, strict=True))
            own = region[: 1 + measure.per_frame]
            values = input[region].astype(float).reshape(*size, measure.groups, -1)
            over = (2, 3, 5) if measure.per_frame else (1, 2, 3, 5)
            sums[own] += function(values, own).sum(over, keepdims=True)[..., 0]
        return np.asarray(sums / self._count)
