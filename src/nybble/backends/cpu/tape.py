"""Capturing a forward pass as a tape of native calls, which replays with no Python between its kernels.

Every kernel works on rows that are tokens. So one tape, recorded for the largest step, replays any smaller one by
running on fewer rows: there are no buckets and no padding.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nybble.backends.pages import HugePages


class Buffers:
    """The activations of a recording. Calls replay in order, so a buffer is reused as soon as Python drops it."""

    def __init__(self) -> None:
        self._pages = HugePages()
        self._all: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def take(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        size = rows * width * dtype.itemsize
        if not self._free[size]:
            self._all.append(self._pages.allocate(size))
            self._free[size].append(self._all[-1])
        buffer = self._free[size].pop()
        # The tensor and all its views keep this loan alive, and nothing else does.
        loan = buffer.numpy()
        weakref.finalize(loan, self._free[size].append, buffer)
        return torch.from_numpy(loan).view(dtype).view(rows, width)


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


@dataclass(frozen=True)
class Tape:
    kernels: Any
    calls: Any
    output: Tensor
    owners: tuple[object, ...]  # The calls hold bare addresses into these.

    def __call__(self, tokens: int) -> Tensor:
        self.kernels.replay(self.calls, tokens)
        return self.output[:tokens]
