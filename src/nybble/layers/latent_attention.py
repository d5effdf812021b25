"""Multi-head latent attention (MLA, DeepSeek-V2), and DeepSeek Sparse Attention (DSA, DeepSeek-V3.2) on top of it."""

from collections.abc import Callable

from torch import Tensor

from nybble.backends.operands import LatentHeads
from nybble.core.batch import Batch, KVCache
from nybble.core.devices import Span
from nybble.core.specs import CacheSpec, IndexerSpec, MLAAttentionSpec
from nybble.layers.base import CachingLayer, Layer, Matrix, Split, Units, WeightLoader
from nybble.layers.linear import ColumnLinear, RowLinear
from nybble.layers.norm import LayerNorm, RmsNorm

_EPSILON = 1e-6  # These norms do not follow the config.


class Indexer(Layer):
    """DSA's lightning indexer: a few small heads score the whole context, and each token keeps its best positions.

    Every shard holds all of it, and so reaches the same choice with no collective. The paper's constant factors on the
    scores are left out, since they change no order.
    """

    def __init__(self, hidden_size: int, query_rank: int, spec: IndexerSpec) -> None:
        super().__init__()
        self.spec, widths = spec, {"wk": spec.head_size, "weights_proj": spec.heads}
        self.queries = ColumnLinear(query_rank, {"wq_b": spec.heads * spec.head_size}, bias=False)
        self.keys_and_weights = ColumnLinear(hidden_size, widths, bias=False, precise=widths)
        self.k_norm = LayerNorm(spec.head_size, _EPSILON)

    def forward(self, x: Tensor, short_queries: Tensor, cos_sin: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        [queries], (keys, weights) = self.queries.forward(short_queries), self.keys_and_weights.forward(x)
        return self.backend.select_tokens(queries, self.k_norm(keys), weights, cos_sin, self.spec, cache, batch)


class LatentAttention(CachingLayer):
    """Every head's key and value follow from one cached latent vector.

    If its cache says that it is sparse, a token attends only to what an indexer chose: its own, or an earlier layer's.
    """

    def __init__(
        self, hidden_size: int, count: int, heads: LatentHeads, *, query_rank: int | None, bias: bool, scale: float
    ) -> None:
        """There are `count` heads. With a `query_rank` (q_lora_rank), queries are compressed too."""
        super().__init__()
        self.query_heads, cache = Units("query heads", count), heads.cache
        self.count, self.heads, self.scale = count, heads, scale
        short = {"q_a_proj": query_rank} if query_rank else {}
        compressed = {"kv_a_proj_with_mqa": cache.latent_size + cache.rotary_size}
        self.compress = ColumnLinear(hidden_size, short | compressed, bias=bias)
        self.q_a_layernorm = RmsNorm(query_rank, _EPSILON) if query_rank else None
        self.kv_a_layernorm = RmsNorm(cache.latent_size, _EPSILON)
        queries = {"q_b_proj" if query_rank else "q_proj": count * (heads.qk_nope_head_dim + cache.rotary_size)}
        self.queries = ColumnLinear(query_rank or hidden_size, queries, bias=False, units=[self.query_heads])
        self.o_proj = RowLinear("o_proj", count * heads.value_size, hidden_size, bias=bias, units=self.query_heads)
        self.indexer = None
        if cache.indexer and not cache.reuses_choice:
            self.indexer = Indexer(hidden_size, query_rank or hidden_size, cache.indexer)

    def cache_spec(self, span_of: Callable[[Units], Span]) -> CacheSpec:
        """All heads read the one latent, so every shard with a head keeps it."""
        return self.heads.cache if range(*span_of(self.query_heads)) else MLAAttentionSpec(0, 0)

    def matrices(self, path: str) -> list[Matrix]:
        # Decoding multiplies by this one's transpose, across the groups of any quantized form.
        kv_b_proj = Matrix(
            name=f"{path}.kv_b_proj",
            inputs=self.heads.cache.latent_size,
            outputs=self.count * (self.heads.qk_nope_head_dim + self.heads.value_size),
            split=Split("outputs", self.query_heads),
            fewest_bits=None,
            dequantized=True,
            is_linear=False,
        )
        return [kv_b_proj]

    def load(self, path: str, loader: WeightLoader) -> None:
        [matrix] = self.matrices(path)
        if loader.outputs(matrix):
            self.kv_b_proj = loader.kv_b_proj(matrix, self.heads)

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        if not self.o_proj.is_held:
            return self.zeros_like(x)
        *short, compressed = self.compress.forward(x)
        short_queries = self.q_a_layernorm(*short) if self.q_a_layernorm else x
        if self.indexer:
            batch.choices.clear()  # The new choice takes the old one's memory.
            batch.choices.append(self.indexer(x, short_queries, cos_sin, batch, cache))
        [queries] = self.queries.forward(short_queries)
        latents, rotary_keys = compressed.tensor_split([self.heads.cache.latent_size], 1)
        given = queries, self.kv_a_layernorm(latents), rotary_keys, cos_sin, self.kv_b_proj, cache, batch, self.scale
        # Calibration runs each layer alone, so it has no choice to reuse. Its samples are too short to need one.
        if self.heads.cache.indexer and batch.choices:
            return self.o_proj.forward(self.backend.sparse_latent_attention(*given, batch.choices[0]))
        return self.o_proj.forward(self.backend.latent_attention(*given))
