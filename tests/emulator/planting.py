"""Edits the real kernels' PTX before the emulator runs it."""

import contextlib
import itertools
import re

from voxconv._backends.base import load_module


@contextlib.contextmanager
def planted(edit):
    emulator = load_module("_emulator")
    emulator.set_ptx_editor(edit)
    try:
        yield
    finally:
        emulator.set_ptx_editor(None)


def without_nth(pattern, nth):
    """Deletes the nth match in every kernel of a module."""

    def edit_kernel(kernel):
        counter = itertools.count()
        return re.sub(pattern, lambda match: match[0] * (next(counter) != nth), kernel)

    return lambda ptx: ".entry".join(map(edit_kernel, ptx.split(".entry")))
