"""What a call takes of the process: memory, threads, the floating-point mode and Ctrl-C."""

import os

import numpy as np
import pytest

import voxconv
from helpers import Arrays, assert_same, rounded_reference, run_python
from voxconv._backends.cpu import threads

pytestmark = pytest.mark.needs("cpu")


@pytest.mark.parametrize(("dtype", "fast_math"), [("float32", False), ("float16", True)])
def test_a_prepared_operator_holds_less_than_6_times_its_weight(dtype, fast_math):
    make = Arrays(dtype)
    weight = make(96, 96, 3, 3, 3)
    op = voxconv.prepare(weight, padding=1, fast_math=fast_math, out_dtype="float32")
    kept, seen = op._path._snapshot.packed, set()
    for extents in [(d, h, w) for d in (1, 2, 8) for h in (1, 8) for w in (1, 8)] * 2:
        result = op(x := make(1, 96, *extents))
        assert sum(each.tensor.nbytes for each in kept.values()) < 5 * weight.nbytes
        seen |= kept.keys()
    assert len(seen) > len(kept) > 0
    expected = rounded_reference(x, weight, padding=1, out_dtype="float32")
    assert_same(result.round(), expected)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_helpers_flush_denormals_if_and_only_if_the_caller_does(library, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(threads, "chosen", 2)
    arrays = np.full((1, 32, 16, 64, 64), 1e-20, "f4"), np.full((32, 32, 1, 1, 1), 1e-22, "f4")
    arrays = arrays if library == "numpy" else tuple(map(torch.from_numpy, arrays))
    for flushes in (False, True, False):
        try:
            torch.set_flush_denormal(flushes)
            result = voxconv.conv3d(*arrays)
        finally:
            torch.set_flush_denormal(False)
        assert ((np.asarray(result) == 0) == flushes).all()


def test_more_threads_than_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(threads, "chosen", 3)
    limit = max(256, os.cpu_count())
    for count in (limit + 1, 100_000):
        with pytest.raises(ValueError, match=f"from 1 to {limit}, but is {count}"):
            voxconv.set_num_threads(count)
    assert threads.num_threads() == 3
    code = "import voxconv._backends.cpu.threads as t; print(t.num_threads())"
    assert run_python("-c", code, OMP_NUM_THREADS="100000").stdout == f"{limit}\n"


INTERRUPTED = """
import os, signal, sys, threading, numpy as np, voxconv
voxconv.set_num_threads(int(sys.argv[1]))
x = np.broadcast_to(np.float32(1), (1, 1024, 64, 256, 256))
weight = np.ones((1, 1024, 9, 9, 9), "f4")
out = np.zeros((1, 1, 56, 248, 248), "f4")

def interrupt_once_it_runs():
    while not out.flat[0]:
        pass
    os.kill(os.getpid(), signal.SIGINT)

threading.Thread(target=interrupt_once_it_runs).start()
try:
    voxconv.conv3d(x, weight, out=out)
except KeyboardInterrupt:
    print(np.count_nonzero(out) / out.size, voxconv.conv3d(x[..., :9, :9, :9], weight).item())
"""


@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_c_ends_a_long_call_early_and_the_next_one_works(count):
    result = run_python("-c", INTERRUPTED, count)
    done, value = map(float, result.stdout.split())
    assert (done < 0.1, value) == (True, 1024 * 729), result.stderr
