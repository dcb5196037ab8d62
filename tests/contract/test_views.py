"""Operands are read and written in place, whatever their strides."""

import numpy as np
import pytest

import voxconv
from helpers import (
    DTYPES,
    Arrays,
    assert_close,
    assert_exact,
    assert_exact_in_each_family,
    assert_norm_close,
    channels_last,
    spread_out,
)


def off_by_one_element(array):
    memory = np.empty(array.size + 1, array.dtype)[1:]
    shifted = np.ndarray(array.shape, array.dtype, memory, strides=array.strides)
    shifted[...] = array
    return shifted


def off_by_one_byte(array):
    memory = np.empty(array.nbytes + 1, np.uint8)[1:]
    shifted = np.ndarray(array.shape, array.dtype, memory, strides=array.strides)
    shifted[...] = array
    return shifted


def slice_of_larger(axis, start, step=1):
    def view(array):
        which = axis % array.ndim
        shape = list(array.shape)
        shape[which] = start + step * shape[which] + 8
        larger = np.full_like(array, np.nan, shape=shape)
        index = (slice(None),) * which + (slice(start, start + step * array.shape[which], step),)
        larger[index] = array
        return larger[index]

    return view


def read_only(array):
    array = array.copy(order="K")
    array.flags.writeable = False
    return array


WRITABLE_VIEWS = {
    "contiguous": np.ascontiguousarray,
    "fortran": np.asfortranarray,
    "sliced in depth": slice_of_larger(2, 1),
    "every other column": slice_of_larger(4, 0, 2),
    "aligned channel slice": slice_of_larger(1, 8),
    "odd channel slice": slice_of_larger(1, 3),
    "reversed": lambda array: np.flip(np.flip(array).copy(order="K")),
    "reversed height": lambda array: np.flip(
        np.flip(array, -2 % array.ndim).copy("K"), -2 % array.ndim
    ),
    "off by one element": off_by_one_element,
    "off by one byte": off_by_one_byte,
    "other byte order": lambda array: array.astype(array.dtype.newbyteorder()),
}
VIEWS = {
    **WRITABLE_VIEWS,
    "read-only": read_only,
    "stride 0": lambda array: np.broadcast_to(array[..., :1], array.shape),
}


def fused_call(make):
    return {
        "input": make(2, 8, 2, 3, 4),
        "weight": make(8, 8, 3, 2, 2),
        "bias": make(8),
        "history": make(2, 8, 3, 3, 4),
        "residual": make(2, 8, 2, 3, 4),
        "padding": "causal",
    }


@pytest.mark.parametrize("operand", ["input", "weight", "bias", "history", "residual"])
@pytest.mark.parametrize("view", VIEWS)
def test_any_operand_may_be_any_view(backend, operand, view):
    arguments = fused_call(Arrays())
    arguments[operand] = VIEWS[view](arguments[operand])
    arrays = [arguments.pop(name) for name in ("input", "weight", "bias")]
    assert_exact_in_each_family(backend, *arrays, **arguments)


@pytest.mark.parametrize("operand", range(3), ids=["input", "weight", "bias"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_plain_convolution_takes_any_view(backend, operand, view):
    make = Arrays()
    arrays = [make(2, 8, 3, 3, 4), make(8, 8, 2, 2, 2), make(8)]
    arrays[operand] = VIEWS[view](arrays[operand])
    assert_exact_in_each_family(backend, *arrays, padding=1)


@pytest.mark.parametrize("view", WRITABLE_VIEWS)
def test_out_may_be_any_view_and_nothing_around_it_is_written(backend, view):
    make = Arrays()
    out = WRITABLE_VIEWS[view](make(2, 8, 2, 3, 4))
    assert_exact_in_each_family(backend, make(2, 8, 3, 4, 5), make(8, 8, 2, 2, 2), make(8), out=out)
    if "slice" in view or "column" in view:
        assert (~np.isnan(out.base)).sum() == out.size


@pytest.mark.parametrize("axis", [1, 2, 4])
def test_out_and_input_may_be_disjoint_slices_of_one_buffer(backend, axis):
    make = Arrays()
    shape = [1, 8, 2, 3, 4]
    shape[axis] *= 2
    input, out = np.split(make(*shape), 2, axis)
    assert_exact(backend, input, make(8, 8, 3, 3, 3), padding=1, out=out)


@pytest.mark.parametrize(
    ("input_order", "weight_order", "channels", "is_last"),
    [
        ("contiguous", "contiguous", 8, False),
        ("last", "contiguous", 8, True),
        ("contiguous", "last", 8, True),
        ("last", "last", 1, False),
    ],
)
def test_a_fresh_result_follows_the_memory_order_rule(
    backend, input_order, weight_order, channels, is_last
):
    input = Arrays(order=input_order)(2, channels, 3, 4, 5)
    weight = Arrays(order=weight_order)(4, channels, 2, 2, 2)
    for result in (
        voxconv.conv3d(input, weight, backend=backend),
        voxconv.prepare(weight, backend=backend)(input),
    ):
        wanted = channels_last(result) if is_last else np.ascontiguousarray(result)
        assert result.strides == wanted.strides


@pytest.mark.parametrize("dtype", DTYPES[::2])
@pytest.mark.parametrize("order", ["last", "contiguous"])
@pytest.mark.parametrize("axis", [1, 2, 3, 4])
def test_offsets_past_2_to_the_32_elements_at_batch_one(backend, dtype, order, axis):
    make = Arrays(dtype, order)

    def far(*shape):
        array = make(*shape)
        return spread_out(array, axis, (2**32 // (shape[axis] - 1) + 8) // 8 * 8)

    input, history, residual, out = (far(1, 16, 3, 3, 4) for _ in range(4))
    weight = make(16, 16, 3, 3, 3)
    assert_exact_in_each_family(backend, input, weight, padding=1, out=out)
    assert_exact_in_each_family(
        backend, input, weight, padding="causal", history=history, residual=residual, out=out
    )


@pytest.mark.parametrize("order", ["last", "contiguous"])
@pytest.mark.parametrize("axis", [0, 1, 2, 3, 4])
def test_offsets_past_2_to_the_32_elements_around_a_convolution(backend, order, axis):
    make = Arrays("float32" if axis % 2 else "float16", order)

    def far(*shape):
        return spread_out(make(*shape), axis, (2**32 // (shape[axis] - 1) + 8) // 8 * 8)

    input, scale, residual, out = (far(2, 8, 2, 2, 8) for _ in range(4))
    for kind in ("layer", "instance"):
        assert_norm_close(backend, input, kind, scale, scale, residual=residual, out=out)
    large = {"residual": far(2, 8, 4, 4, 16), "out": far(2, 8, 4, 4, 16)}
    weight = far(8, 16, 3, 3, 3)
    assert_exact_in_each_family(backend, (input, scale), weight, padding=1, upsample=2, **large)
    normed = input, voxconv.Normed(input, "group", scale, groups=2)
    assert_close(backend, normed, weight, padding=1, upsample=2, **large)
    options = {"stride": 2, "groups": 2, "transposed": True}
    assert_exact_in_each_family(backend, input, far(8, 4, 2, 2, 2), **options, **large)


@pytest.mark.parametrize("span", [2**30 - 2**20, 2**30, 2**31])
def test_a_thin_slice_of_a_huge_tensor(backend, span):
    make = Arrays()
    input = spread_out(make(1, 8, 3, 3, 4), 2, span // 2)
    assert_exact_in_each_family(backend, input, make(8, 8, 1, 3, 3), make(8), padding=(0, 1, 1))
