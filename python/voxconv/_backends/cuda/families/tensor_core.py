"""The families that are built on CUTLASS's multistage main loop.

The model of their time counts wasted tile area, the last partial wave, and traffic at each level.
Its constants are round figures for the architectures, and have not been fitted to a GPU.
"""

from voxconv._arrays import Tensor, ceil_div
from voxconv._backends.cuda.families.base import COMMON_FEATURES, WARP_SIZE, Family, Kernel
from voxconv._backends.cuda.models import RESERVED_SHARED_BYTES, GpuModel, overlapped
from voxconv._backends.cuda.packing import SPATIAL, Packing, for_tensor_cores, in_vectors
from voxconv._ops import Conv
from voxconv._ops.features import features

INT32_LIMIT = 2**31
MAX_GRID_YZ = 65535
OUTPUT_ROWS = (0, *SPATIAL)

# For one multiprocessor.
SHARED_BYTES_PER_CYCLE = 128
OUTPUTS_PER_CYCLE = 8
REGISTERS = 65536
MAX_THREADS = 1536
LOAD_LATENCY_CYCLES = 600
BARRIER_CYCLES = 30

# Tensor-core time, against that for as many 16-bit products.
SLOWDOWN = {"float16": 1, "bfloat16": 1, "tfloat32": 2, "float32": 6}
CHAIN_SLOWDOWN = 1.1  # For adding chains of float16 sums into float32.


class TensorCore(Family):
    uses_tensor_cores = True
    step_slowdown = 1.0

    def packing(self, op: Conv) -> tuple[Conv, Packing]:
        return for_tensor_cores(op)

    def arguments(self, core: Conv) -> Conv:
        return core._replace(weight=_with_step(core.weight, SPATIAL))

    def type_refusal(self, kernel: Kernel, op: Conv) -> str | None:
        if kernel.dtype != op.input.dtype:
            return f"it takes {kernel.dtype}, and the input is {op.input.dtype}"
        if kernel.output not in ("any", op.destination.dtype):
            return f"it writes {kernel.output}, and the result is {op.destination.dtype}"
        if kernel.input == "tfloat32" and not op.fast_math:
            return "TF32 needs fast_math=True"
        if kernel.input == "float16sums" and not op.float16_sums:
            return 'float16 sums need accumulate="float16"'
        channels, vector = op.group_in_channels, op.input.vector
        if op.groups > 1 and channels % vector != 0:
            return f"a group's channels must be a multiple of {vector}, and are {channels}"
        return None

    def refusal(self, kernel: Kernel, core: Conv, model: GpuModel) -> str | None:
        if kernel.shared_bytes > model.shared_bytes:
            return (
                f"it needs {kernel.shared_bytes} bytes of shared memory, "
                f"and {model.name} allows {model.shared_bytes}"
            )
        if core.groups > MAX_GRID_YZ:
            return f"it takes at most {MAX_GRID_YZ} groups, and there are {core.groups}"
        if max(core.out_channels, core.group_in_channels) * core.taps > 2**30:
            return f"its weight of shape {core.weight.shape} is too large to index"
        return None

    def cycles(self, kernel: Kernel, core: Conv, splits: int, model: GpuModel) -> float:
        rows, columns, depth = kernel.tile
        loaded = (rows + columns) * kernel.row_bytes
        fragments = kernel.warps * sum(kernel.warp) * kernel.row_bytes
        step = BARRIER_CYCLES + overlapped(
            rows * columns * depth * _slowdown(kernel, model) / model.tensor_rate,
            (loaded + fragments) / SHARED_BYTES_PER_CYCLE,
            loaded / model.l2_rate,
        )
        # The busiest multiprocessor sets the time. With few blocks on it, it waits for loads.
        steps = ceil_div(kernel.steps(core), splits)
        blocks = ceil_div(kernel.tiles(core) * splits, model.multiprocessors)
        waves = ceil_div(blocks, resident_blocks(kernel, model))
        busy = blocks * (steps * step * self.step_slowdown + rows * columns / OUTPUTS_PER_CYCLE)
        waiting = waves * LOAD_LATENCY_CYCLES * (1 + steps / (kernel.stages - 1))
        return overlapped(busy, waiting)


class Fused(TensorCore):
    features = COMMON_FEATURES
    splits_k = True


class Stock(TensorCore):
    """CUTLASS's own DefaultConv3dFprop, with one of its iterators."""

    features = features("alpha bias")
    is_stock = True

    def __init__(self, max_extent: int = INT32_LIMIT, step_slowdown: float = 1.0) -> None:
        self.max_extent = max_extent
        self.step_slowdown = step_slowdown

    def arguments(self, core: Conv) -> Conv:
        destination = _with_step(core.destination, OUTPUT_ROWS)
        return super().arguments(core)._replace(destination=destination)

    def refusal(self, kernel: Kernel, core: Conv, model: GpuModel) -> str | None:
        """CUTLASS's own can_implement passes most of these, and then computes a wrong result."""
        if reason := super().refusal(kernel, core, model):
            return reason
        bias, output = core.epilogue.bias, core.destination
        # Addresses are formed for the padding too.
        padded = (max(axis.lo, 0) + axis.input + max(axis.hi, 0) for axis in core.axes)
        input = core.input._replace(shape=(*core.input.shape[:2], *padded))
        fit_32_bits = all(
            min(tensor.strides) >= 0 and max(tensor.bounds()[1], tensor.nbytes) < INT32_LIMIT
            for tensor in (input, core.weight, output)
        )
        packed_bias = bias is None or (bias.dtype == output.dtype and in_vectors(bias))
        longest, tiles = max(core.weight.shape[2:]), ceil_div(core.out_channels, kernel.tile[1])
        whole = f"whose channels are a multiple of {output.vector}"
        rules = {
            "an aligned, packed bias of the result's dtype": packed_bias,
            f"an aligned channels-last result {whole}": in_vectors(output),
            "evenly spaced output rows": output.merged_stride(OUTPUT_ROWS) is not None,
            "operands that span less than 2 GiB, with no negative stride": fit_32_bits,
            f"filter extents of at most {self.max_extent}": longest <= self.max_extent,
            f"at most {MAX_GRID_YZ} tiles of output channels": tiles <= MAX_GRID_YZ,
        }
        broken = [rule for rule, holds in rules.items() if not holds]
        return f"stock CUTLASS needs {'; '.join(broken)}" if broken else None


def _slowdown(kernel: Kernel, model: GpuModel) -> float:
    if kernel.input == "float16sums":
        return CHAIN_SLOWDOWN * model.tensor_rate / model.float16_sum_rate
    return SLOWDOWN[kernel.input]


def resident_blocks(kernel: Kernel, model: GpuModel) -> int:
    """How many blocks one multiprocessor holds at once."""
    sums = kernel.warp[0] * kernel.warp[1] // WARP_SIZE
    sums += sums // 2 * (kernel.input == "float16sums")
    registers = min(sums + kernel.warp[0] + kernel.warp[1], 255)
    threads = kernel.warps * WARP_SIZE
    reserved = RESERVED_SHARED_BYTES
    by_memory = (model.shared_bytes + reserved) // (kernel.shared_bytes + reserved)
    return max(1, min(by_memory, REGISTERS // (registers * threads), MAX_THREADS // threads))


def _with_step(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Kernels walk `axes` by the stride of W alone, which has none if it is one element long."""
    return tensor._replace(strides=(*tensor.strides[:4], tensor.merged_stride(axes) or 0))
