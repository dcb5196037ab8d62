"""Computes a node: as one call of ours if a rule matches, and otherwise by its own step."""

import functools
import time
from typing import Any

import torch

from voxconv._ops import Keywords, Operands
from voxconv._ops.normed import with_parts
from voxconv._ops.operands import Part
from voxconv.torch._fusion.graph import FRAMES, REARRANGEMENTS, Node, storage_of
from voxconv.torch._fusion.rules import (
    ConvBlock,
    NormBlock,
    Shuffle,
    Term,
    match_conv,
    match_norm,
    match_shuffle,
    match_trilinear,
)
from voxconv.torch._launch import PYTORCH, Block, Outcome

MIN_COPIED = 1 << 16  # Elements. PyTorch changes the memory order of fewer sooner than we start.
IN_WORDS = {"frames": "cat", "join": "cat", "upsample": "interpolate", "length": "norm"}


def evaluate(node: Node, for_us: bool = True) -> Any:
    """A value that our own kernels will read is made channels-last, whatever the node's layout.

    One that is only a view of another is not kept, since a write to either would reach both.
    """
    if node.value is not None:
        return node.value
    channels_last = for_us or node.strides[1:2] in ((), (1,))
    is_eager = node.owner.is_eager  # A compiler does the rest well, and has no operator for it.
    if node.kind not in REARRANGEMENTS and (norm := match_norm(node, node.dtype)):
        value = _normalise(node, norm, channels_last)
    elif block := match_conv(node):
        value = _convolve(node, block, channels_last)
    elif is_eager and (shuffle := match_shuffle(node)):
        value = _convolve_in_phases(node, shuffle, channels_last)
    elif is_eager and (operands := match_trilinear(node)):
        value = _interpolate(node, *operands, channels_last)
    else:
        values = [each and evaluate(each, for_us) for each in node.inputs]
        start = time.perf_counter()
        value = node.replay(*values)
        if storage_of(value) == storage_of(values[0]):
            return value
        note = f"{IN_WORDS.get(node.kind, node.kind)}: no block takes it in"
        node.owner.count(Outcome(PYTORCH, note), start)
    node.resolve(value)
    return value


def evaluate_alone(node: Node, as_declared: bool) -> Any:
    """Gives it memory of its own, and if asked, the strides that PyTorch's result would have."""
    value = evaluate(node, for_us=not as_declared)
    strides = node.strides if as_declared else value.stride()
    sides = zip(node.shape, strides, value.stride(), strict=True)
    if node.value is None or any(size > 1 and ours != theirs for size, ours, theirs in sides):
        target = value.new_empty_strided(node.shape, strides) if as_declared else None
        node.resolve(_copy(node, value, torch.empty_like(value) if target is None else target))
    return node.value


def evaluate_sources(conv: Node) -> None:
    """Or a whole network would be pending, and would keep each of its values until the end."""
    block = match_conv(conv)
    assert block is not None
    for part in (*block.parts, *block.history):
        if isinstance(part, NormBlock):
            for term in part.terms:
                if term is part.source or not _is_coarse(match_conv(term.node)):
                    evaluate(term.node)
        else:
            evaluate(part)


def _in_pytorch(node: Node | None) -> Any:
    if node is None or node.value is not None:
        return node and node.value
    return node.replay(*map(_in_pytorch, node.inputs))


def _volume(value: Any) -> Any:
    return value.unsqueeze(FRAMES) if value.dim() == 4 else value


def _copy(node: Node, source: Any, target: Any) -> Any:
    if not node.owner.is_eager or source.dim() not in (4, 5) or source.numel() < MIN_COPIED:
        return target.copy_(source)
    given = Operands(_volume(source), out=_volume(target))
    node.owner.launch(Block("copy", Keywords(convolves=False), given, lambda: target.copy_(source)))
    return target


def _interpolate(node: Node, source: Node, skip: Node | None, channels_last: bool) -> Any:
    keywords = Keywords(result_channels_last=channels_last, convolves=False, trilinear=True)
    given = Operands(evaluate(source), residual=skip and evaluate(skip))
    original, fused = functools.partial(_in_pytorch, node), ("residual",) * bool(skip)
    return node.owner.launch(Block("trilinear", keywords, given, original, fused))


def _convolve(node: Node, block: ConvBlock, channels_last: bool) -> Any:
    result = block.conv.owner.launch(_as_call(node, block, channels_last))
    return result.squeeze(FRAMES) if result.dim() > len(node.shape) else result


def _convolve_in_phases(node: Node, shuffle: Shuffle, channels_last: bool) -> Any:
    whole = _as_call(node, shuffle.block, channels_last)
    _, weight, bias, _, residual, *_ = whole.given
    assert weight is not None
    order = torch.channels_last_3d if channels_last else torch.contiguous_format
    result = torch.empty(node.shape, dtype=node.dtype, device=weight.device, memory_format=order)
    theirs = functools.cache(whole.original)

    def original(where: tuple[slice, ...]) -> Any:
        return result[where].copy_(theirs()[where])

    for filters, where in shuffle.phases():
        given = whole.given._replace(
            weight=weight[filters],
            bias=None if bias is None else bias[filters],
            residual=None if residual is None else residual[:, filters],
            out=result[where],
        )
        fused, own = (*whole.fused, "depth to space"), functools.partial(original, where)
        shuffle.block.conv.owner.launch(whole._replace(given=given, original=own, fused=fused))
    return result


