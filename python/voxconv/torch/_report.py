"""What became of each of a model's blocks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from voxconv._tables import format_table
from voxconv.torch._accelerate import modules_of
from voxconv.torch._choice import PYTORCH
from voxconv.torch._cudnn import CUDNN
from voxconv.torch._fusion.scope import scope_of
from voxconv.torch._runner import runner_of


class Text(str):
    """It shows as itself at a prompt."""

    __repr__ = str.__str__


class Row(NamedTuple):
    layer: str
    kind: str
    ran: str
    note: str
    calls: int | None = None  # None if they are not counted.
    seconds: float = 0.0

    def cells(self) -> tuple[str, ...]:
        layer = self.layer if self.layer.isprintable() else repr(self.layer)
        calls = "-" if self.calls is None else str(self.calls)
        time = f"{1e3 * self.seconds:.1f}" if self.calls else "-"
        return layer or "(the model)", self.kind, calls, self.ran, time, self.note


def report(model: Any) -> str:
    """A table of what `model`'s modules ran in the calls since `accelerate`: each block's kernel or
    route, time and fused steps, and why anything was left to PyTorch.

    Compiled calls are not counted.
    """
    scopes = list(filter(None, map(scope_of, modules_of(model))))
    if not (rows := rows_of(model)):
        is_graph = any(scope.is_graph for scope in scopes)
        return Text("It has not been called yet." if is_graph else "It has no 3-D convolution.")
    theirs = sum(row.calls or 0 for row in rows if row.ran == PYTORCH)
    ours = sum(row.calls or 0 for row in rows) - theirs
    heading = "Layer", "Class", "Calls", "Ran", "ms", "Notes"
    lines = [format_table([heading, *(row.cells() for row in rows)]), ""]
    lines.append(f"{ours:,} calls ran on voxconv, and {theirs:,} were left to PyTorch.")
    if routed := sum(row.calls or 0 for row in rows if row.ran == CUDNN):
        lines.append(f"In {routed:,} of ours, cuDNN convolves, and our passes do the rest.")
    if uncounted := sum(row.calls is None for row in rows):
        lines.append(f"{uncounted:,} more layers are PyTorch's, and their calls are not counted.")
    reasons = {reason for scope in scopes for reason in scope.unfused}
    lines += [f"Some calls were not fused: {reason}." for reason in sorted(reasons)]
    return Text("\n".join(lines))


def rows_of(model: Any) -> list[Row]:
    graphs = tuple(
        f"{name}." * bool(name) for name, part in model.named_modules() if _is_graph(part)
    )
    rows: list[Row] = []
    for name, module in model.named_modules():
        own = list(_counted(name, module))
        rows += own if own or name.startswith(graphs) else _uncounted(name, module)
    return rows


def _is_graph(module: Any) -> bool:
    return (scope := scope_of(module)) is not None and scope.is_graph


def _counted(name: str, module: Any) -> Iterator[Row]:
    for each in filter(None, (scope_of(module), runner_of(module))):
        weights = module.named_parameters(name) if each.is_graph else ()
        names = {weight.data_ptr(): key.removesuffix(".weight") for key, weight in weights}
        for outcome, calls in each.calls.items():
            layer, kind = name, type(module).__name__
            if outcome.weight:
                address, shape = outcome.weight
                layer, kind = names.get(address, name), "x".join(map(str, shape))
            yield Row(layer, kind, outcome.ran, outcome.note, calls, each.seconds[outcome])


def _uncounted(name: str, module: Any) -> Iterator[Row]:
    if not isinstance(module, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
        return
    scope, kind = scope_of(module), type(module).__name__
    if runner_of(module) or (scope and not scope.unfused):
        yield Row(name, kind, "-", "not called yet", 0)
    elif "_conv_forward" in module.__dict__:
        yield Row(name, kind, PYTORCH, "other code has replaced its _conv_forward")
    elif isinstance(module, torch.nn.Conv3d):
        yield Row(name, kind, PYTORCH, "not accelerated")
    else:
        yield Row(name, kind, PYTORCH, "not accelerated, or not fused")
