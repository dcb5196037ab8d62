"""Advice to Linux about the pages of large arrays."""

import ctypes
import mmap

HUGE_PAGE = 2 << 20

if hasattr(mmap, "MADV_HUGEPAGE"):
    _madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Faulting an array in by 4 KiB pages can take longer than the convolution that fills it."""
    _advise(address, nbytes, "MADV_HUGEPAGE")


def lend_to_system(address: int, nbytes: int) -> None:
    """Until the pages are written again, Linux may discard them if it runs short."""
    _advise(address, nbytes, "MADV_FREE")


def _advise(address: int, nbytes: int, advice: str) -> None:
    first = address + -address % HUGE_PAGE
    length = (address + nbytes - first) // HUGE_PAGE * HUGE_PAGE
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise(first, length, getattr(mmap, advice))
