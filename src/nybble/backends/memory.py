"""Where a back end keeps its tensors, and how they get there and back."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Protocol

import torch
from torch import Tensor

from nybble.core import heap

SLAB_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


class Memory(Protocol):
    """A device's memory. Where async scheduling is possible, neither `upload` nor `download` waits for the device."""

    @property
    def device(self) -> torch.device: ...

    def upload(self, x: Tensor) -> Tensor:
        """Copies from the host. The result may be `x` itself."""

    def download(self, x: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. Returns a function that waits for it, and so for all that was queued before it."""

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates a tensor that is written before it is read."""

    def return_freed(self) -> None:
        """Gives back what loading has freed."""

    def in_use(self) -> AbstractContextManager[object]:
        """Makes this the thread's device."""


class HostMemory:
    """Memory straight from the system, which supplies each page only when it is first touched."""

    device = torch.device("cpu")

    def upload(self, x: Tensor) -> Tensor:
        return x

    def download(self, x: Tensor) -> Callable[[], Tensor]:
        return lambda: x

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return untouched_zeros(shape, dtype)

    def return_freed(self) -> None:
        heap.return_freed_memory()

    def in_use(self) -> AbstractContextManager[object]:
        return nullcontext()


class HugePages:
    """A bump allocator over large slabs, so that even small weights are streamed from huge pages."""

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


class BufferPool:
    """Allocates activations on huge pages, and reuses each buffer as soon as Python drops it.

    The heap would give so large a buffer back to the system, and the next layer would fault every page in again.
    """

    def __init__(self) -> None:
        self._pages = HugePages(slab_bytes=32 << 20)
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # By size.
        self.by_address: dict[int, Tensor] = {}

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not self._free[size]:
            new = self._pages.allocate(size)
            self.by_address[new.data_ptr()] = new
            self._free[size].append(new)
        buffer = self._free[size].pop()
        # The tensor and all its views keep this loan alive, and nothing else does.
        loan = buffer.numpy()
        weakref.finalize(loan, self._free[size].append, buffer)
        return torch.from_numpy(loan).view(dtype).view(shape)


def untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates in small pages, so that the resident size follows use closely."""
    size = math.prod(shape) * dtype.itemsize
    return _map(size, "MADV_NOHUGEPAGE").view(dtype).view(shape) if size else torch.zeros(shape, dtype=dtype)


def _map(size: int, advice: str) -> Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # A system without huge pages takes no advice about them.
        pages.madvise(getattr(mmap, advice))
    return torch.frombuffer(pages, dtype=torch.uint8)
