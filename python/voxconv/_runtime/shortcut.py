"""Repeats a call on host arrays without working it out again.

Checking and planning take several times as long as a tiny convolution does. All that they find
follows from the keywords and the arrays' descriptions, so a call that matches an earlier one in
those only has to allocate its result and launch.
"""

import copy
import marshal
from collections.abc import Callable, Hashable
from typing import Any

from voxconv._arrays import Allocator, plain_framework
from voxconv._backends.base import Addresses, Backend, Context, Plan
from voxconv._backends.cpu import threads
from voxconv._ops import Operands
from voxconv._ops.operands import OPERAND_NAMES
from voxconv._runtime.call import Call

CAPACITY = 1024
_READ = [(index, name) for index, name in enumerate(OPERAND_NAMES) if name != "out"]


class _Fingerprinters(dict[type, Callable[[Any], tuple[Hashable, int]]]):
    def __missing__(self, kind: type) -> Callable[[Any], tuple[Hashable, int]]:
        return self.setdefault(kind, plain_framework(kind).fingerprint)


_fingerprinters = _Fingerprinters()


class Shortcuts:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Allocator, Backend, Plan, Context, Addresses]] = {}

    def attempt(self, keywords: tuple[Any, ...], given: Operands[Any]) -> tuple[Hashable, Any]:
        """The call's key, and its result if its like has been seen. Either may be None."""
        if given.out is not None:
            return None, None  # Whether it overlaps an operand depends on the addresses.
        addresses: Addresses = {}
        try:
            # Unlike ==, this tells 1 from True and from 1.0, and takes lists.
            parts: list[Hashable] = [marshal.dumps(keywords, 2), threads.asked_for()]
            for index, name in _READ:
                if (array := given[index]) is not None:
                    fingerprint, addresses[name] = _fingerprinters[type(array)](array)
                    parts += name, fingerprint
            for name, array in given.others or ():
                fingerprint, addresses[name] = _fingerprinters[type(array)](array)
                parts += name, fingerprint
        except (ValueError, KeyError, RuntimeError):
            return None, None
        key = tuple(parts)
        if (shortcut := self._known.get(key)) is None:
            return key if _is_plain(keywords) else None, None
        allocate, backend, plan, context, fixed = shortcut
        result, addresses["out"] = allocate()
        addresses |= fixed
        backend.run(plan, addresses, context)
        return key, result

    def learn(self, key: Hashable, call: Call, backend: Backend, plan: Plan) -> None:
        views, (framework, snapshot) = dict(call.views.items()), call.context
        if call.is_empty or any(view.converted for view in views.values()):
            return
        allocate = plain_framework(type(framework.like)).host_allocator(*call.result)
        context = Context(copy.copy(framework), snapshot)
        context.framework.like = None  # Or the first input would live on.
        fixed = {name: views[name].address for name in snapshot.arrays} if snapshot else {}
        if len(self._known) >= CAPACITY:
            self._known.clear()
        self._known[key] = allocate, backend, plan, context, fixed


def _is_plain(value: object) -> bool:
    """marshal also takes NumPy's numbers, but as bare bytes, which do not tell their types."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (int, float, bool, str)
