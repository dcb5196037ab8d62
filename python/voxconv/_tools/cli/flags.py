"""`conv3d`'s options as flags, and the layers that `plan` and `bench` work on."""

import fnmatch
import re
from typing import Annotated, Any

from typer import Option

from voxconv._arrays import NUMPY_DTYPES
from voxconv._ops.options import PADDING_NAMES, Activation, Padding
from voxconv._scalars import one_of
from voxconv._tools.cli.common import parse_shape
from voxconv._tools.layers import Layer, layers

CONVOLUTION = "The convolution"
OWN_LAYER = "A layer of your own"


def option(help: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return Option(help=help, rich_help_panel=panel, metavar=metavar)


Stride = Annotated[str | None, option("One number, or three.", CONVOLUTION)]
PaddingFlag = Annotated[
    str | None, option("A name, one number, or three, each a number or lo:hi.", CONVOLUTION)
]
Dilation = Annotated[str | None, option("One number, or three.", CONVOLUTION)]
Groups = Annotated[int | None, option("Of channels.", CONVOLUTION)]
PaddingModeFlag = Annotated[
    str | None, option("zeros, replicate, reflect or circular; or three of them.", CONVOLUTION)
]
ActivationFlag = Annotated[
    str | None, option("relu, leaky_relu[:slope], silu, gelu or gelu_tanh.", CONVOLUTION)
]
FastMath = Annotated[
    bool, Option("--fast-math", help="Allow TF32 and inexact tiles.", rich_help_panel=CONVOLUTION)
]

InputShape = Annotated[str | None, option("N,C,D,H,W.", OWN_LAYER)]
WeightShape = Annotated[str | None, option("K,C/groups,T,R,S.", OWN_LAYER)]
HistoryFrames = Annotated[int | None, option("Cached frames before the input.", OWN_LAYER)]
NoBias = Annotated[bool, Option("--no-bias", help="Leave it out.", rich_help_panel=OWN_LAYER)]

Dtype = Annotated[str, option("float32, float16 or bfloat16.")]
Contiguous = Annotated[bool, Option("--contiguous", help="NCDHW memory, not channels-last.")]
Residual = Annotated[bool, Option("--residual", help="Add a residual.")]
Size = Annotated[
    str | None, option("A named layer's input: small or full. The default is full only on a GPU.")
]
BackendFlag = Annotated[str | None, option("One of those in `voxconv info`.")]
Kernel = Annotated[str | None, option("One of the plan's candidates.")]


def lower(name: str | None) -> str | None:
    return None if name is None else name.lower()


def parse_dtype(text: str) -> str:
    return one_of("--dtype", text.lower(), NUMPY_DTYPES)


def parse_activation(text: str | None) -> Activation:
    name, _, slope = (text or "none").lower().partition(":")
    if not slope:
        return None if name == "none" else name
    try:
        return name, float(slope)
    except ValueError:
        raise ValueError(f"--activation's slope must be a number, but is {slope!r}.") from None


def _parse_padding(text: str) -> Padding:
    if text.lower() in PADDING_NAMES:
        return text.lower()
    entry = r"[0-9]{1,18}(?::[0-9]{1,18})?"
    if not re.fullmatch(rf"[(\[]?\s*{entry}(\s*[,xX ]\s*{entry})*\s*,?[)\]]?", text.strip()):
        raise ValueError(
            f"--padding is {', '.join(PADDING_NAMES)}, or numbers such as 1 or 2:0,1,1, "
            f"but this is {text!r}."
        )
    sides = [tuple(map(int, found.split(":"))) for found in re.findall(entry, text)]
    return [side[0] if len(side) == 1 else side for side in sides]


def parse_geometry(
    stride: str | None,
    padding: str | None,
    dilation: str | None,
    groups: int | None,
    padding_mode: str | None,
) -> dict[str, Any]:
    """As keywords for `conv3d`."""
    return {
        "stride": parse_shape("1" if stride is None else stride, "--stride"),
        "padding": _parse_padding("0" if padding is None else padding),
        "dilation": parse_shape("1" if dilation is None else dilation, "--dilation"),
        "groups": 1 if groups is None else groups,
        "padding_mode": re.split(r"\s*,\s*", (padding_mode or "zeros").lower().strip("()[] ")),
    }


def choose_layers(
    patterns: list[str],
    input_shape: str | None,
    weight_shape: str | None,
    history_frames: int | None,
    no_bias: bool,
    *geometry: Any,
) -> list[Layer]:
    """The layers that match `patterns`, or the one that the flags describe. No choice is all."""
    flags = (input_shape, weight_shape, history_frames, no_bias or None, *geometry)
    if all(flag is None for flag in flags):
        found = [name for pattern in patterns or ["*"] for name in _matching(pattern.lower())]
        return [layers()[name] for name in dict.fromkeys(found)]
    if patterns:
        raise ValueError(
            f"{patterns[0]!r} has its own shapes, stride and padding, so it cannot go with flags "
            "that describe a layer."
        )
    if input_shape is None or weight_shape is None:
        raise ValueError("a layer of your own needs both --input-shape and --weight-shape.")
    shape, weight = parse_shape(input_shape), parse_shape(weight_shape)
    options = parse_geometry(*geometry)
    if len(shape) != 5 or len(weight) != 5 or shape[1] != weight[1] * options["groups"]:
        raise ValueError(
            f"--input-shape is N,C,D,H,W and --weight-shape is K,C/groups,T,R,S, but they are "
            f"{shape} and {weight}, with --groups {options['groups']}."
        )
    options |= {"bias": not no_bias, "history": history_frames or 0}
    return [Layer("custom", shape, shape, weight[0], weight[2:], **options)]


def _matching(pattern: str) -> list[str]:
    return fnmatch.filter(layers(), pattern) or [one_of("a layer", pattern, layers())]


def is_full_size(size: str | None, on_gpu: bool) -> bool:
    return on_gpu if size is None else one_of("--size", size.lower(), ("small", "full")) == "full"
