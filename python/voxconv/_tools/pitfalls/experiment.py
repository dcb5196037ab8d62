"""Launches the experiment's kernels, the wrong ones included."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxconv._arrays import framework_of, view_of
from voxconv._backends import load_backend
from voxconv._backends.base import Context
from voxconv._backends.cuda.backend import GpuBackend
from voxconv._backends.cuda.device import Batch
from voxconv._backends.cuda.table import FAMILIES
from voxconv._ops import Conv, Keywords, Operands
from voxconv._runtime.call import Call
from voxconv._tools.checker.check import check
from voxconv._tools.checker.report import Report
from voxconv._tools.pitfalls.glibc import small_integers

PUBLISHED_SEED = 1
PUBLISHED_SHAPES = (((2, 4, 8, 8, 32), 64), ((1, 5, 7, 9, 16), 40))
FIRST_BIAS = 100
NEIGHBOUR = -1000.0  # What the experiment puts in the memory after the bias.
MAX_ELEMENTS = 2**24


class Variant(NamedTuple):
    iterator: str
    beta: float | None = None  # With one, the scale type is Default.
    packed_bias: bool = False

    @property
    def scale_type(self) -> str:
        return "NoBetaScaling" if self.beta is None else f"Default, beta {self.beta:g}"

    @property
    def is_right(self) -> bool:
        return self.beta != 0 and not self.packed_bias


VARIANTS = (
    Variant("optimized"),
    Variant("analytic"),
    Variant("optimized", beta=1),
    Variant("optimized", beta=0),
)
PACKED_BIAS = Variant("optimized", packed_bias=True)


class Experiment:
    """A 3x3x3 filter with padding 1 on an NDHWC input, with bias[k] = 100 + k."""

    def __init__(self, shape: tuple[int, ...], filters: int, seed: int) -> None:
        _check_size(shape, filters)
        self.shape, self.filters = shape, filters
        self.input = small_integers(seed, shape)
        self.weight = small_integers(seed + 1, (filters, 3, 3, 3, shape[-1]))
        self.bias = np.arange(FIRST_BIAS, FIRST_BIAS + filters, dtype=np.float32)

    def check(self, output: NDArray[np.float32]) -> Report:
        return check(output, self.input, self.weight, self.bias, padding=1, layout="NDHWC")

    def run(self, backend_name: str, variant: Variant, guarded: bool = True) -> NDArray[np.float32]:
        """If `guarded`, the bias is followed by enough of our own memory for any stray read."""
        if not guarded and backend_name != "emulator":
            raise ValueError("only the emulator may be left to read out of bounds.")
        output = np.full((*self.shape[:-1], self.filters), np.nan, np.float32)
        framework = framework_of("input", self.input)
        options = Keywords(padding=1, layout="NDHWC", out_dtype="float32").parse()
        given = Operands(self.input, self.weight, self.bias, out=output)
        op = Call(options, given, Context(framework)).op
        assert isinstance(op, Conv)
        op = FAMILIES[variant.iterator].arguments(op)

        memory = np.full(output.size if guarded else self.filters, NEIGHBOUR, np.float32)
        memory[: self.filters] = self.bias
        arrays = {"input": self.input, "weight": self.weight, "bias": memory, "out": output}
        views = {name: view_of(name, array, framework.stream) for name, array in arrays.items()}

        backend = load_backend(backend_name)
        assert isinstance(backend, GpuBackend)
        device = backend.open(None)
        with device.current():
            buffers = {name: device.upload(view, framework) for name, view in views.items()}
            launch = functools.partial(
                device.kernels.launch_experiment,
                device.kernels.Op(op),
                analytic=variant.iterator == "analytic",
                no_beta_scaling=variant.beta is None,
                beta=variant.beta or 0.0,
                packed_bias=variant.packed_bias,
            )
            batch = Batch([launch], {name: each.tensor for name, each in buffers.items()}, {"out"})
            addresses = {name: each.address for name, each in buffers.items()}
            device.launch(batch, addresses, framework.stream)
            device.download(buffers["out"], views["out"], framework)
        return output


def _check_size(shape: tuple[int, ...], filters: int) -> None:
    if len(shape) != 5 or min(shape) < 1:
        raise ValueError(f"the shape must be five positive numbers N,D,H,W,C, but is {shape}.")
    *positions, channels = shape
    if channels % 8 != 0 or filters % 4 != 0 or filters < 4:
        raise ValueError(
            "this CUTLASS kernel needs C to be a multiple of 8, and K a positive multiple of 4, "
            f"but C is {channels} and K is {filters}."
        )
    rows = np.prod(positions, dtype=object)
    if rows < 2:
        raise ValueError(f"showing a wrong row takes two output positions, but {shape} has one.")
    largest = max(rows * channels, rows * filters, 27 * channels * filters)
    if largest > MAX_ELEMENTS:
        raise ValueError(
            f"the experiment's arrays may have {MAX_ELEMENTS:,} elements, but with the shape "
            f"{shape} and K = {filters} one has {largest:,}."
        )
