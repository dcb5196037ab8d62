"""Runs the real `cuda` back end on tests/native/stand_in_driver.cpp, with emulated kernels.

The stand-in has to be the libcuda.so.1 that the process finds, so it needs a process of its own,
with its folder on LD_LIBRARY_PATH.
"""

import contextlib
import ctypes
import functools
from unittest import mock

import numpy as np

from helpers import native_programs
from voxconv._arrays import dlpack, framework_of
from voxconv._arrays.array import Array
from voxconv._arrays.framework import NO_CHANGE
from voxconv._arrays.pytorch import PyTorch
from voxconv._backends.cuda import driver, hardware
from voxconv._backends.cuda.emulator import EmulatedDevice
from voxconv._runtime import path
from voxconv._runtime.shortcut import Shortcuts

library = ctypes.CDLL(str(native_programs() / "libcuda.so.1"))
library.stand_in_take_journal.restype = ctypes.c_char_p
library.stand_in_owner.argtypes = ctypes.c_uint64, ctypes.c_size_t
library.stand_in_capture.argtypes = (ctypes.c_void_p,)
_posing = []


def take_journal():
    return library.stand_in_take_journal().decode().splitlines()


@contextlib.contextmanager
def capturing(stream):
    library.stand_in_capture(stream)
    try:
        yield
    finally:
        library.stand_in_capture(None)


class NotedKernels:
    """The emulator's module, with each launch noted in the driver's journal."""

    def __init__(self, module):
        self.Op, self.NormOp = module.Op, module.NormOp
        self.launch_experiment = module.launch_experiment
        for name in ("launch", "launch_norm", "launch_statistics", "launch_trilinear"):
            setattr(self, name, functools.partial(self._noted, getattr(module, name)))

    @staticmethod
    def _noted(launch, *arguments):
        library.stand_in_note(f"launch {arguments[-1]}".encode())
        launch(*arguments)


class StandInDevice(hardware.CudaDevice):
    def __init__(self, ordinal):
        super().__init__(ordinal)
        self.emulated = EmulatedDevice(self.model, reverse_order=False)
        self.kernels = NotedKernels(self.emulated.kernels)

    def launch(self, batch, addresses, stream):
        assert library.stand_in_current_device() == self.ordinal
        for name in () if _posing else batch.tensors.keys() & addresses:
            low, high = batch.tensors[name].bounds()
            first = addresses[name] + batch.tensors[name].offset
            assert library.stand_in_owner(first + low, high - low) == self.ordinal, name
        self.emulated.current()
        self.emulated.launch(batch, addresses, stream)


def install():
    assert driver.model_of(0).name.startswith("Stand-in"), "LD_LIBRARY_PATH lacks the stand-in"
    hardware._device = functools.cache(StandInDevice)


@contextlib.contextmanager
def tensors_posing_as(ordinal):
    """voxconv takes CPU tensors for this GPU's. It gives the stack of their current streams."""
    streams = [0]

    def ordinal_of(device):
        return ordinal

    def find_device(self):
        self._place = self.like.device
        return ordinal

    @contextlib.contextmanager
    def switched(stream):
        streams.append(stream)
        yield
        streams.pop()

    def on_stream(self):
        return NO_CHANGE if self.stream == self.current_stream() else switched(self.stream)

    methods = {"find_device": find_device, "current_stream": lambda self: streams[-1]}
    with (
        mock.patch.multiple(PyTorch, on_stream=on_stream, **methods),
        mock.patch("voxconv.torch._eligibility.ordinal_of", ordinal_of),
        mock.patch("voxconv.torch._cudnn.ordinal_of", ordinal_of),
        # Their keys have the tensors' real device.
        mock.patch("voxconv.torch._choice._choices", {}),
        mock.patch("voxconv.torch._fusion.cache._known", {}),
        mock.patch.object(path.run.__self__, "_shortcuts", Shortcuts()),
        mock.patch(f"{__name__}._posing", [ordinal]),
        driver.PrimaryContext(ordinal),
    ):
        yield streams


class DeviceArray:
    """A DLPack producer in the stand-in's memory, whose capsules are marked as CUDA's."""

    def __init__(self, values, ordinal=0, byte_offset=48):
        self.ordinal, self.byte_offset, self.streams = ordinal, byte_offset, []
        with driver.PrimaryContext(ordinal):
            self.memory = driver.Memory(ordinal, values.nbytes + byte_offset)
        tensor = framework_of("values", values).view().tensor
        self.values = Array(tensor, self.memory.address + byte_offset, None, True, None).numpy()
        np.copyto(self.values, values)

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, max_version):
        self.streams.append(stream)
        capsule = self.values.__dlpack__(max_version=max_version)
        tensor, _ = dlpack.open_capsule(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.data, tensor.byte_offset = self.memory.address, self.byte_offset
        return capsule
