"""A row of the kernel table, and what its family must say."""

import abc
from typing import NamedTuple

from voxconv._arrays.tensor import NUMPY_DTYPES, VECTOR_BYTES, ceil_div, round_up
from voxconv._backends.cuda.models import GpuModel
from voxconv._backends.cuda.packing import Packing
from voxconv._ops import Conv
from voxconv._ops.features import Features, features

WARP_SIZE = 32
RUN_LENGTH = 4  # As in cpp/cuda/common/epilogue.cuh.
# What a kernel takes that is built on that header and on cpp/common/padding.h.
COMMON_FEATURES = features(
    "groups history replicate reflect circular "
    "alpha bias residual relu leaky_relu slope silu gelu gelu_tanh"
)


class Family(abc.ABC):
    """In its methods, `core` is what the kernel itself gets: one piece, after any packing."""

    features: Features
    uses_tensor_cores = False
    is_stock = False
    splits_k = False
    runs_in_pieces = True

    @abc.abstractmethod
    def packing(self, op: Conv) -> tuple[Conv, Packing]: ...

    @abc.abstractmethod
    def cycles(self, kernel: "Kernel", core: Conv, splits: int, model: GpuModel) -> float:
        """A model of one launch's time, which serves only to rank kernels."""

    def type_refusal(self, kernel: "Kernel", op: Conv) -> str | None:
        return None

    def refusal(self, kernel: "Kernel", core: Conv, model: GpuModel) -> str | None:
        return None

    def arguments(self, core: Conv) -> Conv:
        """The same op, described as the launch function wants it."""
        return core


class Kernel(NamedTuple):
    name: str
    capability: tuple[int, int]
    family: Family
    input: str = "any"
    output: str = "any"
    tile: tuple[int, ...] = ()
    warp: tuple[int, ...] = ()
    stages: int = 0

    @property
    def dtype(self) -> str:
        return {"tfloat32": "float32", "float16sums": "float16"}.get(self.input, self.input)

    @property
    def warps(self) -> int:
        return (self.tile[0] // self.warp[0]) * (self.tile[1] // self.warp[1])

    @property
    def row_bytes(self) -> int:
        """The bytes that one step takes from one position, or from one filter."""
        return self.tile[2] * NUMPY_DTYPES[self.dtype].itemsize

    @property
    def shared_bytes(self) -> int:
        pass_rows = self.warps * WARP_SIZE * VECTOR_BYTES // self.row_bytes
        return self.stages * (self.tile[0] + round_up(self.tile[1], pass_rows)) * self.row_bytes

    def steps(self, core: Conv) -> int:
        """The length of a tensor-core kernel's whole reduction."""
        return core.taps * ceil_div(core.group_in_channels, self.tile[2])

    def tiles(self, core: Conv) -> int:
        column_tiles = core.groups * ceil_div(core.group_out_channels, self.tile[1])
        return ceil_div(core.positions, self.tile[0]) * column_tiles
