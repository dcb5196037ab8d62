"""A wrong call is refused at once, with the cause and the values, and `out` is left untouched."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import voxconv
from helpers import Arrays, assert_exact, run_python

make = Arrays(order="contiguous")


def good_call():
    return {"input": make(1, 4, 3, 5, 5), "weight": make(6, 4, 3, 3, 3), "padding": 1}


WRONG_VALUES = [
    ({"input": make(4, 5, 5)}, "input must have 5 axes"),
    ({"weight": make(6, 4, 3, 3)}, "weight must have 5 axes"),
    ({"input": make(1, 4, 2, 5, 5), "padding": (0, 1, 1)}, "in depth it spans 3"),
    ({"input": make(1, 4, 2, 5, 5), "padding": (0, 1, 1), "stride": 4}, "in depth it spans 3"),
    ({"dilation": (1, 1, 4)}, "in width it spans 9"),
    ({"weight": make(6, 3, 3, 3, 3)}, "expects 3 input channels"),
    ({"weight": make(6, 5, 3, 3, 3)}, 'did you mean layout="NDHWC"?'),
    ({"input": make(0, 7, 3, 5, 5)}, "has 7"),
    ({"groups": 4}, "groups=4 must divide the 6 output channels"),
    ({"groups": 2}, "8 input channels in 2 groups"),
    ({"input": make(1, 0, 3, 5, 5), "weight": make(6, 0, 3, 3, 3)}, "only the batch may be empty"),
    ({"weight": make(0, 4, 3, 3, 3)}, "only the batch may be empty"),
    ({"input": make(1, 4, 0, 5, 5), "padding": 2}, "only the batch may be empty"),
    ({"bias": make(5)}, "shape (6,), but has (5,)"),
    ({"bias": make(1, 6)}, "but has (1, 6)"),
    ({"residual": make(1, 6, 3, 5, 1)}, "residual must have the result's shape (1, 6, 3, 5, 5)"),
    ({"padding": 0}, "out must have the result's shape (1, 6, 1, 3, 3)"),
    ({"history": make(1, 4, 1, 5, 4)}, "on every axis but depth"),
    ({"history": make(4, 1, 5, 5)}, "on every axis but depth"),
    ({"history": make(1, 4, 1, 5, 5), "padding": ((0, 2), 1, 1)}, "that padding is 0"),
    ({"history": make(1, 4, 1, 5, 5), "padding_mode": "reflect"}, "the mode there is 'reflect'"),
    ({"history": make(1, 4, 1, 5, 5), "padding_mode": "circular"}, "the mode there is 'circular'"),
    ({"stride": 0}, "stride must be from 1"),
    ({"stride": (1, 1)}, "one for each of 3 axes"),
    ({"stride": 2**31}, "but is 2147483648"),
    ({"dilation": 0}, "dilation must be from 1"),
    ({"groups": 0}, "groups must be from 1"),
    ({"padding": -1}, "padding must be from 0"),
    ({"padding": 2**31}, "but is 2147483648"),
    ({"padding": 2**30}, "a padded axis must be shorter than 2^31"),
    ({"padding": (1, 1)}, "is ambiguous"),
    ({"padding": (1, (1, 1, 1), 1)}, "an int or a (lo, hi) pair"),
    ({"padding": "same", "stride": 2}, "needs stride 1"),
    ({"padding": "full"}, "'valid', 'same', 'causal'"),
    ({"padding": 3, "padding_mode": "reflect"}, "the depth is 3 with padding (3, 3)"),
    ({"padding_mode": "edge"}, "'zeros', 'replicate', 'reflect', 'circular'"),
    ({"activation": "tanh"}, "'relu', 'leaky_relu', 'silu', 'gelu', 'gelu_tanh'"),
    ({"activation": ("relu", 1.0)}, "the only activation with a parameter"),
    ({"layout": "NHWC"}, "'NCDHW', 'NDHWC'"),
    ({"alpha": float("nan")}, "alpha must be finite"),
    ({"alpha": 1e39}, "alpha must be finite"),
    ({"alpha": 10**400}, "alpha must be finite"),
    ({"kernel": "fastest"}, "must be one of"),
    ({"backend": "tpu"}, "'cuda', 'cpu', 'emulator'"),
]
WRONG_TYPES = [
    ({"input": [[1.0]]}, "input must be a NumPy, PyTorch or DLPack array, but is a list"),
    ({"input": None}, "input must be a NumPy"),
    ({"weight": None}, "weight must be a NumPy"),
    ({"input": voxconv.Spec((1, 4, 3, 5, 5), "float16")}, "only `plan` takes"),
    ({"input": np.zeros((1, 4, 3, 5, 5))}, 'is float64. Convert it with .astype("float32")'),
    ({"weight": np.zeros((6, 4, 3, 3, 3), np.int16)}, "but is int16"),
    ({"bias": np.zeros(6, object)}, "but is object"),
    ({"weight": make(6, 4, 3, 3, 3, dtype="float32")}, "weight must be float16"),
    ({"history": make(1, 4, 1, 5, 5, dtype="bfloat16")}, "history must be float16"),
    ({"bias": make(6, dtype="bfloat16")}, "bias must be float16 or float32"),
    ({"residual": make(1, 6, 3, 5, 5, dtype="float32")}, "residual must be float16"),
    ({"out_dtype": "bfloat16"}, "out_dtype must be float16 or float32"),
    ({"out_dtype": "float32"}, "out must be float32"),
    ({"out_dtype": "fp32"}, "but is 'fp32'"),
    ({"stride": 1.0}, "stride must be an integer, but is 1.0"),
    ({"stride": True}, "stride must be an integer, but is True"),
    ({"padding": (1, np.float32(1), 1)}, "padding must be an integer"),
    ({"padding": np.array(1.0)}, "padding must be an integer"),
    ({"groups": None}, "groups must be an integer"),
    ({"alpha": "1"}, "alpha must be a real number"),
    ({"fast_math": "no"}, "fast_math must be True or False"),
    ({"kernel": 3}, "must be one of"),
    ({"stream": "default"}, "stream, unless it is a CUDA stream object, must be an integer"),
]


@pytest.mark.parametrize(
    ("error", "change", "message"),
    [(ValueError, *case) for case in WRONG_VALUES] + [(TypeError, *case) for case in WRONG_TYPES],
    ids=[message for _, message in WRONG_VALUES + WRONG_TYPES],
)
def test_a_wrong_argument_is_refused_with_its_cause(backend, error, change, message):
    out = np.full((1, 6, 3, 5, 5), 7, np.float16)
    with pytest.raises(error, match=re.escape(message)):
        voxconv.conv3d(**{**good_call(), "backend": backend, "out": out, **change})
    assert (out == 7).all()


@pytest.mark.parametrize("operand", ["input", "history", "weight", "bias", "residual"])
def test_out_may_not_overlap_an_operand(backend, operand):
    arguments = good_call() | {
        "history": make(1, 4, 1, 5, 5),
        "bias": make(6),
        "residual": make(1, 6, 3, 5, 5),
    }
    memory = np.full(2000, 7, np.float16)
    arguments[operand] = memory[449:][: arguments[operand].size].reshape(arguments[operand].shape)
    with pytest.raises(ValueError, match=f"out shares memory with {operand}"):
        voxconv.conv3d(**arguments, out=memory[:450].reshape(1, 6, 3, 5, 5), backend=backend)
    assert (memory == 7).all()


def test_out_may_not_be_the_residual_in_another_order(backend):
    out = make(1, 6, 3, 5, 5)
    with pytest.raises(ValueError, match="out shares memory with residual"):
        voxconv.conv3d(**good_call(), residual=out.swapaxes(3, 4), out=out, backend=backend)


@pytest.mark.parametrize("strides", [(0, 75, 25, 5, 0), (0, 75, 25, 4, 1), (0, 50, -25, 5, 1)])
def test_out_may_not_overlap_itself(backend, strides):
    out = as_strided(make(1000)[100:], (1, 6, 3, 5, 5), [2 * step for step in strides])
    with pytest.raises(ValueError, match="overlaps itself"):
        voxconv.conv3d(**good_call(), out=out, backend=backend)


def test_interleaved_axes_that_never_collide_are_not_an_overlap(backend):
    out = as_strided(make(3000), (1, 6, 3, 5, 5), [2 * step for step in (0, 300, 100, 5, 6)])
    assert_exact(backend, **good_call(), out=out)


def test_out_must_be_writable(backend):
    out = make(1, 6, 3, 5, 5)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        voxconv.conv3d(**good_call(), out=out, backend=backend)


@pytest.mark.parametrize("padding", [10**6, 10**4])
def test_a_result_too_large_for_memory_is_an_error_and_no_crash(backend, padding):
    with pytest.raises((MemoryError, ValueError)):
        voxconv.conv3d(**good_call() | {"padding": padding}, backend=backend)


@pytest.mark.parametrize(
    "one", [[1, 1, 1], (1,), np.int64(1), np.array(1), np.ones(3, np.int32), [[1, 1]] * 3], ids=repr
)
def test_numbers_may_be_spelled_in_many_ways(backend, one):
    stride = 1 if np.ndim(one) > 1 else one
    assert_exact(
        backend, **good_call() | {"padding": one}, stride=stride, alpha=ml_dtypes.bfloat16(0.5)
    )


def test_the_cpu_has_no_streams():
    with pytest.raises(ValueError, match="backend='cpu' has no streams"):
        voxconv.conv3d(**good_call(), stream=0)


@pytest.mark.parametrize(
    ("missing", "name", "message"),
    [
        ("cuda.bindings", "cuda", "needs the package cuda-bindings"),
        ("voxconv._emulator", "emulator", "built without its module _emulator"),
        ("wgpu", "webgpu", "extra `webgpu`"),
        ("voxconv._cpu", "cpu", "built without its module _cpu"),
    ],
)
def test_a_back_end_that_is_not_there_says_what_is_missing(missing, name, message):
    script = f"""
