"""The embeddings, which turn tokens into vectors, and the LM head, which turns vectors into logits."""

from dataclasses import replace

import torch
from torch import Tensor

from nybble.backends.operands import Packed
from nybble.backends.sampling import ExactLogits
from nybble.core.batch import NO_TOKEN
from nybble.core.weights import FloatWeight
from nybble.layers.base import Layer, Matrix, Split, Units, WeightLoader


class Table(Layer):
    """A matrix with one row for each id: the base of the embeddings and the LM head."""

    def __init__(self, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.vocabulary_size, self.width = vocabulary_size, width

    def matrices(self, path: str) -> list[Matrix]:
        return [Matrix(name=path, inputs=self.width, outputs=self.vocabulary_size, fewest_bits=None, is_linear=False)]

    def load(self, path: str, loader: WeightLoader) -> None:
        self.table = loader.table(*self.matrices(path))


class EmbeddingLookup(Table):
    """A small embedding, of positions or of token types, which every shard holds whole."""

    def forward(self, rows: Tensor) -> Tensor:
        return self.backend.embed(rows, self.table)


class _Vocabulary(Table):
    """A vocabulary-parallel table: each shard holds the rows of a range of tokens."""

    def matrices(self, path: str) -> list[Matrix]:
        split = Split("outputs", Units("vocabulary", self.vocabulary_size))
        return [replace(matrix, split=split) for matrix in super().matrices(path)]


class Embedding(_Vocabulary):
    """The token embedding (vLLM's `VocabParallelEmbedding`). A shard gives zeros for tokens that it does not hold."""

    def load(self, path: str, loader: WeightLoader) -> None:
        super().load(path, loader)
        start, stop = loader.outputs(*self.matrices(path)) or (0, 0)
        self.rows_around = start, self.vocabulary_size - stop

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.backend.embed(token_ids, self.table, *self.rows_around)


class PerLayerEmbedding(Embedding):
    """A row for each token that holds an input for every layer. The tokens of an image get the pad token's."""

    def __init__(self, vocabulary_size: int, width: int, pad_token: int) -> None:
        super().__init__(vocabulary_size, width)
        self.pad_token = pad_token

    def matrices(self, path: str) -> list[Matrix]:
        """It is about half of its model, so quantizing at load takes it to 8 bits."""
        return [replace(matrix, fewest_bits=8) for matrix in super().matrices(path)]

    def load(self, path: str, loader: WeightLoader) -> None:
        super().load(path, loader)
        memory = self.backend.memory
        row = self.forward(memory.upload(torch.tensor([self.pad_token], dtype=torch.int32)))
        self.pad_table = self.backend.pack_table(FloatWeight(memory.download(row)()))

    def padded(self, token_ids: Tensor) -> Tensor:
        """The pad token's row is a table of its own, which begins at NO_TOKEN and so gives zeros for all text."""
        for_images = self.backend.embed(token_ids, self.pad_table, NO_TOKEN, self.vocabulary_size)
        return self.backend.add(self.forward(token_ids), for_images)


class LMHead(_Vocabulary):
    """The LM head, which projects hidden states to logits (vLLM's `ParallelLMHead`).

    A head can be 40% of the bytes that a 4-bit model reads per token, so it may have a low-bit copy.
    """

    def __init__(self, vocabulary_size: int, width: int, soft_cap: float | None = None) -> None:
        super().__init__(vocabulary_size, width)
        self.soft_cap = soft_cap

    def load(self, path: str, loader: WeightLoader) -> None:
        super().load(path, loader)
        self.shortlist = loader.shortlist(*self.matrices(path))

    def forward(self, hidden: Tensor) -> Tensor:
        """Every shard calls this, and the first gets the logits."""
        return self._logits(hidden, self.table)

    def estimate(self, hidden: Tensor) -> Tensor:
        """The same for rough logits, which `Backend.sample_by_shortlist` takes."""
        assert self.shortlist
        return self._logits(hidden, self.shortlist.copy)

    def exact(self, hidden: Tensor) -> ExactLogits:
        assert self.shortlist
        return ExactLogits(hidden, self.shortlist.whole_head, self.soft_cap)

    def _logits(self, hidden: Tensor, weight: Packed) -> Tensor:
        logits = self.backend.linear(hidden, weight)
        logits = self.backend.soft_cap(logits, self.soft_cap) if self.soft_cap else logits
        return self.communicator.gather(logits, self.vocabulary_size)
