"""What a back end provides. Activations are [tokens, width]; their rows need not be neighbours in memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from torch import Tensor

from nybble.core.batch import Batch, PagedCache
from nybble.core.plan import CacheSpec, FloatType
from nybble.core.weights import FloatWeight, Weight

Packed = Any  # A weight in a back end's own layout.
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu"]
Forward = Callable[[Batch], Tensor]
Replay = Callable[[int], Tensor]  # Runs the first so many tokens of the batch that it was made for.


class Backend(Protocol):
    def pack(self, weight: Weight, kernel: str) -> Packed:
        """Prepares a weight for `linear`, on the kernel that the plan chose."""

    def pack_table(self, weight: FloatWeight) -> Packed:
        """Prepares a table with a row per token for `embed`, `linear` and `linear_rows`."""

    def allocate_cache(self, spec: CacheSpec, blocks: int, block_size: int, dtype: FloatType) -> PagedCache:
        """The memory is not touched until it is written."""

    def embed(self, token_ids: Tensor, table: Packed) -> Tensor:
        """The id NO_TOKEN gives a row of zeros."""

    def linear(self, x: Tensor, weight: Packed) -> Tensor: ...

    def linear_rows(self, x: Tensor, table: Packed, rows: Tensor) -> Tensor:
        """`linear(x, table)[:, rows]`, without computing the rest."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalizes each run of `len(weight)` values: a whole row, or each of its heads."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def rotation(self, positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """Returns [tokens, head size]: the cosines of each token's angles, then their sines, times `scale`.

        A position has one coordinate or several, and angle i is `positions[token, axes[i]] * frequencies[i]`.
        """

    def rotate_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Tensor, cache: PagedCache, batch: Batch
    ) -> Tensor:
        """Writes the rotated keys and the values to the batch's slots, and returns the rotated queries."""

    def paged_attention(
        self, queries: Tensor, cache: PagedCache, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        """Each query attends to its own position and those before it: all of them, or `window` in all."""

    def segment_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Tensor | None, lengths: Tensor, head_size: int
    ) -> Tensor:
        """Each query attends to all of its own segment: one of the runs of `lengths` rows. Nothing is cached.

        Queries and keys are first turned by `rotation`, if there is one. Scores are scaled by 1 / sqrt(head_size).
        """

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest of a vector and their indices, best first. NaN comes first, as NaN or as infinity."""

    def capture(self, forward: Forward, batch: Batch) -> Replay:
        """Makes `forward` as cheap to repeat as this back end can. The batch's contents are read at each replay."""

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds the work of a step."""


class Communicator(Protocol):
    """Joins the ranks that share a layer."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of `x` over the ranks."""


class Alone:
    """The communicator of a rank that holds whole layers."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x
