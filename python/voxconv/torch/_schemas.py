"""The operators' schemas, and how a call is spelled in them.

Exported programs are saved with these. Each may only gain arguments that have defaults.
"""

from collections.abc import Sequence
from typing import Any

import torch

from voxconv._ops import Keywords, Normalization, Operands, Options
from voxconv._ops.normed import with_parts
from voxconv._ops.operands import OPERAND_NAMES, Part
from voxconv._scalars import dtype_name

_CONVOLUTION = (
    "Tensor? history, Tensor weight, Tensor? bias, Tensor? residual, "
    "int[] stride, SymInt[] padding, int[] dilation, int groups, str padding_mode, float alpha, "
    "str activation, float slope, str layout, ScalarType? out_dtype, bool fast_math, "
    "bool channels_last"
)
_HOW = "str? backend=None, str? kernel=None, int? stream=None"
SCHEMAS = {
    "conv3d": f"(Tensor input, {_CONVOLUTION}, {_HOW}) -> Tensor",
    # `parts` has each input, followed by its scale and its shift if it has them. Each list about
    # the norms has an entry for each input, and so has each string, between commas.
    "conv3d_block": (
        f"(Tensor[] parts, {_CONVOLUTION}, "
        "str norm_kinds, int[] norm_scaled, int[] norm_shifted, int[] norm_groups, "
        "int[] norm_per_frame, float[] norm_eps, str norm_activations, float[] norm_slopes, "
        f"int[] upsample, bool transposed, int[] output_padding, {_HOW}, "
        'str accumulate="float32", bool winograd=True) -> Tensor'
    ),
    "norm": (
        "(Tensor input, Tensor? scale, Tensor? shift, Tensor? residual, str kind, int groups, "
        "bool per_frame, float eps, str activation, float slope, str layout, bool channels_last, "
        f"{_HOW}) -> Tensor"
    ),
}
NAMES = {
    name: [argument.name for argument in torch._C.parse_schema(name + schema).arguments]
    for name, schema in SCHEMAS.items()
}

Named = dict[str, Any]


def operator_for(options: Options) -> str:
    if not options.convolves:
        return "norm"
    is_plain = len(options.norms) == 1 and options.norms[0].measure is None
    is_plain = is_plain and max(options.upsample) == 1 and not options.transposed
    is_plain = is_plain and options.accumulate == "float32" and options.winograd
    return "conv3d" if is_plain else "conv3d_block"


def operator_arguments(
    given: Operands[Any], options: Options, sides: Sequence[Sequence[Any]], how: Named
) -> list[Any]:
    """Those of `operator_for`. `sides` are the padding's, maybe symbolic. `how` has the result's
    order, the back end, the kernel and the stream."""
    named = {
        **how,
        **dict(zip(options.epilogue._fields, options.epilogue, strict=True)),
        **spell_operands(given, len(options.norms)),
        "stride": list(options.stride),
        "padding": [side for pair in sides for side in pair],
        "dilation": list(options.dilation),
        "groups": options.groups,
        "padding_mode": ",".join(options.padding_mode),
        "layout": "NDHWC" if options.channels_last else "NCDHW",
        "out_dtype": options.out_dtype and getattr(torch, options.out_dtype),
        "fast_math": options.fast_math,
        "accumulate": options.accumulate,
        "winograd": options.winograd,
        "upsample": list(options.upsample),
        "transposed": options.transposed,
        "output_padding": list(options.output_padding),
    }
    norms = [_spell_norm(norm) for norm in options.norms]
    kinds, groups, per_frame, eps, activations, slopes = ([n[i] for n in norms] for i in range(6))
    if options.convolves:
        named.update(norm_kinds=",".join(kinds), norm_groups=groups, norm_eps=eps)
        named.update(norm_per_frame=[int(each) for each in per_frame], norm_slopes=slopes)
        named.update(norm_activations=",".join(activations))
    else:
        named.update(kind=kinds[0], groups=groups[0], per_frame=per_frame[0], eps=eps[0])
    return [named[name] for name in NAMES[operator_for(options)]]


