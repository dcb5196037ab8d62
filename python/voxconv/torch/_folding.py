"""Replaces each 3-D convolution of a functional ATen graph, and what it can take in, by ours.

Nothing in such a graph is mutated. So the operands of a pad or a concatenation may be read in its
place whoever else uses it, while a step after the convolution must be its only user.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from voxconv._ops import Keywords, Operands
from voxconv.torch._eligibility import allows_tf32, why_not_these
from voxconv.torch._geometry import Geometry, in_depth, sides_of
from voxconv.torch._operator import example_value
from voxconv.torch._schemas import operator_arguments

aten = torch.ops.aten
DEPTH = 2
MAX_FIXED_SIZE = 4
PADS = {
    aten.constant_pad_nd.default: "zeros",
    aten.replication_pad3d.default: "replicate",
    aten.reflection_pad3d.default: "reflect",
}
BATCH_NORM = aten._native_batch_norm_legit_no_training.default


@dataclasses.dataclass
class Fusion:
    input: Node
    weight: Node
    bias: Node | None
    geometry: Geometry
    steps: list[Node]  # The convolution, and what has been taken in after it.
    history: tuple[Node, ...] = ()  # Its parts.
    norm: Node | None = None
    residual: Node | None = None
    activation: Any = None

    @property
    def last(self) -> Node:
        return self.steps[-1]


def fold_convolutions(module: Any) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        if (fusion := _start(node)) is not None:
            _take_padding(fusion)
            _take_concatenation(fusion)
            for take in (_take_norm, _take_residual, _take_activation):
                if len(fusion.last.users) == 1:
                    take(fusion, next(iter(fusion.last.users)))
            with graph.inserting_before(fusion.last):
                replacement = _build(graph, fusion)
            replacement.meta["val"] = _value(fusion.last)
            fusion.last.replace_all_uses_with(replacement)
            # They go now, or they would count as users of a residual that is yet to be folded.
            for step in reversed(fusion.steps):
                graph.erase_node(step)
    graph.eliminate_dead_code()
    module.recompile()


def _value(node: Node) -> Any:
    return node.meta["val"]


def _is_empty(node: Node) -> bool:
    return any(statically_known_true(size == 0) for size in _value(node).shape)


def _start(node: Node) -> Fusion | None:
    input, weight, bias, stride, padding, dilation, transposed, _, groups = node.args
    tensors = [_value(operand) for operand in (input, weight, bias) if operand is not None]
    if transposed or tensors[1].dim() != 5 or why_not_these(tensors, None, autocast=False):
        return None
    symbolic = any(isinstance(number, Node) for number in (*stride, *padding, *dilation, groups))
    if symbolic or _memory_order(node) is None:
        return None
    if _is_empty(input) or _is_empty(weight):
        return None
    geometry = Geometry.of_call(None, stride, padding, dilation, groups)
    return Fusion(input, weight, bias, geometry, [node])


def _memory_order(node: Node) -> bool | None:
    """Whether its value is channels-last, or None if it lies in a way that ours cannot."""
    if _value(node).is_contiguous():
        return False
    return True if _value(node).is_contiguous(memory_format=torch.channels_last_3d) else None


def _before_cast(fusion: Fusion) -> Node:
    """The input. Autocast puts a cast after the padding, and `_build` puts it before."""
    node = fusion.input
    dtype = _value(fusion.last).dtype
    is_cast = node.target is aten._to_copy.default and node.kwargs == {"dtype": dtype}
    return node.args[0] if is_cast else node


def _take_padding(fusion: Fusion) -> None:
    while (node := _before_cast(fusion)).target in PADS:
        source, widths, *fill = node.args
        widths = [_fixed(_value(width) if isinstance(width, Node) else width) for width in widths]
        if None in widths or any(widths[6:]) or fill not in ([], [0]) or _is_empty(source):
            return
        if (geometry := fusion.geometry.after(sides_of(widths[:6]), PADS[node.target])) is None:
            return
        fusion.input, fusion.geometry = source, geometry


def _fixed(size: Any) -> int | None:
    """A symbolic size that is now small, as a cache's depth is, gets fixed by a guard."""
    if type(size) is int:
        return size
    now = example_value(size)
    return int(size) if now is not None and 0 <= now <= MAX_FIXED_SIZE else None


def _repeats_frame(node: Node, source: Node, frame: int) -> bool:
    """Whether `node` is only copies of the first frame of `source`, or with -1, of the last."""
    if node.target in (aten.repeat.default, aten.expand.default, aten.clone.default):
        return _repeats_frame(node.args[0], source, frame)
    if node.target is not aten.slice.Tensor or node.args[:2] != (source, DEPTH):
        return False
    return bool(statically_known_true(_value(node).shape[DEPTH] == 1) and node.args[2] == frame)


