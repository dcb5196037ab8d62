"""The convolution as a PyTorch operator, `torch.ops.voxconv.conv3d`."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from voxconv._arrays import stream_handle
from voxconv._arrays.tensor import NUMPY_DTYPES, Tensor, has_channels_innermost, packed_strides
from voxconv._backends import BACKEND_NAMES
from voxconv._ops import Axis, Keywords, Operands, Options
from voxconv._ops.shapes import from_ncdhw, resolve_padding, to_ncdhw
from voxconv._ops.validate import validate
from voxconv._runtime.path import convolve
from voxconv._scalars import dtype_name, one_of

# Exported programs are saved with this schema. It may only gain arguments that have defaults.
SCHEMA = (
    "conv3d(Tensor input, Tensor? history, Tensor weight, Tensor? bias, Tensor? residual, "
    "int[] stride, SymInt[] padding, int[] dilation, int groups, str padding_mode, float alpha, "
    "str activation, float slope, str layout, ScalarType? out_dtype, bool fast_math, "
    "bool channels_last, str? backend=None, str? kernel=None, int? stream=None) -> Tensor"
)
NAMES = [argument.name for argument in torch._C.parse_schema(SCHEMA).arguments]

_library = torch.library.Library("voxconv", "DEF")
# The kernels read any strides, so Inductor need not copy an operand to restore those it traced.
_library.define(SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))


def _by_name(arguments: Sequence[Any]) -> dict[str, Any]:
    """The dispatcher leaves out those at the end that have their defaults."""
    return dict(zip(NAMES, arguments, strict=False))


def _operands(named: dict[str, Any]) -> Operands[Any]:
    return Operands._make(map(named.get, Operands._fields))


def _keywords(named: dict[str, Any]) -> Keywords:
    sides, name = named["padding"], named["activation"]
    respelled = {
        "padding": (sides[:2], sides[2:4], sides[4:]),
        "padding_mode": named["padding_mode"].split(","),
        "activation": {"none": None, "leaky_relu": (name, named["slope"])}.get(name, name),
        "out_dtype": named["out_dtype"] and dtype_name(named["out_dtype"]),
        "result_channels_last": named["channels_last"],
    }
    return Keywords.among(named | respelled)


def _run(*arguments: Any) -> Any:
    named = _by_name(arguments)
    return convolve(_keywords(named), _operands(named))


def example_value(size: Any) -> int | None:
    """The value that a symbolic size has now. Asking for it this way adds no guard."""
    value: int | None = size.node.hint if isinstance(size, torch.SymInt) else size
    return value


def _describe(*arguments: Any) -> Any:
    """The result, without values. The sizes may be symbolic."""
    named = _by_name(arguments)
    given, padding = _operands(named), named["padding"]
    for name, tensor in given.items():
        if tensor.device != given.input.device:
            raise ValueError(
                f"all arrays must be on one device, but input is on {given.input.device} and "
                f"{name} on {tensor.device}."
            )
    sides = [example_value(side) for side in padding]
    options = _keywords(named | {"padding": [side or 0 for side in sides]}).parse()
    shapes: Operands[Any] = given.map(lambda tensor: tuple(map(example_value, tensor.shape)))
    # Sizes that depend on data have no value yet. The kernel checks them when it runs.
    if all(None not in sizes for sizes in (sides, *filter(None, shapes))):
        tensors = {
            name: Tensor.packed(getattr(shapes, name), dtype_name(tensor.dtype))
            for name, tensor in given.items()
        }
        validate(options, Operands(**tensors), ())

    x = to_ncdhw(tuple(given.input.shape), options.channels_last, 1)
    w = to_ncdhw(tuple(given.weight.shape), options.channels_last, 1)
    axes = map(Axis, x[2:], w[2:], options.stride, options.dilation, padding[::2], padding[1::2])
    shape = from_ncdhw((x[0], w[0], *(axis.output for axis in axes)), options.channels_last)
    shape = shape[-given.input.dim() :]
    strides = packed_strides(shape, options.result_order(len(shape)))
    return given.input.new_empty_strided(shape, strides, dtype=named["out_dtype"])


def _refuse_backward(*_: Any) -> NoReturn:
    raise RuntimeError(
        "voxconv.conv3d is for inference, and has no backward pass. Train with "
        "torch.nn.functional.conv3d, or detach its result."
    )


def as_autocast(given: Operands[Any], dtype: Any, out_dtype: Any) -> Operands[Any]:
    """A float32 bias stays so, and so does the residual of a float32 result."""
    stay_wide = ("bias", "residual") if out_dtype == torch.float32 else ("bias",)

    def cast(name: str, tensor: Any) -> Any:
        kept = (torch.float64, torch.float32) if name in stay_wide else (torch.float64,)
        eligible = tensor.is_floating_point() and tensor.dtype not in kept
        return tensor.to(dtype) if eligible else tensor

    return Operands(**{name: cast(name, tensor) for name, tensor in given.items()})


def _autocast(device: str, *arguments: Any) -> Any:
    named, dtype = _by_name(arguments), torch.get_autocast_dtype(device)
    named.update(as_autocast(_operands(named), dtype, named["out_dtype"]).items())
    with torch.autocast(device, enabled=False):
        return torch.ops.voxconv.conv3d(*named.values())


# The backward pass is an operator that fails only when it runs, so that a compiler may trace it.
_library.define("no_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")


def _describe_gradient(gradient: Any, shape: Any, dtype: Any) -> Any:
    return gradient.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.inputs = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    return tuple(
        torch.ops.voxconv.no_backward(gradient, *ctx.inputs[index]) if needed is True else None
        for index, needed in enumerate(ctx.needs_input_grad)
    )


_library.impl("conv3d", _run, "CompositeExplicitAutograd")
_library.impl("conv3d", functools.partial(_autocast, "cpu"), "AutocastCPU")
_library.impl("conv3d", functools.partial(_autocast, "cuda"), "AutocastCUDA")
_library.impl("no_backward", _refuse_backward, "CompositeExplicitAutograd")
torch.library.register_fake("voxconv::conv3d", _describe, lib=_library)
torch.library.register_fake("voxconv::no_backward", _describe_gradient, lib=_library)
torch.library.register_autograd(
    "voxconv::conv3d", _backward, setup_context=_remember_inputs, lib=_library
)


def operator_arguments(
    given: Operands[Any], options: Options, sides: Sequence[Sequence[Any]], channels_last: bool
) -> list[Any]:
    """All of them up to the back end. `sides` are the padding's, and may be symbolic."""
    named = {
        **dict(zip(options.epilogue._fields, options.epilogue, strict=True)),
        **{name: getattr(given, name) for name in given._fields if name != "out"},
        "stride": list(options.stride),
        "padding": [side for pair in sides for side in pair],
        "dilation": list(options.dilation),
        "groups": options.groups,
        "padding_mode": ",".join(options.padding_mode),
        "layout": "NDHWC" if options.channels_last else "NCDHW",
        "out_dtype": options.out_dtype and getattr(torch, options.out_dtype),
        "fast_math": options.fast_math,
        "channels_last": channels_last,
    }
    return [named[name] for name in NAMES[: len(named)]]  # It fails if the schema lacks an option.


