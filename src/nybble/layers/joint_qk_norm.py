"""Attention with QK-norm over all of a token's heads together, as in OLMo 2, and not over each head alone.

Under tensor parallelism no shard has all the heads, so one more all-reduce adds up the squares of queries and of keys.
"""

from torch import Tensor

from nybble.core.batch import Batch, KVCache
from nybble.layers.attention import Attention, AttentionShape
from nybble.layers.base import Units, WeightLoader
from nybble.layers.norm import RmsNorm

_QUERIES, _KEYS, _COLUMNS = range(3)  # Of the sums of squares. What goes to the column after the last is not counted.


class JointNorm(RmsNorm):
    """An RMSNorm over several heads, of whose weight a shard keeps its own heads' part."""

    def __init__(self, heads: Units, head_size: int, epsilon: float) -> None:
        super().__init__(heads.number * head_size, epsilon)
        self.heads = heads

    def optional_vectors(self, path: str) -> dict[str, int]:
        return {}

    def load(self, path: str, loader: WeightLoader) -> None:
        by_head = loader.vector(f"{path}.weight", self.size).view(self.heads.number, -1)
        self.weight = by_head[slice(*loader.span_of(self.heads))].flatten().clone()

    def given(self, x: Tensor, square_sums: Tensor) -> Tensor:
        """The norm of a shard's heads, given each token's sum of squares over all."""
        return self.backend.divide_by_rms(x, square_sums, self.weight, self.size, self.epsilon)


class JointNormAttention(Attention):
    q_norm: JointNorm
    k_norm: JointNorm

    def __init__(self, shape: AttentionShape, epsilon: float) -> None:
        super().__init__(shape)
        self.q_norm = JointNorm(self.query_heads, shape.cache.head_size, epsilon)
        self.k_norm = JointNorm(self.kv_heads, shape.cache.head_size, epsilon)

    def load(self, path: str, loader: WeightLoader) -> None:
        """Where several shards repeat a KV head, only the one with the first of its query heads counts it."""
        super().load(path, loader)
        first, _ = loader.span_of(self.query_heads)
        self.spans_shards = loader.num_shards > 1
        self.keys_column = _COLUMNS if first % self.query_heads.group else _KEYS

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        if not self.o_proj.is_held:  # A shard with no heads joins the all-reduce with zeros.
            self.communicator.all_reduce(self.backend.square_sums(x, _COLUMNS, _COLUMNS))
        return super().forward(x, cos_sin, batch, cache)

    def before_rope(self, queries: Tensor, keys: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.spans_shards:
            return super().before_rope(queries, keys, batch)
        backend = self.backend
        own = backend.square_sums(queries, _QUERIES, _COLUMNS), backend.square_sums(keys, self.keys_column, _COLUMNS)
        of_queries, of_keys = self.communicator.all_reduce(backend.add(*own)).split(1, 1)
        return self.q_norm.given(queries, of_queries), self.k_norm.given(keys, of_keys)
