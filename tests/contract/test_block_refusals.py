"""Wrong norms, joins, upsamplings and transpositions get a clear error, and write nothing."""

import numpy as np
import pytest

import voxconv
from helpers import Arrays
from voxconv import Normed

make = Arrays()
X, W = make(2, 6, 2, 3, 4), make(6, 6, 1, 1, 1)
HALF = X[:, :3]


def norm(*arguments, **keywords):
    return lambda **how: voxconv.norm(X, *arguments, **keywords, **how)


def conv(input=X, weight=W, **keywords):
    return lambda **how: voxconv.conv3d(input, weight, **keywords, **how)


def transposed(weight=W, **keywords):
    return lambda **how: voxconv.conv_transpose3d(X, weight, **keywords, **how)


def prepared(**keywords):
    def call(out, backend):
        history = keywords.get("history")
        options = {name: value for name, value in keywords.items() if name != "history"}
        return voxconv.prepare(W, backend=backend, **options)(X, history=history, out=out)

    return call


def planned(input, **keywords):
    return lambda **how: voxconv.plan(input, **keywords, **how)


VALUE_ERRORS = [
    (norm("batch"), "'rms', 'l2', 'layer', 'group', 'instance', but is 'batch'"),
    (norm("group"), "needs `groups`"),
    (norm("rms", groups=2), "a 'rms' one has groups=2"),
    (norm("group", groups=0), "groups must be from 1"),
    (norm("group", groups=4), r"groups=4, and input of shape \(2, 6, 2, 3, 4\) has 6.*such as 3"),
    (norm("rms", eps=-1e-5), "eps must be 0, or at least 2\\^-126, but is -1e-05"),
    (norm("rms", eps=1e-50), "but is 1e-50"),
    (norm("rms", eps=float("nan")), "eps must be finite"),
    (norm("rms", make(4)), r"scale must have the shape \(6,\) or \(2, 6\).*but has \(4,\)"),
    (norm("rms", make(3)), r"but has \(3,\)"),
    (norm("rms", make(3, 6)), r"but has \(3, 6\)"),
    (norm("rms", make(6, 1, 1, 1)), r"but has \(6, 1, 1, 1\). Reshape"),
    (
        norm("rms", None, make(2, 6, 2, 2, 4)),
        r"shift .* divide those of its input \(2, 6, 2, 3, 4\)",
    ),
    (norm("rms", make(2, 6, 2, 3, 8)), "extents that divide"),
    (norm("rms", make(2, 6, 0, 3, 4)), "extents that divide"),
    (norm("rms", residual=HALF), "residual must have the result's shape"),
    (norm("rms", kernel="direct_simple"), "a norm kernel of the"),
    (conv(()), "at least one part"),
    (conv((HALF, HALF[..., :3])), r"\(2, 3, 2, 3, 4\) and input\[1\] has \(2, 3, 2, 3, 3\). Crop"),
    (conv((HALF, HALF[:1])), "same extents on every axis but the channels"),
    (conv((HALF[:1], HALF[0])), "same extents on every axis but the channels"),
    (conv((HALF, HALF, X[:, :0])), r"only the batch may be empty, but input\[2\]"),
    (conv((HALF, X)), "expects 6 input channels, but the joined input .* has 9"),
    (conv((HALF, Normed(HALF, "group", groups=2))), r"groups=2, and input\[1\] of shape"),
    (conv((HALF, Normed(HALF, "rms", make(6)))), r"input\[1\].scale must have the shape \(3,\)"),
    (conv(upsample=1.7), "whole numbers, but is 1.7.*resize the input first"),
    (conv(upsample=(1, 2, 0.5)), r"whole numbers, but is \(1, 2, 0.5\)"),
    (conv(upsample=float("inf")), "whole numbers"),
    (conv(upsample=0), "upsample must be from 1"),
    (conv(upsample=(2, 2)), "one for each of 3 axes"),
    (conv(upsample=(1, 1, 2**30)), "shorter than 2\\^31"),
    (conv(upsample=2, padding=1, history=X), r"upsampled by \(2, 2, 2\), on every axis but depth"),
    (transposed(stride=2, output_padding=2), r"is \(2, 2, 2\), with stride \(2, 2, 2\) and dil"),
    (transposed(output_padding=(0, 0, 1)), "less than the stride or the dilation"),
    (transposed(output_padding=-1), "output_padding must be from 0"),
    (transposed(padding=1), "leaves a depth of 0"),
    (transposed(padding="same"), "padding as numbers, and not 'same'"),
    (transposed(groups=4), "groups=4 must divide the 6 input channels"),
    (transposed(make(2, 6, 1, 1, 1)), "expects 2 input channels.*swap its channel axes"),
    (transposed(bias=make(6), groups=2), r"the shape \(12,\), but has \(6,\)"),
    (transposed(stride=(1, 1, 2**30)), r"less than 2\^31, but in width, stride"),
    (prepared(output_padding=1), "Give transposed=True"),
    (prepared(transposed=True, upsample=2), "its stride to upsample by"),
    (prepared(transposed=True, padding_mode="reflect"), "zero padding, and not"),
    (prepared(transposed=True, history=X), "Join the frames to the input"),
    (planned(Normed(X, "rms"), stride=2), "this is a norm, which takes no stride"),
    (planned(Normed(X, "rms"), bias=make(6)), "takes no bias"),
    (planned(Normed(X, "rms", activation="relu"), residual=X), "already has 'relu'"),
]
TYPE_ERRORS = [
    (norm("rms", make(6, dtype="bfloat16")), "scale must be float16 or float32 .* is bfloat16"),
    (norm("rms", np.ones(6)), "scale must be float16, bfloat16 or float32, but is float64"),
    (norm("rms", 2.0), "scale must be a NumPy, PyTorch or DLPack array, but is a float"),
    (norm("rms", residual=X.astype("f4")), "residual must be float16 .*the input's dtype"),
    (norm("group", groups=2.0), "groups must be an integer"),
    (norm("rms", per_frame=1), "per_frame must be True or False"),
    (conv((HALF, HALF.astype("f4"))), r"input\[1\] must be float16 .* but is float32. Convert"),
    (conv((HALF, None)), r"input\[1\] must be an array, but is a NoneType"),
    (conv((HALF, (HALF,))), r"input\[1\] must be an array, but is a tuple"),
    (conv([HALF, HALF]), "is a list. To join arrays, give a tuple"),
    (conv(Normed((HALF, HALF), "rms")), "a Normed holds one array"),
    (conv(Normed(X, "rms"), None), "weight must be"),
    (conv(upsample=True), "upsample must be an integer"),
    (planned(X), "weight must be"),
    (prepared(transposed=1), "transposed must be True or False"),
]