def _as_call(node: Node, block: ConvBlock, channels_last: bool) -> Block:
    conv, (stride, padding, dilation, groups, modes) = block.conv, block.geometry
    own_geometry, rank, output_padding = conv.setting

    def operand(node: Node) -> Any:
        value = evaluate(node)
        value = value if value.dtype == conv.dtype else value.to(conv.dtype)
        return value if rank == 3 else _volume(value)

    _, filters, offsets = conv.inputs
    weight, bias = operand(filters), offsets and evaluate(offsets)
    if block.batch_norm:
        weight, bias = _with_batch_norm(weight, bias, block.batch_norm)
    frames = list(map(operand, block.history))
    history = torch.cat(frames, FRAMES) if len(frames) > 1 else next(iter(frames), None)
    parts, norms = [], []
    for part in block.parts:
        parts.append(_part(part) if isinstance(part, NormBlock) else Part(operand(part)))
        norms.append(_norm_keywords(part, part.activation) if isinstance(part, NormBlock) else None)
    given = Operands(None, weight, bias, history, block.residual and operand(block.residual))
    keywords = Keywords(
        stride, padding, dilation, groups, modes, activation=block.activation,
        result_channels_last=channels_last, upsample=block.upsample, norms=tuple(norms),
        transposed=output_padding is not None, output_padding=output_padding or 0,
    )  # fmt: skip
    own_padding = own_geometry.after_history(sum(each.shape[FRAMES] for each in frames))
    taken_in = {
        "norm": any(norms),
        "join": len(parts) > 1,
        "upsampling": max(block.upsample) > 1,
        "cache": frames,
        "padding": block.geometry != (own_padding if frames else own_geometry),
        "batch norm": block.batch_norm,
        "residual": block.residual,
        "activation": block.activation,
    }
    fused = tuple(name for name, present in taken_in.items() if present)
    name = "conv3d" if output_padding is None else "conv_transpose3d"
    original = functools.partial(_in_pytorch, node)
    return Block(name, keywords, with_parts(given, parts), original, fused)


def _with_batch_norm(weight: Any, bias: Any, norm: Node) -> tuple[Any, Any]:
    """It is folded on every call, so that it follows any change to the parameters."""
    mean, variance, gamma, beta = (each and evaluate(each).float() for each in norm.inputs[1:])
    scale = torch.rsqrt(variance + norm.setting) * (1 if gamma is None else gamma)
    shift = ((0 if bias is None else bias) - mean) * scale + (0 if beta is None else beta)
    return (weight * scale.view(-1, 1, 1, 1, 1)).to(weight.dtype), shift


def _normalise(node: Node, block: NormBlock, channels_last: bool) -> Any:
    keywords = Keywords(
        activation=block.activation,
        result_channels_last=channels_last or block.norm.channels_last,
        norms=(_norm_keywords(block, None),),
        convolves=False,
    )
    given = Operands(None, residual=block.residual and _term(block.residual))
    fused = ("residual",) * bool(block.residual) + ("activation",) * bool(block.activation)
    theirs: list[Any] = []

    def original() -> Any:
        theirs.append(_in_pytorch(node))
        return theirs[-1]

    call = Block("norm", keywords, with_parts(given, [_part(block)]), original, fused)
    result = node.owner.launch(call)
    if theirs:
        return result
    result = result.squeeze(FRAMES) if len(block.source.node.shape) == 4 else result
    result = result.movedim(1, -1) if block.norm.channels_last else result
    return functools.reduce(lambda value, move: move.replay(value), block.moves, result)


def _norm_keywords(block: NormBlock, activation: Any) -> tuple[Any, ...]:
    return block.norm.kind, block.norm.groups, False, block.norm.eps, activation


def _term(term: Term, value: Any = None) -> Any:
    """With the axes (N, C, D, H, W), or only C."""
    value = evaluate(term.node) if value is None else value
    if term.order is None:
        return value
    if (missing := len(term.order) - value.dim()) > 0:
        value = value[(None,) * missing]
    return _volume(value if list(term.order) == sorted(term.order) else value.permute(term.order))


def _is_coarse(block: ConvBlock | None) -> bool:
    return block is not None and max(block.upsample) > 1 and block.is_pointwise


def _coefficient(term: Term, dtype: Any) -> Any:
    """A norm repeats it as need be, so a function of something upsampled is left small."""
    value, block = None, match_conv(term.node)
    if block and _is_coarse(block):
        call = _as_call(term.node, block._replace(upsample=(1, 1, 1)), channels_last=True)
        value = block.conv.owner.launch(call._replace(fused=("upsampling", *call.fused)))
        value = value.squeeze(FRAMES) if value.dim() > len(term.node.shape) else value
    value = _term(term, value)
    return value if value.dtype in (dtype, torch.float32) else value.float()


def _part(block: NormBlock) -> Part[Any]:
    x = _term(block.source)
    if len(block.scales) == 1 and block.gain == 1:
        scale = _coefficient(block.scales[0], x.dtype)
    else:
        scale = None if block.gain == 1 else x.new_full((1,) * 5, block.gain, dtype=torch.float32)
        for term in block.scales:
            factor = _term(term).float()
            factor = factor.view(1, -1, 1, 1, 1) if term.order is None else factor
            scale = factor if scale is None else scale * factor
    return Part(x, scale, block.shift and _coefficient(block.shift, x.dtype))
