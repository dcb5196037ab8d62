"""Reads a DLPack capsule. NumPy's own reader takes neither bfloat16 nor device memory."""

import ctypes
from typing import Any

from voxconv._arrays.array import Array, tensor_at
from voxconv._arrays.tensor import packed_strides

HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
READ_ONLY, IS_COPY = 1, 2
LEGACY_DEFAULT_STREAM = 1  # DLPack forbids CUDA's other name for it, 0.


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


# Prototypes of our own, because those on ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(producer: Any) -> int | None:
    kind, index = producer.__dlpack_device__()
    if kind not in HOST_DEVICES + CUDA_DEVICES:
        raise TypeError(
            f"arrays must be on the host or a CUDA device, but a {type(producer).__name__} is on "
            f"a device of DLPack type {int(kind)}."
        )
    return int(index) if kind in CUDA_DEVICES else None


def open_capsule(capsule: object) -> tuple[DLTensor, int]:
    """The tensor inside, and its flags. The capsule stays their owner."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return DLTensor.from_address(pointer), 0
    managed = DLManagedTensorVersioned.from_address(pointer)
    if name != b"dltensor_versioned" or managed.major != 1:
        raise TypeError(f"expected an unused capsule of DLPack 0 or 1, but got one named {name!r}.")
    return managed.tensor, managed.flags


def view(producer: Any, stream: int) -> Array:
    device = device_of(producer)
    # Naming the stream has the producer order its work before ours. The default would mean the
    # legacy stream, which breaks graph capture.
    keywords = {} if device is None else {"stream": stream or LEGACY_DEFAULT_STREAM}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:
        capsule = producer.__dlpack__(**keywords)

    tensor, flags = open_capsule(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides(shape)
    dtype = f"{TYPE_CODES.get(tensor.code, 'opaque')}{tensor.bits}"
    if tensor.lanes != 1:
        dtype += f"x{tensor.lanes}"
    address = (tensor.data or 0) + tensor.byte_offset
    writable = not flags & (READ_ONLY | IS_COPY)
    return Array(tensor_at(address, shape, strides, dtype), address, device, writable, capsule)
