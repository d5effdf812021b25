"""Writes a step's chunks into the tensors that a captured forward pass reads."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from nybble.core.batch import Batch
from nybble.core.step import Chunk


class BatchBuffers:
    def __init__(self, *, tokens: int, sequences: int, context_length: int, block_size: int) -> None:
        self._block_size = block_size
        self._token_ids, self._slots = np.zeros((2, tokens), np.int32)
        self._positions = np.zeros((tokens, 3), np.int32)
        self._query_lengths, self._context_lengths = np.zeros((2, sequences), np.int32)
        self._block_tables = np.zeros((sequences, math.ceil(context_length / block_size)), np.int32)
        self.batch = Batch(
            token_ids=torch.from_numpy(self._token_ids),
            positions=torch.from_numpy(self._positions),
            slots=torch.from_numpy(self._slots),
            query_lengths=torch.from_numpy(self._query_lengths),
            context_lengths=torch.from_numpy(self._context_lengths),
            block_tables=torch.from_numpy(self._block_tables),
        )

    def fill(self, chunks: Sequence[Chunk]) -> int:
        """Returns the number of tokens."""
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
