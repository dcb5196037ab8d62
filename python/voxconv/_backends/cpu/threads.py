"""How many threads the CPU back end uses."""

import os

from voxconv._scalars import integer

chosen: int | None = None


def set_num_threads(n: int) -> None:
    """Limits the CPU back end to `n` threads. Results do not depend on it.

    The default is the number of processors that the process may run on.
    """
    global chosen
    chosen = integer("the number of threads", n, minimum=1)


def num_threads() -> int:
    if chosen is not None:
        return chosen
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
