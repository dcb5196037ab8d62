"""Fused 3-D convolution for inference.

    y = activation(alpha * conv3d(pad(history ++ x), weight) + bias + residual)

Its input may be normalised, joined and upsampled on the way in. `norm` and `conv_transpose3d` are
the rest of a block.

The names below are the public interface. Whatever starts with an underscore may change.
"""

from voxconv import reference
from voxconv._api import conv3d, conv_transpose3d, norm, plan, prepare
from voxconv._arrays import Spec
from voxconv._backends import available_backends
from voxconv._backends.cpu.threads import set_num_threads
from voxconv._errors import BackendUnavailable, KernelError
from voxconv._ops.normed import Normed
from voxconv._tools.checker.check import check

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailable",
    "KernelError",
    "Normed",
    "Spec",
    "available_backends",
    "check",
    "conv3d",
    "conv_transpose3d",
    "norm",
    "plan",
    "prepare",
    "reference",
    "set_num_threads",
]


def __getattr__(name: str) -> object:
    """`voxconv.torch` imports PyTorch, so it waits until it is asked for."""
    if name != "torch":
        raise AttributeError(f"module 'voxconv' has no attribute {name!r}")
    import voxconv.torch

    return voxconv.torch
