"""glibc's rand(), so that the published inputs come out the same with any C library."""

import numpy as np
from numpy.typing import NDArray

RAND_MAX = 2**31 - 1
LONG_LAG, SHORT_LAG = 31, 3
DISCARDED = 310


def rand(seed: int, count: int) -> NDArray[np.int64]:
    """The first `count` values after srand(seed), for a seed below 2^31."""
    state = [seed or 1]
    while len(state) < LONG_LAG:
        state.append(16807 * state[-1] % RAND_MAX)
    state += state[:SHORT_LAG]
    for _ in range(DISCARDED + count):
        state.append((state[-LONG_LAG] + state[-SHORT_LAG]) % 2**32)
    return np.array(state[len(state) - count :], np.int64) >> 1


def small_integers(seed: int, shape: tuple[int, ...]) -> NDArray[np.float16]:
    """llround(-2 + 4 * rand() / RAND_MAX), in memory order. RAND_MAX is odd, so none is a tie."""
    values = -2 + 4 * rand(seed, int(np.prod(shape))) / RAND_MAX
    return np.rint(values).astype(np.float16).reshape(shape)
