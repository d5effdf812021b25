"""Qwen2-MoE (first called Qwen1.5-MoE): Qwen2, with routed experts beside a shared one that has a gate of its own."""

from typing import Annotated

from msgspec import Meta
from torch import Tensor

from nybble.backends.operands import Routing
from nybble.layers.attention import Attention
from nybble.layers.base import Layer
from nybble.layers.experts import Experts, Mixture, MixtureShape, MoeRouter
from nybble.models.config import ExpertCount, Size, WindowedConfig
from nybble.models.decoder import LanguageModel
from nybble.models.qwen3_moe import Qwen3MoeConfig


class Qwen2MoeConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    intermediate_size: Size = 5632
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 16
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    num_experts: ExpertCount = 60
    num_experts_per_tok: ExpertCount = 4
    qkv_bias: bool = True
    sliding_window: Annotated[int, Meta(ge=0, lt=2**31)] | None = 4096  # Saved as 0 when there is none.

    def window(self, layer: int) -> int | None:
        may_slide = self.use_sliding_window and (
            self.layer_types or (layer % 2 == 0 and layer < self.max_window_layers)
        )
        return (may_slide and WindowedConfig.window(self, layer)) or None


class Qwen2Mixture(Mixture):
    def __init__(self, hidden_size: int, shape: MixtureShape, shared_width: int) -> None:
        super().__init__(hidden_size, shape)
        # A gated expert is a mixture of one.
        always = Routing(top_k=1, scoring="sigmoid", normalize=False)
        shared = MixtureShape(experts=1, width=shared_width, routing=always, activation=shape.activation)
        self.shared_expert_gate = MoeRouter(hidden_size, shared)
        self.shared_expert = Experts(hidden_size, shared, numbered=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.add(super().forward(x), self.shared_expert(x, *self.shared_expert_gate(x)))


class Qwen2Moe(LanguageModel):
    config: Qwen2MoeConfig

    def attention(self, layer: int) -> Attention:
        return Attention(self.config.attention_shape(layer), qkv_bias=self.config.qkv_bias)

    def mlp(self, layer: int) -> Layer:
        config = self.config
        if not config.has_experts(layer):
            return super().mlp(layer)
        return Qwen2Mixture(config.hidden_size, config.mixture(), config.shared_expert_intermediate_size)
