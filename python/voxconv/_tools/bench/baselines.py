"""The same whole job in PyTorch: normalise, join, upsample, pad, convolve, add and activate."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from voxconv._ops import Conv, Keywords
from voxconv._ops.normed import Normed
from voxconv._ops.options import Activation
from voxconv._ops.shapes import resolve_padding
from voxconv._tools.bench.job import Job, map_arrays
from voxconv._tools.layers import Maker

Run = Callable[[], Any]
MAX_UNFOLDED_BYTES = 2 << 30


def normal_tensors(job: Job, device: str) -> Maker:
    generator = torch.Generator(device).manual_seed(0)

    def make(shape: tuple[int, ...]) -> Any:
        last = job.channels_last and len(shape) == 5
        memory_shape = (shape[0], *shape[2:], shape[1]) if last else shape
        dtype = getattr(torch, job.dtype)
        values = torch.randn(memory_shape, generator=generator, dtype=dtype, device=device)
        return values.movedim(-1, 1) if last else values

    return make


@contextlib.contextmanager
def at_its_best(fast_math: bool, threads: int) -> Iterator[None]:
    """No gradients, cuDNN's tuning, our number of threads, and TF32 only where we may use it."""
    settings = [
        (torch.backends.cudnn, "benchmark", True),
        (torch.backends.cudnn.conv, "fp32_precision", "tf32" if fast_math else "ieee"),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32" if fast_math else "ieee"),
    ]
    with contextlib.ExitStack() as stack, torch.inference_mode():
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        yield


def in_pytorch(job: Job, arguments: dict[str, Any], channels_last: bool) -> Run:
    """The operands are brought to that memory order beforehand."""
    order = torch.channels_last_3d if channels_last else torch.contiguous_format
    arguments = map_arrays(
        arguments, lambda x: x.contiguous(memory_format=order) if x.dim() == 5 else x
    )
    op, input = job.op, arguments["input"]
    finish = _finisher(arguments["activation"], arguments["residual"])
    if not isinstance(op, Conv):
        return lambda: finish(_normalised(input))

    def joined() -> Any:
        parts = [
            _finisher(part.activation)(_normalised(part)) if isinstance(part, Normed) else part
            for part in (input if isinstance(input, tuple) else [input])
        ]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    weight, bias, groups = arguments["weight"], arguments["bias"], op.groups
    options = Keywords.among(arguments).parse()
    stride, dilation, factors = options.stride, options.dilation, options.upsample
    if options.transposed:
        # PyTorch cuts as much off both ends, so what differs is cut here.
        sides = resolve_padding(options, ())
        cut = [min(pair) for pair in sides]
        starts = (lo - least for (lo, _), least in zip(sides, cut, strict=True))
        kept = [slice(start, start + n) for start, n in zip(starts, op.extents[1:], strict=True)]
        geometry = stride, cut, options.output_padding, groups, dilation
        return lambda: finish(F.conv_transpose3d(joined(), weight, bias, *geometry)[..., *kept])

    def upsampled() -> Any:
        return F.interpolate(joined(), scale_factor=factors) if max(factors) > 1 else joined()

    # Even zero padding is left to the convolution, where it costs nothing.
    inside = [a.lo if a.lo == a.hi and a.padding_mode == "zeros" else 0 for a in op.axes]
    pad = _padder(op, arguments["history"], inside)
    return lambda: finish(
        F.conv3d(pad(upsampled()), weight, bias, stride, inside, dilation, groups)
    )


