"""One validated convolution, as lowerings and back ends see it.

An optional field's default does nothing. With any other value the field is a *feature*, and only a
kernel that declares that feature is offered the op. features.py has the rule.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from voxconv._arrays import Tensor, ceil_div
from voxconv._ops.norm import Normalization

UNFOLDED = (1, 0)


class Axis(NamedTuple):
    input: int  # After upsampling or spacing. In depth, this counts the history's frames too.
    filter: int = 1
    stride: int = 1
    dilation: int = 1
    lo: int = 0  # Padding. Either side is negative where a piece leaves out part of the input.
    hi: int = 0
    padding_mode: str = "zeros"
    upsample: int = 1  # Each element of the sources counts this many times.
    # The sources' elements lie this far apart, with zeros between them. On a flipped filter, that
    # is a transposed convolution.
    spacing: int = 1

    @property
    def expansion(self) -> int:
        return self.upsample * self.spacing

    @property
    def stored(self) -> int:
        """The sources' extent, on an axis without a history."""
        return ceil_div(self.input, self.expansion)

    @property
    def padded(self) -> int:
        return self.lo + self.input + self.hi

    @property
    def output(self) -> int:
        return (self.padded - self.reach(1)) // self.stride + 1

    def reach(self, outputs: int) -> int:
        """The length of padded input that lies under so many neighbouring outputs."""
        return (outputs - 1) * self.stride + (self.filter - 1) * self.dilation + 1

    def span(self, outputs: int) -> int:
        """How much of that they need kept: all of it, or if that is more, each one's taps."""
        return min(self.reach(outputs), outputs * self.filter)

    def piece(self, first: int, outputs: int) -> "Axis":
        """The axis whose outputs are these of ours."""
        lo = self.lo - first * self.stride
        return self._replace(lo=lo, hi=self.reach(outputs) - lo - self.input)


class Geometry(NamedTuple):
    axes: tuple[Axis, ...]  # Depth, height and width.
    groups: int = 1


class Prologue(NamedTuple):
    """The sources are normalised, joined, upsampled, put after the history, and padded."""

    history: Tensor | None = None  # Only the frames that are read.
    norms: tuple[Normalization, ...] = ()  # One for each source, if any source has one.


class Filters(NamedTuple):
    """How the weight makes the filters, where it is not simply (K, C / groups, T, R, S)."""

    transposed: bool = False  # It is (C, K / groups, T, R, S).
    # A length and a shift for each axis. Tap j is the sum of the weight's `length` taps from
    # j * length - shift on.
    folds: tuple[tuple[int, int], ...] = (UNFOLDED,) * 3


class Epilogue(NamedTuple):
    """activation(alpha * sum + bias + residual)"""

    alpha: float = 1.0
    activation: str = "none"
    slope: float = 0.0
    bias: Tensor | None = None  # Of shape (1, K, 1, 1, 1).
    residual: Tensor | None = None


class Conv(NamedTuple):
    """Shapes are NCDHW, whatever the caller's layout."""

    sources: tuple[Tensor, ...]  # Joined along their channels.
    weight: Tensor
    geometry: Geometry
    destination: Tensor
    prologue: Prologue = Prologue()
    epilogue: Epilogue = Epilogue()
    fast_math: bool = False
    filters: Filters = Filters()
    float16_sums: bool = False  # Whether short chains of products may be summed so.
    winograd: bool = True  # Whether a kernel may do other than sum the products themselves.

    @property
    def input(self) -> Tensor:
        (only,) = self.sources
        return only

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.geometry.axes

    @property
    def groups(self) -> int:
        return self.geometry.groups

    @property
    def history(self) -> Tensor | None:
        return self.prologue.history

    @property
    def norms(self) -> tuple[Normalization, ...]:
        return self.prologue.norms or (Normalization(),) * len(self.sources)

    @property
    def folds(self) -> tuple[tuple[int, int], ...]:
        return self.filters.folds

    @property
    def residual(self) -> Tensor | None:
        return self.epilogue.residual

    @property
    def is_expanded(self) -> bool:
        return any(axis.expansion > 1 for axis in self.axes)

    @property
    def batch(self) -> int:
        return self.destination.shape[0]

    @property
    def in_channels(self) -> int:
        return sum(source.shape[1] for source in self.sources)

    @property
    def out_channels(self) -> int:
        return self.destination.shape[1]

    @property
    def group_in_channels(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out_channels(self) -> int:
        return self.out_channels // self.groups

    @property
    def history_frames(self) -> int:
        return 0 if self.history is None else self.history.shape[2]

    @property
    def taps(self) -> int:
        return math.prod(axis.filter for axis in self.axes)

    @property
    def extents(self) -> tuple[int, ...]:
        """The output's N, Z, P and Q."""
        return self.batch, *self.destination.shape[2:]

    @property
    def positions(self) -> int:
        return math.prod(self.extents)

    @property
    def multiply_adds(self) -> int:
        return self.positions * self.out_channels * self.taps * self.group_in_channels

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.group_in_channels, *(axis.filter for axis in self.axes)

    def with_axes(self, axes: tuple[Axis, ...]) -> "Conv":
        return self._replace(geometry=self.geometry._replace(axes=axes))

    def reading(self, input: Tensor, history: Tensor | None, axes: tuple[Axis, ...]) -> "Conv":
        """The op with another description of what lies under its filter."""
        prologue = self.prologue._replace(history=history)
        return self.with_axes(axes)._replace(sources=(input,), prologue=prologue)

    def writing(self, view: Callable[[Tensor], Tensor]) -> "Conv":
        """The op on this view of its destination, and of its residual."""
        epilogue = self.epilogue._replace(residual=self.residual and view(self.residual))
        return self._replace(destination=view(self.destination), epilogue=epilogue)

    def piece(self, corner: tuple[int, ...], extents: tuple[int, ...]) -> "Conv":
        """The op for one box of outputs, given along N, Z, P and Q.

        One that still has norms or several sources must keep its whole batch.
        """

        def samples(tensor: Tensor) -> Tensor:
            return tensor.part((corner[0], 0, 0, 0, 0), (extents[0], *tensor.shape[1:]))

        shape = (extents[0], self.out_channels, *extents[1:])
        piece = self.with_axes(tuple(map(Axis.piece, self.axes, corner[1:], extents[1:])))
        if extents[0] != self.batch:
            piece = piece.reading(
                samples(self.input), self.history and samples(self.history), piece.axes
            )
        return piece.writing(lambda tensor: tensor.part((corner[0], 0, *corner[1:]), shape))
