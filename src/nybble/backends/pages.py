"""Host memory straight from the system, which supplies each page only when it is first touched."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
SLAB_BYTES = 256 << 20
_CACHE_LINE = 64


def _map(size: int, advice: str) -> Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # A system without huge pages takes no advice about them.
        pages.madvise(getattr(mmap, advice))
    return torch.frombuffer(pages, dtype=torch.uint8)


def untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In small pages, so that the resident size follows use closely."""
    size = math.prod(shape) * dtype.itemsize
    return _map(size, "MADV_NOHUGEPAGE").view(dtype).view(shape) if size else torch.zeros(shape, dtype=dtype)


class HugePages:
    """Hands out neighbouring pieces of large slabs, so that even small weights are streamed from huge pages."""

    def __init__(self, slab_bytes: int = SLAB_BYTES) -> None:
        self._slab_bytes, self._rest = slab_bytes, torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        room = self._rest
        if size > len(room):
            slab = _map(max(size, self._slab_bytes) + _HUGE_PAGE, "MADV_HUGEPAGE")
            room = slab[-slab.data_ptr() % _HUGE_PAGE :]
        piece, rest = room[:size], room[size + -size % _CACHE_LINE :]
        if room is self._rest or len(rest) > len(self._rest):  # What is given up still counts against `ulimit -v`.
            self._rest = rest
        return piece
