"""Pure rewrites from an op to the steps that give its result, shared by all back ends.

A step may write a buffer of any new name for later steps to read. Its weight is a view of the op's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from voxconv._lowering.gemm import merge_pointwise_axes, patches_as_channels
from voxconv._lowering.taps import drop_idle_taps
from voxconv._ops import Conv, Epilogue
from voxconv._ops.features import Features, features, features_of


class Rewrite(NamedTuple):
    """It is shown only ops whose features it accepts, as a kernel is. Those of the epilogue are
    not counted, because they cannot change which products are summed."""

    apply: Callable[[Conv], Sequence[Conv]]
    accepts: Features


_INDEXING = features("groups history replicate reflect circular")

# In order. Each is applied to every step that the earlier ones left.
REWRITES = [
    Rewrite(drop_idle_taps, _INDEXING),
    Rewrite(patches_as_channels, features("")),
    Rewrite(merge_pointwise_axes, _INDEXING),
]


def lower(op: Conv) -> list[Conv]:
    steps = [op]
    for rewrite in REWRITES:
        steps = [new for step in steps for new in _rewritten(step, rewrite)]
    return steps


def _rewritten(op: Conv, rewrite: Rewrite) -> Sequence[Conv]:
    accepted = features_of(op._replace(epilogue=Epilogue())) <= rewrite.accepts
    return rewrite.apply(op) if accepted else [op]
