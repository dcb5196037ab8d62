"""Measures the processor's peak arithmetic and the bandwidth of its memory."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from voxconv._backends.base import wall_clock
from voxconv._ops import Peaks

if TYPE_CHECKING:
    from voxconv._cpu import InstructionSet

MULTIPLY_ADDS = 1 << 30  # For each thread.
FLOATS = 1 << 27  # Half a GiB, which no cache holds.
TRIES = 25


@functools.cache
def measured_peaks(isa: "InstructionSet", threads: int) -> Peaks:
    """All dtypes are computed as float32, on the same units."""
    spin = min(wall_clock(lambda: isa.spin(MULTIPLY_ADDS, threads)) for _ in range(TRIES))
    values = np.ones((threads, FLOATS // threads), np.float32)
    read = functools.partial(isa.read, values.ctypes.data, values.shape[1], threads)
    bandwidth = values.nbytes / min(wall_clock(read) for _ in range(TRIES))
    rate = 2 * MULTIPLY_ADDS * threads / spin
    return Peaks(rate, rate, bandwidth, f"measured with {isa.name} on {threads} threads")
