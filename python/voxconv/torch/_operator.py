"""The package's functions as PyTorch operators, in `torch.ops.voxconv`."""

import contextlib
import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from voxconv._arrays import framework_of, stream_handle
from voxconv._arrays.tensor import NUMPY_DTYPES, Tensor, has_channels_innermost, packed_strides
from voxconv._backends import BACKEND_NAMES
from voxconv._ops import Keywords, Operands, Options
from voxconv._ops.layouts import from_ncdhw, to_ncdhw
from voxconv._ops.normed import with_parts
from voxconv._ops.operands import Part
from voxconv._ops.shapes import make_axes, resolve_padding, weight_channels
from voxconv._ops.validate import validate
from voxconv._runtime.path import run
from voxconv._scalars import dtype_name, one_of
from voxconv.torch._geometry import example_value
from voxconv.torch._schemas import (
    SCHEMAS,
    by_name,
    operator_arguments,
    operator_for,
    read_keywords,
    read_operands,
    spell_operands,
)


def _run(operator: str, *arguments: Any) -> Any:
    named = by_name(operator, arguments)
    return run(read_keywords(named), read_operands(named))


def _describe(operator: str, *arguments: Any) -> Any:
    """The result, without values. The sizes may be symbolic."""
    named = by_name(operator, arguments)
    given, padding = read_operands(named), named.get("padding", ())
    for name, tensor in given.items():
        if tensor.device != given.input.device:
            raise ValueError(
                f"all arrays must be on one device, but input is on {given.input.device} and "
                f"{name} on {tensor.device}."
            )
    sides = [example_value(side) for side in padding]
    options = read_keywords(named | {"padding": [side or 0 for side in sides]}).parse()
    shapes = {name: tuple(map(example_value, tensor.shape)) for name, tensor in given.items()}
    # Sizes that depend on data have no value yet. The kernel checks them when it runs.
    if all(None not in sizes for sizes in (sides, *shapes.values())):
        known: dict[str, Any] = shapes
        tensors = {n: Tensor.packed(known[n], dtype_name(t.dtype)) for n, t in given.items()}
        validate(options, Operands.named(tensors), ())

    shape = _result_shape(options, given, padding) if options.convolves else given.input.shape
    strides = packed_strides(shape, options.result_order(len(shape)))
    return given.input.new_empty_strided(shape, strides, dtype=named.get("out_dtype"))


def _result_shape(options: Options, given: Operands[Any], padding: Sequence[Any]) -> Sequence[Any]:
    assert given.weight is not None
    last, weight = options.channels_last, tuple(given.weight.shape)
    batch, _, *extents = to_ncdhw(tuple(given.input.shape), last, 1)
    sides = padding[:2], padding[2:4], padding[4:]
    axes = make_axes(options, extents, to_ncdhw(weight, last, 1)[2:], sides)
    shape = batch, weight_channels(options, weight)[0], *(axis.output for axis in axes)
    return from_ncdhw(shape, last)[-given.input.dim() :]


def _refuse_backward(*_: Any) -> NoReturn:
    raise RuntimeError(
        "voxconv is for inference, and has no backward pass. Train with torch.nn.functional, or "
        "detach its result."
    )


def as_autocast(given: Operands[Any], dtype: Any, out_dtype: Any) -> Operands[Any]:
    """A float32 bias, scale or shift stays so, and so does the residual of a float32 result."""
    stay_wide = ("bias", "scale", "shift") + ("residual",) * (out_dtype == torch.float32)

    def cast(name: str, tensor: Any) -> Any:
        kept = (torch.float64, torch.float32) if name.endswith(stay_wide) else (torch.float64,)
        eligible = tensor.is_floating_point() and tensor.dtype not in kept
        return tensor.to(dtype) if eligible else tensor

    return Operands.named({name: cast(name, tensor) for name, tensor in given.items()})


