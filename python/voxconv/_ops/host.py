"""A call's arrays as the reference and the checker want them: in NumPy, with channels last."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxconv._arrays import framework_of, to_numpy
from voxconv._ops.conv import Axis
from voxconv._ops.operands import Operands
from voxconv._ops.options import Options
from voxconv._ops.shapes import resolve_shapes

Float64 = NDArray[np.float64]


class HostCall(NamedTuple):
    """The arrays are views of the caller's, with five axes."""

    options: Options
    axes: tuple[Axis, ...]
    history: NDArray[Any]  # The frames that are read, which may be none.
    input: NDArray[Any]
    weight: NDArray[Any]
    bias: NDArray[Any] | None  # It broadcasts to the output.
    residual: NDArray[Any] | None
    output_shape: tuple[int, ...]  # In the caller's layout.

    @property
    def extents(self) -> tuple[int, ...]:
        """The output's N, Z, P and Q."""
        return len(self.input), *(axis.output for axis in self.axes)

    def to_callers_layout(self, y: NDArray[Any]) -> NDArray[Any]:
        y = y if self.options.channels_last else np.moveaxis(y, -1, 1)
        return y if len(self.output_shape) == 5 else y[0]


def with_channels_last(array: NDArray[Any], options: Options) -> NDArray[Any]:
    if array.ndim == 1:  # A value for each channel.
        return array.reshape(1, 1, 1, 1, -1)
    array = array[np.newaxis] if array.ndim == 4 else array
    return array if options.channels_last else np.moveaxis(array, 1, -1)


def read_call(options: Options, given: Operands[Any]) -> HostCall:
    for name in ("input", "weight"):
        framework_of(name, getattr(given, name))  # It refuses None.
    arrays = Operands(**{name: to_numpy(name, array) for name, array in given.items()})
    axes, frames, output_shape = resolve_shapes(options, arrays.map(lambda array: array.shape))
    views = arrays.map(lambda array: with_channels_last(array, options))
    history = views.input if views.history is None else views.history
    history = history[:, history.shape[1] - frames :]
    arrays_read = history, views.input, views.weight, views.bias, views.residual
    return HostCall(options, axes, *arrays_read, output_shape)
