"""Workspace and caches are bounded, however large or varied the calls are."""

import pytest

import voxconv
from helpers import REPOSITORY, run_python, specs

SCRIPT = """
import ctypes, gc, sys, numpy as np, voxconv
backend = sys.argv[1]
weight = np.ones((4, 2, 1, 1, 3), "f2")
op = voxconv.prepare(weight, padding=(0, 0, 1), backend=backend)
memory = np.ones((1, 2, 1, 1, 10**5), "f2")

def objects_and_bytes(steps):
    for step in steps:
        x = memory[..., ::step][..., : 1 + step % 7]
        voxconv.conv3d(x, weight, padding=(0, 0, 1), out=op(x), backend=backend)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return sys.getallocatedblocks(), int(open("/proc/self/statm").read().split()[1]) * 4096

warm, more = int(sys.argv[2]), int(sys.argv[3])
before = objects_and_bytes(range(1, warm))
print(*np.subtract(objects_and_bytes(range(warm, warm + more)), before))
"""


def test_calls_on_ever_new_shapes_hold_memory_flat(backend, request):
    script = SCRIPT
    if request.config.getoption("stand_in_driver"):
        paths = [str(REPOSITORY / "tests"), str(REPOSITORY / "tests/cuda")]
        script = f"import sys; sys.path += {paths}; import stand_in.driver as d; d.install()"
        script += SCRIPT.replace("    gc.collect()", "        d.take_journal()\n    gc.collect()")
    # The first round fills every cache, although a seventh of its calls are alike.
    result = run_python("-c", script, backend, 750, 700)
    assert result.returncode == 0, result.stderr
    objects, resident = map(int, result.stdout.split())
    assert objects < 350  # Less than one for every other call.
    assert resident < 1 << 20


@pytest.mark.parametrize("order", ["last", "contiguous"])
@pytest.mark.parametrize(
    ("input", "filter"),
    [
        ((1, 128, 256, 256, 256), (3, 3, 3)),
        ((1, 16, 124, 1282, 722), (1, 3, 3)),
        ((1, 32, 512, 512, 256), (1, 1, 1)),
    ],
)
def test_a_huge_input_is_planned_without_being_unfolded(backend, input, filter, order, monkeypatch):
    monkeypatch.setattr("voxconv._backends.cpu.threads.chosen", 2)
    make = specs("float16", order)
    plan = voxconv.plan(
        make(input), make(input[1], input[1], *filter), padding="same", backend=backend
    )
    assert plan.workspace_bytes < 600 << 20
