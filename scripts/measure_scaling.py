"""The cpu back end's time and memory on each layer's small input, and on one ten times larger.

Memory is the growth of the resident set over a first call, less the result, in a fresh process.
"""

import functools
import multiprocessing
import statistics
from typing import Any

import voxconv
from voxconv._backends.base import wall_clock
from voxconv._tools.bench.model import resident_growth
from voxconv._tools.bench.timing import time_in_turns
from voxconv._tools.layers import Layer, layers, normal_arrays

THREADS, RUNS, FACTOR = 2, 7, 10


def arguments(layer: Layer, factor: int) -> dict[str, Any]:
    shape = list(layer.small_input)
    shape[0 if shape[0] > 1 else 3] *= factor
    return layer.arguments(shape, normal_arrays("float32"))


def extra_mib(layer: Layer, factor: int) -> float:
    voxconv.set_num_threads(THREADS)
    given = arguments(layer, factor)
    result_bytes = voxconv.plan(**given).cost.bytes_written
    return (resident_growth(lambda: voxconv.conv3d(**given)) - result_bytes) / 2**20 / THREADS


def time_ratio(layer: Layer) -> float:
    calls = {str(n): functools.partial(voxconv.conv3d, **arguments(layer, n)) for n in (FACTOR, 1)}
    for call in calls.values():
        call()
    large, small = time_in_turns(calls, RUNS, wall_clock).values()
    return large.median / small.median


def main() -> None:
    voxconv.set_num_threads(THREADS)
    print(f"{'layer':<36}{'MiB a thread':>14}{'on the larger':>15}{'time ratio':>12}")
    rows = []
    for layer in layers().values():
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            small, large = (pool.apply(extra_mib, (layer, factor)) for factor in (1, FACTOR))
        rows.append((small, large, time_ratio(layer)))
        print("{:<36}{:14.1f}{:15.1f}{:12.2f}".format(layer.name, *rows[-1]), flush=True)
    columns = list(zip(*rows, strict=True))
    for name, summary in (("median", statistics.median), ("highest", max)):
        print("{:<36}{:14.1f}{:15.1f}{:12.2f}".format(name, *map(summary, columns)))


if __name__ == "__main__":
    main()