def lies_channels_last(tensor: Any) -> bool:
    return not tensor.is_contiguous() and has_channels_innermost(tensor.shape, tensor.stride())


def refuse_tangents(arrays: Sequence[Any]) -> None:
    tensors = (array for array in arrays if isinstance(array, torch.Tensor))
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError("voxconv.conv3d is for inference, and has no forward gradients.")


def call_operator(keywords: Keywords, given: Operands[Any]) -> Any:
    """torch.compile traces through this."""
    backend, kernel, stream = keywords.backend, keywords.kernel, keywords.stream
    options, weight, out = keywords.parse(), given.weight, given.out
    if backend is not None:
        one_of("backend", backend, BACKEND_NAMES)
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"kernel must be a name, but is {kernel!r}.")
    if options.out_dtype not in (None, *NUMPY_DTYPES):
        raise TypeError(f"out_dtype must be the input's or float32, but is {options.out_dtype}.")
    if forward_ad._current_level >= 0:
        refuse_tangents(given)
    # The operator refuses a weight of another rank.
    shape = tuple(weight.shape) if weight.dim() == 5 else (1,) * 5
    sides = resolve_padding(options, to_ncdhw(shape, options.channels_last, 1)[2:])
    channels_last = options.result_channels_last
    if channels_last is None:
        channels_last = lies_channels_last(given.input) or lies_channels_last(weight)
    arguments = operator_arguments(given, options, sides, channels_last)
    handle = None if stream is None else stream_handle(stream)
    result = torch.ops.voxconv.conv3d(*arguments, backend, kernel, handle)
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(
            f"out must have the result's shape {tuple(result.shape)}, but has {tuple(out.shape)}."
        )
    if out.dtype != result.dtype:
        raise TypeError(f"out must be {result.dtype} (set by out_dtype), but is {out.dtype}.")
    return out.copy_(result)


class WithoutBackward(torch.autograd.Function):  # type: ignore[misc]
    """Does for an eager call what the operator's own backward pass does."""

    @staticmethod
    def forward(ctx: Any, out: Any, compute: Any, *tensors: Any) -> Any:
        if out is not None:
            ctx.mark_dirty(out)
        return compute()

    backward = staticmethod(_refuse_backward)
