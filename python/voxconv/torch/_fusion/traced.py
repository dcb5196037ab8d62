"""The session of a graph that `torch.compile` traces.

Each call is traced as it is, and its result is the stand-in. Once our own calls have taken the
place of all that is needed, the rest is dead code, which the compiler drops.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from voxconv._runtime.dispatch import dispatch
from voxconv.torch._fusion.graph import Layout, Step, storage_of
from voxconv.torch._fusion.recognise import DESCRIPTIONS, RECOGNISERS
from voxconv.torch._fusion.session import Declined, Forecast, Invocation, Session, Span, tensors_in
from voxconv.torch._geometry import example_value
from voxconv.torch._launch import Block, Outcome, Settings, with_settings

# Dynamo's graphs spell these with the module `operator`.
_OPERATORS = {
    getattr(operator, name): getattr(Tensor, f"__{name}__")
    for name in ("add", "iadd", "mul", "imul", "truediv", "pow", "getitem")
}


class Compiler:
    """Owns a graph's steps, as a scope does a module's."""

    is_eager = False
    settings = Settings(None, fast_math=False, tune=False)

    def launch(self, block: Block) -> Any:
        try:
            return dispatch(with_settings(self.settings, block), block.given)
        except (ValueError, TypeError):  # It is past a limit of ours.
            return block.original()

    def count(self, outcome: Outcome, start: float) -> None:
        return


class TracedSession(Session):
    owner = Compiler()

    def call(self, key: Any, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        call = Invocation(function, *self._replaced((arguments, keywords)))
        outcome = self.record(key, call) if key in RECOGNISERS else Declined()
        if type(outcome) is not Declined:
            return outcome
        if key not in DESCRIPTIONS:
            call = Invocation(function, *self.exposed(call[1:], outcome.may_write))
        return function(*call.arguments, **call.keywords)

    def exposed(self, values: Any, may_write: bool = True) -> Any:
        self.expose(list(tensors_in(self._replaced(values))), may_write)
        return self._replaced(values)

    def _replaced(self, values: Any) -> Any:
        return tree_map_only(Tensor, self.real, values)

    def real(self, tensor: Any) -> Any:
        return tensor.__dict__.get("_replacement", tensor)

    def why_not(self, step: Step, tensors: list[Any]) -> str | None:
        if any(example_value(size) is None for tensor in tensors for size in tensor.shape):
            return "a size depends on data"
        is_plain = not any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors)
        return None if is_plain else "a tensor has its own operators"

    def forecast(self, call: Invocation, step: Step) -> list[Forecast] | None:
        first, results = step.inputs[0], call.function(*call.arguments, **call.keywords)
        return [
            Forecast(
                Layout.of(result),
                storage_of(result) == storage_of(first),
                result.view_as(result) if result is first and not step.in_place else result,
            )
            for result in (results if isinstance(results, tuple | list) else [results])
        ]

    def stand_in(self, forecast: Forecast, device: Any) -> Any:
        return forecast.stand_in

    def replace(self, stand_in: Any, value: Any) -> Any:
        stand_in._replacement = value
        return value

    def span_of(self, tensor: Any) -> Span:
        is_dense = tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__")
        return (storage_of(tensor), storage_of(tensor) + 1) if is_dense else (0, 2**64)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with torch.no_grad(), torch._C._DisableAutocast():
            yield


def has_convolution(module: Any) -> bool:
    """Inductor does a graph without one as well as we would."""
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    return any(name.lstrip("_").startswith("conv") for name in names)


def run_within_session(module: Any) -> None:
    """Changes one of Dynamo's graphs, so that each of its calls goes through a new session."""
    graph = module.graph
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
    with graph.inserting_before(nodes[0]):
        session = graph.call_function(TracedSession)
    for node in nodes:
        if node.op in ("call_function", "call_method"):
            node.target = _through_session(node.target)
            node.op, node.args = "call_function", (session, *node.args)
        else:
            for source in node.all_input_nodes:
                with graph.inserting_before(node):
                    node.replace_input_with(
                        source, graph.call_function(_exposed, (session, source))
                    )
    module.recompile()


def _exposed(session: TracedSession, value: Any) -> Any:
    return session.exposed([value])[0]


def _through_session(target: Any) -> Callable[..., Any]:
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self, target)(*arguments, **keywords)

    def call(session: TracedSession, /, *arguments: Any, **keywords: Any) -> Any:
        if target is operator.getitem and not isinstance(arguments[0], Tensor):
            return target(*arguments)
        if isinstance(target, str):
            return session.call(getattr(Tensor, target, None), method, arguments, keywords)
        key = _OPERATORS.get(target, target)
        if target is getattr:
            key = getattr(getattr(Tensor, arguments[1], None), "__get__", None)
        return session.call(key, target, arguments, keywords)

    return call
