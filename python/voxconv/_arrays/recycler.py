"""Gives the memory of a dead tensor to the next one of its size, while a model runs on the CPU.

The C library returns large arrays to the system, which clears each page again for the next one.
That is a tenth of a U-Net's time, and in a virtual machine that hands free pages back to its host,
up to two fifths.
"""

import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from voxconv._arrays.pages import HUGE_PAGE, lend_to_system, prefer_huge_pages

MIN_BYTES = HUGE_PAGE // 2
# It holds at most this, times the most that tensors have had at once in this call or the last.
# With no room at all, a U-Net's small levels would push out a tensor of its largest on every call.
ROOM = 1.125


class Recycler:
    def __init__(self) -> None:
        self._storages: dict[int, Any] = {}  # By their addresses.
        self._peak = self._last_peak = 0

    def take(self, nbytes: int) -> Any:
        """One of PyTorch's storages. It is taken for as long as a tensor has it."""
        in_use = _size(self._storages.values()) - _size(self._free())
        self._peak = max(self._peak, in_use + nbytes)
        if fitting := [each for each in self._free() if len(each) == nbytes]:
            return fitting[0]
        self._shrink_to(ROOM * max(self._peak, self._last_peak) - nbytes)
        storage = sys.modules["torch"].UntypedStorage(nbytes, device="cpu")
        prefer_huge_pages(storage.data_ptr(), nbytes)
        return self._storages.setdefault(storage.data_ptr(), storage)

    def make_room(self, nbytes: int) -> None:
        """For memory that is not ours. It is not counted, so much of it takes all that is free."""
        if nbytes > (ROOM - 1) * max(self._peak, self._last_peak):
            self.drop_free()

    def forget(self, tensor: Any) -> None:
        """For memory that others get to see."""
        self._storages.pop(tensor.untyped_storage().data_ptr(), None)

    def drop_free(self) -> None:
        self._shrink_to(0)

    def end_call(self) -> None:
        self._shrink_to(ROOM * self._peak)
        self._peak, self._last_peak = 0, self._peak
        for storage in self._free():
            lend_to_system(storage.data_ptr(), storage.nbytes())

    def _free(self) -> list[Any]:
        use_count = sys.modules["torch"]._C._storage_Use_Count
        return [each for each in self._storages.values() if use_count(each._cdata) == 1]

    def _shrink_to(self, nbytes: float) -> None:
        excess = _size(self._storages.values()) - nbytes
        for storage in sorted(self._free(), key=len):
            if excess > 0:
                excess -= self._storages.pop(storage.data_ptr()).nbytes()


def _size(storages: Iterable[Any]) -> int:
    return sum(map(len, storages))


# It is set only during a step of a model, and serves that one's result and temporaries.
recycler: ContextVar[Recycler | None] = ContextVar("recycler", default=None)


def recycled(nbytes: int) -> Any:
    """A tensor of bytes, or None."""
    if nbytes < MIN_BYTES or (own := recycler.get()) is None:
        return None
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(own.take(nbytes))


def make_room(nbytes: int) -> None:
    """For memory that PyTorch is about to allocate."""
    if nbytes >= MIN_BYTES and (own := recycler.get()) is not None:
        own.make_room(nbytes)
