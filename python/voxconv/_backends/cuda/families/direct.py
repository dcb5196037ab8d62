"""The families that multiply on the ordinary units."""

from voxconv._arrays.tensor import VECTOR_BYTES, ceil_div
from voxconv._backends.cuda.families.base import COMMON_FEATURES, RUN_LENGTH, Family, Kernel
from voxconv._backends.cuda.models import GpuModel
from voxconv._backends.cuda.packing import NO_AXES, Packing, reads_in_place
from voxconv._ops import Conv
from voxconv._ops.features import features

LANE_INSTRUCTIONS_PER_CYCLE = 64  # Of one multiprocessor.
CYCLES_PER_INSTRUCTION = 4  # Of a thread that has no others to hide behind.
LOCATE = 20  # The instructions that find the voxel under a tap.

# As in cpp/cuda/sm80/direct_channels_last.cuh.
SHARED_BYTES = 48 << 10
MAX_DEPTHWISE_VECTORS = 8


class DirectSimple(Family):
    features = COMMON_FEATURES | features("upsample spacing")
    runs_in_pieces = False

    def packing(self, op: Conv) -> tuple[Conv, Packing]:
        return op, Packing()

    def cycles(self, kernel: Kernel, core: Conv, splits: int, model: GpuModel) -> float:
        return _cycles(core, model, core.out_channels, 2 * LOCATE + 12 * core.group_in_channels)


class DirectChannelsLast(Family):
    features = COMMON_FEATURES

    def packing(self, op: Conv) -> tuple[Conv, Packing]:
        return op, Packing(input=None if reads_in_place(op) else NO_AXES)

    def cycles(self, kernel: Kernel, core: Conv, splits: int, model: GpuModel) -> float:
        channels, vector = core.group_in_channels, core.input.vector
        if _is_depthwise(core):
            return _cycles(core, model, ceil_div(core.out_channels, vector), LOCATE + 3 * vector)
        threads = core.groups * ceil_div(core.group_out_channels, RUN_LENGTH)
        instructions = LOCATE + 2 * max(channels, vector) + (2 + RUN_LENGTH) * channels
        return _cycles(core, model, threads, instructions)

    def refusal(self, kernel: Kernel, core: Conv, model: GpuModel) -> str | None:
        vectors = core.group_in_channels
        if _is_depthwise(core):
            vectors = min(ceil_div(core.in_channels, core.input.vector), MAX_DEPTHWISE_VECTORS)
        if (needed := core.taps * vectors * VECTOR_BYTES) > SHARED_BYTES:
            return f"a block's weights take {needed} bytes, and it has room for {SHARED_BYTES}"
        return None


def _cycles(core: Conv, model: GpuModel, threads: int, instructions: int) -> float:
    """From the threads for one position, and the instructions that each spends on one tap."""
    lanes = model.multiprocessors * LANE_INSTRUCTIONS_PER_CYCLE
    return core.taps * instructions * max(core.positions * threads / lanes, CYCLES_PER_INSTRUCTION)


def _is_depthwise(op: Conv) -> bool:
    return op.groups == op.in_channels == op.out_channels
