"""On small integers, every kernel of every back end equals the rounded reference."""

import numpy as np
import pytest

import voxconv
from helpers import (
    DTYPES,
    Arrays,
    assert_exact,
    assert_exact_in_each_family,
    assert_same,
    kernels_for,
    rounded_reference,
)

MODES = ("zeros", "replicate", "reflect", "circular")
ORDERS = ("last", "contiguous")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("with_bias", [True, False])
def test_a_plain_convolution(backend, dtype, order, with_bias):
    make = Arrays(dtype, order)
    bias = make(24) if with_bias else None
    assert_exact_in_each_family(
        backend, make(2, 16, 3, 5, 6), make(24, 16, 3, 3, 3), bias, padding=1
    )


@pytest.mark.parametrize(
    "geometry",
    [
        {"stride": 2},
        {"stride": (1, 2, 3), "padding": 1},
        {"stride": (5, 4, 7), "padding": 2},
        {"dilation": 2},
        {"dilation": (1, 3, 2), "stride": (2, 1, 2), "padding": (0, 2, 1)},
        {"padding": ((2, 0), (0, 1), (3, 1))},
        {"padding": "valid"},
        {"padding": "same"},
        {"padding": "same", "dilation": (2, 3, 1)},
        {"padding": "causal", "stride": 2, "dilation": (2, 1, 1)},
    ],
    ids=str,
)
@pytest.mark.parametrize("order", ORDERS)
def test_stride_dilation_and_padding(backend, geometry, order):
    make = Arrays(order=order)
    arrays = make(1, 8, 5, 6, 7), make(8, 8, 3, 2, 3), make(8)
    assert_exact_in_each_family(backend, *arrays, alpha=0.5, **geometry)


@pytest.mark.parametrize("mode", [*MODES[1:], ("circular", "zeros", "reflect")], ids=str)
@pytest.mark.parametrize("order", ORDERS)
def test_padding_modes(backend, mode, order):
    make = Arrays(order=order)
    arrays = make(2, 8, 3, 4, 5), make(8, 8, 3, 3, 3)
    assert_exact_in_each_family(backend, *arrays, padding=((2, 1), 3, (0, 2)), padding_mode=mode)


def test_circular_padding_may_wrap_more_than_once(backend):
    make = Arrays()
    arrays = make(1, 8, 1, 2, 3), make(8, 8, 3, 3, 3)
    assert_exact_in_each_family(backend, *arrays, padding=(2, 5, (7, 1)), padding_mode="circular")


@pytest.mark.parametrize("frames", [0, 1, 2, 5])
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("order", ORDERS)
def test_history_fills_as_much_of_the_front_padding_as_it_can(backend, frames, mode, order):
    make = Arrays(order=order)
    arrays = make(2, 16, 2, 3, 4), make(8, 16, 3, 3, 3)
    history = make(2, 16, frames, 3, 4)
    assert_exact_in_each_family(
        backend, *arrays, history=history, padding="causal", padding_mode=mode
    )


@pytest.mark.parametrize("mode", MODES[:2])
def test_chunks_with_history_equal_the_whole_video(backend, mode):
    make = Arrays()
    video, weight = make(1, 8, 7, 4, 4), make(8, 8, 3, 3, 3)
    options = {"padding": "causal", "padding_mode": mode, "backend": backend}
    chunks = [
        voxconv.conv3d(video[:, :, start:end], weight, history=video[:, :, :start], **options)
        for start, end in [(0, 1), (1, 2), (2, 5), (5, 7)]
    ]
    assert_same(np.concatenate(chunks, axis=2), rounded_reference(video, weight, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "float32"])
@pytest.mark.parametrize("order", ORDERS)
def test_everything_fused_at_once(backend, dtype, wide, order):
    make = Arrays(dtype, order)
    out_dtype = "float32" if wide else dtype
    assert_exact_in_each_family(
        backend,
        make(1, 24, 3, 5, 4),
        make(20, 24, 3, 3, 3),
        make(20, dtype=out_dtype),
        padding="causal",
        padding_mode=("replicate", "reflect", "zeros"),
        history=make(1, 24, 1, 5, 4),
        alpha=0.5,
        residual=make(1, 20, 3, 5, 4, dtype=out_dtype),
        activation="relu",
        out_dtype=out_dtype,
    )


@pytest.mark.parametrize("order", ORDERS)
def test_out_may_be_the_residual(backend, order):
    make = Arrays(order=order)
    arrays, residual = (make(1, 32, 2, 5, 5), make(16, 32, 3, 3, 3)), make(1, 16, 2, 5, 5)
    for kernel in kernels_for(backend, *arrays, padding=1, residual=residual):
        both = residual.copy(order="K")
        assert_exact(backend, *arrays, padding=1, residual=both, out=both, kernel=kernel)


