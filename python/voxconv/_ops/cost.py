"""What a convolution must do, whichever kernel runs it, and the least time that takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from voxconv._ops.conv import Conv


@dataclass(frozen=True)
class Cost:
    """What `voxconv.plan(...).cost` is. Workspace, packing and Winograd do not change it."""

    ops: int  # 2k - 1 for each output, where k is the taps times the channels of a group.
    bytes_read: int  # Each operand, once.
    bytes_written: int
    units: str  # Whose peak applies: "matrix", or for a depthwise layer "scalar".

    def __str__(self) -> str:
        return (
            f"{self.ops:,} operations on {self.units} units; "
            f"{self.bytes_read:,} bytes read and {self.bytes_written:,} written"
        )


def cost_of(op: Conv) -> Cost:
    terms = op.taps * op.group_in_channels
    depthwise = op.groups > 1 and op.group_in_channels == 1
    return Cost(
        ops=math.prod(op.destination.shape) * (2 * terms - 1),
        bytes_read=sum(tensor.nbytes for tensor in op.tensors()) - op.destination.nbytes,
        bytes_written=op.destination.nbytes,
        units="scalar" if depthwise else "matrix",
    )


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
