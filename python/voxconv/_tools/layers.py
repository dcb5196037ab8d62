"""Layers of real models. docs/performance.md says where they come from."""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from voxconv._arrays.tensor import CHANNELS_LAST, NUMPY_DTYPES, Spec, packed_strides
from voxconv._ops.normed import Normed
from voxconv._ops.options import Activation, Padding

# Makes an array of the given shape.
Maker = Callable[[tuple[int, ...]], Any]


class LayerNorm(NamedTuple):
    kind: str
    groups: int | None = None
    per_frame: bool = False
    eps: float = 1e-5
    activation: Activation = None
    scale: bool = True
    shift: bool = True
    # If the scale and the shift vary in space, the voxels that each serves, along D, H and W.
    repeat: Sequence[int] | None = None

    def of(self, input: Any, shape: Sequence[int], make: Maker) -> Normed:
        own: tuple[int, ...] = (shape[1],)
        if self.repeat:
            own = (*shape[:2], *map(operator.floordiv, shape[2:], self.repeat))
        scale, shift = (make(own) if present else None for present in (self.scale, self.shift))
        options = {
            name: getattr(self, name) for name in ("groups", "per_frame", "eps", "activation")
        }
        return Normed(input, self.kind, scale, shift, **options)


class Layer(NamedTuple):
    name: str
    input: Sequence[int]  # NCDHW, joined but neither upsampled nor padded, as the model runs it.
    small_input: Sequence[int]  # Cut down for a CPU.
    out_channels: int = 0  # Or 0 for a norm alone.
    kernel: Sequence[int] = (1, 1, 1)
    stride: Sequence[int] = (1, 1, 1)
    padding: Padding = 0
    padding_mode: Sequence[str] = ("zeros",)
    groups: int = 1
    bias: bool = True
    history: int = 0  # How many frames of the front padding come from a cache.
    calls: int = 1  # In one forward pass of the model.
    flop_share: float = 1.0  # Of the model's 3-D convolutions.
    dilation: Sequence[int] = (1, 1, 1)
    joined: int = 0  # So many of the first channels are an array of their own, with no norm.
    norm: LayerNorm | None = None
    upsample: Sequence[int] = (1,)
    transposed: bool = False
    output_padding: Sequence[int] = (0,)

    def arguments(self, shape: Sequence[int], make: Maker) -> dict[str, Any]:
        """The keywords for `plan` on an input of `shape`."""
        batch, channels, *extents = shape
        own = (batch, channels - self.joined, *extents)
        input = self.norm.of(make(own), own, make) if self.norm else make(own)
        if self.joined:
            input = make((batch, self.joined, *extents)), input
        if self.out_channels == 0:
            return {"input": input}
        whole, grouped = (channels, self.out_channels)[:: 1 if self.transposed else -1]
        plane = np.multiply(extents, self.upsample)[1:].tolist() if self.history else ()
        arguments = {
            "input": input,
            "weight": make((whole, grouped // self.groups, *self.kernel)),
            "bias": make((self.out_channels,)) if self.bias else None,
            "history": make((batch, channels, self.history, *plane)) if self.history else None,
            "stride": self.stride,
            "padding": self.padding,
            "padding_mode": self.padding_mode,
            "dilation": self.dilation,
            "groups": self.groups,
        }
        rare = ("upsample", "transposed", "output_padding")
        given = ((name, getattr(self, name)) for name in rare)
        return arguments | {
            name: value for name, value in given if value != self._field_defaults[name]
        }


@functools.cache
def layers(collection: str = "layers") -> dict[str, Layer]:
    """The first set of convolutions; "kinds", a second; or "blocks", what lies around them."""
    text = resources.files(__package__).joinpath(f"{collection}.json").read_text("utf-8")
    rows = json.loads(text)
    return {
        row["name"]: Layer(**row)._replace(norm=row.get("norm") and LayerNorm(**row["norm"]))
        for row in rows
    }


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