@pytest.mark.parametrize(
    ("channels", "filters"), [(1, 1), (1, 12), (2, 3), (3, 45), (12, 2), (45, 129), (129, 1)]
)
@pytest.mark.parametrize("order", ORDERS)
def test_odd_channel_counts(backend, channels, filters, order):
    make = Arrays(order=order)
    arrays = make(1, channels, 2, 3, 4), make(filters, channels, 2, 3, 3), make(filters)
    assert_exact_in_each_family(backend, *arrays, padding=1)


@pytest.mark.parametrize(
    ("channels", "filters", "groups"),
    [(16, 16, 16), (54, 54, 54), (80, 80, 80), (6, 18, 6), (12, 10, 2), (32, 44, 2), (24, 9, 3)],
)
@pytest.mark.parametrize("extents", [(3, 3, 3), (5, 1, 1), (1, 2, 4)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_groups_and_depthwise(backend, channels, filters, groups, extents, dtype):
    make = Arrays(dtype)
    arrays = make(1, channels, 3, 3, 4), make(filters, channels // groups, *extents), make(filters)
    assert_exact_in_each_family(backend, *arrays, groups=groups, padding="same")


@pytest.mark.parametrize("input_order", ORDERS)
@pytest.mark.parametrize("weight_order", ORDERS)
@pytest.mark.parametrize("image", [(2, 14, 14), (4, 28, 45)], ids=["one patch", "many"])
def test_a_patch_embedding(backend, input_order, weight_order, image):
    input = Arrays(order=input_order)(3, 3, *image)
    weight = Arrays(order=weight_order, seed=1)(8, 3, 2, 14, 14)
    assert_exact_in_each_family(backend, input, weight, stride=(2, 14, 14))


@pytest.mark.parametrize("extents", [(33, 1, 1), (1, 1, 33), (1, 32, 1)], ids=str)
def test_long_filters(backend, extents):
    make = Arrays()
    input = make(1, 8, *(extent + 2 for extent in extents))
    assert_exact_in_each_family(backend, input, make(8, 8, *extents), make(8))


def test_padding_larger_than_the_filter_leaves_the_bias_in_the_corner(backend):
    make = Arrays()
    arrays = make(1, 8, 1, 2, 2), make(8, 8, 1, 2, 2), make(8)
    assert_exact_in_each_family(backend, *arrays, padding=3)
    assert_same(voxconv.conv3d(*arrays, padding=3, backend=backend)[0, :, 0, 0, 0], arrays[2])


def test_a_huge_dilation_or_stride_needs_no_huge_buffer(backend):
    make = Arrays(order="contiguous")
    input, weight = make(1, 3, 2, 3, 4), make(4, 3, 3, 3, 3)
    centre = rounded_reference(input, weight[:, :, 1:2, 1:2, 1:2])
    options = {"dilation": 10**9, "padding": 10**9, "backend": backend}
    assert_same(voxconv.conv3d(input, weight, **options), centre)
    assert_exact_in_each_family(backend, input, weight, stride=2**31 - 1, padding=1)


@pytest.mark.parametrize("layout", ["NDHWC", "NTHWC"])
@pytest.mark.parametrize("batch", [(2,), ()], ids=["batched", "unbatched"])
def test_axes_in_channels_last_order(backend, layout, batch):
    make = Arrays(order="contiguous")
    assert_exact_in_each_family(
        backend,
        make(*batch, 3, 4, 5, 8),
        make(12, 3, 1, 2, 8),
        make(12),
        layout=layout,
        padding="causal",
        history=make(*batch, 3, 4, 5, 8),
        residual=make(*batch, 3, 4, 5, 12),
    )


def test_a_four_axis_input_is_one_sample(backend):
    make = Arrays()
    arrays = make(8, 3, 4, 5), make(12, 8, 3, 3, 3)
    assert_exact_in_each_family(backend, *arrays, padding="causal", history=make(8, 2, 4, 5))


def test_an_empty_batch_gives_an_empty_result(backend):
    make = Arrays()
    result = voxconv.conv3d(make(0, 8, 4, 5, 6), make(3, 8, 2, 2, 2), backend=backend)
    assert result.shape == (0, 3, 3, 4, 5)


@pytest.mark.parametrize(
    ("input", "weight", "groups"),
    [
        ((70_000, 1, 1, 1, 1), (1, 1, 1, 1, 1), 1),
        ((1, 1, 1, 1, 70_000), (1, 1, 1, 1, 1), 1),
        ((1, 70_000, 1, 1, 1), (70_000, 1, 1, 1, 1), 70_000),
    ],
    ids=["samples", "positions", "groups"],
)
def test_more_than_a_grid_axis_holds(backend, input, weight, groups):
    make = Arrays()
    assert_exact(backend, make(input), make(weight), groups=groups)
