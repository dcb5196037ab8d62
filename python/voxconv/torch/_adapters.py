"""The causal convolutions of diffusers' video VAEs, with their padding and cache fused.

A module of exactly such a class gets a subclass with one of the `forward`s below. Models are
pickled with those subclasses' names in this module, so the names may not change.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from voxconv.torch._geometry import Geometry, in_depth, sides_of
from voxconv.torch._runner import Convolution, InterceptedForward, runner_of

PACKAGE = "diffusers.models.autoencoders"


def _theirs(module: Any) -> Any:
    """The `forward` of diffusers' own class, also after the module has been restored."""
    return functools.partial(getattr(type(module), "_unadapted", type(module)).forward, module)


def _is_bare(conv: Any, *classes: str) -> bool:
    """Whether calling this inner module would convolve with its weight, and do nothing else.

    A hook may want the padded input or have the weight elsewhere, and LoRA wraps the module.
    """
    everywhere = torch.nn.modules.module
    hooks = (
        conv._forward_pre_hooks, conv._forward_hooks,
        everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks,
    )  # fmt: skip
    forward = conv.__dict__.get("forward")
    return (
        (type(conv) is torch.nn.Conv3d or type(conv).__name__ in classes)
        and runner_of(conv) is not None
        and not any(hooks)
        and (forward is None or (isinstance(forward, InterceptedForward) and not forward.previous))
    )


def _geometry(conv: Any) -> Geometry:
    return Geometry.of_module(conv, conv.weight)


def _run(conv: Any, x: Any, geometry: Geometry | None, original: Any, **more: Any) -> Any:
    runner = runner_of(conv)
    if runner is None or geometry is None or x.dim() != 5:
        return original()
    return runner.run(Convolution(x, conv.weight, conv.bias, geometry, original, **more))


def _wan(self: Any, x: Any, cache_x: Any = None) -> Any:
    original = functools.partial(_theirs(self), x, cache_x)
    sides = sides_of(self._padding)
    history = cache_x.to(x.device) if cache_x is not None and sides[0][0] > 0 else None
    geometry = _geometry(self).after(sides, "zeros")
    if history is not None and (self.padding[0] != 0 or not _can_join(history, x)):
        return original()
    fused = "cache and padding" if history is not None else "padding" * any(self._padding)
    return _run(self, x, geometry, original, history=history, fused=fused)


def _can_join(history: Any, x: Any) -> bool:
    return bool(history.dtype == x.dtype or torch.is_autocast_enabled(x.device.type))


def _hunyuan(self: Any, hidden_states: Any) -> Any:
    original = functools.partial(_theirs(self), hidden_states)
    if not _is_bare(self.conv):
        return original()
    geometry = _geometry(self.conv).after(sides_of(self.time_causal_padding), self.pad_mode)
    fused = "padding" * any(self.time_causal_padding)
    return _run(self.conv, hidden_states, geometry, original, fused=fused)


def _ltx(self: Any, hidden_states: Any) -> Any:
    original = functools.partial(_theirs(self), hidden_states)
    if not _is_bare(self.conv):
        return original()
    extra = self.kernel_size[0] - 1
    sides = in_depth(extra) if self.is_causal else in_depth(extra // 2, extra // 2)
    geometry = _geometry(self.conv).after(sides, "replicate")
    fused = "padding" * (extra > 0)
    return _run(
        self.conv, hidden_states, geometry, original, keeps_channels_last=False, fused=fused
    )


def _cogvideox(self: Any, inputs: Any, conv_cache: Any = None) -> Any:
    original = functools.partial(_theirs(self), inputs, conv_cache)
    frames = self.time_kernel_size - 1
    if not _is_bare(self.conv, "CogVideoXSafeConv3d") or frames == 0:
        return original()
    geometry = _geometry(self.conv)

    def run(merged: Geometry | None, **more: Any) -> Any:
        return _run(self.conv, inputs, merged, lambda: original()[0], **more)

    if self.pad_mode == "replicate":
        merged = geometry.after(sides_of(self.time_causal_padding), "replicate")
        return run(merged, fused="padding"), None
    if conv_cache is None:
        earlier = inputs[:, :, :1].expand(-1, -1, frames, -1, -1)
        merged, fused = geometry.after(in_depth(frames), "replicate"), "padding"
    elif _can_join(conv_cache, inputs):
        earlier = conv_cache
        merged, fused = geometry.after_history(conv_cache.shape[2]), "cache"
    else:
        return original()
    output = run(merged, history=conv_cache, keeps_channels_last=False, fused=fused)
    # The next chunk's cache is the end of the joined frames.
    joined = torch.cat([earlier[:, :, inputs.shape[2] :], inputs[:, :, -frames:]], 2)
    return output, joined[:, :, -frames:]


class Adapter(NamedTuple):
    module: str
    forward: Callable[..., Any]
    # What it is tried on before it is trusted: keywords of the constructor, and frames of cache.
    trials: tuple[tuple[dict[str, Any], int | None], ...]


ADAPTERS = {
    "WanCausalConv3d": Adapter(
        "autoencoder_kl_wan", _wan, tuple(({"padding": 1}, frames) for frames in (None, 1, 2))
    ),
    "HunyuanVideoCausalConv3d": Adapter("autoencoder_kl_hunyuan_video", _hunyuan, (({}, None),)),
    "LTXVideoCausalConv3d": Adapter(
        "autoencoder_kl_ltx", _ltx, (({}, None), ({"is_causal": False}, None))
    ),
    "CogVideoXCausalConv3d": Adapter(
        "autoencoder_kl_cogvideox",
        _cogvideox,
        (({}, None), ({}, 2), ({"pad_mode": "replicate"}, None)),
    ),
}


def has_adapter(kind: type) -> bool:
    adapter = ADAPTERS.get(kind.__name__)
    return adapter is not None and kind.__module__ == f"{PACKAGE}.{adapter.module}"


@functools.cache
def adapted(kind: Any) -> type:
    """It keeps the name, by which diffusers and its hooks know their classes."""
    members = {"forward": ADAPTERS[kind.__name__].forward, "_unadapted": kind}
    return type(kind.__name__, (kind,), members | {"__module__": __name__})


def __getattr__(name: str) -> type:
    if name not in ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return adapted(getattr(importlib.import_module(f"{PACKAGE}.{ADAPTERS[name].module}"), name))
