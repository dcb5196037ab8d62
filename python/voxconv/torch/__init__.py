"""Runs a PyTorch model's convolutional blocks on voxconv. See docs/pytorch.md.

Importing this also registers the operators in `torch.ops.voxconv`, which an exported program needs.
"""

import voxconv.torch._operator  # noqa: F401
from voxconv.torch._accelerate import accelerate, restore
from voxconv.torch._report import report

__all__ = ["accelerate", "report", "restore"]
