"""`voxconv pitfalls`."""

import textwrap
from typing import Annotated, Any

import numpy as np
import typer

from voxconv import reference
from voxconv._backends import backend_status, load_backend
from voxconv._errors import KernelError
from voxconv._scalars import one_of
from voxconv._tables import format_table
from voxconv._tools.cli.common import JsonFlag, parse_shape, print_json
from voxconv._tools.pitfalls import experiment
from voxconv._tools.pitfalls.experiment import Experiment, Variant
from voxconv._tools.pitfalls.glibc import RAND_MAX

SHOWN_VALUES = 3
SHOWN_ROWS = 3

DROPPED_BIAS = {
    "title": "Pitfall 1: the bias vanishes",
    "cause": (
        "ScaleType::Default computes alpha * sum + beta * C, and beta is 0 unless it is set. "
        "C is then never read, and nothing reports an error."
    ),
    "fix": "using Epilogue = LinearCombination<float, 4, float, float, ScaleType::NoBetaScaling>;",
}
PACKED_STRIDES = {
    "title": "Pitfall 2: only the first row gets the bias",
    "cause": (
        "With packed strides, tensor C has a row stride of K. Output row m then reads from "
        "bias[m * K] on, which is past the end for every row but the first."
    ),
    "fix": "TensorRef<float, TensorNDHWC> tensor_c(bias, TensorNDHWC(0, 0, 0, 0));",
}


def pitfalls(
    shape: Annotated[
        str | None, typer.Option(help="The input as N,D,H,W,C, in place of the published two.")
    ] = None,
    out_channels: Annotated[int | None, typer.Option(help="K, the number of filters.")] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=RAND_MAX - 2, help="For the input; the weight's is the next.")
    ] = experiment.PUBLISHED_SEED,
    backend: Annotated[
        str | None, typer.Option(help="cuda or emulator. The default is the GPU, if there is one.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Reproduce the two ways to lose a bias in CUTLASS's conv3d, with the real kernels."""
    if backend is None:
        backend = "cuda" if backend_status("cuda")[0] else "emulator"
    backend = one_of("--backend", backend.lower(), ("cuda", "emulator"))
    device = load_backend(backend).describe()

    (first_shape, first_filters), second = experiment.PUBLISHED_SHAPES
    filters = first_filters if out_channels is None else out_channels
    first = Experiment(first_shape if shape is None else parse_shape(shape), filters, seed)
    runs = [(first, variant) for variant in experiment.VARIANTS]
    if shape is None and out_channels is None:
        other = Experiment(*second, seed)
        runs += [(other, variant) for variant in experiment.VARIANTS[:2]]

    rows = [_row(backend, *run) for run in runs]
    packed = _packed_strides(backend, first)
    ok = all(row["as_expected"] for row in (*rows, packed))
    if json:
        verdict = {"backend": backend, "device": device, "seed": seed, "ok": ok, "rows": rows}
        causes = {"dropped_bias": DROPPED_BIAS, "packed_strides": PACKED_STRIDES | packed}
        print_json(verdict | causes)
    else:
        where = "the GPU" if backend == "cuda" else "the emulator, not on a GPU"
        print(f"Running on {where} ({device}).")
        _print_rows(rows)
        _print_pitfall(DROPPED_BIAS)
        _print_diagnosis(max(rows, key=lambda row: row["max_error"]))
        _print_pitfall(PACKED_STRIDES)
        _print_packed_strides(packed)
        if not ok:
            print("\nFAILED: a kernel did not behave as described above.")
    raise typer.Exit(0 if ok else 1)


def _row(backend: str, case: Experiment, variant: Variant) -> dict[str, Any]:
    output = case.run(backend, variant)
    report = case.check(output)
    expected = (0, ()) if variant.is_right else (float(case.bias.max()), ("bias-dropped",))
    return {
        "input": case.shape,
        "out_channels": case.filters,
        "iterator": variant.iterator,
        "scale_type": variant.scale_type,
        "values": output.ravel()[:SHOWN_VALUES].tolist(),
        "max_error": report.max_error,
        "causes": report.causes,
        "diagnosis": str(report),
        "as_expected": (report.max_error, report.causes) == expected,
    }


def _packed_strides(backend: str, case: Experiment) -> dict[str, Any]:
    output = case.run(backend, experiment.PACKED_BIAS)
    report, actual = case.check(output), output.reshape(-1, case.filters)
    expected = reference.conv3d(case.input, case.weight, case.bias, padding=1, layout="NDHWC")
    expected = expected.reshape(actual.shape)
    right_rows = np.flatnonzero((actual == expected).all(axis=1)).tolist()

    fault = None
    if has_emulator := backend_status("emulator")[0]:
        try:
            case.run("emulator", experiment.PACKED_BIAS, guarded=False)
        except KernelError as error:
            fault = str(error)
    return {
        "values": actual[:SHOWN_ROWS, :SHOWN_VALUES].tolist(),
        "expected": expected[:SHOWN_ROWS, :SHOWN_VALUES].tolist(),
        "rows": len(actual),
        "wrong_rows": len(actual) - len(right_rows),
        "causes": report.causes,
        "diagnosis": str(report),
        "fault": fault,
        "as_expected": right_rows == [0] and (fault is not None or not has_emulator),
    }


def _numbers(values: list[float]) -> str:
    return " ".join(f"{value:.9g}" for value in values)


def _print_rows(rows: list[dict[str, Any]]) -> None:
    print("DefaultConv3dFprop, 3x3x3 filter, padding 1, and bias[k] = 100 + k as tensor C.\n")
    header = ("Input, K", "Iterator", "Scale type", "y[0,0,0,0,0:3]", "Max error")
    cells = (
        (
            f"{'x'.join(map(str, row['input']))}, {row['out_channels']}",
            row["iterator"],
            row["scale_type"],
            _numbers(row["values"]),
            _numbers([row["max_error"]]),
        )
        for row in rows
    )
    print(format_table((header, *cells), indent="  "))


def _print_paragraph(label: str, text: str) -> None:
    print(textwrap.fill(text, 100, initial_indent=f"  {label:<7}", subsequent_indent=" " * 9))


def _print_pitfall(pitfall: dict[str, str]) -> None:
    print(f"\n{pitfall['title']}")
    _print_paragraph("Cause:", pitfall["cause"])
    print(f"  Fix:   {pitfall['fix']}")


def _print_diagnosis(result: dict[str, Any]) -> None:
    print("\n  From that output alone, voxconv.check says:\n")
    print(textwrap.indent(result["diagnosis"], "    "))


def _print_packed_strides(packed: dict[str, Any]) -> None:
    print(
        f"\n  With {experiment.NEIGHBOUR:g} in memory of our own after the bias, "
        f"{packed['wrong_rows']} of {packed['rows']} rows are wrong:\n"
    )
    cells = (
        (str(row), _numbers(actual), _numbers(right), "right" if actual == right else "wrong")
        for row, (actual, right) in enumerate(
            zip(packed["values"], packed["expected"], strict=True)
        )
    )
    print(format_table((("Row", "Got", "Expected", ""), *cells), indent="  "))
    _print_diagnosis(packed)
    if packed["fault"] is not None:
        print("\n  With nothing after the bias, the emulator stops the kernel at the read:\n")
        print(f"  {packed['fault']}")
