"""`voxconv.norm`, and the inputs that have broken other libraries' norms."""

import numpy as np
import pytest

import voxconv
from helpers import DTYPES, Arrays, assert_close, assert_norm_close, assert_same, channels_last
from voxconv._backends import load_backend
from voxconv._ops.options import ACTIVATIONS

ORDERS = ("last", "contiguous")
KINDS = {
    "rms": {"kind": "rms"},
    "l2": {"kind": "l2"},
    "layer": {"kind": "layer"},
    "group": {"kind": "group", "groups": 4},
    "frames": {"kind": "group", "groups": 2, "per_frame": True},
    "instance": {"kind": "instance"},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def in_order(array, order, dtype=None):
    array = np.ascontiguousarray(array, dtype)
    return channels_last(array) if order == "last" else array


def every_kernel(backend):
    return list(load_backend(backend).norm_kernels())


def test_a_norm_kernel_does_all_that_it_declares(backend):
    tested = {*ACTIVATIONS, "slope", "scale", "shift", "residual", "mean", "factor", "per_frame"}
    make = Arrays("float32", real=True)
    input, scale, shift, residual = make(2, 24, 2, 3, 5), make(24), make(24), make(2, 24, 2, 3, 5)
    activations = None, ("leaky_relu", -2), "relu", "silu", "gelu", "gelu_tanh"
    for kernel, declared in load_backend(backend).norm_kernels().items():
        assert declared <= {*tested, *KINDS, "groups"}, "a new feature needs a call here"
        for kind, activation in zip(KINDS.values(), activations, strict=True):
            options = {"residual": residual, "activation": activation, "kernel": kernel}
            assert_norm_close(backend, input, scale=scale, shift=shift, **kind, **options)


@each_kind
@pytest.mark.parametrize("out_order", ORDERS)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("shape", [(1, 20, 2, 67, 131), (2, 1100, 2, 1, 24)], ids=["long", "wide"])
def test_tensors_of_many_patches_and_blocks(backend, shape, order, out_order, kind):
    make = Arrays("float16" if order == out_order else "float32", order, real=True)
    input, scale, shift = make(shape), make(shape[1]), make(shape[:2], dtype="float32")
    out = in_order(np.full_like(input, np.nan), out_order)
    assert_norm_close(backend, input, scale=scale, shift=shift, **kind, activation="relu", out=out)


@pytest.mark.parametrize("order", ORDERS)
def test_more_channels_than_a_kernel_holds_at_once(backend, order):
    make = Arrays("float32", order, real=True)
    input = make(1, 70_000, 1, 1, 3)
    assert_norm_close(backend, input, "layer", make(70_000), out=input)
    assert_norm_close(backend, make(3, 70_000, 1, 1, 3), "group", groups=7)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_scale_and_a_shift_of_the_latents_size_are_repeated(backend, dtype, order):
    make = Arrays(dtype, order, real=True)
    input, scale, shift = make(2, 32, 4, 16, 24), make(2, 32, 2, 2, 3), make(1, 8, 1, 16, 8)
    assert_norm_close(backend, input, "group", scale, shift, groups=8, activation="silu")


def test_a_repeated_scale_is_not_indexed_in_16_bits(backend):
    scale = np.arange(301, dtype=np.float32).reshape(1, 1, 1, 1, -1)
    ones = np.ones((1, 4, 1, 1, 602), Arrays("bfloat16")(1).dtype)
    result = voxconv.norm(ones, "rms", scale, eps=0, backend=backend)
    assert_same(result, (ones * scale.repeat(2, axis=-1)).astype(ones.dtype))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["layer", "group", "frames", "instance"])
