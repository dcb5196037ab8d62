"""Gives statistics a step of their own, and the norms and joins that a kernel cannot take in."""

from voxconv._arrays.tensor import CHANNELS_LAST, CONTIGUOUS, Tensor
from voxconv._ops import Conv, Features, Norm, Normalization, Op, Statistics, canonical
from voxconv._ops.features import source_features


def sources_first(op: Conv, taken_in: Features) -> list[Op]:
    if len(op.sources) == 1 and not op.prologue.norms:
        return [op]
    if "join" not in taken_in:
        return with_sources_copied(op)
    steps: list[Op] = []
    sources, norms = [], []
    for source, norm in zip(op.sources, op.norms, strict=True):
        statistics, ready = _measured(source, norm)
        if source_features(ready) <= taken_in:
            steps += statistics
        else:
            copy = _channels_last(source.shape, source.dtype, f"normalised {source.buffer}")
            steps.append(Norm(source, norm, copy))
            source, ready = copy, Normalization()
        sources.append(source)
        norms.append(ready)
    prologue = op.prologue._replace(norms=() if set(norms) == {Normalization()} else tuple(norms))
    return [*steps, op._replace(sources=tuple(sources), prologue=prologue)]


def with_sources_copied(op: Conv) -> list[Op]:
    """Each source goes through its norm into its own channels of one channels-last tensor."""
    batch, _, *extents = op.sources[0].shape
    shape = (batch, op.in_channels, *extents)
    joined = _channels_last(shape, op.sources[0].dtype, "channels-last input")
    steps: list[Op] = []
    first = 0
    for source, norm in zip(op.sources, op.norms, strict=True):
        steps.append(Norm(source, norm, canonical(joined.part((0, first, 0, 0, 0), source.shape))))
        first += source.shape[1]
    return [*steps, op._replace(sources=(joined,), prologue=op.prologue._replace(norms=()))]


def statistics_first(op: Norm) -> list[Op]:
    """A position's statistics stay in the pass, which has all of its channels at hand."""
    measure = op.normalization.measure
    if op.input is None or measure is None or measure.is_per_position:
        return [op]
    statistics, ready = _measured(op.input, op.normalization)
    return [*statistics, op._replace(normalization=ready)]


def _channels_last(shape: tuple[int, ...], dtype: str, buffer: str) -> Tensor:
    return canonical(Tensor.packed(shape, dtype, CHANNELS_LAST, buffer))


def _measured(input: Tensor, norm: Normalization) -> tuple[list[Op], Normalization]:
    """The step that takes the statistics, if there are any, and the norm that reads them."""
    if (measure := norm.measure) is None:
        return [], norm
    batch, groups, *extents = shape = measure.shape(input.shape)
    order = CONTIGUOUS if measure.is_per_position else CHANNELS_LAST
    name = f"statistics of {input.buffer}"
    both = canonical(Tensor.packed((batch, 2 * groups, *extents), "float32", order, name))
    mean, factor = (canonical(both.part((0, first, 0, 0, 0), shape)) for first in (0, groups))
    ready = norm._replace(measure=None, mean=mean if measure.is_centred else None, factor=factor)
    return [Statistics(input, measure, both)], ready
