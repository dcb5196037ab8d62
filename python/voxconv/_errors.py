"""The package's own exceptions."""


class BackendUnavailable(RuntimeError):
    """A back end cannot run here. The message says what is missing."""

    __module__ = "voxconv"


class KernelError(RuntimeError):
    """A kernel failed to launch or run. The message is CUDA's, or the emulator's."""

    __module__ = "voxconv"
