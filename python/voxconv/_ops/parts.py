"""The rules that the parts of an input obey, with their norms' groups, scales and shifts."""

from voxconv._ops.layouts import Shape, check_extents, from_ncdhw, to_ncdhw
from voxconv._ops.norm import Normalization
from voxconv._ops.operands import Operands, part_names
from voxconv._ops.options import Options


def resolve_parts(
    options: Options, shapes: Operands[Shape]
) -> tuple[Shape, tuple[Normalization, ...]]:
    """The joined input's shape, in the caller's layout, and the norms with their groups known."""
    last, count = options.channels_last, len(options.norms)
    channels, norms = 0, []
    for index, (part, norm) in enumerate(zip(shapes.parts(count), options.norms, strict=True)):
        name, *coefficient_names = part_names(index, count)
        if len(part.input) not in (4, 5):
            raise ValueError(
                f"{name} must have 5 axes, or 4 for one sample, but its shape is {part.input}."
            )
        shape = to_ncdhw(part.input, last, 1)
        check_extents(name, part.input, shape[1:])
        if _with_channels(part.input, 1, last) != _with_channels(shapes.input, 1, last):
            raise ValueError(
                "joined parts must have the same extents on every axis but the channels, but the "
                f"first has the shape {shapes.input} and {name} has {part.input}. Crop or pad one."
            )
        for what, given in zip(coefficient_names, part[1:], strict=True):
            if given is not None:
                _check_coefficient(what, given, part.input, last)
        channels += shape[1]
        norms.append(_with_groups(norm, name, part.input, shape[1]))
    joined = _with_channels(shapes.input, channels, last)
    check_extents("the joined input", joined, ())
    return joined, tuple(norms)


def _with_channels(shape: Shape, channels: int, channels_last: bool) -> Shape:
    batch, _, *extents = to_ncdhw(shape, channels_last, 1)
    return from_ncdhw((batch, channels, *extents), channels_last)[-len(shape) :]


def _with_groups(norm: Normalization, name: str, shape: Shape, channels: int) -> Normalization:
    if (measure := norm.measure) is None:
        return norm
    if measure.kind == "instance":
        return norm._replace(measure=measure._replace(kind="group", groups=channels))
    if channels % measure.groups != 0:
        divisor = next(n for n in range(min(measure.groups, 4096), 0, -1) if channels % n == 0)
        raise ValueError(
            f"a norm's groups must divide the channels, but groups={measure.groups}, and {name} of "
            f"shape {shape} has {channels}. Give a divisor such as {divisor}, or check `layout`."
        )
    return norm


def _check_coefficient(name: str, given: Shape, input: Shape, channels_last: bool) -> None:
    whole = to_ncdhw(input, channels_last, 1)
    batch, channels = whole[:2]
    fits = given in ((channels,), (batch, channels), (1, channels))
    if len(given) in (5, len(input)):
        pairs = zip(to_ncdhw(given, channels_last, 1), whole, strict=True)
        fits = all(own in (1, size) or (0 < own < size and size % own == 0) for own, size in pairs)
    if not fits:
        raise ValueError(
            f"{name} must have the shape {(channels,)} or {(batch, channels)}, or {len(input)} "
            f"extents that divide those of its input {input}, but has {given}. Reshape it."
        )
