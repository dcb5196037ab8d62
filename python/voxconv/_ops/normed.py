"""Inputs that are more than one array, and how they become keywords and operands."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, SupportsIndex

from voxconv._ops.operands import Operands, Part, part_names
from voxconv._ops.options import Activation, Keywords, NormKeywords


@dataclass(frozen=True, eq=False)
class Normed:
    """An input that a convolution is to normalise as it reads it. Making one runs nothing.

    The arguments are those of `norm`. The history and zero padding are not normalised.
    """

    __module__ = "voxconv"

    input: Any
    kind: str
    scale: Any = None
    shift: Any = None
    _: KW_ONLY
    groups: SupportsIndex | None = None
    per_frame: bool = False
    eps: float = 1e-5
    activation: Activation = None


COMPOUND = (tuple, Normed)


def unpack(keywords: Keywords, given: Operands[Any]) -> tuple[Keywords, Operands[Any]]:
    """The same call, with only arrays among its operands."""
    if not isinstance(given.input, COMPOUND):
        return keywords, given
    items = given.input if isinstance(given.input, tuple) else (given.input,)
    if not items:
        raise ValueError("a tuple of inputs needs at least one part to join, but is empty.")
    parts: list[Part[Any]] = []
    norms: list[NormKeywords | None] = []
    for each in items:
        if isinstance(each, Normed):
            parts.append(Part(each.input, each.scale, each.shift))
            norms.append((each.kind, each.groups, each.per_frame, each.eps, each.activation))
        else:
            parts.append(Part(each))
            norms.append(None)
    return keywords._replace(norms=tuple(norms)), with_parts(given, parts)


def with_parts(given: Operands[Any], parts: Sequence[Part[Any]]) -> Operands[Any]:
    others = []
    for index, part in enumerate(parts):
        names = part_names(index, len(parts))
        if part.input is None or isinstance(part.input, COMPOUND):
            raise TypeError(
                f"{names[0]} must be an array, but is a {type(part.input).__name__}. A tuple holds "
                "arrays and Normed arrays, and a Normed holds one array."
            )
        others += [item for item in zip(names, part, strict=True) if item[1] is not None]
    return given._replace(input=parts[0].input, others=tuple(others[1:]) or None)


def unpack_either(keywords: Keywords, given: Operands[Any]) -> tuple[Keywords, Operands[Any]]:
    """For `plan` and `check`, to which a Normed without a weight stands for a call of `norm`."""
    is_norm = given.weight is None and isinstance(given.input, Normed)
    return unpack(keywords._replace(convolves=not is_norm), given)
