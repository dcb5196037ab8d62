"""The arguments that are not arrays, checked and brought to one spelling."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, SupportsIndex, TypeAlias

import numpy as np

from voxconv._ops.conv import Epilogue
from voxconv._ops.norm import Measure, Normalization
from voxconv._scalars import dtype_name, flag, integer, one_of, real

PADDING_NAMES = ("valid", "same", "causal")
PADDING_MODES = ("zeros", "replicate", "reflect", "circular")
ACTIVATIONS = ("relu", "leaky_relu", "silu", "gelu", "gelu_tanh")
LAYOUTS = ("NCDHW", "NDHWC", "NCTHW", "NTHWC")
ACCUMULATORS = ("float32", "float16")
NORM_KINDS = ("rms", "l2", "layer", "group", "instance")
DEFAULT_SLOPE = 0.01
MIN_EPS = 2.0**-126  # The least normal float32.

PerAxis: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = str | SupportsIndex | Sequence[SupportsIndex | Sequence[SupportsIndex]]
PaddingMode: TypeAlias = str | Sequence[str]
Activation: TypeAlias = str | tuple[str, float] | None
NormKeywords: TypeAlias = tuple[Any, ...]  # kind, groups, per_frame, eps and activation.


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
    accumulate: str
    winograd: bool
    # The memory order of a fresh NCDHW result. None leaves it to the input's and the weight's.
    result_channels_last: bool | None
    upsample: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    # One for each part of the input, without its tensors. The kind "instance" awaits the channels.
    norms: tuple[Normalization, ...]
    convolves: bool  # Or else the call is its one norm, with the epilogue's activation.
    trilinear: bool  # Then it does not convolve, and doubles its input in place of a norm.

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
    upsample: PerAxis = 1
    transposed: bool = False
    output_padding: PerAxis = 0
    norms: tuple[NormKeywords | None, ...] = (None,)  # One for each part of the input.
    convolves: bool = True
    trilinear: bool = False  # Only voxconv.torch gives this.
    accumulate: str = "float32"
    winograd: bool = True

    @property
    def name(self) -> str:
        if self.convolves:
            return "conv_transpose3d" if self.transposed else "conv3d"
        return "trilinear" if self.trilinear else "copy" if self.norms == (None,) else "norm"

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})

    def parse(self) -> Options:
        stride = _steps("stride", self.stride)
        modes = _per_axis("padding_mode", self.padding_mode)
        options = Options(
            stride=stride,
            padding=_padding(self.padding, stride),
            dilation=_steps("dilation", self.dilation),
            groups=integer("groups", self.groups, 1),
            padding_mode=tuple(one_of("padding_mode", mode, PADDING_MODES) for mode in modes),
            epilogue=Epilogue(real("alpha", self.alpha), *_activation(self.activation)),
            channels_last=one_of("layout", self.layout, LAYOUTS).endswith("C"),
            out_dtype=None if self.out_dtype is None else dtype_name(self.out_dtype),
            fast_math=flag("fast_math", self.fast_math),
            accumulate=one_of("accumulate", self.accumulate, ACCUMULATORS),
            winograd=flag("winograd", self.winograd),
            result_channels_last=self.result_channels_last,
            upsample=_factors(self.upsample),
            transposed=flag("transposed", self.transposed),
            output_padding=_steps("output_padding", self.output_padding, minimum=0),
            norms=parse_norms(self.norms),
            convolves=self.convolves,
            trilinear=self.trilinear,
        )
        if options.transposed:
            _check_transposed(options)
        elif any(options.output_padding):
            raise ValueError(
                f"output_padding={self.output_padding!r} is for a transposed convolution. "
                "Give transposed=True, or leave it out."
            )
        if not self.convolves:
            _check_norm_alone(options)
        return options


def parse_norms(norms: Sequence[NormKeywords | None]) -> tuple[Normalization, ...]:
    return tuple(Normalization() if each is None else _norm(*each) for each in norms)


def _norm(kind: Any, groups: Any, per_frame: Any, eps: Any, activation: Any) -> Normalization:
    kind = one_of("a norm's kind", kind, NORM_KINDS)
    if kind == "group" and groups is None:
        raise ValueError('a norm of kind "group" needs `groups`, the number of its groups.')
    if kind != "group" and groups is not None:
        raise ValueError(
            f'only a norm of kind "group" takes groups, but a {kind!r} one has groups={groups!r}.'
        )
    eps = real("eps", eps)
    if eps != 0 and eps < MIN_EPS:
        raise ValueError(f"eps must be 0, or at least 2^-126, but is {eps!r}.")
    count = 1 if groups is None else integer("a norm's groups", groups, 1)
    # The other kinds' statistics never span two frames.
    per_frame = flag("per_frame", per_frame) and kind in ("group", "instance")
    name, slope = _activation(activation)
    return Normalization(Measure(kind, eps, count, per_frame), activation=name, slope=slope)


def _check_norm_alone(options: Options) -> None:
    plain = Keywords().parse()
    names = "stride padding dilation groups padding_mode upsample transposed"
    given = [name for name in names.split() if getattr(options, name) != getattr(plain, name)]
    if given := given + ["alpha"] * (options.epilogue.alpha != 1):
        raise ValueError(f"without a weight this is a norm, which takes no {' or '.join(given)}.")


def _check_transposed(options: Options) -> None:
    rules = {
        f"padding as numbers, and not {options.padding!r}": isinstance(options.padding, str),
        f"zero padding, and not {options.padding_mode}": options.padding_mode != ("zeros",) * 3,
        f"its stride to upsample by, and not upsample={options.upsample}": max(options.upsample)
        > 1,
    }
    for rule, broken in rules.items():
        if broken:
            raise ValueError(f"a transposed convolution takes {rule}.")
    for extra, *steps in zip(options.output_padding, options.stride, options.dilation, strict=True):
        if extra >= max(steps):
            raise ValueError(
                "output_padding must be less than the stride or the dilation on each axis, but is "
                f"{options.output_padding}, with stride {options.stride} and dilation "
                f"{options.dilation}. To lengthen the output, lower the padding."
            )


def _factors(upsample: Any) -> tuple[int, ...]:
    """2.0 is taken too, because that is how PyTorch's modules keep a scale factor."""

    def whole(factor: Any) -> Any:
        if not isinstance(factor, float | np.floating):
            return factor
        if not float(factor).is_integer():
            raise ValueError(
                f"upsample must be whole numbers, but is {upsample!r}. Libraries disagree on what "
                "is nearest at other scales, so resize the input first, and convolve that."
            )
        return int(factor)

    if type(upsample) is int:
        return _steps("upsample", upsample)
    return _steps("upsample", [whole(factor) for factor in _per_axis("upsample", upsample)])


def _steps(what: str, value: Any, minimum: int = 1) -> tuple[int, ...]:
    if type(value) is int:
        return (integer(what, value, minimum),) * 3
    return tuple(integer(what, step, minimum) for step in _per_axis(what, value))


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
