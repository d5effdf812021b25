"""Capturing a forward pass as a tape of native calls, which replays with no Python between its kernels.

Every kernel works on rows that are tokens. So one tape, recorded for the largest step, replays any smaller one by
running on fewer rows: there are no buckets and no padding. Each run of native calls checks its indices at every
replay, as csrc/tape.h describes.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nybble.backends.pages import HugePages


class Buffers:
    """The activations of a recording. Calls replay in order, so a buffer is reused as soon as Python drops it."""

    def __init__(self) -> None:
        self._pages = HugePages(slab_bytes=32 << 20)
        self._by_address: dict[int, Tensor] = {}
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def take(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        size = rows * width * dtype.itemsize
        if not self._free[size]:
            new = self._pages.allocate(size)
            self._by_address[new.data_ptr()] = new
            self._free[size].append(new)
        buffer = self._free[size].pop()
        # The tensor and all its views keep this loan alive, and nothing else does.
        loan = buffer.numpy()
        weakref.finalize(loan, self._free[size].append, buffer)
        return torch.from_numpy(loan).view(dtype).view(rows, width)

    def alias(self, taken: Tensor) -> Tensor:
        """The same memory, without keeping it from being reused."""
        return self._by_address[taken.data_ptr()].view(taken.dtype).view(taken.shape)


class OnlyViews(TorchDispatchMode):
    """A PyTorch operation would run once, while recording, and be missing from every replay."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not func.is_view:
            raise RuntimeError(f"{func} cannot be captured: a decoder must compute only through the back end")
        return func(*args, **(kwargs or {}))


class Tape:
    """Records from its making until `finish`. It is runs of native calls, with a call into Python between two."""

    output: Tensor

    def __init__(self, kernels: Any, tokens: int, owners: tuple[object, ...]) -> None:
        self.buffers = Buffers()
        self._kernels, self._tokens = kernels, tokens
        self._owners = owners  # The native calls hold bare addresses into these.
        self._parts: list[Callable[[int], None]] = []
        kernels.start_tape(tokens)

    def interrupt(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        rows = self.buffers.alias(x)
        self.finish()
        self._parts.append(lambda tokens: change(rows[:tokens]))
        self._kernels.start_tape(self._tokens)

    def finish(self) -> None:
        self._parts.append(partial(self._kernels.replay, self._kernels.finish_tape()))

    def __call__(self, tokens: int) -> Tensor:
        for part in self._parts:
            part(tokens)
        return self.output[:tokens]
