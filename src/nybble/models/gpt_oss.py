"""gpt-oss: attention sinks, a window in every other layer, and biased experts whose gates are clamped."""

from collections.abc import Mapping
from typing import Any, ClassVar

from nybble.backends.operands import ExpertActivation, Routing
from nybble.layers.attention import Attention
from nybble.layers.experts import Mixture, MixtureShape
from nybble.models.config import Depth, Epsilon, ExpertCount, Factor, Size, WindowedConfig
from nybble.models.decoder import LanguageModel

# Unsloth wraps the router in another module, and LLM Compressor the list of experts.
NAME_ALIASES = {".mlp.gate": (".mlp.router.linear", ".mlp.router"), ".experts.": (".experts.experts.", ".experts.")}
_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class GptOssConfig(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: Depth = 36
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float = 150000.0
    sliding_window: Size | None = 128
    attention_bias: bool = True
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: ExpertCount = 4
    swiglu_limit: Factor = 7.0

    outgrows_float16: ClassVar[bool] = True

    def neutral_values(self) -> Mapping[str, Any]:
        return {**super().neutral_values(), "swiglu_alpha": 1.702}  # The slope of quick_gelu's sigmoid.

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.layer_types or layer % 2 == 0 else None

    def rope_settings(self, layer: int = 0) -> dict[str, Any]:
        return super().rope_settings(layer) or _USUAL_ROPE

    def mixture(self) -> MixtureShape:
        """Its hidden_act means nothing, as in transformers."""
        return MixtureShape(
            experts=self.num_local_experts,
            width=self.intermediate_size,
            routing=Routing(top_k=self.num_experts_per_tok),
            linear_bias=True,
            interleaved=True,
            activation=ExpertActivation("quick_gelu", limit=self.swiglu_limit, offset=1),
        )


class GptOss(LanguageModel):
    config: GptOssConfig
    name_aliases = NAME_ALIASES

    def attention(self, layer: int) -> Attention:
        bias = self.config.attention_bias
        return Attention(self.config.attention_shape(layer), qkv_bias=bias, output_bias=bias, has_sinks=True)

    def mlp(self, layer: int) -> Mixture:
        return Mixture(self.config.hidden_size, self.config.mixture())