def _promoted(given: Operands[Any]) -> Operands[Any]:
    """A norm computes in float32 anyway, so it is cast only where its dtypes disagree."""
    dtype = given.input.dtype
    allowed = {"residual": (dtype,)}
    if all(t.dtype in allowed.get(name, (dtype, torch.float32)) for name, t in given.items()):
        return given
    return as_autocast(given, torch.float32, None)


def _autocast(operator: str, device: str, *arguments: Any) -> Any:
    named = by_name(operator, arguments)
    given = read_operands(named)
    with torch.autocast(device, enabled=False), _on_stream(given.input, named.get("stream")):
        dtype = torch.get_autocast_dtype(device)
        if operator == "norm":
            given = _promoted(given)
        else:
            given = _with_norms_applied(named, given, dtype)
            given = as_autocast(given, dtype, named["out_dtype"])
        spelled = spell_operands(given, len(named.get("norm_groups", (1,))))
        return getattr(torch.ops.voxconv, operator)(*map(spelled.get, named, named.values()))


def _with_norms_applied(named: dict[str, Any], given: Operands[Any], dtype: Any) -> Operands[Any]:
    """To the parts of another dtype, whose kinds in `named` become "none".

    Rounding such a part first could lose all of its spread about a large mean.
    """
    if "parts" not in named:
        return given
    norms, kinds = read_keywords(named | {"padding": [0] * 6}).norms, named["norm_kinds"].split(",")
    parts = given.parts(len(norms))
    for index, (part, norm) in enumerate(zip(parts, norms, strict=True)):
        if norm is not None and part.input.dtype != dtype:
            own = Keywords.among(
                {name: named.get(name) for name in ("layout", "backend", "stream")}
            )
            own = own._replace(activation=norm[-1], norms=((*norm[:-1], None),), convolves=False)
            operands = _promoted(with_parts(Operands(None), [part]))
            parts[index], kinds[index] = Part(call_operator(own, operands)), "none"
    named["norm_kinds"] = ",".join(kinds)
    return with_parts(given, parts)


def _map_over_batch(info: Any, axes: Any, *arguments: Any) -> tuple[Any, int]:
    """For `torch.vmap`, whose own loop takes no list of tensors."""

    def sample(index: int, value: Any, axis: Any) -> Any:
        if isinstance(axis, list):
            return [sample(index, *each) for each in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, index)

    results = [
        torch.ops.voxconv.conv3d_block(*map(functools.partial(sample, index), arguments, axes))
        for index in range(info.batch_size)
    ]
    return torch.stack(results), 0


def _describe_gradient(gradient: Any, shape: Any, dtype: Any) -> Any:
    return gradient.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    def outline(x: Any) -> Any:
        if isinstance(x, list):
            return [outline(item) for item in x]
        return (x.shape, x.dtype) if isinstance(x, torch.Tensor) else None

    ctx.inputs = outline(list(inputs))


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    def of(needed: Any, outline: Any) -> Any:
        if isinstance(needed, list):
            return list(map(of, needed, outline))
        return torch.ops.voxconv.no_backward(gradient, *outline) if needed is True else None

    return tuple(map(of, ctx.needs_input_grad, ctx.inputs))


def _register(library: Any, name: str) -> None:
    # The kernels read any strides, so Inductor need not copy an operand to restore those it traced.
    library.define(
        name + SCHEMAS[name], tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
    )
    library.impl(name, functools.partial(_run, name), "CompositeExplicitAutograd")
    library.impl(name, functools.partial(_autocast, name, "cpu"), "AutocastCPU")
    library.impl(name, functools.partial(_autocast, name, "cuda"), "AutocastCUDA")
    torch.library.register_fake(f"voxconv::{name}", functools.partial(_describe, name), lib=library)
    torch.library.register_autograd(
        f"voxconv::{name}", _backward, setup_context=_remember_inputs, lib=library
    )


def _count_flops(*arguments: Any, out_shape: Any, operator: str, **_: Any) -> int:
    """As PyTorch counts its own: 2 for each product. It is given shapes in place of tensors."""
    named = by_name(operator, arguments)
    weight, last = named["weight"], named["layout"] == "NDHWC"
    whole = named["parts"][0] if named.get("transposed") else out_shape
    shape = to_ncdhw(tuple(whole), last, 1)
    return int(2 * shape[0] * math.prod(shape[2:]) * math.prod(weight))


