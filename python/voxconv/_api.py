"""The entry points."""

from typing import Any, SupportsIndex

from voxconv._arrays import framework_of
from voxconv._backends import find_backend
from voxconv._backends.base import Context, Plan
from voxconv._ops import Operands
from voxconv._ops.normed import Normed, unpack_either
from voxconv._ops.options import Activation, Keywords, Padding, PaddingMode, PerAxis
from voxconv._runtime.call import Call
from voxconv._runtime.dispatch import dispatch
from voxconv._runtime.planning import plan_for
from voxconv._runtime.prepared import Prepared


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
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    backend: str | None = None,
    kernel: str | None = None,
    stream: Any = None,
    upsample: PerAxis = 1,
    accumulate: str = "float32",
    winograd: bool = True,
) -> Any:
    """Computes activation(alpha * conv3d(pad(history ++ input), weight) + bias + residual).

    The positional arguments are those of `torch.nn.functional.conv3d`. Arrays may be of NumPy,
    PyTorch or any DLPack producer, with any strides, in float16, bfloat16 or float32. Products
    accumulate in float32, and the result is rounded once.

    On tensors it is a PyTorch operator, which can be compiled and exported and follows autocast,
    but has no backward pass.

    Args:
        input: An array, a `Normed` array, or a tuple of these, whose channels are joined. The
            order is norm, join, upsample, history, pad.
        upsample: Repeats each voxel so many times: one whole number, or one for each axis.
        padding: An int, one int or `(lo, hi)` pair for each axis, "valid", "same" or "causal".
        padding_mode: "zeros", "replicate", "reflect" or "circular"; or one for each axis.
        history: Frames that precede `input`. The last of them replace the front depth padding.
        residual: An array of the result's shape and dtype.
        activation: "relu", "leaky_relu", `("leaky_relu", slope)`, "silu", "gelu" or "gelu_tanh".
        layout: The order of the axes of input, weight and result: "NCDHW" or "NDHWC".
        out: The array to write to and return. It may be `residual`.
        out_dtype: The input's dtype, which is the default, or float32.
        fast_math: Allows TF32 on tensor cores, and inexact Winograd tiles on the CPU.
        accumulate: "float16" allows tensor cores to sum 128 float16 products at a time in float16,
            which GeForce cards do twice as fast. Those partial sums must stay below 65504.
        winograd: If false, the CPU sums the products themselves. That is slower, but an output
            whose products are all zero is then zero.
        backend: "cuda", "cpu", "webgpu" or "emulator". The default is where the arrays are.
        kernel: One of `plan(...).candidates`.
        stream: A CUDA stream or its handle. The default is the current one of input's library.

    Raises:
        ValueError, TypeError: An argument is wrong. Nothing has been written.
        BackendUnavailable: The back end cannot run on this machine.
        KernelError: A kernel failed.
    """
    # Spelled out for speed, and because torch.compile traces this function.
    keywords = Keywords._make((
        stride, padding, dilation, groups, padding_mode, alpha, activation, layout, out_dtype,
        fast_math, backend, kernel, stream, None, upsample, False, 0, (None,), True, False,
        accumulate, winograd,
    ))  # fmt: skip
    return dispatch(keywords, Operands(input, weight, bias, history, residual, out))


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: SupportsIndex = 1,
    dilation: PerAxis = 1,
    *,
    alpha: float = 1.0,
    residual: Any = None,
    activation: Activation = None,
    layout: str = "NCDHW",
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    backend: str | None = None,
    kernel: str | None = None,
    stream: Any = None,
    accumulate: str = "float32",
    winograd: bool = True,
) -> Any:
    """Computes activation(alpha * conv_transpose3d(input, weight) + bias + residual).

    The positional arguments are those of `torch.nn.functional.conv_transpose3d`, and the others
    are `conv3d`'s. `input` may be a `Normed` array or a tuple, as there.

    Args:
        weight: (C, K / groups, T, R, S), or for "NDHWC", (C, T, R, S, K / groups).
        padding: What is cut off the output: an int, or one int or `(lo, hi)` pair for each axis.
        output_padding: What is added at the far end. It is less than the stride or the dilation.
    """
    keywords = Keywords(
        stride, padding, dilation, groups, "zeros", alpha, activation, layout, out_dtype, fast_math,
        backend, kernel, stream, transposed=True, output_padding=output_padding,
        accumulate=accumulate, winograd=winograd,
    )  # fmt: skip
    return dispatch(keywords, Operands(input, weight, bias, None, residual, out))


