"""What the tests that draw whole calls have in common."""

import math

import numpy as np
from hypothesis import strategies as st

from voxconv._arrays.tensor import CHANNELS_LAST, CONTIGUOUS

GUARD = 77


def in_some_order(draw, array):
    """A copy that is a view, with guard values all around it in its `.base`."""
    order = draw(st.sampled_from([CHANNELS_LAST, CHANNELS_LAST, CONTIGUOUS, None]))
    order = order or draw(st.permutations(CONTIGUOUS))
    shape = [array.shape[axis] for axis in order]
    index = [slice(None)] * 5
    if draw(st.integers(0, 2)) == 0:
        axis, step = draw(st.integers(0, 4)), draw(st.sampled_from([1, 1, 2, -1]))
        index[axis] = (
            slice(shape[axis] * abs(step), None, abs(step))
            if step > 0
            else slice(None, shape[axis] - 1, -1)
        )
        shape[axis] *= 2 * abs(step)
    margin = draw(st.sampled_from([64, 64, 65]))
    memory = np.full(math.prod(shape) + 2 * margin, GUARD, array.dtype)
    view = memory[margin:-margin].reshape(shape)[*index].transpose(np.argsort(order))
    view[...] = array
    return view
