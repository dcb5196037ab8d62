"""Device arrays through the real launch code. tests/cuda/test_stand_in.py starts these."""

import contextlib
import gc
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import voxconv
from helpers import Arrays, assert_same, rounded_reference, specs
from stand_in.driver import DeviceArray, capturing, library, take_journal
from voxconv._backends.cuda import driver
from voxconv._runtime import tuning

pytestmark = pytest.mark.needs("cuda")

STREAM, OTHER_STREAM, PER_THREAD_STREAM = 0x1000, 0x2000, 2
BIG_TILE = "optimized_f16_128x256x64"


class Case:
    def __init__(self, order="last", channels=16, ordinal=0, byte_offset=48):
        make = Arrays(order=order)
        host = make(1, channels, 3, 4, 5), make(16, channels, 3, 3, 3), make(16)
        self.expected = rounded_reference(*host, padding=1)
        self.arrays = [DeviceArray(array, ordinal, byte_offset) for array in host]
        self.input, self.weight, self.bias = self.arrays
        self.out = DeviceArray(make(self.expected.shape), ordinal, byte_offset)

    def journal_of(self, function):
        """Checks the result of `function`, and returns the driver calls that it made."""
        self.out.values[...] = np.nan
        gc.collect()
        take_journal()
        function()
        assert_same(self.out.values, self.expected)
        return take_journal()

    def conv3d(self, **options):
        return self.journal_of(
            lambda: voxconv.conv3d(*self.arrays, padding=1, out=self.out, **options)
        )

    def prepare(self, **options):
        op = voxconv.prepare(self.weight, self.bias, padding=1, **options)
        return lambda stream: self.journal_of(lambda: op(self.input, out=self.out, stream=stream))


def test_aligned_channels_last_arrays_take_one_launch_on_the_callers_stream():
    case = Case()
    assert case.conv3d(stream=STREAM) == [f"launch {STREAM}"]
    assert case.conv3d() == ["launch 0"]
    assert case.input.streams == [STREAM, 1]


@pytest.mark.parametrize(("order", "byte_offset"), [("contiguous", 48), ("last", 2)])
def test_workspace_is_ordered_on_the_stream_and_nothing_waits(order, byte_offset):
    journal = Case(order, byte_offset=byte_offset).conv3d(
        stream=STREAM, kernel="fused_f16_64x64x32"
    )
    calls = "cuMemAllocAsync", *["launch"] * 3, "cuMemFreeAsync"
    assert journal == [f"{call} {STREAM}" for call in calls]


def test_a_new_thread_gets_the_arrays_context_and_is_left_without_one():
    def run(ordinal):
        Case(ordinal=ordinal).conv3d()
        return library.stand_in_current_device()

    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(run, [1, 0])) == [-1, -1]


def test_the_inputs_device_wins_over_the_current_one_which_is_restored():
    with driver.PrimaryContext(0):
        Case(ordinal=1).conv3d()
        assert library.stand_in_current_device() == 0


def test_each_device_is_held_to_its_own_shared_memory():
    Case(ordinal=0).conv3d(kernel=BIG_TILE)
    with pytest.raises(ValueError, match="147456 bytes of shared memory, and Stand-in RTX 4090"):
        Case(ordinal=1).conv3d(kernel=BIG_TILE)


def test_each_device_gets_its_own_opt_in_to_more_than_48_kib():
    for ordinal in (0, 1):
        Case(ordinal=ordinal).conv3d(kernel="optimized_f16_256x128x32")


def test_host_arrays_go_to_the_threads_current_device():
    make = specs()
    with driver.PrimaryContext(1):
        plan = voxconv.plan(make(1, 8, 3, 3, 3), make(8, 8, 3, 3, 3), backend="cuda")
    assert "Stand-in RTX 4090" in str(plan)


def test_a_card_that_is_too_old_is_named():
    with pytest.raises(voxconv.BackendUnavailable, match=r"8\.0 or later.*Stand-in T4, has 7\.5"):
        Case(ordinal=2).conv3d()


def test_arrays_in_different_places_are_refused():
    case = Case()
    with pytest.raises(ValueError, match="input is on cuda:0 and weight on cuda:1"):
        voxconv.conv3d(case.input, Case(ordinal=1).weight, padding=1, out=case.out)
    with pytest.raises(ValueError, match="input is on cuda:0 and weight on the host"):
        voxconv.conv3d(case.input, case.weight.values, padding=1, out=case.out)
    for backend in ("cpu", "emulator"):
        with pytest.raises(ValueError, match="needs arrays on the host, but these are on cuda:0"):
            case.conv3d(backend=backend)


