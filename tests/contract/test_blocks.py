"""Normed, joined and upsampled inputs, and transposed convolutions."""

import itertools

import numpy as np
import pytest

import voxconv
from helpers import (
    DTYPES,
    Arrays,
    assert_close,
    assert_exact,
    assert_exact_in_each_family,
    assert_same,
    rounded_reference,
    specs,
)
from voxconv._lowering import phases
from voxconv._ops import Conv
from voxconv._runtime import planning
from voxconv._tools.layers import layers

ORDERS = ("last", "contiguous")


def convolutions(plan):
    return [step.op for step in plan._steps if isinstance(step.op, Conv)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ORDERS)
def test_a_transposed_convolution_with_every_option_at_once(backend, order, dtype):
    make = Arrays(dtype, order)
    arrays = make(2, 4, 2, 3, 4), make(4, 3, 3, 2, 3), make(6)
    geometry = (2, 3, 2), (1, 0, 2), (1, 2, 0), 2, (1, 1, 2)
    result = voxconv.conv_transpose3d(*arrays, *geometry, backend=backend)
    assert result.shape == (2, 6, 4, 10, 7)
    assert_same(result, voxconv.reference.conv_transpose3d(*arrays, *geometry).astype(result.dtype))


def test_outputs_that_no_tap_reaches_get_the_epilogue_once_although_out_is_the_residual(backend):
    make = Arrays()
    input, weight, bias, out = (
        make(1, 8, 2, 2, 3),
        make(8, 8, 1, 2, 2),
        make(8),
        make(1, 8, 4, 5, 8),
    )
    options = {"stride": 3, "activation": "relu", "transposed": True}
    expected = rounded_reference(input, weight, bias, residual=out, **options)
    op = voxconv.prepare(weight, bias, backend=backend, **options)
    assert_same(op(input, residual=out, out=out), expected)


@pytest.mark.parametrize("mode", ["zeros", "replicate", "reflect", "circular"])
@pytest.mark.parametrize("padding", [0, 1, 2, ((2, 0), (1, 2), (0, 3))], ids=str)
def test_doubling_then_3x3x3_with_each_padding(backend, padding, mode):
    make = Arrays("bfloat16")
    arrays = make(1, 24, 2, 3, 4), make(24, 24, 3, 3, 3), make(24)
    assert_exact_in_each_family(backend, *arrays, padding=padding, padding_mode=mode, upsample=2)


