"""Writes a step's chunks into the tensors that a captured forward pass reads."""

import math
from collections.abc import Mapping, Sequence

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
    ) -> None:
        """`features` is the shape of one token's, for a model with a vision tower."""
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
            span = range(chunk.start, chunk.start + len(chunk.token_ids))
            token_ids += chunk.token_ids
            positions += span
            slots += (chunk.blocks[position // size] * size + position % size for position in span)
            self._query_lengths[index], self._context_lengths[index] = len(span), span.stop
            self._block_tables[index, : len(chunk.blocks)] = chunk.blocks
        tokens = len(token_ids)
        self._token_ids[:tokens], self._positions[:tokens].T[:], self._slots[:tokens] = token_ids, positions, slots
        return tokens

    def show_pictures(self, row: int, chunk: Chunk, request: Request, features: Mapping[bytes, Tensor]) -> bool:
        """Amends the chunk that begins at `row`. Returns whether all its pictures have features."""
        start, stop = chunk.start, chunk.start + len(chunk.token_ids)
        if request.positions:
            listed, indices = np.frombuffer(request.positions, np.int32).reshape(-1, 3), np.arange(start, stop)
            within = indices.clip(max=len(listed) - 1)
            self._positions[row : row + stop - start] = listed[within] + (indices - within)[:, None]
        for picture in overlapping(request.pictures, start, stop):
            if picture.key not in features:
                return False
            first, last = max(start, picture.start), min(stop, picture.stop)
            rows = slice(row + first - start, row + last - start)
            self._token_ids[rows] = NO_TOKEN
            self._features[rows] = features[picture.key][first - picture.start : last - picture.start].numpy()
            self._rows_with_features.append(rows)
        return True