@pytest.mark.parametrize(
    ("kind", "call", "message"),
    [(ValueError, *row) for row in VALUE_ERRORS] + [(TypeError, *row) for row in TYPE_ERRORS],
    ids=[message for _, message in VALUE_ERRORS + TYPE_ERRORS],
)
def test_it_is_refused_with_the_rule_and_the_values(kind, call, message):
    out = np.full_like(X, 7)
    with pytest.raises(kind, match=message):
        call(out=out, backend="cpu")
    assert (out == 7).all()


def test_out_may_not_overlap_a_part_a_scale_or_some_of_a_norms_input(backend):
    memory = make(2, 12, 2, 3, 4)
    before, out, shared = memory.copy(), memory[:, :6], memory[:, 5:8]
    calls = {
        r"input\[1\]": conv((HALF, shared)),
        "input": conv((Normed(shared, "rms"), HALF)),
        r"input\[1\].shift": conv((HALF, Normed(HALF, "rms", None, shared))),
        "scale": norm("rms", out),
        "input,": lambda **how: voxconv.norm(memory[:, 1:7], "rms", **how),
        "input, which": lambda **how: voxconv.norm(out[..., ::-1], "rms", **how),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"out shares memory with {name}"):
            call(out=out, backend=backend)
    assert np.array_equal(memory, before)


def test_a_whole_number_as_a_float_is_a_factor(backend):
    doubled = voxconv.conv3d(X, W, upsample=(1, 2, 2), backend=backend)
    assert np.array_equal(voxconv.conv3d(X, W, upsample=(1.0, 2.0, 2.0), backend=backend), doubled)
