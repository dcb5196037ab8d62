"""The numerical contract on real-valued data: bounded error, one rounding, NaN, determinism."""

import numpy as np
import pytest

import voxconv
from helpers import (
    DTYPES,
    Arrays,
    assert_close,
    assert_exact_in_each_family,
    assert_same,
    channels_last,
    kernels_for,
    specs,
)

ACTIVATIONS = (None, "relu", "leaky_relu", ("leaky_relu", -2.5), "silu", "gelu", "gelu_tanh")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_error_is_within_the_checkers_tolerance(backend, dtype, activation):
    make = Arrays(dtype, real=True)
    arrays = make(1, 32, 2, 4, 5), make(16, 32, 3, 3, 3), make(16)
    options = {"padding": 1, "alpha": 0.07, "activation": activation}
    for kernel in kernels_for(backend, *arrays, **options):
        assert_close(backend, *arrays, kernel=kernel, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("positive", [False, True])
def test_so_it_is_at_1024_channels(backend, dtype, positive):
    make = Arrays(dtype, real=True)
    arrays = make(1, 1024, 4, 4, 4), make(8, 1024, 3, 3, 3)
    arrays = [abs(array) if positive else array for array in arrays]
    for kernel in kernels_for(backend, *arrays):
        assert_close(backend, *arrays, kernel=kernel)


def relative_error(result, *arrays):
    expected = voxconv.reference.conv3d(*arrays)
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def test_float32_keeps_its_accuracy_unless_fast_math_is_given(backend):
    make = Arrays("float32", real=True)
    arrays = make(1, 64, 3, 6, 6), make(16, 64, 3, 3, 3)
    for kernel in kernels_for(backend, *arrays):
        # Judged apart from the checker. TF32 would give about 3e-4.
        assert relative_error(assert_close(backend, *arrays, kernel=kernel), *arrays) < 3e-6
    assert_close(backend, *arrays, fast_math=True)


def test_fast_math_lets_float32_run_as_tf32(gpu_backend):
    make = Arrays("float32", real=True)
    arrays = make(1, 64, 3, 6, 6), make(64, 64, 3, 3, 3)
    large = specs("float32")(1, 64, 16, 64, 64), arrays[1]
    assert not any("tf32" in name for name in voxconv.plan(*large, backend=gpu_backend).candidates)
    kernel = voxconv.plan(*large, fast_math=True, backend=gpu_backend).kernel
    assert "tf32" in kernel
    result = assert_close(gpu_backend, *arrays, fast_math=True, kernel=kernel)
    assert 1e-5 < relative_error(result, *arrays) < 1e-3


def test_the_result_is_rounded_once(backend):
    input = channels_last(np.full((1, 160, 3, 3, 3), 4, np.float16))
    weight = channels_last(np.full((8, 160, 3, 3, 3), 4, np.float16))
    bias = np.full(8, -60_000, np.float16)
    assert_exact_in_each_family(backend, input, weight, bias)
    assert (voxconv.conv3d(input, weight, bias, backend=backend) == 69_120 - 60_000).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_float32_bias_is_used_at_full_precision(backend, dtype):
    make = Arrays(dtype)
    input, weight = make(1, 8, 1, 1, 1), make(8, 8, 1, 1, 1)
    input[...], weight[...] = 32, 32
    bias = np.full(8, -8191.5, np.float32)  # Either 16-bit type would round it to -8192.
    for kernel in kernels_for(backend, input, weight, bias):
        assert (voxconv.conv3d(input, weight, bias, backend=backend, kernel=kernel) == 0.5).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("groups", [1, 2, 16])
def test_outputs_are_non_finite_exactly_where_the_reference_is(backend, dtype, activation, groups):
    make = Arrays(dtype)
    input, weight = make(1, 16, 3, 6, 7), make(16, 16 // groups, 2, 2, 2)
    input[0, 1, 0, 0, 0], input[0, 9, 1, 3, 3], input[0, 15, 2, 5, 6] = np.nan, np.inf, -np.inf
    options = {"padding": 1, "groups": groups, "activation": activation}
    expected = voxconv.reference.conv3d(input, weight, **options)
    assert 0 < (~np.isfinite(expected)).sum() < expected.size / 4
    for kernel in kernels_for(backend, input, weight, **options):
        result = assert_close(backend, input, weight, kernel=kernel, **options)
        np.testing.assert_array_equal(np.isfinite(result.astype("f4")), np.isfinite(expected))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_activation_keeps_a_nan_of_either_sign(backend, activation):
    input = np.float32([np.nan, -np.nan, -1, 1]).reshape(1, 1, 1, 1, 4)
    one = np.ones((1, 1, 1, 1, 1), np.float32)
    for kernel in kernels_for(backend, input, one, activation=activation):
        result = assert_close(backend, input, one, activation=activation, kernel=kernel)
        assert np.isnan(result).ravel().tolist() == [True, True, False, False]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_read_and_rounded_correctly(backend, dtype):
    make = Arrays(dtype)
    input = np.arange(2**16, dtype=np.uint16).view(make(1).dtype).reshape(1, 1, 16, 64, 64)
    # The products are exact in float32, and have ties, subnormals and overflows.
    weight = np.array([1, 1.5, 0.375]).astype(input.dtype).reshape(3, 1, 1, 1, 1)
    with np.errstate(all="ignore"):
        expected = (input.astype("f4") * weight.astype("f4").reshape(1, 3, 1, 1, 1)).astype(
            input.dtype
        )
    for kernel in kernels_for(backend, input, weight):
        assert_same(voxconv.conv3d(input, weight, backend=backend, kernel=kernel), expected)


def test_the_same_call_gives_the_same_bits(backend):
    make = Arrays("float32", real=True)
    arrays = make(1, 64, 2, 4, 4), make(16, 64, 3, 3, 3)
    for kernel in kernels_for(backend, *arrays, padding=1):
        runs = [
            voxconv.conv3d(*arrays, padding=1, backend=backend, kernel=kernel) for _ in range(2)
        ]
        assert_same(*runs)
