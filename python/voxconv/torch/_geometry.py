"""A convolution's stride and padding, and the padding before it that it can take over."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from voxconv._ops.options import PADDING_MODES
from voxconv._ops.shapes import same_padding

Sides = tuple[tuple[int, int], ...]  # (lo, hi) for depth, height and width.
MAX_FIXED_SIZE = 4


def example_value(size: Any) -> Any:
    """The value that a symbolic size has now, or None. Asking for it this way adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def fixed(size: Any) -> int | None:
    """A symbolic size that is now small, as a cache's depth is, gets fixed by a guard."""
    if type(size) is int:
        return size
    now = example_value(size)
    return int(size) if now is not None and 0 <= now <= MAX_FIXED_SIZE else None


def sides_of(widths: Sequence[Any]) -> Sides:
    """From the order of `torch.nn.functional.pad`, which starts at the last axis."""
    padded = [*widths, *[0] * (6 - len(widths))]
    return (padded[4], padded[5]), (padded[2], padded[3]), (padded[0], padded[1])


def in_depth(lo: Any, hi: Any = 0) -> Sides:
    return (lo, hi), (0, 0), (0, 0)


def _three(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * 3 if len(values) == 1 else values


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: Sides
    dilation: tuple[int, ...]
    groups: int
    modes: tuple[str, ...] = ("zeros", "zeros", "zeros")

    @classmethod
    def of_call(
        cls, taps: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Self:
        """From the filter's extents, and the arguments of `torch.nn.functional.conv3d`."""
        if padding == "same":
            sides = tuple(same_padding(taps, _three(dilation)))
        else:
            sides = tuple((side, side) for side in _three(0 if padding == "valid" else padding))
        return cls(_three(stride), sides, _three(dilation), groups)

    @classmethod
    def of_module(cls, conv: Any, weight: Any) -> Self:
        plain = cls.of_call(weight.shape[2:], conv.stride, conv.padding, conv.dilation, conv.groups)
        if conv.padding_mode == "zeros":
            return plain
        sides = sides_of(conv._reversed_padding_repeated_twice)
        return cls(plain.stride, sides, plain.dilation, plain.groups, _three(conv.padding_mode))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def after(self, padding: Sides, mode: str) -> "Geometry | None":
        """What does the same as that padding followed by this convolution. None if nothing does."""
        mode = "zeros" if mode == "constant" else mode
        sides, modes = list(self.padding), list(self.modes)
        for axis, (lo, hi) in enumerate(padding):
            if lo == 0 and hi == 0:
                continue
            if lo < 0 or hi < 0 or mode not in PADDING_MODES:
                return None
            own_lo, own_hi = sides[axis]
            adds_up = modes[axis] == mode and mode in ("zeros", "replicate")
            if (own_lo != 0 or own_hi != 0) and not adds_up:
                return None
            sides[axis], modes[axis] = (own_lo + lo, own_hi + hi), mode
        return Geometry(self.stride, tuple(sides), self.dilation, self.groups, tuple(modes))

    def after_history(self, frames: Any) -> "Geometry | None":
        """Likewise, after so many frames have been joined to the front of the input."""
        mode = "zeros" if self.padding[0] == (0, 0) else self.modes[0]
        return self.after(in_depth(frames), mode) if mode in ("zeros", "replicate") else None
