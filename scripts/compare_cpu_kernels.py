"""Times each layer's likeliest CPU kernels, and says how near the planner's choice is to the best.

    python scripts/compare_cpu_kernels.py [INSTRUCTION_SET]

The default is the one that the planner takes.
"""

import dataclasses
import statistics
import sys

from voxconv._backends.base import wall_clock
from voxconv._tools.bench.job import Job
from voxconv._tools.layers import layers, normal_arrays

KERNELS = 6
TURNS = 3


def least_times(job: Job, instruction_set: str | None) -> dict[str, float]:
    """In the planner's order. Other work on the machine only ever adds time."""
    candidates = job.plan().candidates
    ending = instruction_set or candidates[0].rpartition("_")[2]
    own = [name for name in candidates if name.endswith(f"_{ending}")]
    arguments = job.arguments(normal_arrays(job.dtype))
    arguments["out"] = job.runner(arguments)()
    runs = {name: dataclasses.replace(job, kernel=name).runner(arguments) for name in own[:KERNELS]}
    turns = [{name: wall_clock(run) for name, run in runs.items()} for _ in range(TURNS)]
    return {name: min(turn[name] for turn in turns) for name in runs}


def main(instruction_set: str | None = None) -> None:
    for collection in ("layers", "kinds"):
        ratios = []
        for layer in layers(collection).values():
            times = least_times(Job(layer), instruction_set)
            ratios.append(next(iter(times.values())) / min(times.values()))
            listed = (f"{name.rpartition('_')[0]} {1e3 * each:.3g}" for name, each in times.items())
            print(f"{layer.name:<35}{ratios[-1]:5.2f}  {', '.join(listed)}", flush=True)
        mean = statistics.geometric_mean(ratios)
        print(f"{collection}.json: the choice takes {mean:.3f} times the best kernel's time\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
