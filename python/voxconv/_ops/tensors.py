"""Finds the tensors in an op, whichever of its fields hold them."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from voxconv._arrays import Tensor

T = TypeVar("T")


def tensors_of(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            if isinstance(item, tuple):
                yield from tensors_of(item)


def map_tensors(op: T, function: Callable[[Tensor], Tensor]) -> T:
    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if not isinstance(value, tuple):
            return value
        return getattr(type(value), "_make", tuple)(map(visit, value))

    mapped: T = visit(op)
    return mapped
