"""Convolution layers traced from real models. docs/performance.md says where they come from."""

import functools
import json
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from voxconv._arrays.tensor import CHANNELS_LAST, NUMPY_DTYPES, Spec, packed_strides
from voxconv._ops.options import Padding

# Makes an array of the given shape.
Maker = Callable[[tuple[int, ...]], Any]


class Layer(NamedTuple):
    name: str
    input: Sequence[int]  # NCDHW, unpadded, as the model runs it.
    small_input: Sequence[int]  # Cut down for a CPU.
    out_channels: int
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Padding
    padding_mode: Sequence[str]
    groups: int
    bias: bool
    history: int  # How many frames of the front padding come from a cache.
    calls: int = 1  # In one forward pass of the model.
    flop_share: float = 1.0  # Of the model's 3-D convolutions.
    dilation: Sequence[int] = (1, 1, 1)

    def arguments(self, shape: Sequence[int], make: Maker) -> dict[str, Any]:
        """The keywords for `conv3d` on an input of `shape`."""
        batch, channels, _, height, width = shape
        return {
            "input": make(tuple(shape)),
            "weight": make((self.out_channels, channels // self.groups, *self.kernel)),
            "bias": make((self.out_channels,)) if self.bias else None,
            "history": make((batch, channels, self.history, height, width))
            if self.history
            else None,
            "stride": self.stride,
            "padding": self.padding,
            "padding_mode": self.padding_mode,
            "dilation": self.dilation,
            "groups": self.groups,
        }


@functools.cache
def layers() -> dict[str, Layer]:
    text = resources.files(__package__).joinpath("layers.json").read_text("utf-8")
    return {row["name"]: Layer(**row) for row in json.loads(text)}


def normal_arrays(dtype: str, channels_last: bool = True, seed: int = 0) -> Maker:
    generator = np.random.default_rng(seed)

    def make(shape: tuple[int, ...]) -> Any:
        reordered = channels_last and len(shape) == 5
        memory_shape = (shape[0], *shape[2:], shape[1]) if reordered else shape
        values = generator.standard_normal(memory_shape, np.float32).astype(NUMPY_DTYPES[dtype])
        return np.moveaxis(values, -1, 1) if reordered else values

    return make


def specs(dtype: str, channels_last: bool = True) -> Maker:
    def make(shape: tuple[int, ...]) -> Spec:
        order = CHANNELS_LAST if channels_last and len(shape) == 5 else None
        return Spec(shape, dtype, packed_strides(shape, order))

    return make
