"""Every call to wgpu: choosing an adapter, buffers, pipelines and dispatches."""

import contextlib
import functools
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxconv._errors import BackendUnavailable, KernelError

VARIABLE = "VOXCONV_WEBGPU_ADAPTER"
KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
MAX_BINDING_BYTES = 256 << 20  # Larger pieces would gain nothing, and each is staged on the host.


class Limits(NamedTuple):
    binding_bytes: int
    workgroups: int  # Along each axis of a dispatch.


def choose_adapter(adapters: Sequence[Any], wanted: str) -> Any:
    """`wanted` is part of a name, or empty. A real GPU comes first, and OpenGL last."""
    if not adapters:
        raise BackendUnavailable(
            "the webgpu back end found no adapter. Install your GPU's Vulkan driver, or for a "
            "software one, Debian's or Ubuntu's package mesa-vulkan-drivers."
        )
    matching = [adapter for adapter in adapters if wanted.lower() in _name(adapter).lower()]
    if not matching:
        names = ", ".join(repr(_name(adapter)) for adapter in adapters)
        raise BackendUnavailable(f"{VARIABLE}={wanted!r} is in no adapter's name: {names}.")

    def rank(adapter: Any) -> tuple[bool, bool, int]:
        kind = adapter.info["adapter_type"]
        is_opengl = adapter.info["backend_type"].startswith("OpenGL")
        return kind == "CPU", is_opengl, KINDS.index(kind if kind in KINDS else "Unknown")

    return min(matching, key=rank)


def _name(adapter: Any) -> str:
    return f"{adapter.info['device']} through {adapter.info['backend_type']}"


class Device:
    def __init__(self, wanted: str) -> None:
        try:
            import wgpu
        except ImportError as error:
            raise BackendUnavailable(
                "the webgpu back end needs the package wgpu. Install voxconv's extra `webgpu`."
            ) from error
        self._wgpu = wgpu
        try:
            adapter = choose_adapter(wgpu.gpu.enumerate_adapters_sync(), wanted)
            self._device = adapter.request_device_sync()
        except BackendUnavailable:
            raise
        except (RuntimeError, OSError, wgpu.GPUError) as error:
            raise BackendUnavailable(
                f"the webgpu back end's adapter did not start: {error}"
            ) from error
        self.is_software: bool = adapter.info["adapter_type"] == "CPU"
        self.name = _name(adapter)
        limits = self._device.limits
        binding = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        workgroups = limits["max-compute-workgroups-per-dimension"]
        self.limits = Limits(min(binding, MAX_BINDING_BYTES), min(workgroups, 65535))
        self._pipelines: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """All other methods are called inside this."""
        with self._lock:
            try:
                yield
            except self._wgpu.GPUOutOfMemoryError as error:
                raise MemoryError(f"{self.name} is out of memory: {error}") from error
            except self._wgpu.GPUError as error:
                raise KernelError(f"WebGPU failed on {self.name}: {error}") from error

    def pipeline(
        self, files: tuple[str, ...], input_dtype: str, output_dtype: str, entry: str = "main"
    ) -> Any:
        key = files, input_dtype, output_dtype, entry
        if key not in self._pipelines:
            folder = resources.files(__package__)
            code = "\n".join(
                [
                    f"const INPUT_TYPE = {input_dtype.upper()};",
                    f"const OUTPUT_TYPE = {output_dtype.upper()};",
                    *(folder.joinpath(f"{name}.wgsl").read_text() for name in ("elements", *files)),
                ]
            )
            stage = {"module": self._device.create_shader_module(code=code), "entry_point": entry}
            self._pipelines[key] = self._device.create_compute_pipeline(
                layout="auto", compute=stage
            )
        return self._pipelines[key]

    def allocate(self, nbytes: int) -> Any:
        usage = self._wgpu.BufferUsage
        return self._device.create_buffer(size=nbytes, usage=usage.STORAGE | usage.COPY_SRC)

    def upload(self, array: NDArray[Any], uniform: bool = False) -> Any:
        usage = self._wgpu.BufferUsage
        return self._device.create_buffer_with_data(
            data=array.reshape(-1).view(np.uint8),
            usage=usage.UNIFORM if uniform else usage.STORAGE | usage.COPY_SRC,
        )

    def dispatch(self, pipeline: Any, buffers: Sequence[Any], grid: tuple[int, ...]) -> None:
        entries = [
            {"binding": index, "resource": {"buffer": buffer, "offset": 0, "size": buffer.size}}
            for index, buffer in enumerate(buffers)
        ]
        layout = pipeline.get_bind_group_layout(0)
        bindings = self._device.create_bind_group(layout=layout, entries=entries)
        encoder = self._device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, bindings)
        work.dispatch_workgroups(*grid)
        work.end()
        self._device.queue.submit([encoder.finish()])

    def download(self, buffer: Any) -> NDArray[np.uint8]:
        return np.frombuffer(self._device.queue.read_buffer(buffer), np.uint8)


_device = functools.cache(Device)
_owners: list[int] = []


def open_device() -> Device:
    if _owners and _owners[0] != os.getpid():
        raise BackendUnavailable(
            "the webgpu back end cannot run in a process that was forked after its first use. "
            "Start processes with multiprocessing's 'spawn' method."
        )
    _owners[:] = [os.getpid()]
    return _device(os.environ.get(VARIABLE, ""))
