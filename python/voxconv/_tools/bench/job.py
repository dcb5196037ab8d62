"""One layer, with all that decides how it runs."""

import functools
from dataclasses import dataclass
from typing import Any

import voxconv
from voxconv._arrays import framework_of
from voxconv._backends.base import Context, Plan
from voxconv._ops import Conv, Operands
from voxconv._ops.options import Activation, Keywords
from voxconv._runtime.call import Call
from voxconv._tools.layers import Layer, Maker, specs


@dataclass(frozen=True)
class Job:
    layer: Layer
    full_size: bool = False
    backend: str = "cpu"
    kernel: str | None = None
    dtype: str = "float32"
    channels_last: bool = True
    residual: bool = False
    activation: Activation = None
    fast_math: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layer.input if self.full_size else self.layer.small_input)

    def arguments(self, make: Maker) -> dict[str, Any]:
        """The keywords that `conv3d` and `check` share."""
        arguments = self.layer.arguments(self.shape, make)
        arguments["residual"] = make(self.op.destination.shape) if self.residual else None
        return arguments | {"activation": self.activation, "fast_math": self.fast_math}

    @functools.cached_property
    def op(self) -> Conv:
        """Without the residual and the activation."""
        arguments = self.layer.arguments(self.shape, specs(self.dtype, self.channels_last))
        given: Operands[Any] = Operands._make(map(arguments.get, Operands._fields))
        options = Keywords.among(arguments | {"fast_math": self.fast_math}).parse()
        return Call(options, given, Context(framework_of("input", given.input))).op

    def plan(self, device: str | None = None) -> Plan:
        arguments = self.arguments(specs(self.dtype, self.channels_last))
        return voxconv.plan(**arguments, backend=self.backend, kernel=self.kernel, device=device)
