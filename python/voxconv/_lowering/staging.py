"""The passes that make a convolution's input, for a library that only convolves and pads evenly.

Each source is read once, and goes through its norm straight into its place. All else is a copy
within that tensor: of the first phase to the others, and of the edges to the borders.
"""

from collections.abc import Iterator
from typing import NamedTuple

from voxconv._arrays import CHANNELS_LAST, Tensor
from voxconv._ops import Axis, Conv, Norm, Normalization, canonical

DEPTH = 2


class Staging(NamedTuple):
    passes: list[Norm]  # They write the buffer "out".
    staged: Tensor
    padding: tuple[int, ...]  # The zeros on both sides of each axis that are left to the library.


def stage(op: Conv, transposed: bool) -> Staging:
    """The library does all of a transposed convolution's spacing and padding."""
    axes = [Axis(axis.stored) if transposed else axis for axis in op.axes]
    padding = tuple(min(axis.lo, axis.hi) * (axis.padding_mode == "zeros") for axis in axes)
    axes = [a._replace(lo=a.lo - n, hi=a.hi - n) for a, n in zip(axes, padding, strict=True)]
    shape = (op.batch, op.in_channels, *(axis.padded for axis in axes))
    staged = canonical(Tensor.packed(shape, op.sources[0].dtype, CHANNELS_LAST, "out"))

    # What is filled so far, as a range along each axis.
    filled = [range(op.batch), range(op.in_channels)]
    filled += [range(axis.lo, axis.lo + axis.input, axis.upsample) for axis in axes]
    frames = range(axes[0].lo, axes[0].lo + op.history_frames)
    filled[DEPTH] = range(frames.stop, filled[DEPTH].stop, filled[DEPTH].step)

    def view(dim: int, indices: range, count: int | None = None) -> Tensor:
        """With a count, `indices` has one element, which is repeated."""
        ranges = [*filled[:dim], indices, *filled[dim + 1 :]]
        extents, steps = [len(each) for each in ranges], [each.step for each in ranges]
        if count is not None:
            extents[dim], steps[dim] = count, 0
        return canonical(staged.stepped([each.start for each in ranges], extents, steps))

    passes, first = [], 0
    for source, norm in zip(op.sources, op.norms, strict=True):
        passes.append(Norm(source, norm, view(1, range(first, first := first + source.shape[1]))))
    for dim in reversed(range(DEPTH, len(shape))):
        own = filled[dim]
        for phase in range(1, own.step):
            target = view(dim, range(own.start + phase, own.stop, own.step))
            passes.append(_copy(view(dim, own), target))
        filled[dim] = range(own.start, own.stop)
    if op.history:
        passes.append(_copy(op.history, view(DEPTH, frames)))
        filled[DEPTH] = range(frames.start, filled[DEPTH].stop)
    for dim, axis in reversed(list(enumerate(axes, start=DEPTH))):
        for border, origin in _borders(axis):
            count = len(border) if axis.padding_mode == "replicate" else None
            passes.append(_copy(view(dim, origin, count) if origin else None, view(dim, border)))
        filled[dim] = range(axis.padded)
    return Staging(passes, staged, padding)


def _copy(source: Tensor | None, destination: Tensor) -> Norm:
    return Norm(source, Normalization(), destination)


def _borders(axis: Axis) -> Iterator[tuple[range, range | None]]:
    """Each part of the padding, and the indices that it repeats, which are filled by then."""
    first, end = axis.lo, axis.lo + axis.input
    if axis.padding_mode == "circular":  # It may wrap around several times.
        for stop in range(first, 0, -axis.input):
            start = max(stop - axis.input, 0)
            yield range(start, stop), range(start + axis.input, stop + axis.input)
        for start in range(end, axis.padded, axis.input):
            stop = min(start + axis.input, axis.padded)
            yield range(start, stop), range(start - axis.input, stop - axis.input)
        return
    origins = {
        "zeros": (None, None),
        "replicate": (range(first, first + 1), range(end - 1, end)),
        "reflect": (range(2 * first, first, -1), range(end - 2, end - 2 - axis.hi, -1)),
    }[axis.padding_mode]
    for border, origin in zip((range(first), range(end, axis.padded)), origins, strict=True):
        if border:
            yield border, origin
