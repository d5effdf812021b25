"""One step's tokens, as the layers and the kernels see them."""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.core.step import NO_SLOT as NO_SLOT

NO_TOKEN = -1  # In place of a token id, where an image supplies the embedding.
_BY_TOKEN = (
    "token_ids",
    "positions",
    "slot_mapping",
    "state_writes",
    "adapter_slots",
    "tokens_ahead",
    "mm_embeddings",
    "hidden_states",
)


class Lengths(NamedTuple):
    """A sequence's new tokens, and all its tokens."""

    new: int
    context: int


class StateSlots(NamedTuple):
    """The slot of a sequence's recurrent state, and the slots for its states after so many of its new tokens."""

    read: int
    writes: dict[int, int]


@dataclass
class RowChoice:
    """A run of the rows of each of a step's sequences: the last few, or in an encoder the first.

    Its tensors are on the host.
    """

    rows: Tensor  # [tokens]: the first `count` are the chosen ones, in order
    places: Tensor  # [tokens]: where each row is among those, or -1
    query_lengths: Tensor  # [sequences]: how many each has
    count: int = 1

    @classmethod
    def empty(cls, tokens: int, sequences: int) -> "RowChoice":
        rows, places, lengths = (torch.zeros(size, dtype=torch.int32) for size in (tokens, tokens, sequences))
        return cls(rows, places, lengths)

    def choose(self, runs: list[range]) -> None:
        """Keeps these rows of the step: one run for each sequence, and none empty."""
        rows, kept = list(chain.from_iterable(runs)), list(map(len, runs))
        self.count, places = len(rows), self.places.numpy()
        self.rows.numpy()[: len(rows)], self.query_lengths.numpy()[: len(kept)], places[:] = rows, kept, -1
        places[rows] = range(len(rows))


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The new tokens of several sequences, end to end. Token ids, indices and lengths are int32.

    The tensors may be longer than a step needs. Spare sequences have no queries, and spare tokens have NO_SLOT.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens, 3]: time, row and column, all the same for text; or an encoder's position and type
    slot_mapping: Tensor  # [tokens]: where each key and value is written, as block * block_size + offset
    query_lengths: Tensor  # [sequences]: new tokens
    context_lengths: Tensor  # [sequences]: cached and new tokens
    block_tables: Tensor  # [sequences, blocks]
    lengths: list[Lengths]  # The lengths on the host, with none spare. A CUDA graph cannot follow these.
    # For each sliding window that has blocks of its own, its slot mapping and its block tables.
    windows: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    state_reads: Tensor | None = None  # [sequences]: the slot of each one's recurrent state, or NO_SLOT for zeros
    state_writes: Tensor | None = None  # [tokens]: the slot for the recurrent state after each token, or NO_SLOT
    state_slots: list[StateSlots] = field(default_factory=list)  # Those two on the host, as `lengths` is.
    adapter_slots: Tensor | None = None  # [tokens], if there are LoRA slots.
    tokens_ahead: Tensor | None = None  # [tokens]: the later tokens of its image, if those see each other. 0 for text.
    mm_embeddings: Tensor | None = None  # [tokens, depth, hidden size]: what images add to each token. Zeros for text.
    hidden_states: Tensor | None = None  # [tokens, hidden size]: on a later stage of a pipeline, from the stage before.
    logit_rows: RowChoice | None = None  # If set, only these rows of the final hidden states have to be right.
    only_rows: RowChoice | None = None  # The same for the results of the layer that is given this batch.
    # In sparse attention, the latest result of `select_tokens`, which a layer leaves here for those that reuse it.
    choices: list[Tensor] = field(default_factory=list)

    def by_token(self) -> dict[str, Any]:
        """The tensors that have a row per token, by name."""
        return {name: x for name in _BY_TOKEN if (x := getattr(self, name)) is not None}

    def first(self, tokens: int) -> "Batch":
        return replace(self, **{name: x[:tokens] for name, x in self.by_token().items()})

    def for_window(self, window: int | None) -> "Batch":
        """The batch as a layer with that sliding window sees it."""
        if window not in self.windows:
            return self
        slot_mapping, block_tables = self.windows[window]
        return replace(self, slot_mapping=slot_mapping[: len(self.token_ids)], block_tables=block_tables)


@dataclass(frozen=True)
class KVCache:
    """One layer's paged KV cache, in the layout of the back end that made it."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None  # If the keys and values are integers.
    index_keys: Tensor | None = None  # Those of sparse attention's indexer.


States = tuple[Tensor, ...]  # One recurrent layer's states: for each shape of its `StateSpec`, [slots, *shape].
LayerCache = KVCache | States | None
