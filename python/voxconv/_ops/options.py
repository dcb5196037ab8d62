"""The arguments that are not arrays, checked and brought to one spelling."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, SupportsIndex, TypeAlias

import numpy as np

from voxconv._ops.conv import Epilogue
from voxconv._scalars import dtype_name, flag, integer, one_of, real

PADDING_NAMES = ("valid", "same", "causal")
PADDING_MODES = ("zeros", "replicate", "reflect", "circular")
ACTIVATIONS = ("relu", "leaky_relu", "silu", "gelu", "gelu_tanh")
LAYOUTS = ("NCDHW", "NDHWC", "NCTHW", "NTHWC")
DEFAULT_SLOPE = 0.01

PerAxis: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = str | SupportsIndex | Sequence[SupportsIndex | Sequence[SupportsIndex]]
PaddingMode: TypeAlias = str | Sequence[str]
Activation: TypeAlias = str | tuple[str, float] | None


class Options(NamedTuple):
    stride: tuple[int, ...]
    padding: str | tuple[tuple[int, int], ...]  # "same" and "causal" await the filter's shape.
    dilation: tuple[int, ...]
    groups: int
    padding_mode: tuple[str, ...]
    epilogue: Epilogue  # Without its tensors.
    channels_last: bool  # The order of the axes, not of memory.
    out_dtype: str | None
    fast_math: bool
    # The memory order of a fresh NCDHW result. None leaves it to the input's and the weight's.
    result_channels_last: bool | None

    def result_order(self, rank: int) -> tuple[int, ...]:
        """The axes of a fresh result, from the slowest in memory to the fastest."""
        if self.channels_last or not self.result_channels_last:
            return tuple(range(rank))
        return (0, 2, 3, 4, 1) if rank == 5 else (1, 2, 3, 0)


class Keywords(NamedTuple):
    """As the caller spelled them. Each public function has some of these as its arguments."""

    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: SupportsIndex = 1
    padding_mode: PaddingMode = "zeros"
    alpha: float = 1.0
    activation: Activation = None
    layout: str = "NCDHW"
    out_dtype: Any = None
    fast_math: bool = False
    backend: str | None = None
    kernel: str | None = None
    stream: Any = None
    result_channels_last: bool | None = None  # Only voxconv.torch gives this.

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})

    def parse(self) -> Options:
        stride = _steps("stride", self.stride)
        modes = _per_axis("padding_mode", self.padding_mode)
        return Options(
            stride=stride,
            padding=_padding(self.padding, stride),
            dilation=_steps("dilation", self.dilation),
            groups=integer("groups", self.groups, 1),
            padding_mode=tuple(one_of("padding_mode", mode, PADDING_MODES) for mode in modes),
            epilogue=Epilogue(real("alpha", self.alpha), *_activation(self.activation)),
            channels_last=one_of("layout", self.layout, LAYOUTS).endswith("C"),
            out_dtype=None if self.out_dtype is None else dtype_name(self.out_dtype),
            fast_math=flag("fast_math", self.fast_math),
            result_channels_last=self.result_channels_last,
        )


def _steps(what: str, value: Any) -> tuple[int, ...]:
    return tuple(integer(what, step, 1) for step in _per_axis(what, value))


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _per_axis(what: str, value: Any) -> tuple[Any, ...]:
    entries = tuple(value) if _is_sequence(value) else (value,)
    if len(entries) not in (1, 3):
        raise ValueError(f"{what} needs one value, or one for each of 3 axes, but is {value!r}.")
    return entries * (3 // len(entries))


def _padding(padding: Any, stride: tuple[int, ...]) -> str | tuple[tuple[int, int], ...]:
    if isinstance(padding, str):
        name = one_of("padding, as a name,", padding, PADDING_NAMES)
        if name == "same" and stride != (1, 1, 1):
            raise ValueError(
                f'padding="same" needs stride 1, but the stride is {stride}. Give it as numbers.'
            )
        return ((0, 0),) * 3 if name == "valid" else name
    if _is_sequence(padding) and len(padding) == 2:
        raise ValueError(
            f"padding={padding!r} is ambiguous: it could be (lo, hi), or two of the three axes. "
            "Give one entry for each axis, each an int or a (lo, hi) pair."
        )
    return tuple(_sides(entry) for entry in _per_axis("padding", padding))


def _sides(entry: Any) -> tuple[int, int]:
    sides = tuple(entry) if _is_sequence(entry) else (entry, entry)
    if len(sides) != 2:
        raise ValueError(f"an axis's padding must be an int or a (lo, hi) pair, but is {entry!r}.")
    return integer("padding", sides[0], 0), integer("padding", sides[1], 0)


def _activation(activation: Any) -> tuple[str, float]:
    if activation is None:
        return "none", 0.0
    if not _is_sequence(activation):
        name = one_of("activation", activation, ACTIVATIONS)
        return name, DEFAULT_SLOPE if name == "leaky_relu" else 0.0
    if len(activation) != 2 or activation[0] != "leaky_relu":
        raise ValueError(
            f'the only activation with a parameter is ("leaky_relu", slope), not {activation!r}.'
        )
    return "leaky_relu", real("leaky_relu's slope", activation[1])
