"""MiniMax-M2 to M2.7: Mixtral's layout, with QK-norm over all heads together, and a biased sigmoid router."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec.structs import force_setattr

from nybble.backends.operands import Routing
from nybble.layers.experts import Mixture, MixtureShape
from nybble.layers.joint_qk_norm import JointNormAttention
from nybble.models import mixtral
from nybble.models.config import DecoderConfig, Depth, ExpertCount, Few, Size
from nybble.models.decoder import LanguageModel

NAME_ALIASES = {".gate.e_score_correction_bias": (".e_score_correction_bias",), **mixtral.NAME_ALIASES}
# The maker's own code reads these, and transformers computes what they say at these values.
_AS_PUBLISHED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    **{f"layernorm_{kind}_beta": 1 for kind in ("full_attention", "linear_attention", "mlp")},
}


class MiniMaxM2Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Size = 200064
    hidden_size: Size = 3072
    intermediate_size: Size = 1536
    num_hidden_layers: Depth = 62
    num_attention_heads: Size = 48
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 196608
    rope_theta: float = 5e6
    rotary_dim: Size | None = None
    num_local_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8
    num_mtp_modules: Few = 0

    has_partial_rope: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.rotary_dim and self.head_size and not self.partial_rotary_factor:
            force_setattr(self, "partial_rotary_factor", self.rotary_dim / self.head_size)
        super().__post_init__()
        if self.rotary_dim not in (None, self.rotary_size):
            raise ValueError(f"rotary_dim is {self.rotary_dim}, but partial_rotary_factor makes it {self.rotary_size}")

    def neutral_values(self) -> Mapping[str, Any]:
        return {**super().neutral_values(), **_AS_PUBLISHED}

    def is_harmless(self, key: str, value: Any) -> bool:
        if key == "attn_type_list":  # 1 is full attention.
            return isinstance(value, list) and all(kind == 1 for kind in value)
        return super().is_harmless(key, value)

    def mixture(self) -> MixtureShape:
        routing = Routing(top_k=self.num_experts_per_tok, scoring="sigmoid")
        return self.mixture_of(self.num_local_experts, self.intermediate_size, routing, biased=True)


class MiniMaxM2(LanguageModel):
    config: MiniMaxM2Config
    name_aliases = NAME_ALIASES

    def __init__(self, config: MiniMaxM2Config) -> None:
        super().__init__(config)
        self.leave_out_predictors(config.num_mtp_modules)

    def attention(self, layer: int) -> JointNormAttention:
        return JointNormAttention(self.config.attention_shape(layer), self.config.rms_norm_eps)

    def mlp(self, layer: int) -> Mixture:
        return Mixture(self.config.hidden_size, self.config.mixture())
