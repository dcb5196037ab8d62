"""A call's arrays, by the names that the caller knows. An op's buffers have these names too."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Operands(NamedTuple, Generic[T]):
    input: T
    weight: T
    bias: T | None = None
    history: T | None = None
    residual: T | None = None
    out: T | None = None

    def items(self) -> Iterator[tuple[str, T]]:
        """Those that are present."""
        named = zip(self._fields, self, strict=True)
        return ((name, item) for name, item in named if item is not None)

    def map(self, function: Callable[[T], U]) -> "Operands[U]":
        return Operands._make([None if item is None else function(item) for item in self])
