"""A call's arrays, by the names that the caller knows. An op's buffers have these names too."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, cast

T = TypeVar("T")
U = TypeVar("U")

OPERAND_NAMES = ("input", "weight", "bias", "history", "residual", "out")


class Part(NamedTuple, Generic[T]):
    """One of the inputs that are joined, or the only one."""

    input: T
    scale: T | None = None
    shift: T | None = None


def part_names(index: int, count: int) -> tuple[str, str, str]:
    if count == 1:
        return "input", "scale", "shift"
    name = f"input[{index}]"
    return name if index else "input", f"{name}.scale", f"{name}.shift"


class Operands(NamedTuple, Generic[T]):
    input: T  # The first part.
    weight: T | None = None
    bias: T | None = None
    history: T | None = None
    residual: T | None = None
    out: T | None = None
    others: tuple[tuple[str, T], ...] | None = None  # The rest of the parts, with their names.

    @staticmethod
    def named(arrays: Mapping[str, U]) -> "Operands[U]":
        others = tuple([item for item in arrays.items() if item[0] not in OPERAND_NAMES])
        return Operands._make([*map(arrays.get, OPERAND_NAMES), others or None])

    def items(self) -> list[tuple[str, T]]:
        """Those that are present."""
        own = [
            pair
            for pair in zip(OPERAND_NAMES, cast(Any, self), strict=False)
            if pair[1] is not None
        ]
        return [*own, *self.others] if self.others else own

    def arrays(self) -> list[T]:
        return [item for _, item in self.items()]

    def map(self, function: Callable[[T], U]) -> "Operands[U]":
        own: list[Any] = [None if item is None else function(item) for item in cast(Any, self)[:-1]]
        others = [(name, function(item)) for name, item in self.others or ()]
        return Operands._make([*own, tuple(others) or None])

    def parts(self, count: int) -> list[Part[T]]:
        if count == 1 and not self.others:
            return [Part(self.input)]
        arrays = dict(self.items())
        return [Part._make(map(arrays.get, part_names(index, count))) for index in range(count)]