def norm(
    input: Any,
    kind: str,
    scale: Any = None,
    shift: Any = None,
    *,
    groups: SupportsIndex | None = None,
    per_frame: bool = False,
    eps: float = 1e-5,
    residual: Any = None,
    activation: Activation = None,
    layout: str = "NCDHW",
    out: Any = None,
    backend: str | None = None,
    kernel: str | None = None,
    stream: Any = None,
) -> Any:
    """Computes activation(normalised(input) * scale + shift + residual), and rounds it once.

    Args:
        kind: Over the channels of each position: "rms", x / sqrt(mean(x^2) + eps); "l2",
            x / max(sqrt(sum(x^2)), eps); or "layer", (x - mean) / sqrt(variance + eps). The last
            formula over a sample: "group", for each of `groups` groups of channels; or "instance",
            for each channel.
        scale, shift: (C,), (N, C), or extents that divide the input's, which are then repeated as
            by nearest upsampling. They have the input's dtype, or float32.
        per_frame: Takes the statistics of "group" and "instance" over each frame.
        out: The array to write to and return. It may be `input` or `residual`.

    The other arguments, and the errors, are `conv3d`'s.
    """
    normed = Normed(input, kind, scale, shift, groups=groups, per_frame=per_frame, eps=eps)
    keywords = Keywords(
        activation=activation, layout=layout, backend=backend, kernel=kernel, stream=stream,
        convolves=False,
    )  # fmt: skip
    return dispatch(keywords, Operands(normed, residual=residual, out=out))


def plan(
    input: Any,
    weight: Any = None,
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
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    backend: str | None = None,
    kernel: str | None = None,
    stream: Any = None,
    device: str | None = None,
    upsample: PerAxis = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    accumulate: str = "float32",
    winograd: bool = True,
) -> Plan:
    """Says how `conv3d` would run these arguments, and runs nothing.

    With `transposed`, it is `conv_transpose3d` that would run. For a `Normed` input and no weight,
    it is `norm`.

    Any array may be a `Spec`. `device` names a GPU, such as "a100", that need not be present.
    The result has `.kernel`, `.candidates`, `.steps`, `.workspace_bytes` and `.cost`, and prints.
    """
    keywords = Keywords.among(locals())
    keywords, given = unpack_either(keywords, Operands(input, weight, bias, history, residual, out))
    call = Call(keywords.parse(), given, Context(framework_of("input", given.input, stream)))
    if backend is None and device is not None:
        backend = "cuda"
    engine = find_backend(backend, call.ordinal, stream)
    return plan_for(engine, call.op, kernel, call.ordinal, device)


def prepare(
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    alpha: float = 1.0,
    activation: Activation = None,
    layout: str = "NCDHW",
    out_dtype: Any = None,
    fast_math: bool = False,
    backend: str | None = None,
    kernel: str | None = None,
    tune: bool = False,
    upsample: PerAxis = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    accumulate: str = "float32",
    winograd: bool = True,
) -> Prepared:
    """Takes a snapshot of the weight and bias, to be packed once and used on inputs of any size.

    The options are `conv3d`'s, or with `transposed`, `conv_transpose3d`'s. The result is called as
    `op(input, *, history=None, residual=None, out=None, stream=None)`.

    With `tune`, the first call for each problem times the candidate kernels, and the process keeps
    the fastest. That call may synchronise.
    """
    return Prepared(Keywords.among(locals()), weight, bias, tune)