def spell_operands(given: Operands[Any], count: int) -> Named:
    """In the words of every schema at once."""
    parts = given.parts(count)
    return {
        **{name: getattr(given, name) for name in OPERAND_NAMES},
        "scale": parts[0].scale,
        "shift": parts[0].shift,
        "parts": [tensor for part in parts for tensor in part if tensor is not None],
        "norm_scaled": [int(part.scale is not None) for part in parts],
        "norm_shifted": [int(part.shift is not None) for part in parts],
    }


def _spell_norm(norm: Normalization) -> tuple[Any, ...]:
    if (measure := norm.measure) is None:
        return "none", 1, False, 0.0, "none", 0.0
    return measure.kind, measure.groups, measure.per_frame, measure.eps, norm.activation, norm.slope


def by_name(operator: str, arguments: Sequence[Any]) -> Named:
    """The dispatcher leaves out those at the end that have their defaults."""
    return dict(zip(NAMES[operator], arguments, strict=False))


def read_operands(named: Named) -> Operands[Any]:
    given: Operands[Any] = Operands(*map(named.get, OPERAND_NAMES))
    if "parts" in named:
        tensors, norms = iter(named["parts"]), _norm_rows(named)
        present = [(True, *row[-2:]) for row in norms]
        return with_parts(
            given, [Part(*(next(tensors) if p else None for p in row)) for row in present]
        )
    if "kind" in named:
        return with_parts(given, [Part(named["input"], named["scale"], named["shift"])])
    return given


def read_keywords(named: Named) -> Keywords:
    respelled = {
        "activation": _read_activation(named["activation"], named["slope"]),
        "result_channels_last": named["channels_last"],
    }
    if "kind" in named:
        norm = _read_norm(*(named[name] for name in ("kind", "groups", "per_frame", "eps")))
        own = {"norms": (norm,), "groups": 1, "padding": 0, "convolves": False}
        return Keywords.among(named | respelled | own)
    sides = named["padding"]
    respelled |= {
        "padding": (sides[:2], sides[2:4], sides[4:]),
        "padding_mode": named["padding_mode"].split(","),
        "out_dtype": named["out_dtype"] and dtype_name(named["out_dtype"]),
    }
    if "parts" in named:
        respelled["norms"] = tuple(_read_norm(*row[:-2]) for row in _norm_rows(named))
    return Keywords.among(named | respelled)


def _norm_rows(named: Named) -> list[tuple[Any, ...]]:
    """For each input, the arguments of `_read_norm`, and whether it has a scale and a shift."""
    names = "kinds groups per_frame eps activations slopes scaled shifted"
    given = [named[f"norm_{name}"] for name in names.split()]
    columns = [column.split(",") if isinstance(column, str) else column for column in given]
    rows = list(zip(*columns, strict=False))
    tensors = sum(1 + (row[0] != "none") * (bool(row[-2]) + bool(row[-1])) for row in rows)
    marked = len(rows) + sum(map(bool, (*columns[-2], *columns[-1])))
    if {len(column) for column in columns} != {len(rows)} or not tensors == marked == len(
        named["parts"]
    ):
        raise ValueError(
            f"conv3d_block's norm lists {given} do not describe its {len(named['parts'])} tensors. "
            "Call voxconv.conv3d, which spells them."
        )
    return rows


def _read_activation(name: str, slope: float) -> Any:
    return {"none": None, "leaky_relu": (name, slope)}.get(name, name)


def _read_norm(
    kind: str, groups: int, per_frame: int, eps: float, activation: str = "none", slope: float = 0.0
) -> tuple[Any, ...] | None:
    if kind == "none":
        return None
    own_groups = groups if kind == "group" else None
    return kind, own_groups, bool(per_frame), eps, _read_activation(activation, slope)
