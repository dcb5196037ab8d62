"""Activations, casts, and the arithmetic in which models spell their own norms."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxconv.torch._fusion.graph import Step, cast_to
from voxconv.torch._fusion.recognise.table import (
    are_numbers,
    aten,
    integers,
    recognises,
    value_of,
)

SCALAR_TYPES = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}  # TorchScript's numbers.


def _activation(input: Any, activation: Any, replay: Any, in_place: Any = False) -> Step:
    return Step("activation", (input,), activation, replay, bool(in_place))


def _in_place(recogniser: Callable[..., Any], *functions: Any) -> None:
    recognises(*functions)(functools.partial(recogniser, inplace=True))


@recognises(F.relu, torch.relu, Tensor.relu, aten.relu.default)
def _relu(input: Any, inplace: Any = False) -> Step:
    return _activation(input, "relu", F.relu, inplace)


@recognises(F.leaky_relu, aten.leaky_relu.default)
def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Step | None:
    if not are_numbers(negative_slope):
        return None
    activation = "leaky_relu", negative_slope
    return _activation(input, activation, lambda x: F.leaky_relu(x, negative_slope), inplace)


@recognises(torch.prelu, aten.prelu.default)
def _prelu(input: Any, weight: Any) -> Any:
    return _leaky_relu(input, value_of(weight))


@recognises(F.silu, aten.silu.default)
def _silu(input: Any, inplace: Any = False) -> Step:
    return _activation(input, "silu", F.silu, inplace)


@recognises(F.gelu, aten.gelu.default)
def _gelu(input: Any, *, approximate: Any = "none") -> Step | None:
    name = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return _activation(input, name, lambda x: F.gelu(x, approximate=approximate)) if name else None


_in_place(_relu, torch.relu_, Tensor.relu_, aten.relu_.default)
_in_place(_leaky_relu, F.leaky_relu_, aten.leaky_relu_.default)
_in_place(_silu, aten.silu_.default)


@recognises(F.dropout, F.dropout3d, aten.dropout.default, aten.feature_dropout.default)
@recognises(aten.dropout_.default, aten.feature_dropout_.default)
def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    return input if not training and 0 <= p <= 1 and input.dim() in (4, 5) else None


def _binary(
    kind: str, input: Any, other: Any, alpha: Any = 1, *, inplace: bool = False
) -> Step | None:
    """With a number, that is the setting."""
    function = getattr(torch, kind)
    if not isinstance(input, Tensor) and kind != "div":
        input, other = other, input
    # A trace keeps its numbers as tensors.
    if isinstance(other, Tensor) and other.dim() == 0 and (number := value_of(other)) is not None:
        other = number
    if not are_numbers(alpha) or alpha != 1:
        return None
    if are_numbers(other):
        return Step(kind, (input, None), float(other), lambda x, _: function(x, other), inplace)
    return Step(kind, (input, other), None, function, inplace) if other is not None else None


_add, _mul, _div = (functools.partial(_binary, kind) for kind in ("add", "mul", "div"))
recognises(torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)(_add)
recognises(torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)(_mul)
recognises(aten.add.Tensor, aten.add.Scalar)(_add)
recognises(aten.mul.Tensor, aten.mul.Scalar)(_mul)
recognises(torch.div, Tensor.div, Tensor.__truediv__, aten.div.Tensor)(_div)
_in_place(_add, Tensor.add_, Tensor.__iadd__, aten.add_.Tensor)
_in_place(_mul, Tensor.mul_, Tensor.__imul__, aten.mul_.Tensor)


@recognises(torch.pow, Tensor.pow, Tensor.__pow__, aten.pow.Tensor_Scalar)
@recognises(torch.square, Tensor.square, aten.square.default)
def _square(input: Any, exponent: Any = 2) -> Step | None:
    is_square = are_numbers(exponent) and exponent == 2
    return Step("square", (input,), None, torch.square) if is_square else None


def _over_channels(kind: str, input: Any, dim: Any, keepdim: Any, reduce: Any) -> Step | None:
    """The setting is whether the channels are the last axis."""
    axes = integers(dim, 1)
    is_last = input.dim() == 5 and axes in ((-1,), (4,))
    if keepdim is not True or not (is_last or axes == (1,)):
        return None
    return Step(kind, (input,), is_last, lambda x: reduce(x, dim=axes, keepdim=True))


@recognises(torch.mean, Tensor.mean, aten.mean.dim)
def _mean(input: Any, dim: Any, keepdim: Any = False, *, dtype: Any = None) -> Step | None:
    return _over_channels("mean", input, dim, keepdim, torch.mean) if dtype is None else None


@recognises(torch.linalg.vector_norm, aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim)
def _length(
    input: Any, ord: Any = 2, dim: Any = None, keepdim: Any = False, *, dtype: Any = None
) -> Step | None:
    if ord != 2 or dtype is not None:
        return None
    return _over_channels("length", input, dim, keepdim, torch.linalg.vector_norm)


@recognises(torch.clamp_min, Tensor.clamp_min, aten.clamp_min.default)
def _clamp_min(input: Any, min: Any) -> Step | None:
    return Step("clamp", (input,), min, lambda x: x.clamp_min(min)) if are_numbers(min) else None


@recognises(torch.rsqrt, Tensor.rsqrt, aten.rsqrt.default)
def _rsqrt(input: Any) -> Step:
    return Step("rsqrt", (input,), None, torch.rsqrt)


@recognises(aten.to.dtype)
def _to_dtype(
    input: Any, dtype: Any, non_blocking: Any = False, copy: Any = False, memory_format: Any = None
) -> Any:
    dtype = SCALAR_TYPES.get(dtype, dtype)
    if not isinstance(dtype, torch.dtype) or copy or memory_format is not None:
        return None
    return input if dtype == input.dtype else cast_to(dtype)._replace(inputs=(input,))


@recognises(Tensor.to)
def _to(input: Any, target: Any = None, *, dtype: Any = None, device: Any = None) -> Any:
    device = target if isinstance(target, torch.device) else device
    dtype = target if isinstance(target, torch.dtype) else dtype
    if not isinstance(target, torch.device | torch.dtype | None):
        return None
    return _to_dtype(input, dtype or input.dtype) if device in (None, input.device) else None


@recognises(aten.to.dtype_layout)
def _to_anything(input: Any, *, dtype: Any, layout: Any, device: Any) -> Any:
    return _to(input, dtype=dtype, device=device) if layout == torch.strided else None


for _name in ("half", "bfloat16", "float", "double"):
    recognises(getattr(Tensor, _name))(functools.partial(_to_dtype, dtype=getattr(torch, _name)))


@recognises(Tensor.type_as, aten.type_as.default)
def _type_as(input: Any, other: Any) -> Any:
    return _to(input, dtype=other.dtype, device=other.device)


@recognises(aten._assert_tensor_metadata.default)
def _assertion(input: Any, *, dtype: Any, device: Any, layout: Any) -> Any:
    """An exported program has one before each cast, and ignores its result."""
    return input if (dtype, device, layout) == (input.dtype, input.device, input.layout) else None