def test_a_prepared_operator_keeps_its_own_weights_and_packs_them_once():
    case = Case("contiguous", channels=3)
    op = case.prepare(kernel="fused_f16_64x64x32")
    case.weight.values[...] = case.bias.values[...] = np.nan
    assert [op(0).count("launch 0") for _ in range(2)] == [3, 2]


def test_another_stream_waits_for_the_snapshot_and_for_the_packed_weights():
    op = Case(channels=3).prepare(kernel="fused_f16_64x64x32")
    first = op(STREAM)
    assert first[0] == f"cuStreamWaitEvent {STREAM}"
    assert first.index(f"launch {STREAM}") + 1 == first.index(f"cuEventRecord {STREAM}")
    other = op(OTHER_STREAM)
    before_launching = other[: other.index(f"launch {OTHER_STREAM}")]
    assert before_launching.count(f"cuStreamWaitEvent {OTHER_STREAM}") == 2


@pytest.mark.parametrize("prepared", [False, True])
def test_a_blocks_steps_and_temporaries_are_all_on_the_callers_stream(prepared):
    make = Arrays(order="contiguous", real=True)
    host = make(1, 8, 2, 3, 4), make(1, 8, 2, 3, 4), make(8), make(16, 16, 3, 3, 3)
    first, second, scale, weight = (DeviceArray(array, 0, 48) for array in host)
    out, options = DeviceArray(make(1, 16, 2, 6, 8), 0, 48), {"padding": 1, "upsample": (1, 2, 2)}
    input = first, voxconv.Normed(second, "instance", scale)
    op = voxconv.prepare(weight, **options)
    op(input, out=out, stream=STREAM)
    out.values[...] = np.nan
    take_journal()
    if prepared:
        op(input, out=out, stream=STREAM)
    else:
        voxconv.conv3d(input, weight, out=out, stream=STREAM, **options)
    journal = take_journal()

    normed = voxconv.Normed(host[1], "instance", host[2])
    assert voxconv.check(out.values, (host[0], normed), host[3], **options)
    assert all(line.endswith(f" {STREAM}") and "Synchronize" not in line for line in journal)
    assert journal.count(f"cuMemAllocAsync {STREAM}") == journal.count(f"cuMemFreeAsync {STREAM}")
    # A copy, statistics and a norm; then four phases, each with its own weight.
    plan = voxconv.plan(input, weight, out=out, **options)
    convolutions = sum(step.work.launch_count - 1 for step in plan._steps[3:])
    assert journal.count(f"launch {STREAM}") == 3 + convolutions + 4 * (not prepared)


def test_the_per_thread_stream_of_another_thread_is_another_stream():
    op = Case(channels=3).prepare(kernel="fused_f16_64x64x32")
    op(PER_THREAD_STREAM)
    with ThreadPoolExecutor(1) as pool:
        there = pool.submit(op, PER_THREAD_STREAM).result()
    waits = [calls.count("cuStreamWaitEvent 2") for calls in (op(PER_THREAD_STREAM), there)]
    assert waits == [1, 2]


@pytest.mark.parametrize("during_a_capture", [False, True])
def test_an_operators_memory_is_freed_after_its_work_and_on_no_callers_stream(during_a_capture):
    case = Case(channels=3)
    op = case.prepare(kernel="fused_f16_64x64x32")
    op(STREAM)
    op(OTHER_STREAM)
    with capturing(0x3000 if during_a_capture else None):
        del op
    assert take_journal() == ["cuEventSynchronize"] * 3 + ["cuMemFree"] * 3


def test_weights_packed_during_a_capture_are_packed_again_afterwards():
    op = Case(channels=3).prepare(kernel="fused_f16_64x64x32")
    with capturing(STREAM):
        assert op(STREAM).count(f"launch {STREAM}") == 3
    assert [op(STREAM).count(f"launch {STREAM}") for _ in range(2)] == [3, 2]


def test_tuning_waits_until_the_capture_is_over(monkeypatch):
    monkeypatch.setattr(tuning, "_winners", {})
    op = Case().prepare(tune=True)
    with capturing(STREAM):
        assert op(STREAM) == [f"cuStreamWaitEvent {STREAM}", f"launch {STREAM}"]
    assert "cuEventSynchronize" in op(STREAM)
    assert "cuEventSynchronize" not in op(STREAM)


