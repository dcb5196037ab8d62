"""Convolutions, norms, pools and softmax."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxconv._arrays import framework_of
from voxconv._arrays.tensor import CONTIGUOUS
from voxconv.torch._fusion.graph import Step
from voxconv.torch._fusion.recognise.table import aten, integers, recognises
from voxconv.torch._geometry import Geometry


class Convolution(NamedTuple):
    geometry: Geometry
    rank: int  # 2 or 3.
    output_padding: tuple[int, ...] | None  # Only a transposed one has it.


class Norm(NamedTuple):
    kind: str
    eps: float
    groups: int | None = None
    channels_last: bool = False  # Whether its channels are the last axis, and not the second.


def _convolution(
    function: Any, rank: int, tensors: tuple[Any, ...], groups: Any, **options: Any
) -> Step | None:
    input, weight, _ = tensors
    named = options["padding"] if isinstance(options["padding"], str) else None
    numbers = {n: integers(v, rank) for n, v in options.items() if not isinstance(v, str)}
    if None in numbers.values() or weight.dim() != rank + 2 or input.dim() not in (4, rank + 2):
        return None
    # A 2-D convolution is one over a single frame.
    idle = {"stride": 1, "dilation": 1}
    three: Any = {n: (idle.get(n, 0),) * (3 - rank) + (v or ()) for n, v in numbers.items()}
    taps = (1,) * (3 - rank) + tuple(map(int, weight.shape[2:]))
    padding = named or three["padding"]
    geometry = Geometry.of_call(taps, three["stride"], padding, three["dilation"], int(groups))
    setting = Convolution(geometry, rank, three.get("output_padding"))
    replay = functools.partial(function, groups=groups, **options)
    return Step("conv", tensors, setting, replay, format_of=(0, 1) * (input.dim() == rank + 2))


def _ordinary(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Step | None:
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    function = torch.conv3d if rank == 3 else torch.conv2d
    return _convolution(function, rank, (input, weight, bias), groups, **options)


recognises(torch.conv3d, aten.conv3d.default, aten.conv3d.padding)(functools.partial(_ordinary, 3))
recognises(torch.conv2d, aten.conv2d.default, aten.conv2d.padding)(functools.partial(_ordinary, 2))


@recognises(torch.conv_transpose3d, aten.conv_transpose3d.input)
def _transposed(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Step | None:
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    options["output_padding"] = output_padding
    return _convolution(torch.conv_transpose3d, 3, (input, weight, bias), groups, **options)


@recognises(torch.convolution, aten.convolution.default, aten._convolution.default)
def _general(input: Any, weight: Any, bias: Any, *options: Any) -> Step | None:
    stride, padding, dilation, transposed, output_padding, groups = options[:6]
    if transposed:
        return _transposed(input, weight, bias, stride, padding, output_padding, groups, dilation)
    rank = weight.dim() - 2
    if rank not in (2, 3):
        return None
    return _ordinary(rank, input, weight, bias, stride, padding, dilation, groups)


@recognises(F.group_norm, torch.group_norm, aten.group_norm.default)
def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *_: Any
) -> Step:
    def replay(x: Any, scale: Any, shift: Any) -> Any:
        return F.group_norm(x, num_groups, scale, shift, eps)

    setting = Norm("group", eps, num_groups)
    return Step("norm", (input, weight, bias), setting, replay, format_of=(0,) * input.is_cpu)


@recognises(F.instance_norm)
def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step | None:
    def replay(x: Any, scale: Any, shift: Any) -> Any:
        return F.instance_norm(x, None, None, scale, shift, eps=eps)

    if running_mean is not None or running_var is not None or not use_input_stats:
        return None
    return Step("norm", (input, weight, bias), Norm("instance", eps), replay, format_of=())


@recognises(torch.instance_norm, aten.instance_norm.default)
def _aten_instance_norm(input: Any, weight: Any, bias: Any, *rest: Any) -> Step | None:
    return _instance_norm(input, rest[0], rest[1], weight, bias, *rest[2:5])


@recognises(F.layer_norm, torch.layer_norm, aten.layer_norm.default)
def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Step | None:
    def replay(x: Any, scale: Any, shift: Any) -> Any:
        return F.layer_norm(x, normalized_shape, scale, shift, eps)

    if input.dim() != 5 or len(normalized_shape) != 1:
        return None
    return Step("norm", (input, weight, bias), Norm("layer", eps, None, True), replay, format_of=())


@recognises(F.rms_norm, torch.rms_norm, aten.rms_norm.default)
def _rms_norm(
    input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Step | None:
    def replay(x: Any, scale: Any, _: None) -> Any:
        return F.rms_norm(x, normalized_shape, scale, eps)

    # Its default follows the dtype, in a way that differs between releases for 16-bit ones.
    if eps is None and input.dtype == torch.float32:
        eps = torch.finfo(torch.float32).eps
    if input.dim() != 5 or len(normalized_shape) != 1 or eps is None:
        return None
    return Step("norm", (input, weight, None), Norm("rms", eps, None, True), replay)


@recognises(F.normalize)
def _normalize(
    input: Any, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: Any = None
) -> Step | None:
    def replay(x: Any, *_: None) -> Any:
        return F.normalize(x, dim=dim, eps=eps)

    is_last = input.dim() == 5 and dim in (-1, 4)
    if p != 2 or not (dim == 1 or is_last) or out is not None:
        return None
    return Step("norm", (input, None, None), Norm("l2", eps, None, is_last), replay)


@recognises(F.batch_norm)
def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step | None:
    if training or running_mean is None or running_var is None:
        return None
    tensors = input, running_mean, running_var, weight, bias
    return Step(
        "batch_norm", tensors, eps, functools.partial(F.batch_norm, eps=eps), format_of=(0,)
    )


@recognises(torch.batch_norm, aten.batch_norm.default)
def _aten_batch_norm(input: Any, weight: Any, bias: Any, *rest: Any) -> Step | None:
    return _batch_norm(input, rest[0], rest[1], weight, bias, *rest[2:5])


def _pool(function: Any, input: Any, *arguments: Any, **keywords: Any) -> Step | None:
    """PyTorch does it, but on our channels-last value, which suits it better too."""
    if input.dim() != 5 or keywords.get("return_indices"):
        return None
    return Step(
        "max_pool3d", (input,), None, lambda x: function(x, *arguments, **keywords), format_of=(0,)
    )


for _function in (F.max_pool3d, aten.max_pool3d.default):
    recognises(_function)(functools.partial(_pool, _function))


@recognises(torch.softmax, torch.Tensor.softmax, aten.softmax.int)
def _softmax(input: Any, dim: int, dtype: Any = None) -> Step | None:
    """PyTorch does it, but into our memory: faulting in a new result takes as long again."""

    def replay(x: Any) -> Any:
        if type(x) is not torch.Tensor:  # A compiler is tracing it.
            return x.softmax(dim)
        result = framework_of("input", x).empty(x.shape, "float32", CONTIGUOUS)
        return torch.softmax(x, dim, out=result)

    is_usual = input.is_cpu and input.dim() == 5 and input.dtype == torch.float32
    is_usual = is_usual and type(dim) is int and dtype is None
    return Step("softmax", (input,), None, replay) if is_usual else None


@recognises(F.softmax)
def _functional_softmax(
    input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Step | None:
    return _softmax(input, dim, dtype)
