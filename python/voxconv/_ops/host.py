"""A call's arrays as the reference and the checker want them: in NumPy, with channels last."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxconv._arrays import framework_of, to_numpy
from voxconv._ops.conv import Axis, Epilogue
from voxconv._ops.layouts import check_size
from voxconv._ops.norm import Normalization
from voxconv._ops.operands import Operands, Part
from voxconv._ops.options import Options
from voxconv._ops.shapes import resolve_shapes

Float64 = NDArray[np.float64]


class HostCall(NamedTuple):
    """The arrays are views of the caller's, with five axes."""

    options: Options
    axes: tuple[Axis, ...]
    history: NDArray[Any]  # The frames that are read, which may be none.
    parts: tuple[Part[NDArray[Any]], ...]
    norms: tuple[Normalization, ...]  # One for each part, without its tensors.
    weight: NDArray[Any]  # As it was given. A norm has an empty one.
    bias: NDArray[Any] | None  # It broadcasts to the output.
    residual: NDArray[Any] | None
    output_shape: tuple[int, ...]  # In the caller's layout.

    @property
    def input(self) -> NDArray[Any]:
        """The first part."""
        return self.parts[0].input

    @property
    def in_channels(self) -> int:
        return sum(part.input.shape[-1] for part in self.parts)

    @property
    def out_channels(self) -> int:
        return self.output_shape[-1 if self.options.channels_last else -4]

    @property
    def last_step(self) -> Epilogue | Normalization:
        """Whichever has the result's activation."""
        return self.options.epilogue if self.options.convolves else self.norms[0]

    @property
    def extents(self) -> tuple[int, ...]:
        """The output's N, Z, P and Q."""
        return len(self.input), *(axis.output for axis in self.axes)

    def to_callers_layout(self, y: NDArray[Any]) -> NDArray[Any]:
        y = y if self.options.channels_last else np.moveaxis(y, -1, 1)
        return y if len(self.output_shape) == 5 else y[0]


def with_channels_last(array: NDArray[Any], options: Options) -> NDArray[Any]:
    if array.ndim <= 2:  # A value for each channel, or each sample and channel.
        return np.atleast_2d(array)[:, np.newaxis, np.newaxis, np.newaxis]
    array = array[np.newaxis] if array.ndim == 4 else array
    return array if options.channels_last else np.moveaxis(array, 1, -1)


def read_call(options: Options, given: Operands[Any]) -> HostCall:
    framework_of("input", given.input)  # It refuses None.
    arrays = Operands.named({name: to_numpy(name, array) for name, array in given.items()})
    axes, frames, shape, norms = resolve_shapes(options, arrays.map(lambda array: array.shape))
    check_size(shape, 1)
    views = arrays.map(lambda array: with_channels_last(array, options))
    history = views.input if views.history is None else views.history
    history = history[:, history.shape[1] - frames :]
    parts, weight = tuple(views.parts(len(norms))), views.weight
    weight = np.empty((0,) * 5) if weight is None else weight
    return HostCall(options, axes, history, parts, norms, weight, views.bias, views.residual, shape)