def _normalised(normed: Normed) -> Any:
    """By PyTorch's own operator where it has one, and in place where that is safe."""
    x, kind, eps = normed.input, normed.kind, normed.eps
    affine = normed.scale, normed.shift
    fused = (None, None) if any(a is not None and a.dim() > 1 for a in affine) else affine
    if normed.per_frame and kind in ("group", "instance"):
        frames = x.transpose(1, 2).flatten(0, 1)
        y = F.group_norm(frames, normed.groups or x.shape[1], *fused, eps)
        y = y.unflatten(0, (len(x), -1)).transpose(1, 2)
    elif kind == "group":
        y = F.group_norm(x, normed.groups, *fused, eps)
    elif kind == "instance":
        y = F.instance_norm(x, None, None, *fused, eps=eps)
    elif kind == "layer":
        y = F.layer_norm(x.movedim(1, -1), x.shape[1:2], *fused, eps).movedim(-1, 1)
    else:
        length, fused = torch.linalg.vector_norm(x, dim=1, keepdim=True), (None, None)
        y = x / (length.clamp_min(eps) if kind == "l2" else (length**2 / x.shape[1] + eps).sqrt())
    for term, own, apply in zip(affine, fused, (torch.Tensor.mul_, torch.Tensor.add_), strict=True):
        if term is not own:
            apply(
                y,
                term[:, None, None, None] if term.dim() == 1 else F.interpolate(term, y.shape[2:]),
            )
    return y


def as_im2col(job: Job, arguments: dict[str, Any]) -> Run | None:
    """Unfolds the input into a matrix, for one GEMM.

    None if that matrix would be too large, or the job is more than a plain convolution.
    """
    op, layer = job.op, job.layer
    if not isinstance(op, Conv) or op.is_expanded or layer.transposed or layer.norm or layer.joined:
        return None
    columns = op.taps * op.group_in_channels
    if op.positions * op.groups * columns * op.input.itemsize > MAX_UNFOLDED_BYTES:
        return None
    pad = _padder(op, arguments["history"], [0, 0, 0])
    finish, bias = _finisher(job.activation, arguments["residual"]), arguments["bias"]
    # Columns in the order in which the weight lies, as (channel, taps) or (taps, channel).
    inner = (6, 7, 8, 2) if job.channels_last else (2, 6, 7, 8)
    weight = arguments["weight"].movedim(1, -1) if job.channels_last else arguments["weight"]
    filters = weight.reshape(op.groups, -1, columns)

    def run() -> Any:
        x = pad(arguments["input"]).unflatten(1, (op.groups, -1))
        for dim, axis in enumerate(op.axes, start=3):
            x = x.unfold(dim, axis.reach(1), axis.stride)[..., :: axis.dilation]
        if job.channels_last:
            y = x.permute(1, 0, 3, 4, 5, *inner).reshape(op.groups, -1, columns) @ filters.mT
            y = y.transpose(0, 1).reshape(*op.extents, -1).movedim(-1, 1)
        else:
            unfolded = x.permute(0, 1, *inner, 3, 4, 5).reshape(len(x), op.groups, columns, -1)
            y = (filters @ unfolded).view(op.destination.shape)
        return finish(y if bias is None else y.add_(bias[:, None, None, None]))

    return run


def _padder(op: Conv, history: Any, inside: list[int]) -> Callable[[Any], Any]:
    frames = history[:, :, -op.history_frames :] if op.history else None
    pads = []
    for mode in sorted({axis.padding_mode for axis in op.axes}):
        widths = [
            side - own if axis.padding_mode == mode else 0
            for axis, own in zip(op.axes[::-1], inside[::-1], strict=True)
            for side in (axis.lo, axis.hi)
        ]
        if any(widths):
            pads.append((widths, "constant" if mode == "zeros" else mode))

    def pad(x: Any) -> Any:
        if frames is not None:
            x = torch.cat([frames, x], dim=2)
        for widths, mode in pads:
            x = F.pad(x, widths, mode)
        return x

    return pad


def _finisher(activation: Activation, residual: Any = None) -> Callable[[Any], Any]:
    epilogue = Keywords(activation=activation).parse().epilogue
    activate = {
        "none": None,
        "relu": F.relu_,
        "leaky_relu": functools.partial(F.leaky_relu_, negative_slope=epilogue.slope),
        "silu": functools.partial(F.silu, inplace=True),
        "gelu": F.gelu,
        "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    }[epilogue.activation]

    def finish(y: Any) -> Any:
        y = y if residual is None else y.add_(residual)
        return y if activate is None else activate(y)

    return finish
