"""What the planner knows about a GPU."""

from typing import NamedTuple

from voxconv._scalars import one_of

KIB = 1 << 10
RESERVED_SHARED_BYTES = KIB  # For each resident block.
UNHIDDEN_SHARE = 0.2  # Of the work on the units that are not the bottleneck.


class GpuModel(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    clock_hz: float
    bytes_per_second: float
    shared_bytes: int  # The most that one block may opt in to.

    @property
    def tensor_rate(self) -> int:
        """Multiply-adds a cycle of one multiprocessor, for 16-bit mma.sync with float32 sums.

        It only ranks kernels, so a class of card is close enough.
        """
        if self.capability == (8, 0):
            return 1024
        if self.outgrows_mma:
            return 1280
        return 256 if self._is_geforce else 512

    @property
    def float16_sum_rate(self) -> int:
        """The same with float16 sums. GeForce cards are held to half of it with float32 ones."""
        return self.tensor_rate * (2 if self._is_geforce else 1)

    @property
    def outgrows_mma(self) -> bool:
        """Whether its full rate needs instructions that these kernels do not use."""
        return self.capability[0] in (9, 10)

    @property
    def _is_geforce(self) -> bool:
        return "GeForce" in self.name or self.name.startswith("rtx")

    @property
    def l2_rate(self) -> int:
        """Bytes a cycle that each multiprocessor gets from L2 when all of them ask."""
        return 32 if self.tensor_rate >= 1024 else 16


MODELS = {
    model.name: model
    for model in (
        GpuModel("a100", (8, 0), 108, 1.41e9, 2.04e12, 163 * KIB),
        GpuModel("rtx3090", (8, 6), 82, 1.70e9, 0.94e12, 99 * KIB),
        GpuModel("rtx4090", (8, 9), 128, 2.52e9, 1.01e12, 99 * KIB),
        GpuModel("l40s", (8, 9), 142, 2.52e9, 0.864e12, 99 * KIB),
        GpuModel("h100", (9, 0), 132, 1.83e9, 3.35e12, 227 * KIB),
        GpuModel("b200", (10, 0), 148, 1.86e9, 7.7e12, 227 * KIB),
        GpuModel("rtx5090", (12, 0), 170, 2.41e9, 1.79e12, 99 * KIB),
    )
}


def overlapped(*times: float) -> float:
    """The time for work on several units at once."""
    return max(times) + UNHIDDEN_SHARE * (sum(times) - max(times))


def named_model(name: str) -> GpuModel:
    """Takes "RTX 4090" as well as "rtx4090"."""
    if isinstance(name, str) and (plain := "".join(filter(str.isalnum, name.lower()))) in MODELS:
        name = plain
    return MODELS[one_of("device", name, MODELS)]
