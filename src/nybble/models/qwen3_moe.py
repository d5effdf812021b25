"""Qwen3-MoE: Qwen3, with a mixture of experts in place of some or all of its MLPs."""

from nybble.backends.operands import Routing
from nybble.layers.base import Layer
from nybble.layers.experts import Mixture, MixtureShape
from nybble.models.config import Depth, ExpertCount, Size
from nybble.models.qwen3 import Qwen3, Qwen3Config


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Depth = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    moe_intermediate_size: Size = 768
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None  # The name under which transformers 5 saves the field above.
    num_experts_per_tok: ExpertCount = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def has_experts(self, layer: int) -> bool:
        return (layer + 1) % self.decoder_sparse_step == 0 and layer not in (self.mlp_only_layers or ())

    def mixture(self) -> MixtureShape:
        routing = Routing(top_k=self.num_experts_per_tok, normalize=self.norm_topk_prob)
        return self.mixture_of(self.num_local_experts or self.num_experts, self.moe_intermediate_size, routing)


class Qwen3Moe(Qwen3):
    config: Qwen3MoeConfig

    def mlp(self, layer: int) -> Layer:
        config = self.config
        return Mixture(config.hidden_size, config.mixture()) if config.has_experts(layer) else super().mlp(layer)
