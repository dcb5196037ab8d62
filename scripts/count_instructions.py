"""Counts, on the emulator, what our fused kernel and the stock one execute for the same work.

These are counts of PTX instructions, bytes and bank conflicts. They say nothing of speed.
"""

import voxconv
from voxconv._backends.base import load_module
from voxconv._tools.layers import normal_arrays

TILES = ("128x256x64", "256x128x32", "128x128x32", "128x64x32", "256x32x32", "64x64x32")
COLUMNS = ("instructions", "global_bytes_read", "bank_conflicts")


def counts(kernel: str, channels: int) -> dict[str, int]:
    make = normal_arrays("float16")
    arrays = make((1, channels, 4, 16, 16)), make((128, channels, 3, 3, 3)), make((128,))
    emulator = load_module("_emulator")
    emulator.take_counters()
    voxconv.conv3d(*arrays, padding=1, backend="emulator", kernel=kernel)
    return dict(emulator.take_counters())


def main() -> None:
    print("tile, channels: fused / stock for", ", ".join(COLUMNS))
    for tile in TILES:
        for channels in (32, 128):
            ours, stock = (
                counts(f"{family}_f16_{tile}", channels) for family in ("fused", "optimized")
            )
            ratio = ours["instructions"] / stock["instructions"]
            pairs = "".join(f"{f'{ours[key]:,} / {stock[key]:,}':>26}" for key in COLUMNS)
            print(f"{tile:<11}{channels:4}{pairs}   instruction ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
