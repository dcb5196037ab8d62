"""The back end of `torch.compile(model, backend="voxconv")`. pyproject.toml registers it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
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

    def to_inductor(module: Any, examples: Sequence[Any]) -> Any:
        return make_boxed_func(torch._inductor.compile(module, list(examples), settings))

    # AOTAutograd runs the graph to trace it, and so records our operators in place of its own.
    if convolves_volumes(graph):
        run_within_session(graph)
    backend = aot_autograd(fw_compiler=to_inductor)
    compiled: Callable[..., Any] = backend(graph, inputs)
    return compiled
