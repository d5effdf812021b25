"""The attention layers: grouped-query attention over the paged KV cache, and encoders' attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from torch import Tensor

from nybble.core.batch import Batch, KVCache
from nybble.core.devices import Span
from nybble.core.specs import AttentionSpec, CacheSpec, SharedCacheSpec
from nybble.layers.base import CachingLayer, Layer, Units, WeightLoader
from nybble.layers.linear import ColumnLinear, FusedModule, RowLinear
from nybble.layers.norm import RmsNorm


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    hidden_size: int
    query_heads: int
    cache: AttentionSpec
    rotary_size: int  # RoPE applies to so many of a head's first values.


class Attention(CachingLayer):
    """Causal grouped-query attention (GQA) with RoPE, optionally over a sliding window.

    In gated attention (Qiu et al., 2025), q_proj also gives each head gates, whose sigmoids multiply its result.
    """

    def __init__(
        self,
        shape: AttentionShape,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: Callable[[int], RmsNorm] | None = None,
        scale: float | None = None,
        gated: bool = False,
        soft_cap: float | None = None,
        has_sinks: bool = False,
        sees_whole_images: bool = False,
        kv_projections: Sequence[str] = ("k_proj", "v_proj"),
    ) -> None:
        """If it `sees_whole_images`, the tokens of one image attend to each other in both directions."""
        head_size, group = shape.cache.head_size, shape.query_heads // shape.cache.heads
        queries, kv = (
            Units("query heads", shape.query_heads, group),
            Units("KV heads", shape.cache.heads, group),
        )
        super().__init__()
        self.query_heads, self.kv_heads = queries, kv
        self.shape, self.scale, self.is_gated = shape, scale or head_size**-0.5, gated
        self.soft_cap, self.has_sinks, self.sees_whole_images = soft_cap, has_sinks, sees_whole_images
        self.sinks: Tensor | None = None
        in_q_proj = ("query_proj", "output_gate_proj") if gated else ("q_proj",)
        fused = [FusedModule("q_proj", in_q_proj, blocks=queries.number)] if gated else "qkv_proj"
        projections = dict.fromkeys(in_q_proj, queries) | dict.fromkeys(kv_projections, kv)
        widths = {name: units.number * head_size for name, units in projections.items()}
        self.qkv = ColumnLinear(shape.hidden_size, widths, bias=qkv_bias, units=list(projections.values()), fused=fused)
        self.o_proj = RowLinear("o_proj", widths[in_q_proj[0]], shape.hidden_size, bias=output_bias, units=queries)
        self.q_norm = head_norm(head_size) if head_norm else None
        self.k_norm = head_norm(head_size) if head_norm else None

    def cache_spec(self, span_of: Callable[[Units], Span]) -> CacheSpec:
        """A shard keeps only the KV heads that its query heads read."""
        return replace(self.shape.cache, heads=len(range(*span_of(self.kv_heads))))

    def vectors(self, path: str) -> dict[str, int]:
        return {f"{path}.sinks": self.shape.query_heads} if self.has_sinks else {}

    def load(self, path: str, loader: WeightLoader) -> None:
        for name, size in self.vectors(path).items():
            self.sinks = loader.vector(name, size)[slice(*loader.span_of(self.query_heads))]

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        if not self.o_proj.is_held:
            return self.zeros_like(x)
        queries, *gates, keys, values = self.qkv.forward(x)
        queries, keys = self.before_rope(queries, keys, batch)
        batch = batch.for_window(self.shape.cache.window)
        queries = self.backend.apply_rope_and_cache(queries, keys, values, cos_sin, cache, batch)
        attended = self.attend(queries, cache, batch)
        return self.project_out(self.backend.activate(gates[0], "sigmoid", attended) if gates else attended, batch)

    def before_rope(self, queries: Tensor, keys: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return (self.q_norm(queries), self.k_norm(keys)) if self.q_norm and self.k_norm else (queries, keys)

    def attend(self, queries: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        window, ahead = self.shape.cache.window, batch.tokens_ahead if self.sees_whole_images else None
        return self.backend.paged_attention(
            queries, cache, batch, self.scale, window, soft_cap=self.soft_cap, sinks=self.sinks, ahead=ahead
        )

    def project_out(self, attended: Tensor, batch: Batch) -> Tensor:
        return self.backend.on_rows(batch.only_rows, self.o_proj.forward, attended)


class SharedCacheAttention(Attention):
    """Cross-layer attention: it makes only queries, and reads the KV cache of the earlier layer `source`."""

    def __init__(
        self, shape: AttentionShape, source: int, *, bias: bool, q_norm: RmsNorm, scale: float, sees_whole_images: bool
    ) -> None:
        super().__init__(
            shape, qkv_bias=bias, output_bias=bias, scale=scale, sees_whole_images=sees_whole_images, kv_projections=()
        )
        self.source = source
        self.q_norm: RmsNorm = q_norm

    def cache_spec(self, span_of: Callable[[Units], Span]) -> CacheSpec:
        return SharedCacheSpec(self.source)

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        if not self.o_proj.is_held:
            return self.zeros_like(x)
        queries, spec = self.backend.on_rows(batch.only_rows, lambda x: self.qkv.forward(x)[0], x), self.shape.cache
        queries = self.backend.apply_rope(self.q_norm(queries), cos_sin, spec.head_size)
        return self.project_out(self.attend(queries, cache, batch.for_window(spec.window)), batch)


class SegmentAttention(Layer):
    """Bidirectional attention with no KV cache, within each run of rows: an image, one of its windows, or a prompt."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        inputs: tuple[str, ...],
        output: str,
        split: bool = False,
        bias: bool = True,
        kv_heads: int | None = None,
        head_size: int | None = None,
        head_norm: Callable[[int], RmsNorm] | None = None,
        scale: float | None = None,
        window: int | None = None,
    ) -> None:
        """`inputs` names the projections of queries, keys and values: three, or one stored module for all.

        A query sees the keys that are less than `window` rows away.
        """
        super().__init__()
        self.head_size, self.scale, self.window = head_size or width // heads, scale, window
        self.group = heads // (kv_heads or heads)
        self.query_heads = queries = Units("query heads", heads, self.group)
        kv = Units("KV heads", heads // self.group, self.group) if self.group > 1 else queries
        parts = inputs if len(inputs) > 1 else [f"{inputs[0]}.{letter}" for letter in "qkv"]
        units, fused = [queries, kv, kv], [] if len(inputs) > 1 else [FusedModule(inputs[0], parts)]
        widths = {name: each.number * self.head_size for name, each in zip(parts, units, strict=True)}
        self.project_in = ColumnLinear(width, widths, bias=bias, units=units if split else [], fused=fused)
        self.project_out = RowLinear(output, widths[parts[0]], width, bias=bias, units=queries if split else None)
        self.q_norm = head_norm(self.head_size) if head_norm else None
        self.k_norm = head_norm(self.head_size) if head_norm else None

    def forward(self, x: Tensor, cos_sin: Tensor | None, lengths: Tensor, bias: Tensor | None = None) -> Tensor:
        """`bias` is the relative position bias of this shard's heads."""
        if not self.project_out.is_held:
            return self.zeros_like(x)
        queries, keys, values = self.project_in.forward(x)
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        attended = self.backend.segment_attention(
            queries, keys, values, cos_sin, lengths, self.head_size, scale=self.scale, window=self.window, bias=bias
        )
        return self.project_out.forward(attended)
