"""Which convolutions voxconv takes over from PyTorch, and at what precision."""

from collections.abc import Sequence
from typing import Any

import torch

from voxconv._backends import backend_status, load_backend

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def why_not_on(device: str, backend: str | None) -> str | None:
    if device not in ("cpu", "cuda") or (device == "cuda" and torch.version.hip):
        return f"voxconv does not run on this '{device}' device"
    name = backend or device
    if name not in _STATUSES:
        _STATUSES[name] = backend_status(name)
    available, detail = _STATUSES[name]
    if not available:
        return detail
    if device == "cuda" and not load_backend(name).reads_cuda_arrays:
        return f"the {name} back end takes no CUDA tensors"
    return None


_STATUSES: dict[str, tuple[bool, str]] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def allows_tf32(device: str) -> bool:
    """Whether PyTorch's own float32 convolution may use TF32 there."""
    return device == "cuda" and torch.backends.cudnn.conv.fp32_precision == "tf32"


def why_not_these(tensors: Sequence[Any], backend: str | None, autocast: bool) -> str | None:
    """Why operands are left to PyTorch, which also words any error in them; or None."""
    first = tensors[0]
    for tensor in tensors:
        if tensor.dtype not in DTYPES:
            return f"voxconv does not compute in {tensor.dtype}"
        if tensor.device != first.device or (tensor.dtype != first.dtype and not autocast):
            return "its operands differ in dtype or device"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "a tensor is not dense"
    reason: str | None = why_not_on(first.device.type, backend)
    return reason


def is_monai_tensor(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == (
        "monai.data.meta_tensor",
        "MetaTensor",
    )


def _has_own_operators(tensor: Any) -> bool:
    """Then PyTorch's function may mean something else on it, such as decoding a weight."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return True
    inherited = (torch.Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__)
    own = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return own not in inherited and not is_monai_tensor(tensor)


def why_not_now(tensors: Sequence[Any], backend: str | None) -> str | None:
    """Likewise, for a module that is being called."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "gradients are needed; call it under torch.no_grad()"
    if torch.onnx.is_in_onnx_export():
        return "it is being exported to ONNX"
    if not torch.compiler.is_compiling():
        if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
            return "torch.jit or torch.func is tracing it"
        if torch.autograd.forward_ad._current_level >= 0:
            return "forward gradients may be needed"
        for tensor in tensors:
            if _has_own_operators(tensor):
                return f"a {type(tensor).__name__} has its own operators"
    device = tensors[0].device.type
    autocast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return why_not_these(tensors, backend, autocast)
