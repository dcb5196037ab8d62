"""Runs a module or a script, with `cuda` on the stand-in. The GPU report's rehearsal uses it.

    python -m stand_in [--tensors] voxconv selftest

With --tensors, PyTorch's CPU tensors pose as the first GPU's.
"""

import contextlib
import runpy
import sys

from stand_in.driver import install, tensors_posing_as

install()
poses = sys.argv[1] == "--tensors"
del sys.argv[: 1 + poses]
with tensors_posing_as(0) if poses else contextlib.nullcontext():
    run = runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module
    run(sys.argv[0], run_name="__main__")
