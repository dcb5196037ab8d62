"""Depth to space after a convolution, in whatever order a model takes the channels.

Each place in an enlarged position is a phase: a convolution with some of the filters, which writes
every so-manyth element of the result.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from voxconv.torch._fusion.graph import Node
from voxconv.torch._fusion.rules.convolutions import ConvBlock, match_conv

# Each phase reads the whole input. With fewer filters, that costs more than the copy that it saves.
MIN_FILTERS = 128


class Digit(NamedTuple):
    """Part of an index along one of the convolution's axes, as a digit is part of a number."""

    axis: int
    size: int
    step: int


class Shuffle(NamedTuple):
    block: ConvBlock
    base: Node  # The earliest node of which the result is only a reshape. A view may hold it.
    channels: Digit
    places: tuple[Digit, ...]  # For depth, height and width.

    def phases(self) -> Iterator[tuple[slice, tuple[slice, ...]]]:
        """Each one's filters, and where its outputs lie."""
        _, count, step = self.channels
        for place in itertools.product(*(range(digit.size) for digit in self.places)):
            first = sum(map(operator.mul, place, (digit.step for digit in self.places)))
            where = (slice(i, None, d.size) for i, d in zip(place, self.places, strict=True))
            yield slice(first, first + count * step, step), (slice(None), slice(None), *where)


def match_shuffle(node: Node) -> Shuffle | None:
    if not node.is_pending("reshape") or len(node.shape) != 5 or node.shape[1] < MIN_FILTERS:
        return None
    moves = [node]
    while moves[-1].kind == "reshape" and (source := moves[-1].inputs[0]).users == 1:
        if not source.is_pending("reshape", "permute"):
            break
        moves.append(source)
    base = moves[-1]
    while (source := moves[-1].inputs[0]).has_one_reader:
        if not source.is_pending("reshape", "permute", "copy"):
            break
        moves.append(source)
    block = match_conv(source) if source.has_one_reader and len(source.shape) == 5 else None
    if not block or block.is_normed or block.geometry.groups > 1:
        return None
    if block.conv.setting.output_padding is not None:
        return None
    whole = [[Digit(axis, size, 1)] * (size > 1) for axis, size in enumerate(source.shape)]
    axes: list[list[Digit]] | None = whole
    for move in reversed(moves):
        if axes and move.kind == "permute":
            axes = [axes[axis] for axis in move.setting]
        elif axes:
            axes = _regrouped(axes, move.shape)
    return _as_shuffle(block, base, whole, list(map(_merged, axes))) if axes else None


def _regrouped(axes: list[list[Digit]], shape: tuple[int, ...]) -> list[list[Digit]] | None:
    digits = [digit for axis in axes for digit in axis][::-1]
    result: list[list[Digit]] = []
    for size in shape:
        result.append([])
        while size > 1:
            axis, count, step = digits.pop()
            taken = min(count, size)
            if count % taken or size % taken:
                return None
            result[-1].append(Digit(axis, taken, step * count // taken))
            digits += [Digit(axis, count // taken, step)] * (taken < count)
            size //= taken
    return result


def _merged(digits: list[Digit]) -> list[Digit]:
    result: list[Digit] = []
    for axis, count, step in digits:
        if result and (result[-1].axis, result[-1].step) == (axis, count * step):
            count *= result.pop().size
        result.append(Digit(axis, count, step))
    return result


def _as_shuffle(
    block: ConvBlock, base: Node, before: list[list[Digit]], after: list[list[Digit]]
) -> Shuffle | None:
    """Each axis must keep its own digit, and may gain a last one from the channels."""
    if after[0] != before[0] or [digit.axis for digit in after[1]] != [1]:
        return None
    places = []
    for own, found in zip(before[2:], after[2:], strict=True):
        gained = found[len(own) :] or [Digit(1, 1, 0)]
        if found[: len(own)] != own or [digit.axis for digit in gained] != [1]:
            return None
        places += gained
    is_shuffle = math.prod(digit.size for digit in places) > 1
    return Shuffle(block, base, after[1][0], tuple(places)) if is_shuffle else None
