"""Gives the memory of a dead tensor to the next one of its size, while a model runs on the CPU.

The C library returns large arrays to the system, which clears each page again for the next one.
That can be a sixth of a model's time. Nothing is kept once another size is asked for, so the peak
does not grow.
"""

import sys
from contextvars import ContextVar
from typing import Any

from voxconv._arrays.pages import HUGE_PAGE, prefer_huge_pages

MIN_BYTES = HUGE_PAGE // 2


class Recycler:
    def __init__(self) -> None:
        self._storages: dict[int, Any] = {}  # By their addresses.

    def take(self, nbytes: int) -> Any:
        """One of PyTorch's storages. It is taken for as long as a tensor has it."""
        for storage in self._storages.values():
            if storage.nbytes() == nbytes and _is_free(storage):
                return storage
        self.drop_free()
        storage = sys.modules["torch"].UntypedStorage(nbytes, device="cpu")
        prefer_huge_pages(storage.data_ptr(), nbytes)
        return self._storages.setdefault(storage.data_ptr(), storage)

    def forget(self, tensor: Any) -> None:
        """For memory that others get to see."""
        self._storages.pop(tensor.untyped_storage().data_ptr(), None)

    def drop_free(self) -> None:
        self._storages = {key: each for key, each in self._storages.items() if not _is_free(each)}


def _is_free(storage: Any) -> bool:
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) == 1)


# It is set only during a launch, and serves that one's result and temporaries.
recycler: ContextVar[Recycler | None] = ContextVar("recycler", default=None)


def recycled(nbytes: int) -> Any:
    """A tensor of bytes, or None."""
    if nbytes < MIN_BYTES or (own := recycler.get()) is None:
        return None
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(own.take(nbytes))
