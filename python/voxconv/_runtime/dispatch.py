"""Involves PyTorch's dispatcher and autograd in a call, but only when they have a part in it."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from voxconv._ops import Keywords, Operands
from voxconv._ops.normed import COMPOUND, unpack
from voxconv._runtime.path import run


def dispatch(keywords: Keywords, given: Operands[Any]) -> Any:
    if isinstance(given.input, COMPOUND):
        keywords, given = unpack(keywords, given)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(given.input, torch.Tensor):
        return run(keywords, given)
    special = is_watched(torch) or given.input.is_meta
    plain, gradients, tracked = (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled(), False
    arrays: Iterable[Any] = given.arrays() if given.others else given
    for array in arrays:
        if array is not None:
            special = special or type(array) not in plain
            tracked = tracked or (gradients and not special and array.requires_grad)
    if not (special or tracked or torch.autograd.profiler._is_profiler_enabled):
        return run(keywords, given)

    all_tensors = all(isinstance(array, torch.Tensor) for array in given.arrays())
    if special and all_tensors and (given.weight is not None or not keywords.convolves):
        from voxconv.torch._operator import call_operator

        return call_operator(keywords, given)
    return _without_gradients(run, keywords, given)


def is_watched(torch: Any) -> bool:
    """Tracers, autocast and modes are states of the thread. Only private calls ask quickly."""
    state = torch._C
    return bool(
        torch.compiler.is_compiling()
        or state._is_any_autocast_enabled()
        or state._is_tracing()
        or state._len_torch_dispatch_stack() > 0
        or state._are_functorch_transforms_active()
        or state._is_torch_function_mode_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    )


def run_profiled(keywords: Keywords, function: Callable[..., Any], *arguments: Any) -> Any:
    """Without the dispatcher, a call must tell torch.profiler of itself."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.autograd.profiler._is_profiler_enabled:
        return function(*arguments)
    with torch.profiler.record_function(f"voxconv::{keywords.name}"):
        return function(*arguments)


def run_untraced(function: Callable[..., Any], keywords: Keywords, given: Operands[Any]) -> Any:
    """For a function that no tracer can record: a trace would keep its result, unwritten."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(given.input, torch.Tensor):
        return run_profiled(keywords, function, keywords, given)
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(run_untraced)(function, keywords, given)
    state = torch._C
    has_modes = state._len_torch_dispatch_stack() > 0
    if state._is_tracing() or (
        has_modes and state._get_dispatch_mode(state._TorchDispatchModeKey.PROXY)
    ):
        raise TypeError("a prepared operator cannot be traced. Use voxconv.conv3d, which can.")
    if torch.autograd.forward_ad._current_level >= 0:
        from voxconv.torch._operator import refuse_tangents

        refuse_tangents(given.arrays())
    if state.is_grad_enabled() or torch.autograd.profiler._is_profiler_enabled:
        return _without_gradients(function, keywords, given)
    return function(keywords, given)


def _without_gradients(function: Any, keywords: Keywords, given: Operands[Any]) -> Any:
    """If a backward pass could reach the function's result, it will fail there."""
    torch = sys.modules["torch"]
    arrays: Iterable[Any] = given.arrays() if given.others else given
    tracked = [
        each for each in arrays if each is not None and getattr(each, "requires_grad", False)
    ]
    takes_out = given.out is None or isinstance(given.out, torch.Tensor)
    if tracked and takes_out and torch.is_grad_enabled():
        from voxconv.torch._operator import WithoutBackward

        compute = functools.partial(run_profiled, keywords, function, keywords, given)
        return WithoutBackward.apply(given.out, compute, *tracked)
    return run_profiled(keywords, function, keywords, given)
