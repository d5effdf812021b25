"""The input batch: a step's token ids, positions, slot mapping and block tables, in persistent buffers."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nybble.backends.memory import HostMemory, Memory
from nybble.core.adapters import NO_ADAPTER
from nybble.core.batch import NO_SLOT, NO_TOKEN, Batch, Lengths, RowChoice, StateSlots
from nybble.core.messages import Request
from nybble.core.multimodal import MultiModalItem, overlapping
from nybble.core.step import Chunk


class InputBatch:
    """The tensors that a captured step reads. They are written on the host, and `send` updates a GPU's copy."""

    def __init__(
        self,
        *,
        tokens: int,
        sequences: int,
        context_length: int,
        block_size: int,
        windows: Iterable[int] = (),
        with_states: bool = False,
        mm_shape: tuple[int, int] | None = None,
        hidden_size: int = 0,
        with_adapters: bool = False,
        whole_images: bool = False,
        with_logit_rows: bool = False,
        memory: Memory | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`mm_shape` is that of one token's `mm_embeddings`, if any. Only a later stage has a `hidden_size`."""
        self._block_size, self._memory = block_size, memory or HostMemory()
        # The names of each cache group's slot mapping and block tables, by its window.
        self._groups: dict[int | None, tuple[str, str]] = {None: ("slot_mapping", "block_tables")}
        self._groups |= {window: (f"slot_mapping {window}", f"block_tables {window}") for window in windows}
        by_token = {"token_ids": np.zeros(tokens, np.int32), "positions": np.zeros((tokens, 3), np.int32)}
        by_sequence = {name: np.zeros(sequences, np.int32) for name in ("query_lengths", "context_lengths")}
        tables = {}
        for slots, table in self._groups.values():
            by_token[slots] = np.full(tokens, NO_SLOT, np.int32)
            tables[table] = np.zeros((sequences, math.ceil(context_length / block_size)), np.int32)
        if with_states:
            by_token["state_writes"] = np.full(tokens, NO_SLOT, np.int32)
            by_sequence["state_reads"] = np.full(sequences, NO_SLOT, np.int32)
        if with_adapters:
            by_token["adapter_slots"] = np.full(tokens, NO_ADAPTER, np.int32)
        if whole_images:
            by_token["tokens_ahead"] = np.zeros(tokens, np.int32)
        self._by_token, self._by_sequence, self._tables = list(by_token), list(by_sequence), list(tables)
        self._host = by_token | by_sequence | tables
        self._device = {name: self._memory.upload(torch.from_numpy(x)) for name, x in self._host.items()}
        fields = dict(self._device)
        by_window = {key: (fields.pop(slots), fields.pop(table)) for key, (slots, table) in self._groups.items() if key}
        self._mm_rows: list[slice] = []
        self._tokens = self._sent_tokens = self._sequences = self._widest = 0
        self.batch = Batch(
            **fields,
            windows=by_window,
            lengths=[],
            state_slots=[],
            choices=[],
            only_rows=None,
            logit_rows=RowChoice.empty(tokens, sequences) if with_logit_rows else None,
            mm_embeddings=self._memory.reserve((tokens, *mm_shape), dtype).zero_() if mm_shape else None,
            hidden_states=self._memory.reserve((tokens, hidden_size), dtype).zero_() if hidden_size else None,
        )
        self._is_shared = self.batch.token_ids.data_ptr() == by_token["token_ids"].ctypes.data

    def fill(self, chunks: Sequence[Chunk]) -> int:
        """Writes the chunks as if they were all text. Returns the number of tokens."""
        while self._mm_rows and self.batch.mm_embeddings is not None:
            self.batch.mm_embeddings[self._mm_rows.pop()].zero_()
        host, token_ids, positions = self._host, list[int](), list[int]()
        host["query_lengths"][: self._sequences], stale = 0, slice(self._tokens)
        new, contexts = [len(chunk.token_ids) for chunk in chunks], [chunk.stop for chunk in chunks]
        for index, chunk in enumerate(chunks):
            token_ids += chunk.token_ids
            positions += range(chunk.start, contexts[index])
        if "adapter_slots" in host:
            host["adapter_slots"][stale] = NO_ADAPTER
            host["adapter_slots"][: len(token_ids)] = np.repeat([chunk.adapter_slot for chunk in chunks], new)
        if "tokens_ahead" in host:
            host["tokens_ahead"][stale] = 0
        self._tokens, self._sequences = tokens, sequences = len(token_ids), len(chunks)
        self._widest = max([len(chunk.blocks) for chunk in chunks], default=0)
        host["token_ids"][:tokens], host["positions"][:tokens].T[:] = token_ids, positions
        host["query_lengths"][:sequences], host["context_lengths"][:sequences] = new, contexts
        self.batch.lengths[:] = map(Lengths, new, contexts)
        blocks, offsets = np.divmod(host["positions"][:tokens, 0], self._block_size)
        owners = np.arange(sequences).repeat(host["query_lengths"][:sequences])
        for window, (slots, table) in self._groups.items():
            for index, chunk in enumerate(chunks):
                host[table][index, : len(chunk.blocks)] = chunk.window_blocks[window] if window else chunk.blocks
            host[slots][stale] = NO_SLOT
            host[slots][:tokens] = host[table][owners, blocks] * self._block_size + offsets
        if "state_reads" in host:
            host["state_reads"][:sequences] = [chunk.state_read for chunk in chunks]
            host["state_writes"][stale] = NO_SLOT
            self.batch.state_slots.clear()
            for row, chunk in with_rows(chunks):
                writes = {length - chunk.start: slot for length, slot in chunk.state_writes.items()}
                self.batch.state_slots.append(StateSlots(chunk.state_read, writes))
                for count, slot in writes.items():
                    host["state_writes"][row + count - 1] = slot
        if self.batch.logit_rows and tokens:
            self.batch.logit_rows.choose([_rows_for_logits(row, chunk) for row, chunk in with_rows(chunks)])
        return tokens

    def choose_pooled_rows(self, chunks: Sequence[Chunk], requests: Mapping[int, Request]) -> None:
        """In an encoder, whose chunks are whole prompts, pooling by the CLS token needs only the first row of each."""
        if self.batch.logit_rows and chunks:
            counts = (1 if requests[each.request_id].pooling == ["cls"] else len(each.token_ids) for each in chunks)
            runs = [range(row, row + count) for (row, _), count in zip(with_rows(chunks), counts, strict=True)]
            self.batch.logit_rows.choose(runs)

    def place_tokens(self, chunks: Sequence[Chunk], requests: Mapping[int, Request]) -> None:
        """Writes what every stage needs of a request's layout.

        That is any positions that it brings, in space and time or an encoder's with their token types; which tokens
        images stand in for; and how far those see ahead.
        """
        ahead = self._host.get("tokens_ahead")
        for row, chunk in with_rows(chunks):
            request = requests[chunk.request_id]
            for mm_item, rows, index in _image_rows(request, chunk, row) if request.mm_items else ():
                self._host["token_ids"][rows] = NO_TOKEN
                if ahead is not None:
                    ahead[rows] = mm_item.tokens - 1 - index - np.arange(rows.stop - rows.start)
        self.place_positions(chunks, requests)

    def place_positions(self, chunks: Sequence[Chunk], requests: Mapping[int, Request]) -> None:
        for row, chunk in with_rows(chunks):
            if positions := requests[chunk.request_id].positions:
                listed, indices = np.frombuffer(positions, np.int32).reshape(-1, 3), np.arange(chunk.start, chunk.stop)
                within = indices.clip(max=len(listed) - 1)
                self._host["positions"][row : row + len(indices)] = listed[within] + (indices - within)[:, None]

    def write_mm_embeddings(
        self, chunks: Sequence[Chunk], requests: Mapping[int, Request], features: Mapping[bytes, Tensor]
    ) -> None:
        """Writes images' features in place of their tokens. One that failed gets NaN, which reaches the leader."""
        assert self.batch.mm_embeddings is not None
        for row, chunk in with_rows(chunks):
            for mm_item, rows, index in _image_rows(requests[chunk.request_id], chunk, row):
                if (shown := features.get(mm_item.key)) is None:
                    self.batch.mm_embeddings[rows].fill_(math.nan)
                else:
                    self.batch.mm_embeddings[rows] = shown[index : index + rows.stop - rows.start]
                self._mm_rows.append(rows)

    def send(self) -> None:
        """Uploads all that may have changed, in one copy."""
        if self._is_shared:
            return
        changed: dict[str, tuple[slice, ...]] = {}
        changed |= dict.fromkeys(self._tables, (slice(self._sequences), slice(self._widest)))
        changed |= dict.fromkeys(self._by_token, (slice(max(self._tokens, self._sent_tokens)),))
        changed |= dict.fromkeys(self._by_sequence, (slice(None),))
        self._sent_tokens = self._tokens
        parts = [self._host[name][where].ravel() for name, where in changed.items()]
        arrived = self._memory.upload(torch.from_numpy(np.concatenate(parts))).split([len(part) for part in parts])
        for (name, where), part in zip(changed.items(), arrived, strict=True):
            target = self._device[name][where]
            target.copy_(part.view(target.shape))


def with_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Chunk]]:
    """Each chunk, after the row at which it begins."""
    return zip(accumulate((len(chunk.token_ids) for chunk in chunks), initial=0), chunks, strict=False)


