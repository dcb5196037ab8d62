"""What became of each of a model's 3-D convolutions."""

from collections.abc import Iterator
from typing import Any

import torch

from voxconv._tables import format_table
from voxconv.torch._accelerate import modules_of
from voxconv.torch._runner import PYTORCH, runner_of


class Text(str):
    """It shows as itself at a prompt."""

    __repr__ = str.__str__


def report(model: Any) -> str:
    """A table of `model`'s 3-D convolutions: what ran in the calls since `accelerate`, what was
    fused, and why anything was left to PyTorch. Calls under `torch.compile` are not counted."""
    modules_of(model)
    rows = [
        (_printable(name) or "(the model)", type(module).__name__, *cells)
        for name, module in model.named_modules()
        for cells in _outcomes(module)
    ]
    if not rows:
        return Text("The model has no 3-D convolution.")
    counted = [(row[3], int(row[2])) for row in rows if row[2].isdigit()]
    theirs = sum(calls for ran, calls in counted if ran == PYTORCH)
    ours = sum(calls for _, calls in counted) - theirs
    table = format_table([("Layer", "Class", "Calls", "Ran", "Notes"), *rows])
    return Text(f"{table}\n\n{ours:,} calls ran on voxconv, and {theirs:,} were left to PyTorch.")


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _outcomes(module: Any) -> Iterator[tuple[str, str, str]]:
    if isinstance(module, torch.nn.ConvTranspose3d):
        yield "-", PYTORCH, "voxconv has no transposed convolution"
    if not isinstance(module, torch.nn.Conv3d):
        return
    if (runner := runner_of(module)) is None:
        patched = "_conv_forward" in module.__dict__
        why = "other code has replaced its _conv_forward" if patched else "not accelerated"
        yield "-", PYTORCH, why
    elif not runner.outcomes:
        yield "0", "-", "not called yet"
    else:
        for (ran, note), calls in runner.outcomes.items():
            yield str(calls), ran, note if ran == PYTORCH or not note else f"fused: {note}"
