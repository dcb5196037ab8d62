"""What an op must do, whichever kernel runs it, and the least time that takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from voxconv._ops.conv import Conv
from voxconv._ops.norm import Norm, Normalization
from voxconv._ops.tensors import tensors_of


@dataclass(frozen=True)
class Cost:
    """What `voxconv.plan(...).cost` is. Workspace, packing and Winograd do not change it."""

    ops: int  # docs/interface.md says how they are counted.
    bytes_read: int  # Each operand, once.
    bytes_written: int
    units: str  # Whose peak applies: "matrix", or for a depthwise layer or a norm "scalar".

    def __str__(self) -> str:
        return (
            f"{self.ops:,} operations on {self.units} units; "
            f"{self.bytes_read:,} bytes read and {self.bytes_written:,} written"
        )


def cost_of(op: Conv | Norm) -> Cost:
    outputs = math.prod(op.destination.shape)
    if isinstance(op, Norm):
        ops, scalar = outputs * _norm_ops(op.normalization), True
    else:
        norms = zip(op.sources, op.norms, strict=True)
        ops = sum(math.prod(source.shape) * _norm_ops(norm) for source, norm in norms)
        scalar = op.groups > 1 and op.group_in_channels == 1
        terms = op.taps * op.group_in_channels
        if any(axis.spacing > 1 for axis in op.axes):  # Each input meets each tap once.
            inputs = op.batch * math.prod(axis.stored for axis in op.axes)
            ops += 2 * inputs * op.out_channels * terms
        else:
            ops += outputs * (2 * terms - 1)
    return Cost(
        ops=ops,
        bytes_read=sum(tensor.nbytes for tensor in tensors_of(op)) - op.destination.nbytes,
        bytes_written=op.destination.nbytes,
        units="scalar" if scalar else "matrix",
    )


def _norm_ops(norm: Normalization) -> int:
    """For each element: square, add and multiply; to centre it, add and subtract too."""
    statistics = 0 if norm.measure is None else 5 if norm.measure.is_centred else 3
    return statistics + bool(norm.scale) + bool(norm.shift)


class Peaks(NamedTuple):
    """A device's best rates a second, for one dtype."""

    matrix_ops: float
    scalar_ops: float
    bytes: float
    source: str


class Roofline(NamedTuple):
    arithmetic_seconds: float
    memory_seconds: float

    @property
    def floor_seconds(self) -> float:
        return max(self)

    @property
    def bound(self) -> str:
        return "arithmetic" if self.arithmetic_seconds >= self.memory_seconds else "memory"


def roofline(cost: Cost, peaks: Peaks) -> Roofline:
    rate = peaks.matrix_ops if cost.units == "matrix" else peaks.scalar_ops
    return Roofline(cost.ops / rate, (cost.bytes_read + cost.bytes_written) / peaks.bytes)