def _take_concatenation(fusion: Fusion) -> None:
    node = _before_cast(fusion)
    if node.target is not aten.cat.default or node.args[1:] not in ((DEPTH,), (DEPTH - 5,)):
        return
    parts = node.args[0]
    if any(_value(part).dim() != 5 or _value(part).dtype != _value(node).dtype for part in parts):
        return
    # The input is the last part that is not a copy of an edge. What precedes it is the history.
    index = len(parts) - 1
    while index > 0 and any(_repeats_frame(parts[index], part, -1) for part in parts[:index]):
        index -= 1
    before, main, after = parts[:index], parts[index], parts[index + 1 :]
    if _is_empty(main):
        return
    counts = [[_fixed(_value(part).shape[DEPTH]) for part in side] for side in (before, after)]
    if None in counts[0] + counts[1] or not all(_repeats_frame(part, main, -1) for part in after):
        return
    lo, hi = (sum(filter(None, side)) for side in counts)
    if all(_repeats_frame(part, main, 0) for part in before) and (
        geometry := fusion.geometry.after(in_depth(lo, hi), "replicate")
    ):
        fusion.input, fusion.geometry = main, geometry
    elif (geometry := fusion.geometry.after(in_depth(0, hi), "replicate")) and (
        geometry := geometry.after_history(lo)
    ):
        fusion.input, fusion.geometry, fusion.history = main, geometry, tuple(before)


def _are_alike(a: Any, b: Any) -> bool:
    """Whether neither would be broadcast or promoted to match the other."""
    if (a.dim(), a.dtype, a.device) != (b.dim(), b.dtype, b.device):
        return False
    return bool(statically_known_true(sym_eq(a.shape, b.shape)))


def _can_end_at(fusion: Fusion, node: Node) -> bool:
    return _are_alike(_value(fusion.last), _value(node)) and _memory_order(node) is not None


def _take_norm(fusion: Fusion, node: Node) -> None:
    if _value(fusion.last).dtype == torch.float16:
        return  # The scaled weights could leave its range.
    if node.target is BATCH_NORM and node.args[0] is fusion.last and len(node.users) == 1:
        (result,) = node.users
        is_first = result.target is operator.getitem and result.args[1] == 0
        if is_first and _can_end_at(fusion, result):
            fusion.norm = node
            fusion.steps += node, result


def _take_residual(fusion: Fusion, node: Node) -> None:
    if node.target is not aten.add.Tensor or node.kwargs.get("alpha", 1) != 1:
        return
    others = [term for term in node.args if term is not fusion.last]
    if len(others) != 1 or not isinstance(others[0], Node) or not _can_end_at(fusion, node):
        return
    term, result = _value(others[0]), _value(node)
    if isinstance(term, torch.Tensor) and _are_alike(term, result):
        fusion.residual = others[0]
        fusion.steps.append(node)


def _take_activation(fusion: Fusion, node: Node) -> None:
    slope = node.args[1] if len(node.args) > 1 else 0.01
    activation = {
        aten.relu.default: "relu",
        aten.silu.default: "silu",
        aten.gelu.default: "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu",
        aten.leaky_relu.default: None if isinstance(slope, Node) else ("leaky_relu", slope),
    }.get(node.target)
    if activation is not None and _can_end_at(fusion, node):
        fusion.activation = activation
        fusion.steps.append(node)


def _build(graph: Any, fusion: Fusion) -> Node:
    result = _value(fusion.last)

    def call(target: Any, *arguments: Any, **keywords: Any) -> Node:
        return graph.call_function(target, arguments, keywords)

    def cast(node: Node, dtype: Any = result.dtype) -> Node:
        return call(aten.to.dtype, node, dtype)

    history = None
    if fusion.history:
        first, *more = fusion.history
        history = cast(call(aten.cat.default, list(fusion.history), DEPTH) if more else first)
    weight, bias = fusion.weight, fusion.bias
    if fusion.norm is not None:
        # This is part of the graph, so that it follows any change to the parameters.
        _, gamma, beta, mean, variance, _, epsilon = fusion.norm.args
        widened = call(aten.add.Tensor, cast(variance, torch.float32), epsilon)
        scale = call(aten.rsqrt.default, widened)
        scale = scale if gamma is None else call(aten.mul.Tensor, scale, gamma)
        per_filter = call(aten.view.default, scale, [-1, 1, 1, 1, 1])
        weight = cast(call(aten.mul.Tensor, weight, per_filter))
        shift = call(aten.neg.default, cast(mean, torch.float32))
        shift = shift if bias is None else call(aten.add.Tensor, shift, bias)
        bias = call(aten.mul.Tensor, shift, scale)
        bias = bias if beta is None else call(aten.add.Tensor, bias, beta)
    stride, padding, dilation, groups, modes = fusion.geometry
    keywords = Keywords(stride, 0, dilation, groups, modes, activation=fusion.activation)
    options = keywords._replace(fast_math=allows_tf32(result.device.type)).parse()
    given = Operands(cast(fusion.input), weight, bias, history, fusion.residual)
    arguments = operator_arguments(given, options, padding, bool(_memory_order(fusion.last)))
    return call(torch.ops.voxconv.conv3d.default, *arguments)
