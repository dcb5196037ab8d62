"""The back ends, by name. Adding one takes a module here and a line in `_FACTORIES`."""

import functools
import importlib

from voxconv._backends.base import Backend
from voxconv._errors import BackendUnavailable
from voxconv._scalars import one_of

_FACTORIES = {
    "cuda": "cuda.hardware:CudaBackend",
    "cpu": "cpu.backend:CpuBackend",
    "emulator": "cuda.emulator:EmulatorBackend",
    "webgpu": "webgpu.backend:WebGpuBackend",
}
BACKEND_NAMES = tuple(_FACTORIES)


@functools.cache
def load_backend(name: str) -> Backend:
    module, _, factory = _FACTORIES[name].partition(":")
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), factory)()
    return backend


def available_backends() -> list[str]:
    """The names of the back ends that can run here. `voxconv info` says why another cannot."""
    return [name for name in BACKEND_NAMES if backend_status(name)[0]]


def backend_status(name: str) -> tuple[bool, str]:
    """Whether a back end is available, and what it runs on or what it lacks."""
    try:
        return True, load_backend(name).describe()
    except BackendUnavailable as error:
        return False, str(error)


def find_backend(name: str | None, device: int | None, stream: object = None) -> Backend:
    if name is None:
        name = "cpu" if device is None else "cuda"
    backend = load_backend(one_of("backend", name, BACKEND_NAMES))
    if device is not None and not backend.reads_cuda_arrays:
        raise ValueError(
            f"backend={name!r} needs arrays on the host, but these are on cuda:{device}."
        )
    if stream is not None and not backend.has_streams:
        raise ValueError(f"backend={name!r} has no streams, but stream={stream!r} was given.")
    return backend
