"""One layer, with all that decides how it runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import voxconv
from voxconv._arrays import framework_of
from voxconv._backends.base import Context, Plan
from voxconv._ops import Conv, Norm, Operands
from voxconv._ops.normed import unpack_either
from voxconv._ops.operands import OPERAND_NAMES
from voxconv._ops.options import Activation, Keywords
from voxconv._runtime.call import Call
from voxconv._tools.layers import Layer, Maker, specs


@dataclasses.dataclass(frozen=True)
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
    accumulate: str = "float32"
    winograd: bool = True

    @property
    def precision(self) -> dict[str, Any]:
        return {
            "fast_math": self.fast_math,
            "accumulate": self.accumulate,
            "winograd": self.winograd,
        }

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layer.input if self.full_size else self.layer.small_input)

    def arguments(self, make: Maker) -> dict[str, Any]:
        """The keywords that `plan` and `check` share."""
        arguments = self.layer.arguments(self.shape, make)
        arguments["residual"] = make(self.op.destination.shape) if self.residual else None
        if "weight" in arguments:
            return arguments | self.precision | {"activation": self.activation}
        normed = arguments["input"]
        input = dataclasses.replace(normed, activation=None)
        return arguments | {"input": input, "activation": self.activation or normed.activation}

    def runner(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Calls whichever function those arguments stand for."""
        keywords: dict[str, Any] = arguments | {"backend": self.backend, "kernel": self.kernel}
        if "weight" not in keywords:
            return functools.partial(voxconv.norm, **vars(keywords.pop("input")) | keywords)
        if keywords.pop("transposed", False):
            del keywords["history"], keywords["padding_mode"]
            return functools.partial(voxconv.conv_transpose3d, **keywords)
        return functools.partial(voxconv.conv3d, **keywords)

    @functools.cached_property
    def op(self) -> Conv | Norm:
        """Without the residual and the activation."""
        arguments = self.layer.arguments(self.shape, specs(self.dtype, self.channels_last))
        keywords = Keywords.among(arguments | self.precision)
        keywords, given = unpack_either(keywords, Operands(*map(arguments.get, OPERAND_NAMES)))
        return Call(keywords.parse(), given, Context(framework_of("input", given.input))).op

    def plan(self, device: str | None = None) -> Plan:
        arguments = self.arguments(specs(self.dtype, self.channels_last))
        return voxconv.plan(**arguments, backend=self.backend, kernel=self.kernel, device=device)


def map_arrays(arguments: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """The same keywords with other arrays, also within a tuple or a Normed."""

    def visit(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if isinstance(value, voxconv.Normed):
            arrays = {name: visit(getattr(value, name)) for name in ("input", "scale", "shift")}
            return dataclasses.replace(value, **arrays)
        return None if value is None else function(value)

    return arguments | {name: visit(arguments[name]) for name in OPERAND_NAMES if name in arguments}