def _rows_for_logits(row: int, chunk: Chunk) -> range:
    """The last rows of a chunk that begins at `row`, from the first that gives prompt logprobs, samples or verifies."""
    end = row + len(chunk.token_ids)
    return range(end - max(1 + chunk.drafted, chunk.stop - chunk.scored[0] if chunk.scored[1] else 0), end)


def _image_rows(request: Request, chunk: Chunk, row: int) -> Iterator[tuple[MultiModalItem, slice, int]]:
    """Each run of image tokens in a chunk that begins at `row`: its item, its rows, and the index of its features."""
    for mm_item in overlapping(request.mm_items, chunk.start, chunk.stop):
        for first, last, index in mm_item.runs(chunk.start, chunk.stop):
            yield mm_item, slice(row + first - chunk.start, row + last - chunk.start), index


def non_finite_chunks(row_sums: Tensor, chunks: Sequence[Chunk]) -> list[int]:
    """The chunks with a hidden state that is not finite. All rows count, so a NaN is found before its KV is shared."""
    sums = row_sums.tolist()
    if math.isfinite(sum(sums)):
        return []
    totals = (sum(sums[row : row + len(chunk.token_ids)]) for row, chunk in with_rows(chunks))
    return [number for number, total in enumerate(totals) if not math.isfinite(total)]
