"""Puts off the operations that we know, and makes values real before anything else sees them.

- A call that we know returns a *stand-in*: a tensor with the right shape and strides, which stands
  for a node, and whose own values are never read.
- Before an unknown call, its arguments become real, and each pending value that reads their memory
  is computed. So it may write to them, keep them or alias them.

A front end says what a stand-in is, and how a real tensor takes its place.
"""

import abc
import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxconv.torch._eligibility import DTYPES, why_not_these
from voxconv.torch._fusion.evaluate import evaluate_alone, evaluate_sources
from voxconv.torch._fusion.graph import REARRANGEMENTS, Layout, Node, Step, cast_to, reshape_to
from voxconv.torch._fusion.recognise import RECOGNISERS
from voxconv.torch._fusion.rules import rewritten

MAX_DEPTH = 32  # Of a pending chain. No block is nearly so long.
# These may begin a block. Other steps are put off only where they go on from one that is.
BEGINNINGS = {"conv", "norm", "square", "length", "cast", "pad", "repeat", "join", "frames"}
BEGINNINGS |= {"upsample", "trilinear"}
OF_ANY_RANK = REARRANGEMENTS | {"stack"}
PROMOTING = {"add", "mul", "div"}

Span = tuple[int, int]  # Of memory.


class Invocation(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Declined(NamedTuple):
    """Why a call must run as it is."""

    reason: str = "there is no rule for it"
    may_write: bool = True


UNKNOWN_ARGUMENTS = Declined("there is no rule for it with these arguments")


class Forecast(NamedTuple):
    """What one of a call's results would be in PyTorch."""

    layout: Layout
    is_view: bool  # Of the first input.
    stand_in: Any = None  # If the front end has one already.


class Pending:
    """What a stand-in knows. It is that tensor's attribute `_pending`."""

    __slots__ = ("base", "node", "session", "view", "views")

    def __init__(self, session: "Session", node: Node) -> None:
        self.session, self.node = session, node
        self.base: Any = None  # For a view: the stand-in that it is of, and how.
        self.view: Any = None
        self.views: list[weakref.ref[Any]] = []


def pending_of(tensor: Any) -> Pending | None:
    pending: Pending | None = tensor.__dict__.get("_pending")
    return pending


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for item in values:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, tuple | list):
            yield from tensors_in(item)
        elif isinstance(item, dict):
            yield from tensors_in(item.values())
        elif isinstance(item, slice):
            yield from tensors_in((item.start, item.stop, item.step))


