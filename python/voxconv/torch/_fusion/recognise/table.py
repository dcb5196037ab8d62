"""The table of recognisers, and what they share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Recogniser = TypeVar("Recogniser", bound=Callable[..., Any])

# An exported program and TorchScript call these, where a module calls torch.nn.functional.
aten, prim = torch.ops.aten, torch.ops.prim

RECOGNISERS: dict[Any, Callable[..., Any]] = {}

_PROPERTIES = "shape dtype device ndim layout requires_grad is_cpu is_cuda is_meta is_sparse"
_METHODS = "size dim numel stride is_contiguous is_floating_point is_complex element_size __len__"
# These read neither values nor addresses.
DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES.split(), "is_nested")),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.is_floating_point, aten.sym_size.int, aten.size.default, aten.size.int),
    *(aten.dim.default, aten.numel.default, prim.dtype.default, prim.device.default),
}


def recognises(*functions: Any) -> Callable[[Recogniser], Recogniser]:
    def register(recogniser: Recogniser) -> Recogniser:
        RECOGNISERS.update(dict.fromkeys(functions, recogniser))
        return recogniser

    return register


def are_numbers(*values: Any) -> bool:
    return all(type(value) in (int, float) for value in values)


def integers(value: Any, count: int) -> tuple[int, ...] | None:
    """One stands for all."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    values *= count if len(values) == 1 else 1
    return values if len(values) == count and all(type(v) is int for v in values) else None


def value_of(tensor: Any) -> float | None:
    """That of a single number, if it can be read without waiting for a GPU."""
    is_at_hand = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu
    is_real = is_at_hand and not tensor.is_complex() and tensor.shape in ((), (1,))
    needs_gradient = is_real and tensor.requires_grad and torch.is_grad_enabled()
    return float(tensor.item()) if is_real and not needs_gradient else None
