"""How many threads the CPU back end uses."""

import os
import sys

from voxconv._scalars import INT_LIMIT, integer

# Each thread takes memory, and those beyond the processors gain nothing.
MAX_THREADS = max(256, os.cpu_count() or 1)

chosen: int | None = None


def set_num_threads(n: int) -> None:
    """Limits the CPU back end to `n` threads. Results do not depend on it.

    It may be up to 256, or the number of processors if that is more.

    The default is PyTorch's number once that is imported. Before, it is OMP_NUM_THREADS, or else
    the number of processors that the process may run on.
    """
    global chosen
    chosen = integer("the number of threads", n, minimum=1, limit=MAX_THREADS + 1)


def asked_for() -> int | None:
    """The part of the choice that a program can change as it runs."""
    if chosen is not None:
        return chosen
    get = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return get and int(get())


def num_threads() -> int:
    if (asked := asked_for()) is not None:
        return min(asked, MAX_THREADS)
    # It may list a number for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and 0 < int(outermost) < INT_LIMIT:
        return min(int(outermost), MAX_THREADS)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