_library = torch.library.Library("voxconv", "DEF")
for _name in SCHEMAS:
    _register(_library, _name)
for _name in ("conv3d", "conv3d_block"):
    _formula = functools.partial(_count_flops, operator=_name)
    register_flop_formula(getattr(torch.ops.voxconv, _name))(_formula)
torch.library.register_vmap("voxconv::conv3d_block", _map_over_batch, lib=_library)
# The backward pass is an operator that fails only when it runs, so that a compiler may trace it.
_library.define("no_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("no_backward", _refuse_backward, "CompositeExplicitAutograd")
torch.library.register_fake("voxconv::no_backward", _describe_gradient, lib=_library)


def lies_channels_last(tensor: Any) -> bool:
    return not tensor.is_contiguous() and has_channels_innermost(tensor.shape, tensor.stride())


def refuse_tangents(arrays: Sequence[Any]) -> None:
    tensors = (array for array in arrays if isinstance(array, torch.Tensor))
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError("voxconv is for inference, and has no forward gradients.")


def call_operator(keywords: Keywords, given: Operands[Any]) -> Any:
    """torch.compile traces through this."""
    backend, kernel, stream = keywords.backend, keywords.kernel, keywords.stream
    options, weight, out = keywords.parse(), given.weight, given.out
    is_compiled_on_a_stream = stream is not None and torch.compiler.is_dynamo_compiling()
    if is_compiled_on_a_stream and (out is not None or torch.is_autocast_enabled("cuda")):
        # Compiled code would do the casts, and the copy into `out`, on its own stream.
        return torch.compiler.disable(call_operator)(keywords, given)
    if backend is not None:
        one_of("backend", backend, BACKEND_NAMES)
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"kernel must be a name, but is {kernel!r}.")
    if options.out_dtype not in (None, *NUMPY_DTYPES):
        raise TypeError(f"out_dtype must be the input's or float32, but is {options.out_dtype}.")
    if forward_ad._current_level >= 0:
        refuse_tangents(given.arrays())
    # The operator refuses a weight of another rank.
    shape = tuple(weight.shape) if weight is not None and weight.dim() == 5 else (1,) * 5
    sides = resolve_padding(options, to_ncdhw(shape, options.channels_last, 1)[2:])
    channels_last = options.result_channels_last
    if channels_last is None:
        inputs = [part.input for part in given.parts(len(options.norms))]
        deciding = inputs if weight is None else [*inputs, weight]
        channels_last = any(lies_channels_last(tensor) for tensor in deciding)
    handle = None if stream is None else stream_handle(stream)
    how = {"channels_last": channels_last, "backend": backend, "kernel": kernel, "stream": handle}
    arguments = operator_arguments(given, options, sides, how)
    result = getattr(torch.ops.voxconv, operator_for(options))(*arguments)
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(
            f"out must have the result's shape {tuple(result.shape)}, but has {tuple(out.shape)}."
        )
    if out.dtype != result.dtype:
        raise TypeError(f"out must be {result.dtype} (the result's dtype), but is {out.dtype}.")
    with _on_stream(out, handle):
        return out.copy_(result)


def _on_stream(tensor: Any, stream: int | None) -> AbstractContextManager[object]:
    """PyTorch's own part of a call must be in order with the kernel."""
    if stream is None or torch.compiler.is_compiling() or tensor.is_meta or is_fake(tensor):
        return contextlib.nullcontext()
    return framework_of("input", tensor, stream).on_stream()


class WithoutBackward(torch.autograd.Function):  # type: ignore[misc]
    """Does for an eager call what the operator's own backward pass does."""

    @staticmethod
    def forward(ctx: Any, out: Any, compute: Any, *tensors: Any) -> Any:
        if out is not None:
            ctx.mark_dirty(out)
        return compute()

    backward = staticmethod(_refuse_backward)
