"""The shared rewrites keep the result, and reach every back end."""

import itertools

import numpy as np
import pytest

import voxconv
from helpers import (
    Arrays,
    assert_exact_in_each_family,
    assert_same,
    channels_last,
    counted,
    rounded_reference,
    specs,
)

ORDERS = ("last", "contiguous")


def lowered(backend, *arrays, **options):
    (step,) = voxconv.plan(*arrays, backend=backend, **options)._steps
    return step.op


@pytest.mark.parametrize("order", ORDERS)
def test_every_back_end_gets_the_simplest_op(backend, order):
    make = specs("float16", order)
    first_frame = lowered(backend, make(1, 64, 1, 32, 32), make(64, 64, 3, 3, 3), padding="causal")
    assert first_frame.weight.shape == (64, 64, 1, 3, 3)
    patches = lowered(backend, make(100, 3, 2, 14, 14), make(64, 3, 2, 14, 14))
    assert (patches.taps, patches.in_channels, patches.extents) == (1, 1176, (1, 1, 1, 100))
    pointwise = lowered(backend, make(1, 16, 3, 5, 7), make(8, 16, 1, 1, 1))
    assert pointwise.extents == (1, 1, 1, 105)


@pytest.mark.needs("emulator")
def test_a_first_frame_issues_a_third_of_the_multiply_adds():
    make = Arrays()
    input, weight = make(1, 32, 1, 8, 8), make(64, 32, 3, 3, 3)

    def issued(mode):
        options = {"padding": "causal", "backend": "emulator", "kernel": "fused_f16_64x64x32"}
        counts = counted(lambda: voxconv.conv3d(input, weight, padding_mode=mode, **options))
        return counts["tensor_multiply_adds"]

    assert 3 * issued("zeros") == issued("replicate")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "view", [np.s_[:], np.s_[:, :, :, 1:], np.s_[::-1, :, :, :, ::-1]], ids=str
)
@pytest.mark.parametrize("filter", [(1, 1, 1), (3, 1, 1), (1, 3, 1), None], ids=str)
def test_shapes_that_are_a_plain_gemm(backend, filter, view, order):
    make = Arrays("float32", order)
    input = make(3, 32, 3, 4, 5)[view]
    weight = make(3, 32, *(filter or input.shape[2:]))
    shape = voxconv.reference.conv3d(input, weight).shape
    for residual in (None, make(shape), Arrays("float32", "contiguous")(shape)):
        assert_exact_in_each_family(backend, input, weight, residual=residual)


@pytest.mark.parametrize("weight_order", ORDERS)
@pytest.mark.parametrize(
    ("filter", "stride"), [((1, 1, 2), 2), ((1, 1, 3), (1, 2, 4)), ((1, 2, 9), (2, 2, 1))], ids=str
)
def test_many_patches_that_are_each_one_run_of_memory(backend, filter, stride, weight_order):
    input, weight = Arrays()(2, 8, 3, 5, 9), Arrays(order=weight_order)(8, 8, *filter)
    assert_exact_in_each_family(backend, input, weight, Arrays()(8), stride=stride)
    assert (lowered(backend, input, weight, stride=stride).taps == 1) == (weight_order == "last")


@pytest.mark.parametrize("dilation", [1, 2, 3])
@pytest.mark.parametrize("stride", [1, 2])
def test_taps_that_meet_only_zero_padding_are_left_out(backend, stride, dilation):
    make = Arrays()
    weight, bias = make(8, 8, 4, 3, 3), make(8)
    for lo, hi, depth in itertools.product((0, 2, 5, 9), (0, 1, 9), (1, 2)):
        options = {"stride": stride, "dilation": (dilation, 1, 1), "padding": ((lo, hi), 1, (2, 0))}
        if lo + depth + hi > 3 * dilation:
            input = make(2, 8, depth, 3, 1)
            assert_exact_in_each_family(backend, input, weight, bias, **options)
            prepared = voxconv.prepare(weight, bias, backend=backend, **options)
            assert_same(prepared(input), rounded_reference(input, weight, bias, **options))


def test_a_prepared_weight_serves_inputs_that_are_lowered_differently(backend):
    make = Arrays("float32", "contiguous")
    weight = make(5, 4, 2, 3, 3)
    op = voxconv.prepare(weight, backend=backend)
    for input in (make(4, 4, 2, 3, 3), channels_last(make(4, 4, 2, 3, 3)), make(1, 4, 5, 5, 5)):
        assert_same(op(input), rounded_reference(input, weight))
    op = voxconv.prepare(weight, padding="causal", backend=backend)
    for input in (make(1, 4, depth, 4, 4) for depth in (1, 3, 1)):
        assert_same(op(input), rounded_reference(input, weight, padding="causal"))
