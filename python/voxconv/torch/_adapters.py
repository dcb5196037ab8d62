"""Opens models that release 3b92c81 pickled, which name subclasses of diffusers' classes here.

As it is loaded, a module of such a class becomes one of diffusers' own, with a scope that finds the
same padding and cache.
"""

import functools
import importlib
from typing import Any

from voxconv.torch._fusion.scope import AT_ANY_SIZE, NEVER, Scope
from voxconv.torch._runner import runner_of

MODULES = {
    "WanCausalConv3d": "autoencoder_kl_wan",
    "HunyuanVideoCausalConv3d": "autoencoder_kl_hunyuan_video",
    "LTXVideoCausalConv3d": "autoencoder_kl_ltx",
    "CogVideoXCausalConv3d": "autoencoder_kl_cogvideox",
}


def _migrate(module: Any, state: dict[str, Any]) -> None:
    module.__class__ = type(module).__base__
    module.__setstate__(state)
    if runner := next(filter(None, map(runner_of, module.modules())), None):
        for part in module.modules():
            opens = AT_ANY_SIZE if part is module else NEVER
            part._call_impl = Scope.of(part, runner.settings, opens)


@functools.cache
def __getattr__(name: str) -> type:
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    package = importlib.import_module(f"diffusers.models.autoencoders.{MODULES[name]}")
    return type(name, (getattr(package, name),), {"__setstate__": _migrate})
