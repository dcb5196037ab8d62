"""Changes a model in place, and back."""

import collections
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from voxconv._backends import find_backend
from voxconv._ops.options import ACCUMULATORS
from voxconv._scalars import flag, one_of
from voxconv.torch._choice import Settings
from voxconv.torch._fusion.scope import ALWAYS, NEVER, ON_VOLUMES, Scope, scope_of
from voxconv.torch._fusion.traced import convolves_volumes
from voxconv.torch._runner import InterceptedForward, Runner, refuse_scripting, runner_of
from voxconv.torch._script import ScriptedForward, Unsupported

Model = TypeVar("Model")

# A session costs a little for every operator. So a module opens one only if at least this share of
# its matrices' and filters' elements are filters'. In a transformer, only the patch embedding does.
MIN_CONVOLUTIONAL_SHARE = 0.2
SCRIPTED_CONVOLUTIONS = ("conv3d", "conv2d", "conv_transpose3d", "convolution", "_convolution")


def accelerate(
    model: Model,
    *,
    backend: str | None = None,
    fast_math: bool = False,
    tune: bool | None = None,
    fuse: bool = True,
    accumulate: str = "float32",
    winograd: bool = True,
) -> Model:
    """Makes the convolutions of `model`, and the blocks around them, run on voxconv, in place.

    Parameters and their names stay as they are, and weights are read afresh on every call. A call
    that needs gradients, or whose dtype or device is not voxconv's, runs in PyTorch.

    Args:
        backend: As for `voxconv.conv3d`. The default follows the tensors' device. With a name,
            even the blocks that are too small to gain by it are fused.
        fast_math: As for `voxconv.conv3d`. On CUDA it is also on wherever PyTorch may use TF32.
        accumulate, winograd: As for `voxconv.conv3d`.
        tune: On each new shape, times our best kernels against PyTorch's convolution, and keeps the
            fastest. The default does so on a GPU, and not on the CPU.
        fuse: If false, each `nn.Conv3d` runs by itself, and nothing else changes.

    Returns:
        `model`.
    """
    modules = modules_of(model)
    tune = None if tune is None else flag("tune", tune)
    accumulate = one_of("accumulate", accumulate, ACCUMULATORS)
    fast_math, winograd = flag("fast_math", fast_math), flag("winograd", winograd)
    settings = Settings(backend, fast_math, tune, accumulate, winograd)
    fuse = flag("fuse", fuse)
    if backend is not None:
        find_backend(backend, None).describe()
    restore(model)
    obstacles = list(_attach(model, settings, fuse, is_within=False, seen=set()))
    if not any(
        runner_of(each) or getattr(scope_of(each), "opens", 0) == ALWAYS for each in modules
    ):
        usual = "it has no 3-D convolution, and a 2-D one is taken only over a volume's frames"
        usual = usual if fuse else "it has no nn.Conv3d, and fuse is off"
        _warn("voxconv can do nothing for this model", obstacles[0] if obstacles else usual)
    elif obstacles:
        _warn("voxconv leaves a part of this model as it is", obstacles[0])
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns `model`."""
    for module in modules_of(model):
        if isinstance(module.__dict__.get("forward"), ScriptedForward):
            module.__dict__["forward"] = module.forward.method
        if scope_of(module) is not None:
            del module._call_impl
        if runner_of(module) is not None:
            del module._conv_forward
        if module.__dict__.get("__prepare_scriptable__") is refuse_scripting:
            del module.__prepare_scriptable__
        if isinstance(forward := module.__dict__.get("forward"), InterceptedForward):
            del module.forward
            if forward.previous is not None:
                module.forward = forward.previous
    return model


def modules_of(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        hint = " Give its `.vae`." if hasattr(model, "vae") else ""
        hint = " Give its `.module()`." if isinstance(model, torch.export.ExportedProgram) else hint
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.{hint}")
    return list(model.modules())


def _attach(
    module: Any, settings: Settings, fuse: bool, is_within: bool, seen: set[Any]
) -> Iterator[str]:
    """Gives the obstacles that it meets. Somebody else's stand-in for a method is left alone."""
    if (module, is_within) in seen:
        return
    is_root, own = not seen, module.__dict__
    seen.add((module, is_within))
    if isinstance(module, torch.jit.ScriptModule):
        yield from _attach_to_script(module, settings) if fuse else ()
        return
    counts = _weight_counts(module)
    filters, matrices = counts[4] + counts[5], counts[2]
    fits = filters > MIN_CONVOLUTIONAL_SHARE * (filters + matrices) or (is_root and not matrices)
    if fuse and (fits or is_within) and "_call_impl" not in own:
        is_3d = counts[5] > 0 or (
            isinstance(module, torch.fx.GraphModule) and convolves_volumes(module)
        )
        # By itself, a plain nn.Conv3d has nothing to fuse.
        opens = NEVER if not fits or _is_plain_conv3d(module) else ALWAYS if is_3d else ON_VOLUMES
        module._call_impl = Scope.of(module, settings, opens)
    if isinstance(module, torch.nn.Conv3d) and "_conv_forward" not in own:
        module._conv_forward = Runner(module, *settings)
        module.__prepare_scriptable__ = refuse_scripting
        if not _is_plain_conv3d(module):
            module.forward = InterceptedForward(module, own.get("forward"))
    for child in module.children():
        yield from _attach(child, settings, fuse, fits or is_within, seen)


def _is_plain_conv3d(module: Any) -> bool:
    return type(module).forward is torch.nn.Conv3d.forward


def _attach_to_script(module: Any, settings: Settings) -> Iterator[str]:
    if not module._c._has_method("forward"):
        yield "its TorchScript has no `forward`"
        return
    graph = module.inlined_graph
    if found := [
        node for name in SCRIPTED_CONVOLUTIONS for node in graph.findAllNodes(f"aten::{name}")
    ]:
        # Only its arguments tell the rank of a general convolution. A frozen module has no weights.
        is_3d = any("3d" in node.kind() or _has_three_strides(node) for node in found)
        try:
            scope = Scope.of(module, settings, ALWAYS if is_3d else ON_VOLUMES)
            module.__dict__["forward"] = ScriptedForward(scope)
        except Unsupported as error:
            yield f"its TorchScript has {error}, which voxconv cannot follow"


def _has_three_strides(node: Any) -> bool:
    stride = node.inputsAt(3)
    return 3 in (stride.node().inputsSize(), len(stride.toIValue() or ()))


def _weight_counts(module: Any) -> collections.Counter[int]:
    """The elements of its tensors, by their rank. A lazy convolution counts as one."""
    counts: collections.Counter[int] = collections.Counter()
    for part in module.modules():
        for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
            if not torch.nn.parameter.is_lazy(tensor):
                counts[tensor.dim()] += tensor.numel()
            elif isinstance(part, torch.nn.modules.conv._ConvNd):
                counts[2 + len(part.kernel_size)] += 1
    return counts


def _warn(outcome: str, reason: str) -> None:
    warnings.warn(f"{outcome}: {reason}.", stacklevel=3)
