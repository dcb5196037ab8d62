"""The checker accepts right outputs and rejects wrong ones."""

import math

import numpy as np
import pytest

import voxconv
from helpers import DTYPES, Arrays, rounded_reference


def case(dtype="float32", channels=32, real=True):
    make = Arrays(dtype, real=real)
    arrays = make(1, channels, 3, 5, 5), make(8, channels, 3, 3, 3), make(8)
    return rounded_reference(*arrays, padding=1), arrays


def test_an_exact_output_is_ok_and_true():
    output, arrays = case(real=False)
    report = voxconv.check(output, *arrays, padding=1)
    assert (report.ok, bool(report), report.mismatches, report.max_error) == (True, True, 0, 0)
    assert str(report).startswith("ok: all 600 elements")


def test_mismatches_are_counted_and_the_worst_is_named():
    output, arrays = case(real=False)
    output[0, 1, 2, 3, 4] += 5
    output[0, 7, 0, 0, 0] -= 1
    report = voxconv.check(output, *arrays, padding=1)
    assert (report.ok, bool(report), report.mismatches, report.max_error) == (False, False, 2, 5)
    assert "2 of 600" in str(report)
    assert "output[0, 1, 2, 3, 4]" in str(report)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_where_the_reference_has_none_is_a_mismatch(value):
    output, arrays = case()
    output[0, 0, 0, 0, 0] = value
    report = voxconv.check(output, *arrays, padding=1)
    assert (report.mismatches, report.max_error) == (1, math.inf)


@pytest.mark.parametrize(
    ("input", "output", "ok"),
    [
        (np.nan, np.nan, True),
        (np.nan, 0, False),
        (np.inf, np.inf, True),
        (np.inf, np.nan, True),
        (np.inf, -np.inf, False),
        (np.inf, 65504, False),
        (40_000, np.inf, True),
        (40_000, 65504, False),
    ],
)
def test_an_output_must_be_non_finite_where_the_rounded_reference_is(input, output, ok):
    def one(value):
        return np.full((1, 1, 1, 1, 1), value, np.float16)

    assert voxconv.check(one(output), one(input), one(2)).ok == ok


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [1, 64, 1024])
@pytest.mark.parametrize("positive", [False, True])
def test_pytorchs_separate_steps_are_accepted(dtype, channels, positive):
    torch = pytest.importorskip("torch")
    _, arrays = case(dtype, channels)
    arrays = [*arrays, Arrays(dtype, real=True)(1, 8, 3, 5, 5)]
    tensors = [torch.from_numpy(array.astype("f4")).to(getattr(torch, dtype)) for array in arrays]
    x, w, bias, residual = (tensor.abs() if positive else tensor for tensor in tensors)
    # In float32, then rounded: PyTorch's own 16-bit CPU kernels may keep 16-bit sums.
    y = torch.conv3d(x.float(), w.float(), padding=1).to(x.dtype)
    y = torch.nn.functional.silu(0.3 * y + bias[:, None, None, None] + residual)
    report = voxconv.check(
        y, x, w, bias, padding=1, alpha=0.3, residual=residual, activation="silu"
    )
    assert report.ok, report


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [4, 1024])
def test_small_mistakes_are_rejected(dtype, channels):
    output, (input, weight, bias) = case(dtype, channels)
    without_a_tap = weight.copy()
    without_a_tap[:, :, 0, 1, 2] = 0
    nudged = output.copy()
    nudged[0, 3, 1, 2, 2] += 0.1 * np.sqrt(np.mean(output.astype("f8") ** 2))
    for wrong in (
        rounded_reference(input, without_a_tap, bias, padding=1),
        rounded_reference(input, weight, bias, padding=1, padding_mode="replicate"),
        nudged,
    ):
        assert not voxconv.check(wrong, input, weight, bias, padding=1)


def test_tf32_is_accepted_only_with_fast_math():
    _, (input, weight, bias) = case()
    cut = [(array.view(np.uint32) & 0xFFFFE000).view(np.float32) for array in (input, weight)]
    output = rounded_reference(*cut, bias, padding=1)
    assert not voxconv.check(output, input, weight, bias, padding=1)
    assert voxconv.check(output, input, weight, bias, padding=1, fast_math=True)


def test_out_dtype_says_what_a_converted_output_was_rounded_to():
    output, arrays = case("bfloat16")
    assert not voxconv.check(output.astype("f4"), *arrays, padding=1)
    assert voxconv.check(output.astype("f4"), *arrays, padding=1, out_dtype="bfloat16")


def test_an_output_of_the_wrong_shape_or_kind_is_an_error():
    output, arrays = case()
    with pytest.raises(ValueError, match=r"these arguments give \(1, 8, 1, 3, 3\)"):
        voxconv.check(output, *arrays)
    with pytest.raises(TypeError, match="must hold real numbers"):
        voxconv.check(output.astype(complex), *arrays, padding=1)


@pytest.mark.parametrize(
    ("excess", "either"), [(-1e-4, True), (1e-4, True), (-8, False), (8, False)]
)
def test_at_the_very_point_of_overflow_either_side_is_right(excess, either):
    input = np.float16([65504, 16, excess]).reshape(1, 3, 1, 1, 1)
    weight = np.ones_like(input)
    outputs = [np.full((1, 1, 1, 1, 1), value, np.float16) for value in (65504, np.inf)]
    verdicts = [voxconv.check(output, input, weight).ok for output in outputs]
    assert verdicts == ([True, True] if either else [excess < 0, excess > 0])


def test_products_that_underflow_are_allowed_for_at_any_alpha():
    _, (input, weight, _) = case()
    arrays = input * np.float32(1e-20), weight * np.float32(1e-22)
    assert voxconv.check(voxconv.conv3d(*arrays, alpha=1e10), *arrays, alpha=1e10)


def test_the_other_byte_order_is_read_in_every_dtype():
    for dtype in DTYPES:
        output, arrays = case(dtype)
        swapped = [array.astype(array.dtype.newbyteorder()) for array in (output, *arrays)]
        assert voxconv.check(*swapped, padding=1)
