"""Runs a recurrence over a step's tokens in a few batches, with no wait for the NPU.

A segment is a run of one sequence's tokens that ends where the state is written, or with the sequence. The next segment
reads that slot. So all first segments can run side by side, then all second ones, and so on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nybble.backends.ascend import limits
from nybble.backends.memory import Memory
from nybble.core.batch import NO_SLOT, Batch, Lengths, StateSlots

# Takes [segments, ...] states, which it may overwrite, and [segments, tokens, width] inputs in float32. Returns the
# last states and the outputs. Segments are padded at their ends with inputs of zero, which must leave a state as it is.
Recurrence = Callable[..., tuple[Tensor, Tensor]]


class _Segment(NamedTuple):
    rows: range
    read: int
    write: int


class _Scatter(NamedTuple):
    """Which rows of a result are kept, or None for all, and the row that each goes to."""

    kept: Tensor | None
    places: Tensor


class _Group(NamedTuple):
    """Segments of one padded length. A long segment is alone in its group, and has several tiles."""

    reads: Tensor
    is_new: Tensor | None
    tiles: list[tuple[Tensor, _Scatter]]  # The rows of the inputs, counted from 1 with 0 for padding, and the outputs'.
    writes: _Scatter


class SegmentScan:
    """Makes a step's groups for its first recurrent layer, and keeps them for the others."""

    def __init__(self, npu: Any, memory: Memory) -> None:
        self._npu, self._memory = npu, memory
        self._step: tuple[list[Lengths], list[StateSlots]] = [], []
        self._groups: list[_Group] = []

    def run(self, recurrence: Recurrence, states: Tensor, batch: Batch, *inputs: Tensor) -> Tensor:
        """The result has the shape and the type of the first input."""
        if (batch.lengths, batch.state_slots) != self._step:
            self._groups = [self._upload(segments) for segments in _grouped(batch)]
            self._step = list(batch.lengths), list(batch.state_slots)
        y, sources = inputs[0].new_empty(inputs[0].shape), [functional.pad(x, (0, 0, 1, 0)) for x in inputs]
        for group in self._groups:
            state = states.index_select(0, group.reads)
            if group.is_new is not None:
                state.flatten(1).masked_fill_(group.is_new, 0)
            for rows, results in group.tiles:
                tile = (x.index_select(0, rows).float().unflatten(0, (len(state), -1)) for x in sources)
                state, outputs = recurrence(state, *tile)
                self._scatter(outputs.to(y.dtype).reshape(len(rows), -1), results, y)
            self._scatter(state, group.writes, states)
        return y

    def _scatter(self, x: Tensor, where: _Scatter, into: Tensor) -> None:
        if len(where.places):
            kept = x.contiguous() if where.kept is None else x.index_select(0, where.kept)
            self._npu.npu_scatter_nd_update_(into, where.places, kept)

    def _upload(self, segments: list[_Segment]) -> _Group:
        def indices(values: Sequence[int]) -> Tensor:
            return self._memory.upload(torch.tensor(values, dtype=torch.int32))

        def scatter(places: list[int]) -> _Scatter:
            kept = [row for row, place in enumerate(places) if place != NO_SLOT]
            some = indices(kept) if len(kept) < len(places) else None
            return _Scatter(some, indices([places[row] for row in kept])[:, None])

        length, tiles = _padded_length(segments[0]), []
        rows = [row for each in segments for row in (*each.rows, *[NO_SLOT] * (length - len(each.rows)))]
        for start in range(0, len(rows), limits.SCAN_TOKENS):
            tile = rows[start : start + limits.SCAN_TOKENS]
            tiles.append((indices([0 if row == NO_SLOT else row + 1 for row in tile]), scatter(tile)))
        reads = [each.read for each in segments]
        is_new = indices(reads)[:, None] == NO_SLOT if NO_SLOT in reads else None
        return _Group(indices([max(0, slot) for slot in reads]), is_new, tiles, scatter([x.write for x in segments]))


def _grouped(batch: Batch) -> Iterator[list[_Segment]]:
    """Yields groups within the workspace, in an order in which each slot is written before it is read."""
    alike, first_row = defaultdict[tuple[int, int], list[_Segment]](list), 0
    for (new, _), (read, writes) in zip(batch.lengths, batch.state_slots, strict=True):
        start, slot = 0, read
        for number, (stop, write) in enumerate(sorted(({new: NO_SLOT} | writes).items())):
            segment = _Segment(range(first_row + start, first_row + stop), slot, write)
            alike[number, _padded_length(segment)].append(segment)
            start, slot = stop, write
        first_row += new
    for (_, length), segments in sorted(alike.items()):
        size = max(1, min(limits.SCAN_STATES, limits.SCAN_TOKENS // length))
        yield from (segments[start : start + size] for start in range(0, len(segments), size))


def _padded_length(segment: _Segment) -> int:
    """A power of two up to one chunk, and whole chunks past that."""
    length = len(segment.rows)
    return min(1 << (length - 1).bit_length(), limits.round_up(length, limits.SCAN_CHUNK))