def test_errors_carry_the_drivers_own_message():
    make = Arrays()
    arrays = make(1, 8, 3, 3, 3), make(8, 8, 3, 3, 3)
    message = r"cuMemAlloc failed with CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED \(the driver's own"
    with capturing(STREAM), pytest.raises(voxconv.KernelError, match=message):
        voxconv.conv3d(*arrays, backend="cuda")
    with pytest.raises(MemoryError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        voxconv.conv3d(*arrays, padding=250, backend="cuda")
    assert library.stand_in_current_device() == -1


def test_a_call_on_host_arrays_frees_all_that_it_allocates():
    make = Arrays(order="contiguous")
    gc.collect()
    before = library.stand_in_live_allocations()
    voxconv.conv3d(make(1, 32, 4, 9, 9), make(32, 32, 3, 3, 3), backend="cuda")
    assert library.stand_in_live_allocations() == before


@pytest.fixture
def cupy(monkeypatch):
    """As much of CuPy's documented interface as voxconv uses."""
    module = types.ModuleType("cupy")
    module.streams, module.allocated_on = [STREAM], []

    class Array:
        def __init__(self, values, owner=None):
            self.owner = owner or DeviceArray(values, byte_offset=0)
            self.values = values if owner else self.owner.values
            self.data = types.SimpleNamespace(ptr=self.values.ctypes.data)
            self.device = type("Device", (contextlib.nullcontext,), {"id": 0})()

        def __getattr__(self, name):
            return getattr(self.values, name)

        def transpose(self, axes):
            return Array(self.values.transpose(axes), self.owner)

    def empty(shape, dtype):
        module.allocated_on.append(module.streams[-1])
        return Array(np.full(shape, np.nan, dtype))

    @contextlib.contextmanager
    def external_stream(stream):
        module.streams.append(stream.__cuda_stream__()[1])
        yield
        module.streams.pop()

    module.ndarray, module.empty = Array, empty
    module.cuda = types.SimpleNamespace(
        get_current_stream=lambda device: types.SimpleNamespace(ptr=module.streams[-1]),
        Stream=types.SimpleNamespace(from_external=external_stream),
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


@pytest.mark.parametrize(("given", "used"), [(None, STREAM), (OTHER_STREAM, OTHER_STREAM)])
def test_a_framework_allocates_the_result_and_the_workspace_for_the_stream(cupy, given, used):
    make = Arrays()
    host = make(1, 3, 3, 4, 5), make(16, 3, 3, 3, 3)
    arrays = [cupy.ndarray(array) for array in host]
    take_journal()
    result = voxconv.conv3d(*arrays, stream=given, kernel="fused_f16_64x64x32")
    assert_same(result.values, rounded_reference(*host))
    assert cupy.allocated_on == [used] * 2
    # This CuPy's own allocations show as cuMemAlloc and cuMemFree.
    calls = [call for call in take_journal() if call not in ("cuMemAlloc", "cuMemFree")]
    assert calls == [f"launch {used}"] * 3


def test_a_captured_graph_owns_its_workspace_although_cupy_has_no_pool_for_graphs(cupy):
    make = Arrays()
    arrays = [cupy.ndarray(array) for array in (make(1, 3, 3, 4, 5), make(16, 3, 3, 3, 3))]
    out = cupy.ndarray(make(1, 16, 1, 2, 3))
    take_journal()
    with capturing(STREAM):
        voxconv.conv3d(*arrays, out=out, kernel="fused_f16_64x64x32")
    journal = take_journal()
    assert cupy.allocated_on == []
    assert (
        journal.count(f"cuMemAllocAsync {STREAM}") == journal.count(f"cuMemFreeAsync {STREAM}") == 1
    )


def test_on_one_stream_a_frameworks_operator_records_and_waits_for_nothing(cupy):
    make = Arrays()
    input, weight, out = map(
        cupy.ndarray, (make(1, 8, 2, 2, 2), make(8, 8, 2, 2, 2), make(1, 8, 1, 1, 1))
    )
    op = voxconv.prepare(weight)
    take_journal()
    op(input, out=out)
    del op
    assert [call for call in take_journal() if call != "cuMemFree"] == [f"launch {STREAM}"]
