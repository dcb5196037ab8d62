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
from typing import Any

import torch

from voxconv.torch._fusion.calls import PROMOTING, Declined, Forecast, Match
from voxconv.torch._fusion.evaluate import evaluate_alone, evaluate_sources
from voxconv.torch._fusion.graph import Layout, Node, Step, cast_to
from voxconv.torch._fusion.rules import rewritten

MAX_DEPTH = 32  # Of a pending chain. No block is nearly so long.

Span = tuple[int, int]  # Of memory.


class Pending:
    """What a stand-in knows. It is that tensor's attribute `_pending`."""

    __slots__ = ("base", "device", "node", "session", "view", "views")

    def __init__(self, session: "Session", node: Node, device: Any) -> None:
        self.session, self.node, self.device = session, node, device
        self.base: Any = None  # For a view: the stand-in that it is of, and how.
        self.view: Any = None
        self.views: list[weakref.ref[Any]] = []


def pending_of(tensor: Any) -> Pending | None:
    pending: Pending | None = tensor.__dict__.get("_pending")
    return pending


class Session(abc.ABC):
    def __init__(self) -> None:
        self._stand_ins: dict[int, weakref.ref[Any]] = {}  # By their ids. Some have died.

    @property
    @abc.abstractmethod
    def owner(self) -> Any:
        """That of the steps that are recorded now."""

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

    def record(self, match: Match, tensors: list[Any]) -> Any:
        """The result of a call with these tensors, or a `Declined`."""
        if match.has_several:
            pairs = zip(match.steps, match.forecasts, strict=True)
            return tuple(self._put_off(match, step, forecast, tensors) for step, forecast in pairs)
        (step,), (forecast,) = match.steps, match.forecasts
        if step.in_place:
            own = pending_of(tensors[step.inputs[0]])
            if not own or own.base is not None or any(view() is not None for view in own.views):
                return Declined("it writes to memory that others see")
        return self._put_off(match, step, forecast, tensors)

    def _put_off(self, match: Match, step: Step, forecast: Forecast, tensors: list[Any]) -> Any:
        first, layout = tensors[step.inputs[0]], forecast.layout
        if 0 in layout.shape:
            return torch.empty(layout.shape, dtype=layout.dtype, device=match.device)
        inputs = self._inputs_of(step, tensors, match.layouts, layout.dtype)
        node = rewritten(Node(step, inputs, layout, self.owner))
        if step.in_place and any(each and each.dtype != layout.dtype for each in node.inputs):
            node = Node(cast_to(layout.dtype), (self._promoted(node),), layout, self.owner)
        is_deep = node.depth > MAX_DEPTH and node.measure_depth(set()) > MAX_DEPTH
        if node.kind == "conv" or step.kind == "clone" or is_deep:
            with self.computing():
                if node.kind == "conv":
                    evaluate_sources(node)
                # A clone is for keeping, so it must not keep its sources alive.
                elif node.kind == "clone":
                    return self.hand_over(evaluate_alone(node, as_declared=True))
                else:
                    evaluate_alone(node.inputs[0] if step.kind == "clone" else node, False)

        if step.in_place:
            first._pending.node.holder = None
            tensor, first._pending.node = first, node
        else:
            tensor = self.stand_in(forecast, match.device)
            tensor._pending = Pending(self, node, match.device)
            if forecast.is_view:
                tensor._pending.base, tensor._pending.view = first, step.replay
                first._pending.views.append(weakref.ref(tensor))
        self._stand_ins.pop(id(tensor), None)  # Or a dead one would decide its place in the order.
        node.holder = self._stand_ins[id(tensor)] = weakref.ref(tensor)
        return tensor

    @staticmethod
    def _promoted(node: Node) -> Node:
        """In place, a sum of two dtypes is rounded to the first's. Otherwise it is float32."""
        return Node(node.step, node.inputs, node.layout._replace(dtype=torch.float32), node.owner)

    def _inputs_of(
        self, step: Step, tensors: list[Any], layouts: tuple[Layout, ...], dtype: Any
    ) -> tuple[Node | None, ...]:
        """With the casts that autocast would make, which the result's dtype shows."""
        nodes: list[Any] = []
        for place in step.inputs:
            if place is None:
                nodes.append(None)
            elif own := tensors[place].__dict__.get("_pending"):
                nodes.append(own.node)
            else:
                nodes.append(Node.of(self.leaf(tensors[place]), layouts[place]))
        casts = step.kind == "conv" or nodes[0].dtype != dtype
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
            for tensor in self._live_stand_ins() if may_write else ():
                if (node := tensor._pending.node).value is None:
                    reads = map(self.span_of, node.reads())
                    if any(overlap(read, span) for read in reads for span in spans):
                        evaluate_alone(node, as_declared=False)

    def settle(self) -> None:
        """Makes every stand-in real, even if computing one of them fails."""
        if self._stand_ins:
            with self.computing(), contextlib.ExitStack() as each:
                for tensor in self._live_stand_ins():
                    each.callback(self._make_real, tensor)

    def _live_stand_ins(self) -> list[Any]:
        live = [tensor for each in self._stand_ins.values() if (tensor := each()) is not None]
        self._stand_ins = {id(tensor): weakref.ref(tensor) for tensor in live}
        return live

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

    def hand_over(self, value: Any) -> Any:
        """The model is to get this value."""
        return value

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
