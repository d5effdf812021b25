"""Qwen3-Next: Qwen's hybrid decoder, with the experts of Qwen2-MoE in some or all of its layers."""

from nybble.backends.operands import Routing
from nybble.layers.base import Layer
from nybble.layers.experts import MixtureShape
from nybble.models.config import Depth, ExpertCount, Size
from nybble.models.qwen2_moe import Qwen2Mixture
from nybble.models.qwen_hybrid import QwenHybrid, QwenHybridConfig


class Qwen3NextConfig(QwenHybridConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    hidden_size: Size = 2048
    intermediate_size: Size = 5632
    num_hidden_layers: Depth = 48
    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: ExpertCount = 512
    num_experts_per_tok: ExpertCount = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def mixture(self) -> MixtureShape:
        routing = Routing(top_k=self.num_experts_per_tok, normalize=self.norm_topk_prob)
        return self.mixture_of(self.num_experts, self.moe_intermediate_size, routing)


class Qwen3Next(QwenHybrid):
    config: Qwen3NextConfig
    interleaves_projections = True

    def mlp(self, layer: int) -> Layer:
        config = self.config
        if (layer + 1) % config.decoder_sparse_step or layer in (config.mlp_only_layers or ()):
            return super().mlp(layer)
        return Qwen2Mixture(config.hidden_size, config.mixture(), config.shared_expert_intermediate_size)
