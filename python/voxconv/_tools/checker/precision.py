"""The units in which tolerances are counted."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from voxconv._ops.host import Float64

FLOAT32_ROUNDOFF = 2.0**-24
FLOAT32_TINY = 2.0**-126
STEEPEST_ACTIVATION = 1.13  # gelu's; silu's is 1.10.


class Expected(NamedTuple):
    values: Float64
    slack: Float64  # The error that is allowed before the last rounding.


def roundoff_of(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps) / 2  # type: ignore[no-untyped-call]


def size_of(values: Float64) -> Float64:
    return np.where(np.isfinite(values), np.abs(values), 0)
