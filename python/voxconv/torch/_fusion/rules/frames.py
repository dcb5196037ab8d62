"""Tells which frames of one value another holds."""

from typing import Any

from voxconv.torch._fusion.graph import FRAMES, Node, storage_of


def _as_volume(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*shape[:FRAMES], 1, *shape[FRAMES:]) if len(shape) == 4 else shape


def _beside_frames(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return values[:FRAMES] + values[FRAMES + 1 :]


def takes_whole_frames(node: Node) -> bool:
    """For a slice. It may also drop or add the axis of a single frame."""
    counts = _as_volume(tuple(count for _, count in node.setting))
    whole = _as_volume(node.inputs[0].shape)
    is_whole = len(whole) == 5 and _beside_frames(counts) == _beside_frames(whole)
    return is_whole and counts == _as_volume(node.shape)


def origin_of(node: Node) -> tuple[Node, Any]:
    """The earliest volume of which this one is a run of frames, and where in it they start."""
    found, first = (node, 0), 0
    while node.is_pending("slice", "reshape", "copy"):
        source = node.inputs[0]
        if node.kind != "slice":
            if _as_volume(node.shape) != _as_volume(source.shape):
                break
        elif not takes_whole_frames(node):
            break
        elif len(source.shape) == 5:
            first += node.setting[FRAMES][0]
        node = source
        found = (node, first) if len(node.shape) == 5 else found
    return found


def repeats_frame(node: Node, main: Node, frame: int) -> bool:
    """Whether `node` is only copies of the first frame of `main`, or with -1, of the last."""
    node = node.inputs[0] if node.is_pending("repeat") else node
    if node.shape[FRAMES] != 1:
        return False
    (own, own_first), (other, other_first) = origin_of(node), origin_of(main)
    wanted = other_first + (main.shape[FRAMES] - 1 if frame < 0 else 0)
    if own is other:
        return bool(own_first == wanted)
    if own.value is None or other.value is None:
        return False
    return bool(_place(own.value, own_first) == _place(other.value, wanted))


def _place(tensor: Any, frame: Any) -> tuple[Any, ...]:
    offset = tensor.storage_offset() + frame * tensor.stride(FRAMES)
    return storage_of(tensor), offset, _beside_frames(tensor.stride())


def without_first_copies(node: Node) -> tuple[Node, int] | None:
    """If joined frames are a volume's first, once, and then each other one several times: that
    volume, and how many times."""
    if len(node.inputs) != 2 or not (longer := node.inputs[1]).is_pending("upsample"):
        return None
    (first, _), (rest,), (times, *in_space) = node.inputs, longer.inputs, longer.setting
    whole, start = origin_of(first)
    is_first = start == 0 and first.shape[FRAMES] == 1
    is_rest = origin_of(rest) == (whole, 1) and rest.shape[FRAMES] == whole.shape[FRAMES] - 1
    return (whole, times) if is_first and is_rest and in_space == [1, 1] else None
