"""The tape, which is a CUDA graph for the CPU: a forward pass recorded as native calls, with no Python between them.

Every kernel works on rows that are tokens. So one tape, recorded for the largest step, replays any smaller one by
running on fewer rows: there are no buckets and no padding. Each run of native calls checks its indices at every
replay, as csrc/bindings/tape.h describes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # PyTorch documents it, and exports it nowhere else.

from nybble.backends.base import Forward
from nybble.backends.memory import BufferPool
from nybble.core.batch import Batch, Lengths, RowChoice


class _OnlyViews(TorchDispatchMode):
    """Refuses PyTorch's operations, which would run once, while recording, and be missing from every replay."""

    is_on = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds. There is no public switch.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.is_on and not func.is_view:
            raise RuntimeError(f"{func} cannot be captured: a decoder must compute only through the back end")
        return func(*args, **(kwargs or {}))


class Tape:
    """A `Replay` that is runs of native calls, with a call into Python between two, as in a piecewise CUDA graph."""

    def __init__(self, kernels: Any, batch: Batch, buffers: BufferPool) -> None:
        """Activations come from `buffers`. Calls replay in order, so they can share buffers as eager calls do."""
        self._kernels, self._batch, self._capacity = kernels, batch, len(batch.token_ids)
        self._parts: list[Callable[[int], None]] = []
        self._guard = _OnlyViews()  # type: ignore[no-untyped-call]
        self._buffers = buffers

    def record(self, forward: Forward) -> None:
        self._forward = forward  # The native calls hold bare addresses into its weights.
        self._kernels.start_tape(self._capacity)
        try:
            with self._guard:
                self._output = forward(self._batch)
        finally:
            self._end_run()

    def __call__(self, tokens: int) -> Tensor:
        for part in self._parts:
            part(tokens)
        return self._output[:tokens]

    def add_python(self, function: Callable[..., None], *arguments: Any) -> None:
        """Has each replay call `function` at this point, with the arguments cut to that step's tokens."""
        cuts = list(map(self._cutter, arguments))
        self._end_run()
        self._parts.append(lambda tokens: function(*(cut(tokens) for cut in cuts)))
        self._kernels.start_tape(self._capacity)

    @contextmanager
    def counting(self, chosen: RowChoice) -> Iterator[None]:
        """What is recorded meanwhile replays on as many rows as are chosen by then."""
        self._end_run()
        self._kernels.start_tape(self._capacity)
        first = len(self._parts)
        yield
        self._end_run()
        self._kernels.start_tape(self._capacity)
        self._parts[first:] = [partial(_on_chosen, part, chosen) for part in self._parts[first:]]

    def add_reference(self, operation: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Records a reference operation, which returns None or tensors with a row per token."""
        inputs, names, count = [*arguments, *keywords.values()], list(keywords), len(arguments)

        def call(values: Sequence[Any]) -> Any:
            return operation(*values[:count], **dict(zip(names, values[count:], strict=False)))

        def replay(*values: Any) -> None:
            for buffer, result in zip(values[count + len(names) :], _as_tuple(call(values)), strict=True):
                buffer.copy_(result)

        # A call on one made-up token shows the results' shapes. Any kernel in it must run, so no tape is open.
        one = [self._cutter(each)(1) for each in inputs]
        self._end_run()
        self._guard.is_on = False
        try:
            example = call([replace(x, lengths=[Lengths(1, 1)]) if isinstance(x, Batch) else x for x in one])
        finally:
            self._guard.is_on = True
            self._kernels.start_tape(self._capacity)
        outputs = tuple(self._buffers.allocate((self._capacity, *x.shape[1:]), x.dtype) for x in _as_tuple(example))
        self.add_python(replay, *inputs, *outputs)
        return outputs[0] if isinstance(example, Tensor) else outputs or None

    def _cutter(self, value: Any) -> Callable[[int], Any]:
        """Returns a function that cuts an activation or a batch to so many tokens, and leaves anything else whole."""
        if isinstance(value, Batch):
            return value.first
        if isinstance(value, Tensor):
            if (buffer := self._buffers.by_address.get(_address(value))) is not None:
                whole = buffer.view(value.dtype)  # The same memory, without keeping it from being reused.
                offset = whole.storage_offset() + value.storage_offset()
                alias = whole.as_strided(value.shape, value.stride(), offset)
                return lambda tokens: alias[:tokens]
            if _address(value) in map(_address, self._batch.by_token().values()):
                return lambda tokens: value[:tokens]
        return lambda tokens: value

    def _end_run(self) -> None:
        self._parts.append(partial(self._kernels.replay, self._kernels.finish_tape()))


def _on_chosen(part: Callable[[int], None], chosen: RowChoice, tokens: int) -> None:
    part(chosen.count)


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _as_tuple(results: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else results or ()
