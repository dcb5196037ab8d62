"""The packed forms of a prepared operator's weight. Other shapes may need others."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from voxconv._arrays import Array, Tensor, host_array
from voxconv._backends.base import Snapshot
from voxconv._ops import Conv

if TYPE_CHECKING:
    from voxconv._cpu import Convolution

# Times the weight. With the plain copy that makes less than 6, and Winograd's 2x2x2 form of a
# 16-bit weight still fits.
ROOM = 4.9
MIN_ROOM_BYTES = 1 << 20  # A small weight's forms are mostly padding.


def packed_weight(
    snapshot: Snapshot, form: Hashable, kernel: "Convolution", op: Conv, address: int
) -> Array | None:
    """None for one that is too large to keep. The oldest forms make way for a new one."""
    kept: dict[Hashable, Array] = snapshot.packed
    if (packed := kept.get(form)) is not None:
        return packed
    tensor = Tensor.packed((kernel.packed_floats,), "float32")
    room = max(ROOM * snapshot.arrays["weight"].tensor.nbytes, MIN_ROOM_BYTES) - tensor.nbytes
    if room < 0:
        return None
    packed = host_array(tensor)
    kernel.pack(address + op.weight.offset, packed.address)
    # Another thread may be doing the same, so this works on a copy. A form in use lives on.
    forms = list(kept.copy().items())
    while sum(each.tensor.nbytes for _, each in forms) > room:
        kept.pop(forms.pop(0)[0], None)
    kept[form] = packed
    return packed
