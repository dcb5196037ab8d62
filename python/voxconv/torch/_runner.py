"""Runs one module's convolutions, and remembers what became of them."""

import collections
import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from voxconv._arrays import framework_of
from voxconv._backends import find_backend
from voxconv._backends.base import Context
from voxconv._ops import Keywords, Operands
from voxconv._runtime.call import Call
from voxconv._runtime.dispatch import dispatch
from voxconv._runtime.planning import plan_for
from voxconv._runtime.tuning import tuned_kernel
from voxconv.torch._eligibility import allows_tf32, why_not_now
from voxconv.torch._geometry import Geometry
from voxconv.torch._operator import as_autocast, lies_channels_last

PYTORCH = "PyTorch"
TUNED_KERNELS = 4  # The planner's best, which are timed beside PyTorch.
MAX_CHOICES = 4096

# Set while the model's own code runs in our place, so that no part of it comes back to us.
_standing_aside = ContextVar("standing_aside", default=False)
_choices: dict[Hashable, str] = {}


class Convolution(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    geometry: Geometry
    original: Callable[[], Any]  # Does the same in PyTorch.
    history: Any = None
    keeps_channels_last: bool = True  # Whether `original` would, if the input is so.
    fused: str = ""  # What `original` would make a copy for.


class Outcome(NamedTuple):
    ran: str  # A kernel, or PYTORCH.
    note: str  # What was fused, or why PyTorch ran.


class Runner:
    """Stands in for one module's `_conv_forward`.

    It is an attribute of the module, whose class therefore stays as it is. Models are pickled with
    this class's path and the arguments of its constructor, so neither may change.
    """

    def __init__(self, conv: Any, backend: str | None, fast_math: bool, tune: bool) -> None:
        self.conv = conv
        self.backend = backend
        self.fast_math = fast_math
        self.tune = tune
        self.outcomes: collections.Counter[Outcome] = collections.Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.conv, self.backend, self.fast_math, self.tune)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        own = type(self.conv)._conv_forward
        if own is torch.nn.Conv3d._conv_forward:
            return self._conv_forward(*arguments, **keywords)
        with Interception(self):
            return own(self.conv, *arguments, **keywords)

    def _conv_forward(self, input: Any, weight: Any, bias: Any) -> Any:
        conv = self.conv
        original = functools.partial(torch.nn.Conv3d._conv_forward, conv, input, weight, bias)
        fused = "" if conv.padding_mode == "zeros" else f"{conv.padding_mode} padding"
        geometry = Geometry.of_module(conv, weight)
        return self.run(Convolution(input, weight, bias, geometry, original, fused=fused))

    def run(self, call: Convolution) -> Any:
        tensors = [t for t in (call.input, call.weight, call.bias, call.history) if t is not None]
        if torch.compiler.is_compiling():
            return call.original() if why_not_now(tensors, self.backend) else self._launch(call)
        if _standing_aside.get():
            return call.original()

        reason = why_not_now(tensors, self.backend)
        if reason is None:
            try:
                kernel = self._choose(call, tensors)
            except (ValueError, TypeError) as error:
                reason = f"voxconv refused it: {error}"
            else:
                if kernel != PYTORCH:
                    self.outcomes[Outcome(kernel, call.fused)] += 1
                    return self._launch(call, kernel if self.tune else None)
                reason = "it was faster when tuned"
        result = _stand_aside(call)
        self.outcomes[Outcome(PYTORCH, reason)] += 1
        return result

    def _allows_fast_math(self, call: Convolution) -> bool:
        return self.fast_math or allows_tf32(call.input.device.type)

    def _keywords(self, call: Convolution, kernel: str | None = None) -> Keywords:
        stride, padding, dilation, groups, modes = call.geometry
        # The result lies as PyTorch's would, so that whatever views it can go on doing so.
        kept = (
            call.keeps_channels_last and "circular" not in modes and _is_channels_last(call.input)
        )
        kept = kept and (call.history is None or _is_channels_last(call.history))
        channels_last = kept or _is_channels_last(call.weight)
        return Keywords(
            stride, padding, dilation, groups, modes, fast_math=self._allows_fast_math(call),
            backend=self.backend, kernel=kernel, result_channels_last=channels_last,
        )  # fmt: skip

    def _launch(self, call: Convolution, kernel: str | None = None) -> Any:
        given = Operands(call.input, call.weight, call.bias, call.history)
        return dispatch(self._keywords(call, kernel), given)

    def _choose(self, call: Convolution, tensors: list[Any]) -> str:
        device = call.input.device
        autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else call.input.dtype
        shapes = tuple((tensor.shape, tensor.stride()) for tensor in tensors)
        settings = self.backend, self._allows_fast_math(call), self.tune, call.keeps_channels_last
        key = shapes, call.geometry, dtype, device, settings
        if (known := _choices.get(key)) is not None:
            return known

        # The plan also checks the shapes. It is for the arrays that autocast will make.
        given = Operands(call.input, call.weight, call.bias, call.history)
        given = as_autocast(given, dtype, None) if autocast else given
        context = Context(framework_of("input", given.input))
        ours = Call(self._keywords(call).parse(), given, context)
        backend = find_backend(self.backend, ours.ordinal)
        candidates = plan_for(backend, ours.op, None, ours.ordinal).candidates
        choice: str | None = candidates[0]
        if self.tune:
            best = candidates[:TUNED_KERNELS]
            contenders = {name: functools.partial(self._launch, call, name) for name in best}
            contenders[PYTORCH] = functools.partial(_stand_aside, call)
            choice = tuned_kernel(backend, ours, contenders)
        if choice is None:
            return candidates[0]
        if len(_choices) >= MAX_CHOICES:
            _choices.clear()
        return _choices.setdefault(key, choice)


def _stand_aside(call: Convolution) -> Any:
    token = _standing_aside.set(True)
    try:
        return call.original()
    finally:
        _standing_aside.reset(token)


def _is_channels_last(tensor: Any) -> bool:
    """PyTorch also wants depth, height and width to lie in that order."""
    if not lies_channels_last(tensor) or tensor.dim() != 5:
        return False
    return bool(tensor.stride(2) >= tensor.stride(3) >= tensor.stride(4))


def runner_of(module: Any) -> Runner | None:
    found = module.__dict__.get("_conv_forward")
    return found if isinstance(found, Runner) else None


class Interception(TorchFunctionMode):  # type: ignore[misc]
    """Catches `torch.nn.functional.conv3d` in a subclass's own code."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        original = functools.partial(function, *arguments, **(keywords or {}))
        if function is not torch.conv3d:
            return original()

        def convolution(input: Any, weight: Any, bias: Any = None, *rest: Any, **named: Any) -> Any:
            geometry = Geometry.of_call(weight, *rest, **named)
            return Convolution(input, weight, bias, geometry, original)

        return self.runner.run(convolution(*arguments, **(keywords or {})))


class InterceptedForward:
    """Stands in for the `forward` of a subclass that has its own. It is pickled as Runner is."""

    def __init__(self, conv: Any, previous: Any) -> None:
        self.conv = conv
        self.previous = previous  # What stood in for it already, such as an offloading hook.

    def __reduce__(self) -> tuple[Any, ...]:
        return InterceptedForward, (self.conv, self.previous)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self.previous or functools.partial(type(self.conv).forward, self.conv)
        # A hook that was added later may still call this after the model has been restored.
        if (runner := runner_of(self.conv)) is None:
            return forward(*arguments, **keywords)
        with Interception(runner):
            return forward(*arguments, **keywords)
