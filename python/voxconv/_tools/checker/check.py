"""Judges anybody's output against the reference."""

import math
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import numpy as np

from voxconv._arrays import NUMPY_DTYPES, ceil_div, to_numpy
from voxconv._ops import Operands
from voxconv._ops.host import HostCall, read_call, with_channels_last
from voxconv._ops.layouts import from_ncdhw
from voxconv._ops.normed import unpack_either
from voxconv._ops.options import Activation, Keywords, Padding, PaddingMode, PerAxis
from voxconv._scalars import integer, one_of
from voxconv._tools.checker.boxes import Boxes, sample_positions, single_boxes, whole_output
from voxconv._tools.checker.diagnosis import diagnose
from voxconv._tools.checker.report import Report
from voxconv._tools.checker.survey import Survey
from voxconv._tools.checker.tolerance import Oracle, compare
from voxconv._tools.checker.whereabouts import whereabouts

OUTPUT_DTYPES = {**NUMPY_DTYPES, "float64": np.dtype(np.float64)}


def check(
    output: Any,
    input: Any,
    weight: Any = None,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    history: Any = None,
    alpha: float = 1.0,
    residual: Any = None,
    activation: Activation = None,
    layout: str = "NCDHW",
    out_dtype: Any = None,
    fast_math: bool = False,
    sample: SupportsIndex | None = None,
    upsample: PerAxis = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    accumulate: str = "float32",
    winograd: bool = True,
) -> Report:
    """Compares every element of `output` with the float64 reference for the other arguments.

    They are those of `conv3d`, or with `transposed`, of `conv_transpose3d`. For the output of
    `norm`, give a `Normed` input and no weight.

    Each element has its own tolerance, from the dtypes and the magnitudes that were summed, and
    must be finite exactly where the rounded reference is. Give `out_dtype` if `output` was
    converted after it was computed. With `sample`, only about that many elements are checked,
    among them the borders and the far end.

    The result has `.ok`, `.mismatches`, `.max_error` and `.causes`: the known mistakes that explain
    the output. Printed, it gives their origins and fixes, or else where the errors lie.
    """
    keywords = Keywords.among(locals())
    keywords, given = unpack_either(keywords, Operands(input, weight, bias, history, residual))
    return judge(read_call(keywords.parse(), given), output, sample)


def judge(
    call: HostCall,
    output: Any,
    sample: SupportsIndex | None = None,
    progress: Callable[[str, float], None] = lambda step, share: None,
) -> Report:
    given = to_numpy("output", output)
    name = one_of("the output's dtype", call.options.out_dtype or given.dtype.name, OUTPUT_DTYPES)
    if given.shape != call.output_shape:
        raise ValueError(
            f"output has the shape {given.shape}, but these arguments give {call.output_shape}."
            + _explain_shape(call, given.shape)
        )
    actual = with_channels_last(given, call.options)
    oracle = Oracle(call, OUTPUT_DTYPES[name])

    total, positions = math.prod(call.extents), None
    if sample is not None:
        count = ceil_div(integer("sample", sample, 1, 2**63), call.out_channels)
        if count < total:
            positions = sample_positions(call.extents, count)
            total = len(positions)

    def selection(step: str) -> Iterator[Boxes]:
        done = 0
        for boxes in whole_output(call) if positions is None else single_boxes(call, positions):
            progress(step, done / total)
            yield boxes
            done += len(boxes.corners) * math.prod(boxes.size)

    survey, causes = Survey(call), {}
    with np.errstate(all="ignore"):
        for boxes in selection("checking"):
            values, expected = boxes.take(actual), oracle.expect(boxes)
            survey.add(boxes, values, expected.values, compare(values, expected, oracle.out_dtype))
        if survey.mismatches > 0:
            causes = diagnose(oracle, actual, survey, lambda: selection("confirming a cause"))
    unexplained = survey.mismatches > 0 and set(causes) <= {"non-finite"}
    places = whereabouts(survey, oracle.out_dtype.itemsize) if unexplained else []
    found = tuple(causes), tuple(causes.values()), tuple(places)
    return Report(survey.mismatches, survey.max_error, *found, survey)


def _explain_shape(call: HostCall, shape: tuple[int, ...]) -> str:
    def shape_with(extents: list[int], channels_last: bool) -> tuple[int, ...]:
        ncdhw = (len(call.input), call.out_channels, *extents)
        return from_ncdhw(ncdhw, channels_last)[-len(call.output_shape) :]

    channels_last = call.options.channels_last
    # int() rounds towards zero, as C++ does.
    by_cutlass = [int((a.padded - a.filter * a.dilation) / a.stride) + 1 for a in call.axes]
    if shape == shape_with(by_cutlass, channels_last):
        return (
            " That extent comes from CUTLASS's formula, which takes a dilated filter to span "
            "filter * dilation, where it spans (filter - 1) * dilation + 1. Use the constructor of "
            "Conv3dProblemSize that is given the output's size."
        )
    if shape == shape_with(list(call.extents[1:]), not channels_last):
        return " Its channels are on the other side: transpose it, or change `layout`."
    return ""
