"""Runs one `nn.Conv3d` by itself: with `fuse=False`, when compiled, or where no session is open."""

import copy
import functools
import inspect
import operator
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from voxconv._ops import Keywords, Operands
from voxconv._runtime.dispatch import dispatch, is_watched
from voxconv.torch._choice import PYTORCH, look_up
from voxconv.torch._cudnn import rule_takes_cudnn
from voxconv.torch._eligibility import needs_gradients, why_not_now
from voxconv.torch._fusion.scope import open_session, scope_of
from voxconv.torch._geometry import Geometry
from voxconv.torch._launch import Attachment, Block, Outcome, alive
from voxconv.torch._operator import lies_channels_last

# Set while the model's own code runs in our place, so that no part of it comes back to us.
_standing_aside = ContextVar("standing_aside", default=False)

# PyTorch's own method, unless somebody had replaced it before we were imported.
_PYTORCHS: Any = torch.nn.Conv3d._conv_forward
if getattr(_PYTORCHS, "__globals__", None) is not vars(torch.nn.modules.conv):
    _PYTORCHS = None

_geometry_of = operator.attrgetter(
    "stride", "padding", "dilation", "groups", "padding_mode", "_reversed_padding_repeated_twice"
)


class Convolution(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    geometry: Geometry
    original: Callable[[], Any]  # Does the same in PyTorch.
    fused: tuple[str, ...] = ()  # What `original` would make a copy for.


class Runner(Attachment):
    """Stands in for one module's `_conv_forward`."""

    _last_geometry: tuple[Any, Geometry] = None, Geometry((), (), (), 0)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        conv = self.module
        own = type(conv)._conv_forward
        if _is_deferring(conv):
            return own(conv, *arguments, **keywords)
        if own is _PYTORCHS and torch.nn.functional.conv3d is torch.conv3d:
            if (
                torch.compiler.is_compiling()
                or type(_get_current_function_mode()) is not Interception
            ):
                return self._conv_forward(*arguments, **keywords)
            with _pop_mode_temporarily():  # Under a mode, a call takes the dispatcher's long way.
                return self._conv_forward(*arguments, **keywords)
        with Interception(self):
            return own(conv, *arguments, **keywords)

    def _conv_forward(self, input: Any, weight: Any, bias: Any) -> Any:
        conv = self.module
        original = functools.partial(_PYTORCHS, conv, input, weight, bias)
        fused = () if conv.padding_mode == "zeros" else (f"{conv.padding_mode} padding",)
        if not isinstance(weight, torch.Tensor):  # It is a proxy of torch.fx.
            return original()
        if is_watched(torch):  # Sizes may be symbolic.
            geometry = Geometry.of_module(conv, weight)
            return self.run(Convolution(input, weight, bias, geometry, original, fused))
        attributes = *_geometry_of(conv), weight.shape
        if attributes != (last := self._last_geometry)[0]:
            last = self._last_geometry = copy.deepcopy(attributes), Geometry.of_module(conv, weight)
        return self.run(Convolution(input, weight, bias, last[1], original, fused), is_usual=True)

    def run(self, call: Convolution, is_usual: bool = False) -> Any:
        """It is usual if no tracer, autocast or mode is on."""
        given: Operands[Any] = Operands(call.input, call.weight, call.bias)
        tensors = [call.input, call.weight] + ([] if call.bias is None else [call.bias])
        if not is_usual and torch.compiler.is_compiling():
            if why_not_now(tensors, self.settings.backend):
                return call.original()
            keywords = self.settings.applied_to(_keywords(call), call.input)
            is_theirs = call.weight.dim() == 5 and rule_takes_cudnn(keywords, given)
            return call.original() if is_theirs else dispatch(keywords, given)
        if _standing_aside.get() or not all(map(torch.is_tensor, tensors)):
            return call.original()
        if session := open_session():
            with torch._C.DisableTorchFunction():
                session.expose(tensors)

        original = functools.partial(_stand_aside, call)
        is_usual = is_usual and not needs_gradients(tensors)
        # If an earlier call was described alike, these tensors are as fit as its were.
        found = look_up(self.settings, call.geometry, given) if is_usual else None
        if found and found.choice:
            return self.launch(Block(found.choice.keywords, given, original, call.fused), found)
        if reason := why_not_now(tensors, self.settings.backend):
            start, result = time.perf_counter(), original()
            self.count(Outcome(PYTORCH, f"conv3d: {reason}"), start)
            return result
        found = found or look_up(self.settings, call.geometry, given)
        return self.launch(Block(_keywords(call), given, original, call.fused), found)


def _is_deferring(conv: Any) -> bool:
    if torch.compiler.is_compiling() or (session := open_session()) is None:
        return False
    return scope_of(conv) is not None and session.why_not_now() is None


def _keywords(call: Convolution) -> Keywords:
    stride, padding, dilation, groups, modes = call.geometry
    # The result lies as PyTorch's would, so that whatever views it can go on doing so.
    kept = "circular" not in modes and _is_channels_last(call.input)
    channels_last = kept or _is_channels_last(call.weight)
    return Keywords(stride, padding, dilation, groups, modes, result_channels_last=channels_last)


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


def refuse_scripting() -> NoReturn:
    """Stands in for a module's `__prepare_scriptable__`. Models are pickled with its path."""
    raise RuntimeError(
        "torch.jit.script cannot compile an accelerated model. Call voxconv.torch.restore first."
    )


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
            if not isinstance(input, torch.Tensor) or not isinstance(weight, torch.Tensor):
                return original()  # They are torch.fx's proxies.
            geometry = Geometry.of_call(weight.shape[2:], *rest, **named)
            return self.runner.run(Convolution(input, weight, bias, geometry, original))

        return convolution(*arguments, **(keywords or {}))


class InterceptedForward:
    """Stands in for the `forward` of a subclass that has its own. It is pickled as Runner is."""

    def __init__(self, conv: Any, previous: Any) -> None:
        self._conv = weakref.ref(conv)
        self.previous = previous  # What stood in for it already, such as an offloading hook.

    def __reduce__(self) -> tuple[Any, ...]:
        return InterceptedForward, (alive(self._conv), self.previous)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._forward())

    @property
    def __code__(self) -> Any:
        """torch.export reads this of any `forward`."""
        return type(alive(self._conv)).forward.__code__

    def _forward(self) -> Any:
        conv = alive(self._conv)
        return self.previous or functools.partial(type(conv).forward, conv)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self._forward()
        # A hook that was added later may still call this after the model has been restored.
        if (runner := runner_of(conv := alive(self._conv))) is None or _is_deferring(conv):
            return forward(*arguments, **keywords)
        with Interception(runner):
            return forward(*arguments, **keywords)
