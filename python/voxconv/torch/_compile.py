"""The back end of `torch.compile(model, backend="voxconv")`. pyproject.toml registers it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import list_mode_options

from voxconv.torch._fusion.traced import convolves_volumes, run_within_session


def compile_graph(
    graph: Any,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    settings = {**(list_mode_options(mode) if mode else {}), **(options or {})}
    # Inductor runs the graph to trace it, and so records our operators in place of its own. It gets
    # Dynamo's very graph, whose notes tell which inputs a CUDA graph need not copy.
    if convolves_volumes(graph):
        run_within_session(graph)
    compiled: Callable[..., Any] = torch._inductor.compile(graph, list(inputs), settings)
    return compiled
