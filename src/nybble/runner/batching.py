"""Writes a step's chunks into the tensors that a captured forward pass reads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nybble.core.batch import NO_TOKEN, Batch
from nybble.core.messages import Request
from nybble.core.pictures import overlapping
from nybble.core.step import Chunk


class BatchBuffers:
    def __init__(
        self,
        *,
        tokens: int,
        sequences: int,
        context_length: int,
        block_size: int,
        features: tuple[int, int] | None = None,
        stream_width: int = 0,
    ) -> None:
        """`features` is the shape of one token's, where pictures have any. A later stage has a `stream_width`."""
        self._block_size = block_size
        self._token_ids, self._slots = np.zeros((2, tokens), np.int32)
        self._positions = np.zeros((tokens, 3), np.int32)
        self._query_lengths, self._context_lengths = np.zeros((2, sequences), np.int32)
        self._block_tables = np.zeros((sequences, math.ceil(context_length / block_size)), np.int32)
        self._features = np.zeros((tokens, *(features or (0, 0))), np.float32)
        self._rows_with_features: list[slice] = []
        self.batch = Batch(
            token_ids=torch.from_numpy(self._token_ids),
            positions=torch.from_numpy(self._positions),
            slots=torch.from_numpy(self._slots),
            query_lengths=torch.from_numpy(self._query_lengths),
            context_lengths=torch.from_numpy(self._context_lengths),
            block_tables=torch.from_numpy(self._block_tables),
            features=torch.from_numpy(self._features) if features else None,
            stream=torch.zeros(tokens, stream_width, dtype=torch.float32) if stream_width else None,
        )

    def fill(self, chunks: Sequence[Chunk]) -> int:
        """Writes the chunks as if they were all text. Returns the number of tokens."""
        while self._rows_with_features:
            self._features[self._rows_with_features.pop()] = 0
        size = self._block_size
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for index, chunk in enumerate(chunks):
            span = range(chunk.start, chunk.stop)
            token_ids += chunk.token_ids
            positions += span
            slots += (chunk.blocks[position // size] * size + position % size for position in span)
            self._query_lengths[index], self._context_lengths[index] = len(span), span.stop
            self._block_tables[index, : len(chunk.blocks)] = chunk.blocks
        tokens = len(token_ids)
        self._token_ids[:tokens], self._positions[:tokens].T[:], self._slots[:tokens] = token_ids, positions, slots
        return tokens

    def place_pictures(self, chunks: Sequence[Chunk], requests: Mapping[int, Request]) -> None:
        """Gives the tokens their positions in space and time, where a request has such."""
        for row, chunk in _with_rows(chunks):
            if positions := requests[chunk.request_id].positions:
                listed, indices = np.frombuffer(positions, np.int32).reshape(-1, 3), np.arange(chunk.start, chunk.stop)
                within = indices.clip(max=len(listed) - 1)
                self._positions[row : row + len(indices)] = listed[within] + (indices - within)[:, None]

    def show_pictures(
        self, chunks: Sequence[Chunk], requests: Mapping[int, Request], features: Mapping[bytes, Tensor]
    ) -> None:
        """A picture that could not be encoded gets NaN, which finds its way to the rank that samples by itself."""
        for row, chunk in _with_rows(chunks):
            for picture in overlapping(requests[chunk.request_id].pictures, chunk.start, chunk.stop):
                first, last = max(chunk.start, picture.start), min(chunk.stop, picture.stop)
                rows, shown = slice(row + first - chunk.start, row + last - chunk.start), features.get(picture.key)
                self._token_ids[rows] = NO_TOKEN
                self._features[rows] = (
                    np.nan if shown is None else shown[first - picture.start : last - picture.start].numpy()
                )
                self._rows_with_features.append(rows)


def _with_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Chunk]]:
    """Each chunk, after the row at which it begins."""
    return zip(accumulate((len(chunk.token_ids) for chunk in chunks), initial=0), chunks, strict=False)