@pytest.mark.parametrize("upsample", [(2, 2, 2), (1, 2, 2), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_chunks_with_an_upsampled_history_give_the_whole_video(backend, mode, upsample):
    make = Arrays()
    parts, weight = (make(1, 8, 6, 2, 3), make(1, 3, 6, 2, 3)), make(8, 11, 3, 3, 3)
    options = {"padding": "causal", "padding_mode": mode, "upsample": upsample}
    large = np.concatenate(parts, axis=1)
    for axis, factor in enumerate(upsample, start=2):
        large = large.repeat(factor, axis)
    op = voxconv.prepare(weight, backend=backend, **options)
    chunks = [
        op(tuple(x[:, :, first:end] for x in parts), history=large[:, :, : first * upsample[0]])
        for first, end in itertools.pairwise((0, 1, 2, 6))
    ]
    assert_same(np.concatenate(chunks, axis=2), rounded_reference(parts, weight, **options))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_neither_the_history_nor_zero_padding_is_normalised(backend, activation):
    ones = np.ones((1, 8, 1, 1, 1), np.float32)
    scale, shift = np.zeros(8, np.float32), np.full(8, 100, np.float32)
    normed = voxconv.Normed(ones, "instance", scale, shift, activation=activation)
    weight = np.ones((1, 8, 3, 3, 3), np.float32)
    result = voxconv.conv3d(normed, weight, padding="causal", history=7 * ones, backend=backend)
    assert result.item() == 8 * (100 + 7)


def test_folded_taps_stay_exact_in_bfloat16_however_many_meet_one_voxel(backend):
    dtype = Arrays("bfloat16")(1).dtype
    input, weight = np.ones((1, 8, 1, 1, 1), dtype), np.full((8, 8, 5, 5, 5), 3, dtype)
    assert_exact(backend, input, weight, upsample=5, out_dtype="float32")  # 375 is no bfloat16.


def test_a_width_of_301_is_not_indexed_in_16_bits(backend):
    make = Arrays("bfloat16")
    assert_exact_in_each_family(
        backend, make(1, 8, 1, 1, 301), make(8, 8, 1, 1, 3), upsample=(1, 1, 2)
    )


def test_axes_with_too_many_phases_are_read_by_index(backend, monkeypatch):
    monkeypatch.setattr(phases, "MAX_PHASES", 3)
    planning._plan.cache_clear()
    make = Arrays()
    input, weight = make(1, 8, 2, 3, 5), make(8, 8, 3, 3, 3)
    for options in ({"upsample": (4, 2, 2)}, {"stride": (4, 2, 2), "transposed": True}):
        assert_exact_in_each_family(backend, input, weight, padding=1, **options)
        assert all(op.is_expanded for op in convolutions(voxconv.plan(input, weight, **options)))
    planning._plan.cache_clear()


def test_a_huge_stride_is_planned_in_few_steps(backend):
    make = Arrays()
    options = {"stride": (1, 1, 100_000), "transposed": True}
    arrays = make(1, 1, 1, 1, 2), make(1, 1, 1, 1, 2), make(1)
    assert len(voxconv.plan(*arrays, backend=backend, **options).steps) == 1
    assert_exact(backend, *arrays, **options)


@pytest.mark.parametrize("order", ORDERS)
def test_more_than_2_to_the_31_outputs_after_upsampling_take_no_upsampled_tensor(backend, order):
    make = specs("bfloat16", order)
    input, weight = make(1, 256, 8, 360, 640), make(256, 256, 3, 3, 3)
    plan = voxconv.plan(input, weight, padding=1, upsample=2, backend=backend)
    assert plan.cost.bytes_written == 2 * 256 * 16 * 720 * 1280 > 2 * 2**31
    assert plan.workspace_bytes < plan.cost.bytes_written / 8 + (600 << 20)
    outputs = sum(op.positions for op in convolutions(plan))
    assert outputs == 16 * 720 * 1280


def test_a_prepared_weight_serves_inputs_that_have_other_phases(backend):
    make = Arrays("float32")
    weight = make(16, 16, 3, 3, 3)
    inputs = [make(1, 16, *sizes) for sizes in [(1, 1, 1), (3, 4, 5), (1, 4, 2), (3, 4, 5)]]
    for options in (
        {"upsample": 2, "padding": "causal"},
        {"upsample": 3, "padding": (0, 1, 0)},
        {"stride": 2, "padding": 1, "transposed": True},
    ):
        op = voxconv.prepare(weight, backend=backend, **options)
        for input in inputs:
            assert_same(op(input), rounded_reference(input, weight, **options))


def test_a_prepared_operator_takes_any_kind_of_input_and_can_be_tuned(backend):
    make = Arrays("float32", real=True)
    x, weight = make(1, 8, 2, 2, 3), make(4, 8, 1, 1, 3)
    op = voxconv.prepare(weight, upsample=(1, 1, 2), backend=backend, tune=True)
    inputs = [x, (x[:, :5], x[:, 5:]), *(voxconv.Normed(x, kind) for kind in ("rms", "instance"))]
    for input in inputs * 2:
        assert voxconv.check(op(input), input, weight, upsample=(1, 1, 2))


def test_a_result_is_channels_last_if_any_part_is(backend):
    plain, last = Arrays(order="contiguous"), Arrays()
    first, weight = plain(1, 4, 2, 2, 2), plain(4, 8, 1, 1, 2)
    for make in (plain, last):
        result = voxconv.conv3d((first, make(1, 4, 2, 2, 2)), weight, backend=backend)
        assert result.flags.c_contiguous == (make is plain)


@pytest.mark.parametrize("name", [n for n, layer in layers("blocks").items() if layer.out_channels])
def test_a_real_block_is_right(backend, name):
    layer = layers("blocks")[name]
    voxconv.plan(**layer.arguments(layer.input, specs()), backend=backend)
    layer = layer._replace(out_channels=min(layer.out_channels, 40))
    arguments = layer.arguments((1, layer.input[1], 2, 2, 3), Arrays(real=bool(layer.norm)))
    if layer.transposed:
        del arguments["history"], arguments["padding_mode"]
    (assert_close if layer.norm else assert_exact)(backend, **arguments)
