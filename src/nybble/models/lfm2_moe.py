"""LFM2-MoE: LFM2, with a mixture of experts in place of each MLP after the first few."""

from nybble.backends.operands import Routing
from nybble.layers.base import Layer
from nybble.layers.experts import Mixture, MixtureShape
from nybble.models import lfm2
from nybble.models.config import ExpertCount, Factor, Few, Size
from nybble.models.mixtral import EXPERT_SPELLINGS

NAME_ALIASES = {
    **lfm2.NAME_ALIASES,
    ".mlp.gate.e_score_correction_bias": (".feed_forward.expert_bias",),
    ".mlp.": (".feed_forward.",),
    **EXPERT_SPELLINGS,
}


class Lfm2MoeConfig(lfm2.Lfm2BaseConfig, frozen=True, kw_only=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 7168
    moe_intermediate_size: Size = 1792
    num_dense_layers: Few = 2
    num_experts: ExpertCount = 32
    num_experts_per_tok: ExpertCount = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 1.0

    def mixture(self) -> MixtureShape:
        routing = Routing(
            top_k=self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        width = self.moe_intermediate_size
        return self.mixture_of(self.num_experts, width, routing, biased=self.use_expert_bias)


class Lfm2Moe(lfm2.Lfm2):
    config: Lfm2MoeConfig
    name_aliases = NAME_ALIASES

    def mlp(self, layer: int) -> Layer:
        config = self.config
        return super().mlp(layer) if layer < config.num_dense_layers else Mixture(config.hidden_size, config.mixture())
