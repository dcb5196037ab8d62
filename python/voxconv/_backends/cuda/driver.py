"""Every call to the CUDA driver: the only Python code that needs a real GPU."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from voxconv._backends.cuda.device import stream_identity
from voxconv._backends.cuda.models import GpuModel
from voxconv._errors import BackendUnavailable, KernelError

MIN_VERSION = (13, 0)
MIN_DRIVER = 580  # The first series for that.


@functools.cache
def _api() -> Any:
    """cuda.bindings.driver, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise BackendUnavailable(
            "the cuda back end needs the package cuda-bindings, 12.9.4 or later."
        ) from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:  # Without libcuda it raises, and gives no status.
        raise BackendUnavailable(
            "the cuda back end needs the NVIDIA driver, and libcuda.so.1 was not found."
        ) from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendUnavailable(f"the NVIDIA driver did not start: {_explain(driver, status)}.")
    found = _version(driver)
    if found < MIN_VERSION:
        raise BackendUnavailable(
            "the cuda back end needs a driver for CUDA {}.{} or later, but this one is for "
            "{}.{}. Install NVIDIA's driver {} or later.".format(*MIN_VERSION, *found, MIN_DRIVER)
        )
    return driver


def _explain(api: Any, status: Any) -> str:
    _, text = api.cuGetErrorString(status)
    return f"{status.name} ({(text or b'unknown').decode()})"


def _version(api: Any) -> tuple[int, int]:
    _, number = api.cuDriverGetVersion()
    return number // 1000, number % 1000 // 10


def _call(name: str, *arguments: object) -> Any:
    api = _api()
    status, *results = getattr(api, name)(*arguments)
    if status == api.CUresult.CUDA_SUCCESS:
        return results[0] if results else None
    error = MemoryError if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY else KernelError
    raise error(f"{name} failed with {_explain(api, status)}.")


def version() -> tuple[int, int]:
    return _version(_api())


def current_ordinal() -> int:
    """The device of this thread's context, or the first if it has none."""
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


def model_of(ordinal: int) -> GpuModel:
    count = _call("cuDeviceGetCount")
    if ordinal >= count:
        raise BackendUnavailable(f"there is no cuda:{ordinal}: the driver sees {count} GPUs.")
    device = _call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        key = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", key, device))

    # Clocks are in kHz, and memory moves data on both edges. Some devices report 0 for either.
    bandwidth = 2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return GpuModel(
        _call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
        (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        attribute("MULTIPROCESSOR_COUNT"),
        1e3 * attribute("CLOCK_RATE") or 1.5e9,
        bandwidth or 1e12,
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


@functools.cache
def _primary_context(ordinal: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal))


class PrimaryContext:
    """Makes current the context that frameworks use, and then restores the thread's own."""

    def __init__(self, ordinal: int) -> None:
        self._context = _primary_context(ordinal)
        self._handle, self._get_current = int(self._context), _api().cuCtxGetCurrent

    def is_current(self) -> bool:
        """Without `_call`, because every launch asks. On an error, entering will tell of it."""
        context = self._get_current()[1]
        return context is not None and int(context) == self._handle

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent", self._context)

    def __exit__(self, *exception: object) -> None:
        _call("cuCtxPopCurrent")


@contextlib.contextmanager
def releasing(ordinal: int) -> Iterator[None]:
    """For clean-up, which the garbage collector may start on any thread, and during a capture."""
    relaxed = _api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        # After a fault, every call fails with an error that has been reported already.
        with PrimaryContext(ordinal), contextlib.suppress(KernelError):
            yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", mode)


def _on_collection(owner: object, ordinal: int, *call: Any) -> None:
    def release() -> None:
        with releasing(ordinal):
            _call(*call)

    weakref.finalize(owner, release).atexit = False


class Memory:
    """Device memory that lives as long as this object.

    With a stream, it is allocated and freed in that stream's order, and the host does not wait. If
    it `outlives_stream`, its owner must wait for all work on it before letting go.
    """

    def __init__(
        self, ordinal: int, nbytes: int, stream: int | None = None, outlives_stream: bool = False
    ) -> None:
        if stream is None:
            self.address = int(_call("cuMemAlloc", nbytes))
        else:
            self.address = int(_call("cuMemAllocAsync", nbytes, stream))
        if stream is None or outlives_stream:
            _on_collection(self, ordinal, "cuMemFree", self.address)
        else:
            _on_collection(self, ordinal, "cuMemFreeAsync", self.address, stream)


def synchronize(stream: int) -> None:
    _call("cuStreamSynchronize", stream)


def copy_to_device(target: int, source: int, nbytes: int, stream: int) -> None:
    _call("cuMemcpyHtoDAsync", target, source, nbytes, stream)
    synchronize(stream)  # The source may be a temporary.


def copy_to_host(target: int, source: int, nbytes: int, stream: int) -> None:
    _call("cuMemcpyDtoHAsync", target, source, nbytes, stream)
    synchronize(stream)


def is_capturing(stream: int) -> bool:
    status = _call("cuStreamIsCapturing", stream)
    return bool(status != _api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


class Event:
    """Marks the work that is on a stream now."""

    def __init__(self, stream: int, timed: bool = False) -> None:
        flags = _api().CUevent_flags
        self.stream = stream_identity(stream)
        flag = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        self._event = _call("cuEventCreate", flag)
        _on_collection(self, current_ordinal(), "cuEventDestroy", self._event)
        _call("cuEventRecord", self._event, stream)

    def precede(self, stream: int) -> None:
        """Makes later work on `stream` wait for the marked work. The host does not wait."""
        flags = _api().CUevent_wait_flags
        # A capture may depend on an event from outside it only with this flag.
        flag = flags.CU_EVENT_WAIT_EXTERNAL if is_capturing(stream) else flags.CU_EVENT_WAIT_DEFAULT
        _call("cuStreamWaitEvent", stream, self._event, flag)

    def synchronize(self) -> None:
        _call("cuEventSynchronize", self._event)

    def seconds_since(self, start: "Event") -> float:
        self.synchronize()
        return float(_call("cuEventElapsedTime", start._event, self._event)) / 1e3
