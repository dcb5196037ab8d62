"""Which convolutions voxconv takes over from PyTorch, and at what precision."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from voxconv._backends import backend_status, load_backend
from voxconv._errors import BackendUnavailable

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def ordinal_of(device: Any) -> int | None:
    return int(device.index) if device.type == "cuda" else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def why_not_on(kind: str, ordinal: int | None, backend: str | None) -> str | None:
    if kind not in ("cpu", "cuda") or (kind == "cuda" and torch.version.hip):
        return f"voxconv does not run on this '{kind}' device"
    return _why_not_with(backend or ("cpu" if ordinal is None else "cuda"), ordinal)


@functools.cache
def _why_not_with(name: str, ordinal: int | None) -> str | None:
    """One machine may have GPUs that we can use, and others. It warns once of each of those."""
    if ordinal is None:
        is_available, detail = backend_status(name)
        return None if is_available else detail
    if not (backend := load_backend(name)).reads_cuda_arrays:
        return f"the {name} back end takes no CUDA tensors"
    try:
        backend.target(ordinal, None)
    except BackendUnavailable as error:
        warnings.warn(f"voxconv leaves cuda:{ordinal} to PyTorch: {error}", stacklevel=1)
        return str(error)
    return None


def allows_tf32(input: Any) -> bool:
    """Whether PyTorch's own convolution of this may use TF32."""
    return input.dtype == torch.float32 and ordinal_of(input.device) is not None and _uses_tf32()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _uses_tf32() -> bool:
    """Without cuDNN, a convolution is a product of matrices, which has its own setting."""
    backends = torch.backends
    settings = backends.cudnn.conv if backends.cudnn.enabled else backends.cuda.matmul
    return bool(settings.fp32_precision == "tf32")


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
    reason: str | None = why_not_on(first.device.type, ordinal_of(first.device), backend)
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


def needs_gradients(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def why_not_now(tensors: Sequence[Any], backend: str | None) -> str | None:
    """Likewise, for a module that is being called."""
    if needs_gradients(tensors):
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
