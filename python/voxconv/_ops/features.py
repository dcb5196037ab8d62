"""What an op asks of a kernel. It is read off the op's fields, so a new one cannot be missed."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from voxconv._arrays import Tensor
from voxconv._ops.conv import Conv
from voxconv._ops.norm import Norm, Normalization, Statistics

Op: TypeAlias = Conv | Norm | Statistics
Features = frozenset[str]

# Every kernel takes these. The last three only permit, so a kernel that has no use for them
# can ignore them.
_BASIC = {"sources", "weight", "destination", "fast_math", "float16_sums", "winograd"}
_BASIC |= {"input", "filter", "stride", "dilation", "lo", "hi", "eps"}


def features(names: str) -> Features:
    """Declares some. Spell them out: a list made from the options would claim new ones too."""
    return frozenset(names.split())


def features_of(op: Op) -> Features:
    """The name of each field that is not at its default; for a string, such as "relu", itself."""
    joins = isinstance(op, Conv) and len(op.sources) > 1
    return frozenset(_features(op)) | features("join" * joins)


def source_features(norm: Normalization) -> Features:
    """Those of a convolution's source are told from its epilogue's by a prefix."""
    return frozenset(f"normed_{name}" for name in _features(norm))


def _features(part: Any) -> Iterator[str]:
    for name, value in zip(part._fields, part, strict=True):
        items = value if type(value) is tuple else (value,)
        if parts := [i for i in items if hasattr(i, "_fields") and not isinstance(i, Tensor)]:
            for each in parts:
                yield from source_features(each) if name == "norms" else _features(each)
        elif name not in _BASIC and (name, value) not in part._field_defaults.items():
            yield value if isinstance(value, str) else name


def unaccepted(op: Op, accepted: Features) -> str | None:
    """Why a kernel that accepts these cannot run the op, or None."""
    others = sorted(features_of(op) - accepted)
    return f"it does not take {', '.join(others)}" if others else None
