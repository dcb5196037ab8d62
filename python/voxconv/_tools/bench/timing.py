"""Times several contenders in turns, so that a noisy machine treats them all alike."""

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

from voxconv._backends.base import Stopwatch

MIN_RUN_SECONDS = 2e-3  # A shorter call is repeated within one run.
MAX_REPEATS = 1000
PATIENCE = 20  # A contender this many times slower than the first one gets fewer runs.


class Timing(NamedTuple):
    median: float  # In seconds.
    spread: float  # The distance between the quartiles, over the median.
    runs: int


def time_in_turns(
    contenders: Mapping[str, Callable[[], object]], runs: int, stopwatch: Stopwatch
) -> dict[str, Timing]:
    """Each contender must have been called once already."""
    first = {name: stopwatch(function) for name, function in contenders.items()}
    budget = PATIENCE * runs * max(next(iter(first.values())), MIN_RUN_SECONDS)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(runs):
        # Each follows a different neighbour in turn, whose leavings it finds in the caches.
        for name in names if turn % 2 == 0 else names[::-1]:
            if turn == 0 or sum(samples[name]) < budget:
                repeats = min(int(MIN_RUN_SECONDS / max(first[name], 1e-9)) + 1, MAX_REPEATS)
                samples[name].append(stopwatch(_repeated(contenders[name], repeats)) / repeats)
    return {name: _summary(times) for name, times in samples.items()}


def _repeated(function: Callable[[], object], repeats: int) -> Callable[[], None]:
    def run() -> None:
        for _ in range(repeats):
            function()

    return run


def _summary(times: list[float]) -> Timing:
    median = statistics.median(times)
    if len(times) == 1:
        return Timing(median, 0.0, 1)
    low, _, high = statistics.quantiles(times, method="inclusive")
    return Timing(median, (high - low) / median, len(times))
