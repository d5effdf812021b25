"""The config of Gemma 4's decoder, whose layers differ in their heads, their caches and their MLPs."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from nybble.backends.operands import Routing
from nybble.core.config_sections import Section
from nybble.core.specs import AttentionSpec
from nybble.layers.attention import AttentionShape
from nybble.layers.experts import MixtureShape
from nybble.models.config import Depth, ExpertCount, Few, Size, TokenId
from nybble.models.gemma2 import GemmaConfig
from nybble.models.gemma4_vision import Gemma4VisionConfig, UnifiedVisionConfig

_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_LayerNumber = Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")]


class LayerHeads(Section, frozen=True, kw_only=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 262144
    num_hidden_layers: Depth = 30
    max_position_embeddings: Size = 131072
    sliding_window: Size = 512
    pad_token_id: TokenId | None = 0
    use_bidirectional_attention: Literal["all", "vision"] | None = None  # type: ignore[assignment]
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[_LayerNumber, LayerHeads] | None = None  # Newer files have it in place of those two.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Few = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Annotated[int, Meta(ge=0, lt=2**31)] = 262144
    hidden_size_per_layer_input: Few = 256
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: ExpertCount | None = None
    moe_intermediate_size: Size | None = None
    vision_config: Gemma4VisionConfig | None = None
    image_token_id: TokenId = 258880
    video_token_id: TokenId = 258884
    boi_token_id: TokenId = 255999
    eoi_token_id: TokenId = 258882

    def __post_init__(self) -> None:
        super().__post_init__()
        for layer in range(self.num_hidden_layers):
            cache, source = self.attention_shape(layer).cache, self.cache_source(layer)
            if self.num_attention_heads % cache.heads or cache.head_size % 2:
                raise ValueError(f"layer {layer} needs an even head size, and KV heads that divide the query heads")
            if source is not None and cache != self.attention_shape(source).cache:
                raise ValueError(f"layer {layer} reads the KV cache of layer {source}, but has other heads")
            self.rope(layer).frequencies(cache.head_size)
        highest_id = max(self.vocab_size - 1, self.pad_token_id or 0)
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input <= highest_id:
            raise ValueError(f"vocab_size_per_layer_input leaves the token {highest_id} without an embedding")

    def window(self, layer: int) -> int | None:
        """By default every sixth layer sees the whole context. The last always does."""
        is_global = layer == self.num_hidden_layers - 1 or (not self.layer_types and layer % 6 == 5)
        return None if is_global else super().window(layer)

    def rope_settings(self, layer: int = 0) -> dict[str, Any]:
        if self.window(layer):
            return {"rope_theta": 1e4} | (self.rope_sliding_parameters or {})
        return super().rope_settings(layer) or _GLOBAL_ROPE

    def attention_shape(self, layer: int) -> AttentionShape:
        usual, own = super().attention_shape(layer), self._own_heads(layer)
        size = own.head_dim or usual.cache.head_size
        cache = AttentionSpec(own.num_key_value_heads or usual.cache.heads, size, usual.cache.window)
        return replace(usual, cache=cache, rotary_size=size)

    def _own_heads(self, layer: int) -> LayerHeads:
        if self.per_layer_config is not None:
            return next((each for key, each in self.per_layer_config.items() if int(key) == layer), LayerHeads())
        if self.window(layer):
            return LayerHeads()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return LayerHeads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)

    def cache_source(self, layer: int) -> int | None:
        """The layer whose KV cache this one reads, if it has none: the last of its type that has one."""
        owners = range(self.num_hidden_layers - self.num_kv_shared_layers)
        if layer in owners:
            return None
        for owner in reversed(owners):
            if self.window(owner) == self.window(layer):
                return owner
        raise ValueError(f"num_kv_shared_layers leaves layer {layer} no earlier layer of its type to share with")

    def mixture(self) -> MixtureShape | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        usual = self.mixture_of(self.num_experts, self.moe_intermediate_size, Routing(top_k=self.top_k_experts))
        return replace(usual, scaled=True)


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    max_position_embeddings: Size = 262144
    sliding_window: Size = 1024
    use_bidirectional_attention: Literal["all", "vision"] | None = "vision"
    hidden_size_per_layer_input: Few = 0
    vision_config: UnifiedVisionConfig | None = None  # type: ignore[assignment]
