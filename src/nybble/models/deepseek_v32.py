"""DeepSeek V3.2 and GLM-5: DeepSeek V3 with sparse attention. Since GLM-5.2, most layers reuse an earlier choice."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from nybble.core.specs import IndexerSpec, MLAAttentionSpec
from nybble.models.config import Depth, Epsilon, ExpertCount, Few, Size, check_layer_types
from nybble.models.deepseek import Deepseek, ListedMlpConfig

IndexerType = Literal["full", "shared"]


class DeepseekV32Config(ListedMlpConfig, frozen=True, kw_only=True):
    max_position_embeddings: Size = 163840
    q_lora_rank: Size = 1536
    index_topk: Annotated[int, Meta(ge=1, le=2**16)] = 2048
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    indexer_rope_interleave: bool = False

    def __post_init__(self) -> None:
        if self.index_head_dim % 2 or self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be even, and at least qk_rope_head_dim")
        super().__post_init__()

    def is_harmless(self, key: str, value: Any) -> bool:
        if key == "layer_types":  # transformers has had both names for sparse attention.
            names = "indexed_attention", "deepseek_sparse_attention"
            return isinstance(value, list) and all(kind in names for kind in value)
        return super().is_harmless(key, value)

    def neutral_values(self) -> dict[str, Any]:
        none_shared = {"indexer_types": ["full"] * self.num_hidden_layers, "index_topk_freq": 1}
        return {**super().neutral_values(), **none_shared, "index_topk_pattern": "F" * self.num_hidden_layers}

    def reuses_choice(self, layer: int) -> bool:
        return False

    def latent_cache(self, layer: int) -> MLAAttentionSpec:
        indexer = IndexerSpec(self.index_n_heads, self.index_head_dim, self.index_topk, self.indexer_rope_interleave)
        return MLAAttentionSpec(self.kv_lora_rank, self.qk_rope_head_dim, indexer, self.reuses_choice(layer))


class GlmMoeDsaConfig(DeepseekV32Config, frozen=True, kw_only=True):
    vocab_size: Size = 154880
    hidden_size: Size = 6144
    intermediate_size: Size = 12288
    num_hidden_layers: Depth = 78
    num_attention_heads: Size = 64
    max_position_embeddings: Size = 202752
    rms_norm_eps: Epsilon = 1e-5
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: ExpertCount | None = 1
    topk_group: ExpertCount | None = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True
    # Three ways to say which layers have an indexer. The first that is given counts.
    indexer_types: list[IndexerType] | None = None
    index_topk_pattern: Annotated[str, Meta(pattern=r"^[FS]+\Z")] | list[IndexerType] | None = None
    index_topk_freq: Few = 1
    index_skip_topk_offset: Few = 2

    def __post_init__(self) -> None:
        key = "indexer_types" if self.indexer_types else "index_topk_pattern"
        check_layer_types(getattr(self, key), self.num_hidden_layers, key)
        if self.reuses_choice(0):
            raise ValueError("the first layer has no earlier indexer to share, so its indexer type must be full")
        super().__post_init__()

    def reuses_choice(self, layer: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[layer] in ("shared", "S")
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) != 0


class SparseDeepseek(Deepseek):
    config: DeepseekV32Config

    def __init__(self, config: DeepseekV32Config) -> None:
        """A checkpoint may have been told to share choices after it was trained, and keep all its indexers."""
        super().__init__(config)
        sharing = filter(config.reuses_choice, range(config.num_hidden_layers))
        self.left_out += (f"model.layers.{layer}.self_attn.indexer." for layer in sharing)

    def can_cut_before(self, layer: int) -> bool:
        return not self.config.reuses_choice(layer)
