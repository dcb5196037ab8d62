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
    # Tracers, autocast and modes are states of the thread. Only private calls ask for them quickly.
    state = torch._C
    special = (
        torch.compiler.is_compiling()
        or state._is_any_autocast_enabled()
        or state._is_tracing()
        or state._len_torch_dispatch_stack() > 0
        or state._are_functorch_transforms_active()
        or state._is_torch_function_mode_enabled()
        or torch.autograd.forward_ad._current_level >= 0
        or given.input.is_meta
    )
    plain, gradients, tracked = (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled(), False
    arrays: Iterable[Any] = given.arrays() if given.others else given
    for array in arrays:
        if array is not None:
            special = special or type(array) not in plain
            tracked = tracked or (gradients and not special and array.requires_grad)
    if not special and not tracked:
        return run_profiled(keywords, run, keywords, given)

    all_tensors = all(isinstance(array, torch.Tensor) for array in given.arrays())
    if special and all_tensors and (given.weight is not None or not keywords.convolves):
        from voxconv.torch._operator import call_operator

        return call_operator(keywords, given)
    compute = functools.partial(run_profiled, keywords, run, keywords, given)
    return _without_gradients(torch, compute, given)


def run_profiled(keywords: Keywords, function: Callable[..., Any], *arguments: Any) -> Any:
    """Without the dispatcher, a call must tell torch.profiler of itself."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.autograd.profiler._is_profiler_enabled:
        return function(*arguments)
    with torch.profiler.record_function(f"voxconv::{keywords.name}"):
        return function(*arguments)


def run_untraced(compute: Callable[[], Any], given: Operands[Any]) -> Any:
    """Gives compute(), which no tracer can record: a trace would keep its result, unwritten."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(given.input, torch.Tensor):
        return compute()
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(run_untraced)(compute, given)
    state = torch._C
    if state._is_tracing() or state._get_dispatch_mode(state._TorchDispatchModeKey.PROXY):
        raise TypeError("a prepared operator cannot be traced. Use voxconv.conv3d, which can.")
    if torch.autograd.forward_ad._current_level >= 0:
        from voxconv.torch._operator import refuse_tangents

        refuse_tangents(given.arrays())
    return _without_gradients(torch, compute, given)


def _without_gradients(torch: Any, compute: Callable[[], Any], given: Operands[Any]) -> Any:
    """Gives compute(). If a backward pass could reach that result, it will fail there."""
    if torch.is_grad_enabled():
        tracked = [array for array in given.arrays() if getattr(array, "requires_grad", False)]
        if tracked and (given.out is None or isinstance(given.out, torch.Tensor)):
            from voxconv.torch._operator import WithoutBackward

            return WithoutBackward.apply(given.out, compute, *tracked)
    return compute()
