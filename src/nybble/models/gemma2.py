"""Gemma 2: local and global attention in turn, a norm on each side of every sublayer, and soft caps on all logits."""

from typing import ClassVar

from nybble.backends.operands import Activation
from nybble.layers.attention import Attention
from nybble.layers.norm import RmsNorm
from nybble.models.config import ActivationName, Depth, Factor, Multipliers, Size, WindowedConfig, activation
from nybble.models.decoder import DecoderLayer, LanguageModel

NORM_ALIASES = {
    ".post_attention_layernorm": (".pre_feedforward_layernorm",),
    ".attention_output_norm": (".post_attention_layernorm",),
    ".mlp_output_norm": (".post_feedforward_layernorm",),
}


class GemmaConfig(WindowedConfig, frozen=True, kw_only=True):
    """What Gemma 2 and its successors share."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Depth = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    final_logit_softcapping: Factor | None = None

    outgrows_float16: ClassVar[bool] = True

    @property
    def mlp_activation(self) -> Activation:
        return activation(self.hidden_activation)

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping

    def scales(self) -> Multipliers:
        return Multipliers(embedding=self.hidden_size**0.5)


class Gemma2Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 256000
    max_position_embeddings: Size = 8192
    query_pre_attn_scalar: Factor = 256
    attn_logit_softcapping: Factor | None = 50.0
    final_logit_softcapping: Factor | None = 30.0

    harmless_keys: ClassVar[frozenset[str]] = frozenset({"sliding_window_size"})  # A published copy that nothing reads.

    def norm(self, size: int) -> RmsNorm:
        return RmsNorm(size, self.rms_norm_eps, offset=1)

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.layer_types or layer % 2 == 0 else None


class Gemma2(LanguageModel):
    config: Gemma2Config
    name_aliases = NORM_ALIASES

    def decoder_layer(self, layer: int) -> DecoderLayer:
        return DecoderLayer(self.config, self.attention(layer), self.mlp(layer), norms_outputs=True)

    def attention(self, layer: int) -> Attention:
        config, bias, scale = self.config, self.config.attention_bias, self.config.query_pre_attn_scalar**-0.5
        shape, cap = config.attention_shape(layer), config.attn_logit_softcapping
        return Attention(shape, qkv_bias=bias, output_bias=bias, scale=scale, soft_cap=cap)
