"""GLM-4.5 to 4.7, and Air: grouped-query attention with RoPE on half of each head, and DeepSeek V3's experts."""

from typing import ClassVar

from nybble.backends.operands import Routing
from nybble.layers.attention import Attention
from nybble.layers.base import Layer
from nybble.layers.experts import Mixture, MixtureShape
from nybble.layers.mlp import GatedMlp
from nybble.models.config import DecoderConfig, Depth, Epsilon, ExpertCount, Factor, Few, Size
from nybble.models.decoder import DecoderLayer, LanguageModel


class Glm4MoeConfig(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151552
    intermediate_size: Size = 10944
    num_hidden_layers: Depth = 46
    num_attention_heads: Size = 96
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: Epsilon = 1e-5
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: Few = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: ExpertCount = 128
    n_shared_experts: Few = 1
    num_experts_per_tok: ExpertCount = 8
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 1.0
    num_nextn_predict_layers: Few = 0
    num_mtp_layers: Few = 1  # The name under which transformers 5 saves the field above.

    has_partial_rope: ClassVar[bool] = True

    def mixture(self) -> MixtureShape:
        routing = Routing(
            top_k=self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            topk_groups=self.topk_group,
            scores_per_group=2,
        )
        return self.mixture_of(self.n_routed_experts, self.moe_intermediate_size, routing, biased=True)


class Glm4Moe(LanguageModel):
    config: Glm4MoeConfig

    def __init__(self, config: Glm4MoeConfig) -> None:
        super().__init__(config)
        self.leave_out_predictors(max(config.num_nextn_predict_layers, config.num_mtp_layers))

    def mtp_layer(self) -> DecoderLayer:
        return DecoderLayer(self.config, self.attention(0), self.mlp(self.config.num_hidden_layers - 1))

    def attention(self, layer: int) -> Attention:
        config, norm = self.config, self.config.norm if self.config.use_qk_norm else None
        return Attention(config.attention_shape(layer), qkv_bias=config.attention_bias, head_norm=norm)

    def mlp(self, layer: int) -> Layer:
        config = self.config
        if layer < config.first_k_dense_replace:
            return super().mlp(layer)
        width = config.n_shared_experts * config.moe_intermediate_size
        shared = GatedMlp(config.hidden_size, width, bias=False, activation=config.mlp_activation) if width else None
        return Mixture(config.hidden_size, config.mixture(), shared)
