"""Qwen3.5-MoE: Qwen3.5, with the experts of Qwen2-MoE in every layer."""

from collections.abc import Mapping
from typing import Any

from nybble.backends.operands import Routing
from nybble.layers.base import Layer
from nybble.layers.experts import MixtureShape
from nybble.models.config import Depth, ExpertCount, Size
from nybble.models.qwen2_moe import Qwen2Mixture
from nybble.models.qwen3_5 import Qwen35, Qwen35Config


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    hidden_size: Size = 2048
    num_hidden_layers: Depth = 40
    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8

    def neutral_values(self) -> Mapping[str, Any]:
        return {**super().neutral_values(), "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}

    def mixture(self) -> MixtureShape:
        routing = Routing(top_k=self.num_experts_per_tok)
        return self.mixture_of(self.num_experts, self.moe_intermediate_size, routing)


class Qwen35Moe(Qwen35):
    config: Qwen35MoeConfig

    def mlp(self, layer: int) -> Layer:
        return Qwen2Mixture(self.config.hidden_size, self.config.mixture(), self.config.shared_expert_intermediate_size)