class Session(abc.ABC):
    def __init__(self) -> None:
        self._stand_ins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    @abc.abstractmethod
    def owner(self) -> Any:
        """That of the steps that are recorded now."""

    @abc.abstractmethod
    def why_not(self, step: Step, tensors: list[Any]) -> str | None:
        """The front end's own reasons to leave a step to PyTorch."""

    @abc.abstractmethod
    def forecast(self, call: Invocation, step: Step) -> list[Forecast] | None:
        """None if PyTorch would refuse the call."""

    @abc.abstractmethod
    def stand_in(self, forecast: Forecast, device: Any) -> Any: ...

    @abc.abstractmethod
    def replace(self, stand_in: Any, value: Any) -> Any:
        """Puts the value in its place, and returns the tensor that it now is."""

    @abc.abstractmethod
    def span_of(self, tensor: Any) -> Span: ...

    @abc.abstractmethod
    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """Values are computed within this, which turns autocast off."""

    def record(self, key: Any, call: Invocation) -> Any:
        """The call's result, or a `Declined`. `key` is its function in the table."""
        try:
            found = RECOGNISERS[key](*call.arguments, **call.keywords)
        except (TypeError, AttributeError, IndexError):  # Arguments that it does not know.
            found = None
        if isinstance(found, Tensor):
            return found
        if found is None:
            return UNKNOWN_ARGUMENTS
        steps = found if isinstance(found, list) else [found]
        first = steps[0]
        if reason := self._why_not(first):
            return Declined(reason, first.in_place)
        if (forecasts := self.forecast(call, first)) is None or len(forecasts) != len(steps):
            return Declined("its arguments are wrong")
        results = list(map(self._put_off, steps, forecasts))
        return tuple(results) if isinstance(found, list) else results[0]

    def _why_not(self, step: Step) -> str | None:
        first, tensors = step.inputs[0], [each for each in step.inputs if each is not None]
        if first is None or not all(isinstance(each, Tensor) for each in tensors):
            return UNKNOWN_ARGUMENTS.reason
        if step.kind not in BEGINNINGS and not any(map(pending_of, tensors)):
            return "nothing before it is ours"
        if reason := self.why_not(step, tensors):
            return reason
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return "gradients are needed; call it under torch.no_grad()"
        if step.in_place:
            own = pending_of(first)
            if not own or own.base is not None or any(view() is not None for view in own.views):
                return "it writes to memory that others see"
        rank = max(t.dim() for t in tensors) if step.kind in PROMOTING else first.dim()
        if rank not in (4, 5) and step.kind not in OF_ANY_RANK:
            return "it is not on volumes or frames"
        may_mix = step.kind in PROMOTING or torch._C._is_any_autocast_enabled()
        if reason := why_not_these(tensors, self.owner.settings.backend, may_mix):
            return reason
        if step.kind == "cast" and step.setting not in DTYPES:
            return f"voxconv does not compute in {step.setting}"
        if any(0 in tensor.shape or tensor.is_neg() for tensor in tensors):
            return "an operand is empty, or lazily negated"
        return None

    def _put_off(self, step: Step, forecast: Forecast) -> Any:
        first, layout = step.inputs[0], forecast.layout
        if 0 in layout.shape:
            return torch.empty(layout.shape, dtype=layout.dtype, device=first.device)
        if step.kind == "reshape":
            step = step._replace(replay=reshape_to(layout.shape).replay)
        node = rewritten(Node(step, self._inputs_of(step, layout.dtype), layout, self.owner))
        if step.in_place and any(each and each.dtype != layout.dtype for each in node.inputs):
            node = Node(cast_to(layout.dtype), (self._promoted(node),), layout, self.owner)
        is_deep = node.depth > MAX_DEPTH and node.measure_depth(set()) > MAX_DEPTH
        if node.kind == "conv" or step.kind == "clone" or is_deep:
            with self.computing():
                if node.kind == "conv":
                    evaluate_sources(node)
                # A clone is for keeping, so it must not keep its sources alive.
                elif node.kind == "clone":
                    return evaluate_alone(node, as_declared=True)
                else:
                    evaluate_alone(node.inputs[0] if step.kind == "clone" else node, False)

        if step.in_place:
            first._pending.node.holder = None
            tensor, first._pending.node = first, node
        else:
            tensor = self.stand_in(forecast, first.device)
            tensor._pending = Pending(self, node)
            self._stand_ins[id(tensor)] = tensor
            if forecast.is_view:
                tensor._pending.base, tensor._pending.view = first, step.replay
                first._pending.views.append(weakref.ref(tensor))
        node.holder = weakref.ref(tensor)
        return tensor

    @staticmethod
    def _promoted(node: Node) -> Node:
        """In place, a sum of two dtypes is rounded to the first's. Otherwise it is float32."""
        return Node(node.step, node.inputs, node.layout._replace(dtype=torch.float32), node.owner)

    def _inputs_of(self, step: Step, dtype: Any) -> tuple[Node | None, ...]:
        """With the casts that autocast would make, which the result's dtype shows."""
        nodes = [
            None if t is None else own.node if (own := pending_of(t)) else Node.of(self.leaf(t))
            for t in step.inputs
        ]
        casts = step.kind == "conv" or step.inputs[0].dtype != dtype
        if casts and step.kind not in PROMOTING and step.kind != "cast":
            for index, node in enumerate(nodes):
                if node and node.dtype != dtype:
                    layout = Layout(node.shape, (), dtype)
                    nodes[index] = rewritten(Node(cast_to(dtype), (node,), layout, self.owner))
        return tuple(nodes)

    def expose(self, tensors: list[Any], may_write: bool = True) -> None:
        """Makes these real, and if need be, safe to write to."""
        if not tensors or not self._stand_ins:
            return
        with self.computing():
            real = list(map(self._make_real, tensors))
            spans = list(map(self.span_of, real)) if may_write else []
            for tensor in list(self._stand_ins.values()) if may_write else ():
                own = tensor._pending
                # A view will be made from its base, and so sees any write to that.
                if own.base is None and own.node.value is None:
                    reads = map(self.span_of, own.node.reads())
                    if any(overlap(read, span) for read in reads for span in spans):
                        evaluate_alone(own.node, as_declared=False)

    def settle(self) -> None:
        """Makes every stand-in real, even if computing one of them fails."""
        if self._stand_ins:
            with self.computing(), contextlib.ExitStack() as each:
                for tensor in list(self._stand_ins.values()):
                    each.callback(self._make_real, tensor)

    def _make_real(self, tensor: Any) -> Any:
        root = tensor
        while (pending := pending_of(root)) and pending.base is not None:
            root = pending.base
        if pending:
            pending.session._become(root, evaluate_alone(pending.node, as_declared=True))
        return self.real(tensor)

    def leaf(self, tensor: Any) -> Any:
        """What a node is to keep of a real tensor."""
        return tensor

    def real(self, tensor: Any) -> Any:
        """The tensor that has taken its place, if another has."""
        return tensor

    def _become(self, tensor: Any, value: Any) -> None:
        """Its views become real with it."""
        pending = tensor._pending
        pending.node.resolve(value)
        pending.node.holder = None
        real = self.replace(tensor, value)
        del tensor._pending
        self._stand_ins.pop(id(tensor), None)
        for view in [each() for each in pending.views]:
            if view is not None:
                self._become(view, view._pending.view(real))


def overlap(first: Span, second: Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]