def test_a_variance_does_not_cancel_under_a_large_mean(backend, kind, order):
    input = 1000 + 0.1 * Arrays("float32", order, real=True)(1, 32, 2, 48, 64)
    for kernel in every_kernel(backend):
        result = assert_norm_close(backend, input, **KINDS[kind], kernel=kernel)
        # Floats near 1000 are 6e-5 apart, which is 6e-4 deviations.
        assert np.abs(result - voxconv.reference.norm(input, **KINDS[kind])).max() < 2e-3
    assert_close(backend, voxconv.Normed(input, **KINDS[kind]), Arrays("float32")(4, 32, 1, 1, 2))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["rms", "layer", "group", "instance"])
def test_squares_do_not_overflow_float16(backend, kind, order):
    signs = (-1.0) ** np.indices((1, 8, 2, 4, 16)).sum(axis=0)
    input = in_order(600 * signs, order, np.float16)
    assert_same(voxconv.norm(input, **KINDS[kind], backend=backend), signs.astype(np.float16))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_wans_norm_clamps_the_length_and_adds_nothing(backend, dtype, order):
    dtype = Arrays(dtype)(1).dtype
    input = in_order(np.broadcast_to([0, 1e-7, 1], (1, 96, 1, 1, 3)), order, dtype)
    scale = np.full(96, 96**0.5, np.float32)
    result = voxconv.norm(input, "l2", scale, eps=1e-12, backend=backend).astype(float)
    np.testing.assert_allclose(result, np.broadcast_to([0, 1, 1], input.shape), rtol=1e-6)
    short = voxconv.norm(input, "l2", eps=20.0, backend=backend)
    assert_same(short[..., 2], np.full((1, 96, 1, 1), 0.05, dtype))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["layer", "group", "instance"])
def test_a_constant_gives_exactly_the_shift(backend, kind, order):
    input = in_order(np.full((1, 24, 3, 37, 41), 1000.1), order, np.float32)
    for kernel in every_kernel(backend):
        shift = np.full(24, 3, np.float32)
        result = voxconv.norm(input, shift=shift, **KINDS[kind], backend=backend, kernel=kernel)
        assert (result == 3).all()


@each_kind
@pytest.mark.parametrize("order", ORDERS)
def test_a_spike_in_the_first_element_spoils_nothing(backend, kind, order):
    input = Arrays("float32", order, real=True)(1, 24, 2, 30, 64)
    input[0, 0, 0, 0, 0] = 1e8
    assert_norm_close(backend, input, **kind)


@each_kind
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("cpu", "cuda", "emulator")],
)
def test_a_non_finite_value_reaches_only_what_shares_its_statistics(name, value, order, kind):
    input = Arrays("float32", order, real=True)(2, 20, 2, 3, 7)
    input[1, 7, 1, 2, 6] = value
    result = assert_norm_close(name, input, **kind, activation="relu")
    assert 0 < np.isnan(result).sum() <= 10 * 2 * 3 * 7


@each_kind
def test_one_sample_and_no_samples(backend, kind):
    make = Arrays(real=True)
    assert_norm_close(backend, make(8, 2, 3, 4), scale=make(4, 2, 1, 2), shift=make(1, 8), **kind)
    empty = voxconv.norm(make(0, 8, 2, 3, 4), scale=make(0, 8), **kind, backend=backend)
    assert empty.shape == (0, 8, 2, 3, 4)


@pytest.mark.parametrize("order", ORDERS)
def test_a_fresh_result_lies_as_the_input_does(backend, order):
    input = Arrays(order=order)(2, 8, 2, 3, 4)
    assert voxconv.norm(input, "rms", backend=backend).strides == input.strides


def test_a_repeated_call_sees_new_values_in_every_operand(backend):
    for seed in range(3):
        make = Arrays("float32", real=True, seed=seed)
        input, scale, shift = make(1, 8, 2, 3, 4), make(8), make(8)
        normed = voxconv.Normed(input, "instance", scale, shift)
        result = voxconv.norm(input, "instance", scale, shift, backend=backend)
        assert voxconv.check(result, normed)
        joined, weight = (make(1, 3, 2, 3, 4), normed), make(2, 11, 1, 1, 1)
        assert voxconv.check(voxconv.conv3d(joined, weight, backend=backend), joined, weight)
