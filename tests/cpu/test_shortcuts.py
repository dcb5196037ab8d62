"""A repeated call skips checking and planning, so it must never be taken for a different one."""

import numpy as np
import pytest

import voxconv
from helpers import Arrays, assert_same, channels_last, rounded_reference

pytestmark = pytest.mark.needs("cpu")


def test_a_repeated_call_is_not_validated_again_and_reads_the_new_values(monkeypatch):
    make = Arrays("float32")

    def arguments():
        arrays = {"history": make(1, 4, 3, 5, 5), "residual": make(1, 6, 2, 5, 5)}
        return {"input": make(1, 4, 2, 5, 5), "padding": [(2, 0), 1, 1], **arrays}

    weight, bias = make(6, 4, 3, 3, 3), make(6)
    op = voxconv.prepare(weight, bias, padding="causal")
    for repeated in (False, True):
        given = arguments()
        expected = rounded_reference(weight=weight, bias=bias, **given)
        if repeated:
            monkeypatch.setattr("voxconv._runtime.call.validate", None)
        assert_same(voxconv.conv3d(weight=weight, bias=bias, **given), expected)
        assert_same(
            op(given["input"], history=given["history"], residual=given["residual"]), expected
        )


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("stride", 1, True),
        ("stride", (1, 1, 1), (1, 1.0, 1)),
        ("padding", np.int64(0), np.float64(0)),
        ("fast_math", False, 0),
        ("alpha", 1, True),
    ],
)
def test_a_bad_setting_is_refused_after_a_good_one_that_equals_it(name, good, bad):
    x = np.ones((1, 1, 2, 2, 2), np.float32)
    voxconv.conv3d(x, x, **{name: good})
    with pytest.raises(TypeError, match=name):
        voxconv.conv3d(x, x, **{name: bad})


def test_arrays_of_one_shape_are_told_apart_by_how_they_lie():
    make = Arrays("float32", "contiguous")
    input, weight = make(1, 4, 3, 3, 3), make(2, 4, 2, 2, 2)
    odd = np.zeros(input.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(input.shape)
    odd[...] = input
    views = [input, channels_last(input), input.astype(">f4"), odd, input[..., ::-1]]
    for view in views * 2:
        assert_same(voxconv.conv3d(view, weight), rounded_reference(view, weight))


def test_a_negated_or_freed_tensor_is_not_taken_for_a_plain_one():
    torch = pytest.importorskip("torch")
    x, weight = torch.ones(2, 1, 2, 2, 2)[1:], torch.ones(1, 1, 2, 2, 2)
    results = [voxconv.conv3d(input, weight).item() for input in (x, x._neg_view()) * 2]
    assert results == [8, -8, 8, -8]
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="has no memory"):
        voxconv.conv3d(x, weight)
