"""Tallies where an output is wrong, in memory that does not grow with it."""

import math

import numpy as np

from voxconv._ops.host import Float64, HostCall
from voxconv._tools.checker.boxes import Boxes, Indices
from voxconv._tools.checker.tolerance import Comparison

MAX_SUSPECTS = 32
MAP_CELLS = 128  # Along each side of a map.
N, Z, P, Q, K = range(5)
MAPS = ((P, Q), (Z, K))
ORDERS = {"NDHWC": (N, Z, P, Q, K), "NCDHW": (N, K, Z, P, Q)}


class Survey:
    """Indices are along N, Z, P, Q and K."""

    def __init__(self, call: HostCall) -> None:
        self._axes, self._frames = call.axes, (call.history.shape[1], 0, 0)
        order = ORDERS["NDHWC" if call.options.channels_last else "NCDHW"]
        self.callers_axes = order[-len(call.output_shape) :]
        self.shape = (*call.extents, call.out_channels)
        self.checked = 0
        self.mismatches = 0
        self.non_finite = 0  # Mismatches in which only one side is finite.
        self.inside = 0  # Mismatches that read no padding or history, and lie on no face.
        self.checked_inside = 0
        self.max_error = 0.0
        self.worst = ""
        self._worst_error = -1.0
        self.suspects: list[list[int]] = []  # Some positions that hold a mismatch.
        self.lowest = np.array(self.shape)
        self.highest = np.full(5, -1)
        self.first_offsets = dict.fromkeys(ORDERS, math.prod(self.shape))
        self.channels = np.zeros(self.shape[K], bool)
        self.maps = [np.zeros([min(self.shape[a], MAP_CELLS) for a in axes], int) for axes in MAPS]

    def add(self, boxes: Boxes, actual: Float64, expected: Float64, found: Comparison) -> None:
        errors, tolerance, wrong = found
        grid = np.broadcast_arrays(*boxes.positions())
        inside = self._is_inside(grid)
        self.checked += wrong.size
        self.checked_inside += int(inside.sum())
        self.max_error = max(self.max_error, float(errors.max()))
        if not wrong.any():
            return
        *local, channels = np.nonzero(wrong)
        indices = np.array([*(along[*local] for along in grid), channels])
        self.mismatches += len(channels)
        self.non_finite += int(np.isinf(errors).sum())
        self.inside += int(inside[*local].sum())
        self._locate(indices)

        errors = errors[wrong]
        if errors[which := int(errors.argmax())] > self._worst_error:
            self._worst_error = errors[which]
            self.worst = (
                f"output[{self._spell(indices[:, which])}] is {actual[wrong][which]:.8g}, "
                f"expected {expected[wrong][which]:.8g} within {tolerance[wrong][which]:.2g}"
            )
        finite = np.flatnonzero(np.isfinite(errors))
        if len(self.suspects) < MAX_SUSPECTS and len(finite) > 0:
            self.suspects += indices[:K, finite[:: -(-len(finite) // 8)]].T.tolist()

    def _is_inside(self, grid: tuple[Indices, ...]) -> np.ndarray:
        inside = np.ones(grid[0].shape, bool)
        for index, axis, first in zip(grid[1:], self._axes, self._frames, strict=True):
            start = index * axis.stride - axis.lo
            inside &= (start >= first) & (start + axis.reach(1) <= axis.input)
            if axis.padded == axis.input and axis.output > 2:
                inside &= (index > 0) & (index < axis.output - 1)
        return inside

    def _locate(self, indices: Indices) -> None:
        self.lowest = np.minimum(self.lowest, indices.min(axis=1))
        self.highest = np.maximum(self.highest, indices.max(axis=1))
        self.channels[indices[K]] = True
        for name, order in ORDERS.items():
            sizes = [self.shape[axis] for axis in order]
            offsets = np.ravel_multi_index(tuple(indices[list(order)]), sizes)
            self.first_offsets[name] = min(self.first_offsets[name], int(offsets.min()))
        for cells, axes in zip(self.maps, MAPS, strict=True):
            bins = (indices[a] * cells.shape[side] // self.shape[a] for side, a in enumerate(axes))
            np.add.at(cells, tuple(bins), 1)

    def _spell(self, index: Indices) -> str:
        return ", ".join(str(index[axis]) for axis in self.callers_axes)
