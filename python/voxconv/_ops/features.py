"""What an op asks of a kernel. It is read off the op's fields, so a new one cannot be missed."""

from collections.abc import Iterator
from typing import Any

from voxconv._arrays import Tensor
from voxconv._ops.conv import Conv

Features = frozenset[str]

# Every kernel takes these. fast_math only permits, so it may be ignored.
_BASIC = {"sources", "weight", "destination", "fast_math"}
_BASIC |= {"input", "filter", "stride", "dilation", "lo", "hi"}


def features(names: str) -> Features:
    """Declares some. Spell them out: a list made from the options would claim new ones too."""
    return frozenset(names.split())


def features_of(op: Conv) -> Features:
    """The name of each field that is not at its default; for a string, such as "relu", itself."""
    return frozenset(_features(op)) | features("join" * (len(op.sources) > 1))


def _features(part: Any) -> Iterator[str]:
    for name, value in zip(part._fields, part, strict=True):
        items = value if type(value) is tuple else (value,)
        if parts := [i for i in items if hasattr(i, "_fields") and not isinstance(i, Tensor)]:
            for each in parts:
                yield from _features(each)
        elif name not in _BASIC and (name, value) not in part._field_defaults.items():
            yield value if isinstance(value, str) else name


def unaccepted(op: Conv, accepted: Features) -> str | None:
    """Why a kernel that accepts these cannot run the op, or None."""
    others = sorted(features_of(op) - accepted)
    return f"it does not take {', '.join(others)}" if others else None
