"""The fused convolution in float64, written to be verified by eye.

It joins and pads whole arrays with NumPy, so it shares no index arithmetic with any kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from voxconv._ops import Axis, Operands
from voxconv._ops.host import read_call
from voxconv._ops.options import Activation, Keywords, Options, Padding, PaddingMode, PerAxis

__all__ = ["conv3d"]

_Array = NDArray[np.float64]
_NUMPY_MODES: dict[str, Any] = {
    "zeros": "constant",
    "replicate": "edge",
    "reflect": "reflect",
    "circular": "wrap",
}
_erf = np.vectorize(math.erf, otypes=[np.float64])
_ACTIVATIONS: dict[str, Callable[[_Array, float], _Array]] = {
    "none": lambda y, _: y,
    "relu": lambda y, _: np.where(y < 0, 0, y),
    "leaky_relu": lambda y, slope: np.where(y < 0, slope * y, y),
    "silu": lambda y, _: y / (1 + np.exp(-y)),
    "gelu": lambda y, _: y / 2 * (1 + _erf(y / math.sqrt(2))),
    "gelu_tanh": lambda y, _: y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
}


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    history: Any = None,
    alpha: float = 1.0,
    residual: Any = None,
    activation: Activation = None,
    layout: str = "NCDHW",
) -> NDArray[np.float64]:
    """`voxconv.conv3d` for arrays of any real dtype, as a float64 NumPy array."""
    options = Keywords.among(locals()).parse()
    call = read_call(options, Operands(input, weight, bias, history, residual))
    x = np.concatenate([call.history, call.input], axis=1, dtype=np.float64, casting="unsafe")
    for dim, axis in enumerate(call.axes, start=1):
        x = _pad(x, dim, axis)
    with np.errstate(all="ignore"):
        y = options.epilogue.alpha * _convolve(x, call.weight.astype(np.float64), call.axes)
        for term in (call.bias, call.residual):
            if term is not None:
                y += term.astype(np.float64)
        return np.ascontiguousarray(call.to_callers_layout(_activate(y, options)))


def _pad(x: NDArray[Any], dim: int, axis: Axis) -> NDArray[Any]:
    widths = [(axis.lo, axis.hi) if other == dim else (0, 0) for other in range(x.ndim)]
    return np.asarray(np.pad(x, widths, _NUMPY_MODES[axis.padding_mode]))


def _convolve(x: _Array, w: _Array, axes: Sequence[Axis]) -> _Array:
    """`x` is (N, D, H, W, C), joined and padded, and `w` is (K, T, R, S, C / groups)."""
    filters, *taps, channels = w.shape
    groups = x.shape[-1] // channels
    outputs = (len(x), *(axis.output for axis in axes))
    y = np.zeros((groups, math.prod(outputs), filters // groups))
    for tap in np.ndindex(*taps):
        # The input that this tap meets, at every output position.
        steps = (slice(t * a.dilation, None, a.stride) for t, a in zip(tap, axes, strict=True))
        seen = x[:, *steps][:, : outputs[1], : outputs[2], : outputs[3]]
        left = seen.reshape(-1, groups, channels).swapaxes(0, 1)
        right = np.ascontiguousarray(w[:, *tap]).reshape(groups, -1, channels).swapaxes(1, 2)
        y += np.ascontiguousarray(left) @ right
    return y.swapaxes(0, 1).reshape(*outputs, filters)


def _activate(y: _Array, options: Options) -> _Array:
    return _ACTIVATIONS[options.epilogue.activation](y, options.epilogue.slope)
