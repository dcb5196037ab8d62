"""A GPU's peak rates: published ones for a named card, and measured ones for a present card."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from voxconv._backends.cuda.models import MODELS, GpuModel
from voxconv._ops import Conv, Op, Peaks

TF32_PRODUCTS = 3  # That make one float32 product.
MATRIX_SIDE = 8192
COPIED_BYTES = 1 << 29
TRIES = 5


class Rates(NamedTuple):
    """Dense TFLOP/s, with float32 sums."""

    float32: float
    tfloat32: float
    sixteen_bit: float


# docs/performance.md cites the sources.
DATASHEETS = {
    "a100": Rates(19.5, 156, 312),
    "b200": Rates(75, 1125, 2250),
    "h100": Rates(66.9, 494.7, 989.4),
    "l40s": Rates(91.6, 183, 362),
    "rtx3090": Rates(35.6, 35.6, 71.2),
    "rtx4090": Rates(82.6, 82.6, 165.2),
    "rtx5090": Rates(104.8, 104.8, 209.5),
}


def datasheet_peaks(name: str, op: Op) -> Peaks:
    source = f"from published figures for the {name}"
    return _peaks(DATASHEETS[name], MODELS[name].bytes_per_second, op, source, MODELS[name])


def measured_peaks(ordinal: int, op: Op, model: GpuModel) -> Peaks | None:
    """From cuBLAS and a plain copy, through PyTorch. None without a PyTorch that sees the GPU."""
    if importlib.util.find_spec("torch") is None or not (found := _measure(ordinal)):
        return None
    return _peaks(*found, op, f"measured with cuBLAS on cuda:{ordinal}", model)


def _peaks(rates: Rates, bandwidth: float, op: Op, source: str, model: GpuModel) -> Peaks:
    matrix = rates.sixteen_bit
    if isinstance(op, Conv) and op.float16_sums:
        matrix *= model.float16_sum_rate / model.tensor_rate
    if isinstance(op, Conv) and op.weight.dtype == "float32":
        matrix = max(rates.float32, rates.tfloat32 / (1 if op.fast_math else TF32_PRODUCTS))
    return Peaks(1e12 * matrix, 1e12 * rates.float32, bandwidth, source)


@functools.cache
def _measure(ordinal: int) -> tuple[Rates, float] | None:
    import torch

    if not torch.cuda.is_available():
        return None

    def seconds(function: Callable[[], object]) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(TRIES + 1)]
        for event in events:
            function()
            event.record()
        events[-1].synchronize()
        return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / 1e3

    def rate(dtype: object, precision: str) -> float:
        matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, dtype=dtype, device="cuda")
        settings = torch.backends.cuda.matmul
        before, settings.fp32_precision = settings.fp32_precision, precision
        try:
            return 2 * MATRIX_SIDE**3 / seconds(lambda: matrix @ matrix) / 1e12
        finally:
            settings.fp32_precision = before

    with torch.cuda.device(ordinal):
        rates = Rates(
            rate(torch.float32, "ieee"), rate(torch.float32, "tf32"), rate(torch.float16, "ieee")
        )
        source, target = torch.empty(2, COPIED_BYTES, dtype=torch.uint8, device="cuda")
        return rates, 2 * COPIED_BYTES / seconds(lambda: target.copy_(source))
