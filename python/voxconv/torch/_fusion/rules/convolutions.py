"""A convolution, with what it can take in before and after it."""

import math
import operator
from typing import Any, NamedTuple

import torch

from voxconv.torch._fusion.graph import FRAMES, Node
from voxconv.torch._fusion.rules.frames import repeats_frame, without_first_copies
from voxconv.torch._fusion.rules.norms import NormBlock, match_norm
from voxconv.torch._geometry import Geometry, example_value, fixed, in_depth

NOT_UPSAMPLED = (1, 1, 1)
FEW_WEIGHTS = 1 << 16


class ConvBlock(NamedTuple):
    """Its parts and history may still need a cast to the convolution's dtype."""

    conv: Node
    geometry: Geometry
    parts: tuple[Node | NormBlock, ...] = ()
    upsample: tuple[int, ...] = NOT_UPSAMPLED
    history: tuple[Node, ...] = ()
    batch_norm: Node | None = None
    residual: Node | None = None
    activation: Any = None

    @property
    def is_normed(self) -> bool:
        return any(isinstance(part, NormBlock) for part in self.parts)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output is a function of the input at its own position, and of no more."""
        stride, padding, *_ = self.geometry
        fits = set(self.conv.inputs[1].shape[2:]) == set(stride) == {1} and not any(
            map(any, padding)
        )
        return fits and not self.residual and self.conv.setting.output_padding is None


def match_conv(node: Node) -> ConvBlock | None:
    """The convolution that ends at this node."""
    if node.is_pending("conv"):
        return _with_input(node)
    if not node.is_pending("batch_norm", "add", "activation"):
        return None
    pairs = (node.inputs, node.inputs[::-1]) if node.kind == "add" else [(node.inputs[0], None)]
    for first, other in pairs:
        if not first or first.value is not None or not first.has_one_reader:
            continue
        if not first.is_like(node) or (block := match_conv(first)) is None or block.activation:
            continue
        if node.kind == "activation":
            return block._replace(activation=node.setting)
        if node.kind == "add" and other and other.is_like(node) and not block.residual:
            return block._replace(residual=other)
        setting = block.conv.setting
        is_bare = first is block.conv and setting.output_padding is None
        if node.kind == "batch_norm" and is_bare and len(node.shape) == setting.rank + 2:
            return block._replace(batch_norm=node) if _gains_by_folding(first) else None
    return None


def _gains_by_folding(conv: Node) -> bool:
    """A batch norm scales the weights on every call. In float16, they could leave its range."""
    weights, outputs = (math.prod(map(example_value, n.shape)) for n in (conv.inputs[1], conv))
    return conv.dtype != torch.float16 and bool(weights <= max(outputs, FEW_WEIGHTS))


def match_trilinear(node: Node) -> tuple[Node, Node | None] | None:
    """The input of the doubling that ends at this node, and what is added to it."""
    if node.is_pending("trilinear"):
        return node.inputs[0], None
    for first, other in (node.inputs, node.inputs[::-1]) if node.is_pending("add") else ():
        is_own = first and first.is_pending("trilinear") and first.has_one_reader
        if is_own and other and first.is_like(node) and other.is_like(node):
            return first.inputs[0], other
    return None


def _with_input(conv: Node) -> ConvBlock:
    x, (geometry, rank, output_padding) = conv.inputs[0], conv.setting
    block = ConvBlock(conv, geometry)
    if len(x.shape) != rank + 2:  # One sample, whose axes the other steps count otherwise.
        return block._replace(parts=(x,))
    x = _before_copies(x, conv.dtype)
    while output_padding is None and (found := _with_step(block, x)):
        block, x = found[0], _before_copies(found[1], conv.dtype)
    parts = x.inputs if x.is_pending("join") else [x]
    return block._replace(parts=tuple(_as_part(part, conv.dtype) for part in parts))


def _before_copies(node: Node, dtype: Any) -> Node:
    """A cast to the convolution's dtype, or to float32, can as well be made as it reads."""
    while node.is_pending("copy", "cast") and node.dtype in (dtype, torch.float32):
        node = node.inputs[0]
    return node


def _as_part(node: Node, dtype: Any) -> Node | NormBlock:
    block = match_norm(node, dtype)
    return block if block and block.is_plain_input else node


def _with_step(block: ConvBlock, x: Node) -> tuple[ConvBlock, Node] | None:
    """The block with the step that makes its input, and that step's own input."""
    if x.is_pending("upsample"):
        factors = tuple(map(operator.mul, block.upsample, x.setting))
        return block._replace(upsample=factors), x.inputs[0]
    if block.history or block.upsample[0] > 1:
        return None
    if x.is_pending("pad") and block.upsample == NOT_UPSAMPLED:
        geometry = block.geometry.after(*x.setting)
        return (block._replace(geometry=geometry), x.inputs[0]) if geometry else None
    if x.is_pending("frames"):
        return _with_doubled_frames(block, x) or _with_frames(block, x)
    return None


def _with_doubled_frames(block: ConvBlock, x: Node) -> tuple[ConvBlock, Node] | None:
    """Where the first frame is not doubled, the padding supplies the copy that doubling makes."""
    if (found := without_first_copies(x)) is None:
        return None
    (whole, times), geometry = found, block.geometry
    (lo, hi), *plane = geometry.padding
    if geometry.modes[0] != "replicate" or lo < times - 1:
        return None
    geometry = geometry._replace(padding=((lo - times + 1, hi), *plane))
    return block._replace(geometry=geometry, upsample=(times, *block.upsample[1:])), whole


def _with_frames(block: ConvBlock, x: Node) -> tuple[ConvBlock, Node] | None:
    """The input is the last part that is not a copy of an edge. What precedes it is the history."""
    parts = x.inputs
    index = len(parts) - 1
    while index > 0 and any(repeats_frame(parts[index], part, -1) for part in parts[:index]):
        index -= 1
    before, main, after = parts[:index], parts[index], parts[index + 1 :]
    lo, hi = (fixed(sum(part.shape[FRAMES] for part in side)) for side in (before, after))
    if lo is None or hi is None or not all(repeats_frame(part, main, -1) for part in after):
        return None
    if all(repeats_frame(part, main, 0) for part in before) and (
        geometry := block.geometry.after(in_depth(lo, hi), "replicate")
    ):
        return block._replace(geometry=geometry), main
    geometry = block.geometry.after(in_depth(0, hi), "replicate")
    geometry = geometry and geometry.after_history(lo)
    if geometry and block.upsample == NOT_UPSAMPLED:
        return block._replace(geometry=geometry, history=before), main
    return None