import sys; sys.modules[{missing!r}] = None
import ml_dtypes
import numpy as np, voxconv
assert {name!r} not in voxconv.available_backends()
x = np.ones((1, 1, 1, 1, 1), "f4")
voxconv.conv3d(x, x, backend={name!r})
"""
    last_line = run_python("-c", script).stderr.splitlines()[-1]
    assert last_line.startswith("voxconv.BackendUnavailable")
    assert message in last_line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5, "float32"), "are sequences, but one is 5"),
        (((1, 2), "float32", 1), "are sequences, but one is 1"),
        (((1, 2), None), "but is None"),
        (((1, -2), "float32"), "an extent of a Spec must be from 0"),
        (((1, 2), "float32", (1,)), "one stride for each axis"),
        (((2**31 - 1,) * 5, "float32"), "a stride of a Spec must be from"),
    ],
)
def test_a_wrong_spec_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        voxconv.Spec(*arguments)


def test_a_broadcast_array_in_the_other_byte_order_is_not_expanded():
    huge = np.broadcast_to(np.ones(1, ">f4"), (1, 1, 8192, 8192, 8192))
    assert voxconv.conv3d(huge, np.ones((1, 1, 1, 1, 1), "f4"), stride=4096).sum() == 8
    out = as_strided(np.zeros(6, ">f2"), (1, 6, 3, 5, 5), (0, 2, 0, 0, 0))
    with pytest.raises(ValueError, match="overlaps itself"):
        voxconv.conv3d(**good_call(), out=out)
