"""Causal self-attention with grouped queries and rotary positions, over the paged cache."""

from dataclasses import dataclass

from torch import Tensor

from nybble.core.batch import Batch, PagedCache
from nybble.core.plan import AnyCacheSpec, CacheSpec
from nybble.layers.base import Layer
from nybble.layers.linear import ColumnLinear, RowLinear
from nybble.layers.norm import RmsNorm


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    query_heads: int
    cache: CacheSpec
    window: int | None = None


class CachingLayer(Layer):
    """Keeps `cache` for each token that it has seen."""

    def __init__(self, cache: AnyCacheSpec) -> None:
        super().__init__()
        self.cache = cache


class Attention(CachingLayer):
    def __init__(
        self,
        hidden_size: int,
        shape: AttentionShape,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm_epsilon: float | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__(shape.cache)
        self.shape, self.scale = shape, scale or shape.cache.head_size**-0.5
        # The unit of a split is a cached head with its query heads.
        units, head_size = shape.cache.heads, shape.cache.head_size
        widths = {"q_proj": shape.query_heads * head_size, "k_proj": units * head_size, "v_proj": units * head_size}
        self.qkv = ColumnLinear(hidden_size, widths, bias=qkv_bias, units=units)
        self.o_proj = RowLinear("o_proj", widths["q_proj"], hidden_size, bias=output_bias, units=units)
        self.q_norm = None if head_norm_epsilon is None else RmsNorm(head_size, head_norm_epsilon)
        self.k_norm = None if head_norm_epsilon is None else RmsNorm(head_size, head_norm_epsilon)

    def forward(self, x: Tensor, rotation: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        queries, keys, values = self.qkv.forward(x)
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries = self.backend.rotate_and_cache(queries, keys, values, rotation, cache, batch)
        return self.o_proj.forward(self.backend.paged_attention(queries, cache, batch, self.scale, self.shape.window))
