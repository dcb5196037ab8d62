"""Changes a model in place, and back."""

import inspect
from typing import Any, TypeVar

import torch

from voxconv._backends import find_backend
from voxconv._scalars import flag
from voxconv.torch._adapters import ADAPTERS, adapted, has_adapter
from voxconv.torch._runner import InterceptedForward, Runner, runner_of

Model = TypeVar("Model")


def accelerate(
    model: Model, *, backend: str | None = None, fast_math: bool = False, tune: bool = False
) -> Model:
    """Makes every `nn.Conv3d` in `model` run on voxconv, in place, and returns `model`.

    Parameters and their names stay as they are, and weights are read afresh on every call. A call
    that needs gradients, or whose dtype or device is not voxconv's, runs PyTorch's convolution.

    Args:
        backend: As for `voxconv.conv3d`. The default follows the tensors' device.
        fast_math: As for `voxconv.conv3d`. On CUDA it is also on wherever PyTorch may use TF32.
        tune: On each new shape, times the best kernels and PyTorch's own, and keeps the fastest.
    """
    modules = modules_of(model)
    settings = backend, flag("fast_math", fast_math), flag("tune", tune)
    if backend is not None:
        find_backend(backend, None).describe()
    restore(model)
    trusted = {kind for kind in map(type, modules) if has_adapter(kind)}
    trusted = {kind for kind in trusted if _agrees_with_its_adapter(kind)}
    for module in modules:
        _attach(module, type(module) in trusted, *settings)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns `model`."""
    for module in modules_of(model):
        if "_unadapted" in type(module).__dict__:
            module.__class__ = type(module)._unadapted
        if runner_of(module) is not None:
            del module._conv_forward
        if isinstance(forward := module.__dict__.get("forward"), InterceptedForward):
            del module.forward
            if forward.previous is not None:
                module.forward = forward.previous
    return model


def modules_of(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        hint = " Give its `.vae`." if hasattr(model, "vae") else ""
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.{hint}")
    return list(model.modules())


def _attach(module: Any, adapt: bool, backend: str | None, fast_math: bool, tune: bool) -> None:
    if adapt:
        module.__class__ = adapted(module.__class__)
    # Somebody else's stand-in for `_conv_forward` is left alone.
    if isinstance(module, torch.nn.Conv3d) and "_conv_forward" not in module.__dict__:
        module._conv_forward = Runner(module, backend, fast_math, tune)
        if not adapt and type(module).forward is not torch.nn.Conv3d.forward:
            module.forward = InterceptedForward(module, module.__dict__.get("forward"))


def _agrees_with_its_adapter(kind: Any) -> bool:
    """Tries both on small integers, because another release of diffusers may pad otherwise."""
    adapter = ADAPTERS[kind.__name__]
    ours, theirs = (inspect.signature(f).parameters for f in (adapter.forward, kind.forward))
    if list(ours) != list(theirs):
        return False
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        try:
            trials = ((kind(2, 3, 3, **keywords), frames) for keywords, frames in adapter.trials)
            return all(_agrees(module.float(), frames) for module, frames in trials)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False


def _agrees(module: Any, cached_frames: int | None) -> bool:
    for parameter in module.parameters():
        parameter.random_(-4, 5)
    depths = (3,) if cached_frames is None else (3, cached_frames)
    inputs = [torch.randint(-4, 5, (1, 2, depth, 4, 5)).float() for depth in depths]

    def results() -> list[Any]:
        found = module.forward(*inputs)
        parts = found if isinstance(found, tuple) else (found,)
        return [None if part is None else part.round().tolist() for part in parts]

    expected = results()
    for part in module.modules():
        _attach(part, part is module, "cpu", False, False)
    return results() == expected
