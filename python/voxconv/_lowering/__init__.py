"""Pure rewrites from an op to the steps that give its result, shared by all back ends.

A step may write a buffer of any new name for later steps to read. Its weight is a view of the op's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from voxconv._lowering.gemm import merge_pointwise_axes, patches_as_channels
from voxconv._lowering.lines import merge_norm_axes
from voxconv._lowering.norms import sources_first, statistics_first
from voxconv._lowering.phases import history_apart, into_phases
from voxconv._lowering.taps import drop_idle_taps
from voxconv._ops import Conv, Epilogue, Norm, Op, Statistics
from voxconv._ops.features import Features, features, features_of


class Rewrite(NamedTuple):
    """It is shown only ops whose features it accepts, as a kernel is. Those of a convolution's
    epilogue are not counted, because they cannot change which products are summed."""

    apply: Callable[[Any, Features], Sequence[Op]]  # It also learns what the kernels take in.
    accepts: Features
    kinds: tuple[type, ...] = (Conv,)


_NORM = features(
    "rms l2 layer group groups per_frame mean factor scale shift residual "
    "relu leaky_relu slope silu gelu gelu_tanh"
)
_SOURCES = features("join") | {f"normed_{name}" for name in _NORM}
_INDEXING = features("groups history replicate reflect circular") | _SOURCES
_EXPANDED = features("upsample spacing transposed") | _INDEXING

# In order. Each is applied to every step that the earlier ones left.
REWRITES = [
    Rewrite(sources_first, _EXPANDED),
    Rewrite(history_apart, _EXPANDED),
    Rewrite(lambda op, _: drop_idle_taps(op), _EXPANDED),
    Rewrite(into_phases, _EXPANDED),
    Rewrite(lambda op, _: patches_as_channels(op), features("")),
    Rewrite(lambda op, _: merge_pointwise_axes(op), _INDEXING),
    Rewrite(lambda op, _: statistics_first(op), _NORM, (Norm,)),
    Rewrite(lambda op, _: merge_norm_axes(op), _NORM, (Norm, Statistics)),
]


def lower(op: Op, taken_in: Features) -> list[Op]:
    """What the back end's convolutions take in is left to them."""
    steps = [op]
    for rewrite in REWRITES:
        steps = [new for step in steps for new in _rewritten(step, rewrite, taken_in)]
    return steps


def _rewritten(op: Op, rewrite: Rewrite, taken_in: Features) -> Sequence[Op]:
    if not isinstance(op, rewrite.kinds):
        return [op]
    counted = op._replace(epilogue=Epilogue()) if isinstance(op, Conv) else op
    return rewrite.apply(op, taken_in) if features_of(counted) <= rewrite.accepts else [op]
