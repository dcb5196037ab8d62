"""The op: one validated convolution, as lowerings and back ends see it.

An optional field's default does nothing. With any other value the field is a *feature*, and only a
kernel that declares that feature is offered the op. features.py has the rule.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from voxconv._arrays import Tensor


class Axis(NamedTuple):
    input: int  # In depth, this counts the history's frames too.
    filter: int = 1
    stride: int = 1
    dilation: int = 1
    lo: int = 0  # Padding. Either side is negative where a piece leaves out part of the input.
    hi: int = 0
    padding_mode: str = "zeros"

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
    """What happens to the joined sources before they are padded."""

    history: Tensor | None = None  # Only the frames that are read.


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

    def tensors(self) -> Iterator[Tensor]:
        return _tensors(self)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Conv":
        mapped: Conv = _map_tensors(self, function)
        return mapped

    def reading(self, input: Tensor, history: Tensor | None, axes: tuple[Axis, ...]) -> "Conv":
        """The op with another description of what lies under its filter."""
        prologue = self.prologue._replace(history=history)
        geometry = self.geometry._replace(axes=axes)
        return self._replace(sources=(input,), prologue=prologue, geometry=geometry)

    def piece(self, corner: tuple[int, ...], extents: tuple[int, ...]) -> "Conv":
        """The op for one box of outputs, given along N, Z, P and Q."""

        def samples(tensor: Tensor) -> Tensor:
            return tensor.part((corner[0], 0, 0, 0, 0), (extents[0], *tensor.shape[1:]))

        def box(tensor: Tensor) -> Tensor:
            shape = (extents[0], self.out_channels, *extents[1:])
            return tensor.part((corner[0], 0, *corner[1:]), shape)

        residual = self.epilogue.residual
        epilogue = self.epilogue._replace(residual=residual and box(residual))
        axes = tuple(map(Axis.piece, self.axes, corner[1:], extents[1:]))
        piece = self.reading(samples(self.input), self.history and samples(self.history), axes)
        return piece._replace(destination=box(self.destination), epilogue=epilogue)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple) and not isinstance(value, Geometry):
        for item in value:
            yield from _tensors(item)


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, tuple):
        return value
    return getattr(type(value), "_make", tuple)(_map_tensors(item, function) for item in value)
