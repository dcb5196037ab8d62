"""Prepared operators, and tuning."""

import copy
import operator
import pickle

import numpy as np
import pytest

import voxconv
from helpers import DTYPES, Arrays, assert_same, counted, rounded_reference
from voxconv._backends import load_backend
from voxconv._runtime import tuning
from voxconv._runtime.call import Call


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [3, 16])
def test_one_operator_serves_inputs_of_any_size_and_order(backend, dtype, channels):
    make = Arrays(dtype, "contiguous")
    weight, bias = make(20, channels, 3, 3, 3), make(20)
    options = {"padding": "causal", "padding_mode": "replicate", "activation": "relu", "alpha": 0.5}
    op = voxconv.prepare(weight, bias, backend=backend, **options)
    for order, extents in [("last", (2, 4, 5)), ("contiguous", (1, 7, 2)), ("last", (2, 4, 5))]:
        make.order = order
        input = make(1, channels, *extents)
        extras = {"history": make(1, channels, 1, *extents[1:]), "residual": make(1, 20, *extents)}
        assert_same(op(input), rounded_reference(input, weight, bias, **options))
        out = np.full_like(extras["residual"], np.nan)
        assert op(input, out=out, **extras) is out
        assert_same(out, rounded_reference(input, weight, bias, **options, **extras))


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
def test_prepare_takes_a_snapshot_and_conv3d_does_not(backend, layout):
    make = Arrays(order="contiguous")
    input, weight, bias = make(1, 8, 8, 8, 8), make(8, 8, 2, 2, 8)[::-1], make(16)[::2]
    options = {"layout": layout, "backend": backend}
    before = rounded_reference(input, weight, bias, **options)
    op = voxconv.prepare(weight, bias, **options)
    assert_same(voxconv.conv3d(input, weight, bias, **options), before)
    weight *= -1
    bias += 1
    assert_same(op(input), before)
    after = rounded_reference(input, weight, bias, **options)
    assert_same(voxconv.conv3d(input, weight, bias, **options), after)


@pytest.mark.needs("emulator")
def test_the_weights_are_packed_once():
    input, weight = Arrays()(1, 16, 3, 4, 4), Arrays(order="contiguous")(16, 16, 2, 2, 2)
    op = voxconv.prepare(weight, backend="emulator", kernel="fused_f16_64x64x32")
    assert [counted(lambda: op(input))["launches"] for _ in range(3)] == [2, 1, 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.zeros((4, 4, 1, 1, 1))}, TypeError, "weight must be float16, bfloat16 or"),
        ({"weight": np.zeros((4, 4, 1), "f4")}, ValueError, "weight must have 5 axes"),
        ({"bias": np.zeros(3, "f4")}, ValueError, "bias must have one value for each"),
        ({"groups": 3}, ValueError, "groups=3 must divide"),
        ({"out_dtype": "float16"}, TypeError, "out_dtype must be float32"),
        ({"kernel": "best"}, ValueError, "must be one of"),
        ({"kernel": "direct_simple", "tune": True}, ValueError, "tune=True chooses the kernel"),
    ],
)
def test_prepare_refuses_what_it_can_before_any_input(backend, change, error, message):
    with pytest.raises(error, match=message):
        voxconv.prepare(**{"weight": np.zeros((4, 4, 1, 1, 1), "f4"), **change}, backend=backend)


def test_the_least_time_wins_and_the_first_run_does_not_count():
    times = {"a": iter([0.1, 5, 5, 5]), "b": iter([99, 6, 4, 6]), "c": iter([0.1, 4, 4, 4])}
    assert tuning.fastest({name: times[name].__next__ for name in times}, operator.call) == "b"


def test_a_hopeless_candidate_is_timed_once():
    runs = []
    tuning.fastest(
        {"a": lambda: runs.append("a") or 1, "b": lambda: runs.append("b") or 3}, operator.call
    )
    assert runs.count("b") == 2 < runs.count("a")


class InjectedClock:
    """Stands in for a back end's stopwatch, and notes which kernels run."""

    def __init__(self, monkeypatch, backend):
        self.ran, self.fastest, self.can_time = [], None, True
        engine = load_backend(backend)
        launch = Call.launch

        def noting_launch(call, backend, plan, out):
            self.ran.append(plan.kernel)
            launch(call, backend, plan, out)

        monkeypatch.setattr(tuning, "_winners", {})
        monkeypatch.setattr(Call, "launch", noting_launch)
        monkeypatch.setattr(engine, "stopwatch", lambda _: self.time if self.can_time else None)

    def time(self, function):
        function()
        return 1.0 if self.ran[-1] == self.fastest else 10.0


@pytest.fixture
def clock(monkeypatch, backend):
    return InjectedClock(monkeypatch, backend)


def tuning_problem():
    make = Arrays("float32")
    return make(1, 8, 2, 3, 3), make(8, 8, 1, 2, 2), make(1, 8, 2, 2, 2)


def test_tuning_times_every_candidate_once_for_the_life_of_the_process(backend, clock):
    input, weight, residual = tuning_problem()
    candidates = voxconv.plan(input, weight, residual=residual, backend=backend).candidates
    clock.fastest = candidates[-1]
    expected = rounded_reference(input, weight, residual=residual)

    # Were the trials to write to `out`, they would add the convolution to it again and again.
    both = residual.copy(order="K")
    voxconv.prepare(weight, tune=True, backend=backend)(input, residual=both, out=both)
    assert_same(both, expected)
    assert set(clock.ran) == set(candidates)
    assert clock.ran[-1] == clock.fastest

    clock.ran.clear()
    op = voxconv.prepare(weight, tune=True, backend=backend)
    assert_same(op(input, residual=residual), expected)
    assert clock.ran == [clock.fastest]
    op(input[:, :, :1])
    assert len(clock.ran) > len(candidates)


def test_where_nothing_can_be_timed_the_heuristic_is_used_and_not_remembered(backend, clock):
    input, weight, _ = tuning_problem()
    plan = voxconv.plan(input, weight, backend=backend)
    clock.fastest, clock.can_time = plan.candidates[-1], False
    op = voxconv.prepare(weight, tune=True, backend=backend)
    op(input)
    assert clock.ran == [plan.kernel]
    clock.can_time = True
    op(input)
    assert clock.ran[-1] == clock.fastest


def test_tuning_with_the_real_clock_gives_the_right_answer(backend):
    input, weight, _ = tuning_problem()
    op = voxconv.prepare(weight, tune=True, backend=backend)
    assert_same(op(input), rounded_reference(input, weight))
    assert op(input[:0]).shape == (0, 8, 2, 2, 2)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_an_operator_outlives_the_original_and_pickling_is_refused(backend, duplicate):
    input, weight, _ = tuning_problem()
    op = duplicate(voxconv.prepare(weight, backend=backend))
    other = voxconv.prepare(-weight, backend=backend)
    assert_same(op(input), rounded_reference(input, weight))
    assert duplicate(voxconv.plan(input, weight, backend=backend)).kernel
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(other)
