"""Threads and processes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import voxconv
from helpers import Arrays, assert_same, rounded_reference, run_python


@pytest.fixture(autouse=True)
def restore_threads(monkeypatch):
    monkeypatch.setattr("voxconv._backends.cpu.threads.chosen", None)


def test_several_threads_may_call_at_once(backend):
    voxconv.set_num_threads(3)
    make = Arrays(order="contiguous")
    weight = make(32, 32, 3, 3, 3)
    op = voxconv.prepare(weight, padding=1, backend=backend)
    inputs = [make(1, 32, 2, 8, 8 + index) for index in range(6)]

    def both(input):
        return op(input), voxconv.conv3d(input, weight, padding=1, backend=backend)

    with ThreadPoolExecutor(6) as pool:
        for input, results in zip(inputs, pool.map(both, inputs), strict=True):
            for result in results:
                assert_same(result, rounded_reference(input, weight, padding=1))


@pytest.mark.needs("cpu", "emulator")
def test_a_forked_child_may_call_after_its_parent():
    script = """
import os, signal, numpy as np, voxconv
voxconv.set_num_threads(4)
x, w = np.ones((1, 32, 4, 9, 9), "f2"), np.ones((32, 32, 3, 3, 3), "f2")
right = lambda: all((voxconv.conv3d(x, w, backend=b) == 864).all() for b in ("cpu", "emulator"))
assert right()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(0 if right() and len(os.listdir("/proc/self/task")) > 1 else 1)
print(os.waitpid(child, 0)[1])
"""
    result = run_python("-c", script)
    assert result.stdout.strip() == "0", result.stderr


TENSORS_AND_FORKS = """
import os, signal, torch
torch.set_num_threads(3)
x, w = torch.ones(1, 32, 8, 20, 20), torch.ones(32, 32, 3, 3, 3)
threads = lambda: len(os.listdir("/proc/self/task"))
def right():
    import voxconv
    voxconv.set_num_threads(3)
    return (voxconv.conv3d(x, w).numpy() == 864).all()
torch.ones(1 << 20).sum()
"""


@pytest.mark.needs("cpu")
def test_tensors_run_on_pytorchs_own_threads():
    pytest.importorskip("torch")
    script = TENSORS_AND_FORKS + "before = threads(); print(right(), threads() - before)"
    result = run_python("-c", script)
    assert result.stdout.split() == ["True", "0"], result.stderr


@pytest.mark.needs("cpu")
@pytest.mark.parametrize("in_parent", ["right()", "pass"], ids=["after its parent", "first"])
def test_a_forked_child_does_not_wait_for_its_parents_openmp_threads(in_parent):
    pytest.importorskip("torch")
    script = f"""{TENSORS_AND_FORKS}{in_parent}
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(0 if right() and threads() > 1 else 1)
print(os.waitpid(child, 0)[1])
"""
    result = run_python("-c", script)
    assert result.stdout.strip() == "0", result.stderr


@pytest.mark.needs("cpu")
@pytest.mark.parametrize("channels", [24, 300])
def test_the_bits_do_not_depend_on_the_number_of_threads(channels):
    make = Arrays("float32", real=True)
    input, weight = make(2, channels, 3, 9, 11), make(150, channels, 3, 3, 3)
    results = []
    for threads in (1, 2, 7, 64):
        voxconv.set_num_threads(threads)
        results += [voxconv.conv3d(input, weight), voxconv.prepare(weight)(input)]
    for result in results:
        assert_same(result, results[0])


@pytest.mark.needs("cpu")
def test_the_cpu_back_end_releases_the_gil():
    voxconv.set_num_threads(1)
    input, weight = np.ones((1, 64, 16, 48, 48), "f4"), np.ones((64, 64, 3, 3, 3), "f4")
    out = np.zeros((1, 64, 14, 46, 46), "f4")
    worker = threading.Thread(target=voxconv.conv3d, args=(input, weight), kwargs={"out": out})
    first, last = (0, 0, 0, 0, 0), (-1, -1, -1, -1, -1)
    seen_half_done = False
    worker.start()
    while worker.is_alive():
        seen_half_done |= bool(out[first] != 0 and out[last] == 0)
    assert seen_half_done


@pytest.mark.parametrize("count", [0, -1, 1.5, True, sys.maxsize])
def test_the_number_of_threads_is_a_positive_integer(count):
    with pytest.raises((TypeError, ValueError), match="the number of threads"):
        voxconv.set_num_threads(count)
