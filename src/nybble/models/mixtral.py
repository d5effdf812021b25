"""Mixtral: Mistral, with a mixture of experts in place of each MLP."""

from nybble.backends.operands import Routing
from nybble.layers.experts import Mixture, MixtureShape
from nybble.models.config import Epsilon, ExpertCount, Size
from nybble.models.mistral import Mistral, MistralConfig

# As published, and as transformers names them in memory.
EXPERT_SPELLINGS = {
    ".gate_proj": (".gate_proj", ".w1"),
    ".up_proj": (".up_proj", ".w3"),
    ".down_proj": (".down_proj", ".w2"),
}
NAME_ALIASES = {".mlp.": (".mlp.", ".block_sparse_moe."), **EXPERT_SPELLINGS}


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float = 1e6
    sliding_window: Size | None = None
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2

    def mixture(self) -> MixtureShape:
        routing = Routing(top_k=self.num_experts_per_tok)
        return self.mixture_of(self.num_local_experts, self.intermediate_size, routing)


class Mixtral(Mistral):
    config: MixtralConfig
    name_aliases = NAME_ALIASES

    def mlp(self, layer: int) -> Mixture:
        return Mixture(self.config.hidden_size, self.config.mixture())
