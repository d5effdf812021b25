"""Granite MoE: Granite, with a mixture of experts in place of each MLP."""

from nybble.backends.operands import Routing
from nybble.layers.base import Layer
from nybble.layers.experts import Mixture, MixtureShape
from nybble.models.config import ExpertCount
from nybble.models.granite import GraniteBase, GraniteBaseConfig
from nybble.models.mixtral import EXPERT_SPELLINGS

# As published, and as transformers names them in memory.
NAME_ALIASES = {
    ".mlp.gate": (".block_sparse_moe.router.layer", ".block_sparse_moe.router"),
    ".mlp.": (".block_sparse_moe.",),
    **EXPERT_SPELLINGS,  # Once quantized, its experts are stored one by one, as Mixtral's are.
}


class GraniteMoeConfig(GraniteBaseConfig, frozen=True, kw_only=True):
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2

    def mixture(self) -> MixtureShape | None:
        return self.routed_experts() if self.num_local_experts else None

    def routed_experts(self) -> MixtureShape:
        routing = Routing(top_k=self.num_experts_per_tok)  # A softmax over the chosen is one over all, normalized.
        return self.mixture_of(self.num_local_experts, self.intermediate_size, routing)


class GraniteMoe(GraniteBase):
    config: GraniteMoeConfig
    name_aliases = NAME_ALIASES

    def mlp(self, layer: int) -> Layer:
        return Mixture(self.config.hidden_size, self.config.routed_experts())
