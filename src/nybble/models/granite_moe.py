"""Granite MoE: like Mixtral, with constant factors on the embedding, attention, updates and logits."""

from nybble.backends.base import Routing
from nybble.layers.attention import Attention
from nybble.layers.base import Layer
from nybble.layers.experts import Mixture, MixtureShape
from nybble.models.config import DecoderConfig, ExpertCount, Factor, Multipliers
from nybble.models.decoder import LanguageModel
from nybble.models.mixtral import EXPERT_SPELLINGS

# As published, and as transformers names them in memory.
NAME_ALIASES = {
    ".mlp.gate": (".block_sparse_moe.router.layer", ".block_sparse_moe.router"),
    ".mlp.": (".block_sparse_moe.",),
    **EXPERT_SPELLINGS,  # Once quantized, its experts are stored one by one, as Mixtral's are.
}


class GraniteMoeConfig(DecoderConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2
    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0

    def scales(self) -> Multipliers:
        return Multipliers(self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling)

    def mixture(self) -> MixtureShape | None:
        return self.routed_experts() if self.num_local_experts else None

    def routed_experts(self) -> MixtureShape:
        routing = Routing(top_k=self.num_experts_per_tok)  # A softmax over the chosen is one over all, normalized.
        return self.mixture_of(self.num_local_experts, self.intermediate_size, routing)


class GraniteMoe(LanguageModel):
    config: GraniteMoeConfig
    name_aliases = NAME_ALIASES

    def attention(self, layer: int) -> Attention:
        bias, scale = self.config.attention_bias, self.config.attention_multiplier
        return Attention(self.config.attention_shape(layer), qkv_bias=bias, output_bias=bias, scale=scale)

    def mlp(self, layer: int) -> Layer:
        return Mixture(self.config.hidden_size, self.config.routed_experts())
