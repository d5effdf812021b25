"""DeepSeek V2, V3 and R1: latent attention, and after a few dense layers, routed experts beside shared ones.

Kimi K2 and GLM-4.7-Flash are V3 at other sizes.
"""

from typing import Literal

from nybble.backends.operands import LatentHeads, Routing
from nybble.core.specs import MLAAttentionSpec
from nybble.layers.base import Layer
from nybble.layers.experts import Mixture, MixtureShape
from nybble.layers.latent_attention import LatentAttention
from nybble.layers.mlp import GatedMlp
from nybble.layers.rotary import YarnRope
from nybble.models.config import DecoderConfig, Depth, Epsilon, ExpertCount, Factor, Few, Size, check_layer_types
from nybble.models.decoder import DecoderLayer, LanguageModel

Method = Literal["greedy", "group_limited_greedy", "noaux_tc"]
Scoring = Literal["softmax", "sigmoid"]


class DeepseekV2Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Size = 102400
    attention_bias: bool = False
    mlp_bias: bool = False
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    first_k_dense_replace: Few = 0
    moe_layer_freq: Size = 1
    moe_intermediate_size: Size = 1407
    n_routed_experts: ExpertCount = 64
    n_shared_experts: Few | None = 2
    num_experts_per_tok: ExpertCount
    scoring_func: Scoring = "softmax"
    topk_method: Method = "greedy"
    n_group: ExpertCount | None = None
    topk_group: ExpertCount | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: Factor = 1.0
    num_nextn_predict_layers: Few | None = 0
    num_mtp_layers: Few | None = 0  # The name under which transformers 5 saves the field above.

    @property
    def head_size(self) -> int:
        """The size of the part that RoPE applies to, as in transformers."""
        return self.qk_rope_head_dim

    def latent_cache(self, layer: int) -> MLAAttentionSpec:
        return MLAAttentionSpec(self.kv_lora_rank, self.qk_rope_head_dim)

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace or layer % self.moe_layer_freq != 0

    def mixture(self) -> MixtureShape:
        is_grouped, is_biased = self.topk_method != "greedy", self.topk_method == "noaux_tc"
        groups = self.n_group if is_grouped and self.n_group else 1
        routing = Routing(
            top_k=self.num_experts_per_tok,
            scoring=self.scoring_func,
            normalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            groups=groups,
            topk_groups=self.topk_group if is_grouped and self.topk_group else groups,
            scores_per_group=2 if is_biased else 1,
        )
        return self.mixture_of(self.n_routed_experts, self.moe_intermediate_size, routing, biased=is_biased)


class DeepseekV3Config(DeepseekV2Config, frozen=True, kw_only=True):
    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Depth = 61
    num_attention_heads: Size = 128
    max_position_embeddings: Size = 4096
    first_k_dense_replace: Few = 3
    moe_intermediate_size: Size = 2048
    n_routed_experts: ExpertCount = 256
    n_shared_experts: Few | None = 1
    num_experts_per_tok: ExpertCount = 8
    scoring_func: Scoring = "sigmoid"
    topk_method: Method = "noaux_tc"
    n_group: ExpertCount | None = 8
    topk_group: ExpertCount | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Factor = 2.5
    num_mtp_layers: Few | None = 1


class ListedMlpConfig(DeepseekV3Config, frozen=True, kw_only=True):
    """V3's successors may list each layer's kind of MLP."""

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def __post_init__(self) -> None:
        check_layer_types(self.mlp_layer_types, self.num_hidden_layers, "mlp_layer_types")
        super().__post_init__()

    def is_dense(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else super().is_dense(layer)


class Glm4MoeLiteConfig(ListedMlpConfig, frozen=True, kw_only=True):
    vocab_size: Size = 154880
    hidden_size: Size = 2048
    intermediate_size: Size = 10240
    num_hidden_layers: Depth = 47
    num_attention_heads: Size = 20
    max_position_embeddings: Size = 202752
    rms_norm_eps: Epsilon = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    first_k_dense_replace: Few = 1
    moe_intermediate_size: Size = 1536
    n_routed_experts: ExpertCount = 64
    num_experts_per_tok: ExpertCount = 4
    n_group: ExpertCount | None = 1
    topk_group: ExpertCount | None = 1
    routed_scaling_factor: Factor = 1.8


class Deepseek(LanguageModel):
    config: DeepseekV2Config

    def __init__(self, config: DeepseekV2Config) -> None:
        super().__init__(config)
        self.leave_out_predictors(max(config.num_nextn_predict_layers or 0, config.num_mtp_layers or 0))

    def mtp_layer(self) -> DecoderLayer:
        return DecoderLayer(self.config, self.attention(0), self.mlp(self.config.num_hidden_layers - 1))

    def attention(self, layer: int) -> LatentAttention:
        config, rope = self.config, self.config.rope()
        heads = LatentHeads(
            cache=config.latent_cache(layer),
            qk_nope_head_dim=config.qk_nope_head_dim,
            value_size=config.v_head_dim,
            interleaved=config.rope_interleave,
        )
        scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
        if isinstance(rope, YarnRope):  # YaRN's mscale applies to the part of a head without RoPE too.
            scale *= rope.yarn_mscale(rope.mscale_all_dim) ** 2
        count, rank, bias = config.num_attention_heads, config.q_lora_rank, config.attention_bias
        return LatentAttention(config.hidden_size, count, heads, query_rank=rank, bias=bias, scale=scale)

    def mlp(self, layer: int) -> Layer:
        config = self.config
        if config.is_dense(layer):
            return self.gated_mlp(bias=config.mlp_bias)
        width = (config.n_shared_experts or 0) * config.moe_intermediate_size
        activation = config.mlp_activation
        shared = GatedMlp(config.hidden_size, width, bias=config.mlp_bias, activation=activation) if width else None
        return Mixture(config.hidden_size, config.mixture(), shared)
