"""LFM2 and LFM2.5: most layers mix tokens with a short convolution, and the others with Qwen3's attention."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from nybble.layers.attention import Attention
from nybble.layers.norm import RmsNorm
from nybble.layers.short_conv import ShortConv
from nybble.models.config import ConvLength, DecoderConfig, Epsilon, Size, check_layer_types
from nybble.models.decoder import DecoderLayer, LanguageModel

NAME_ALIASES: Mapping[str, Sequence[str]] = {
    "model.norm": ("model.embedding_norm",),
    ".input_layernorm": (".operator_norm",),
    ".post_attention_layernorm": (".ffn_norm",),
    ".o_proj": (".out_proj",),
    ".q_norm": (".q_layernorm",),
    ".k_norm": (".k_layernorm",),
    ".mlp.gate_proj": (".feed_forward.w1",),
    ".mlp.up_proj": (".feed_forward.w3",),
    ".mlp.down_proj": (".feed_forward.w2",),
}


class Lfm2BaseConfig(DecoderConfig, frozen=True, kw_only=True):
    """What the dense models share with those that have experts."""

    vocab_size: Size = 65536
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128000
    rope_theta: float = 1e6
    hidden_act: Literal["silu"] = "silu"
    norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # An older name, which wins.
    conv_bias: bool = False
    conv_L_cache: ConvLength = 3
    layer_types: list[Literal["conv", "full_attention"]] | None = None

    def __post_init__(self) -> None:
        check_layer_types(self.layer_types, self.num_hidden_layers)
        if self.tie_embedding is not None:
            force_setattr(self, "tie_word_embeddings", self.tie_embedding)
        super().__post_init__()

    def neutral_values(self) -> Mapping[str, Any]:
        return {**super().neutral_values(), "use_pos_enc": True, "block_use_swiglu": True}

    def norm(self, size: int) -> RmsNorm:
        return RmsNorm(size, self.norm_eps)

    def has_attention(self, layer: int) -> bool:
        return not self.layer_types or self.layer_types[layer] == "full_attention"


class Lfm2Config(Lfm2BaseConfig, frozen=True, kw_only=True):
    hidden_size: Size = 2560
    intermediate_size: Size = 12288
    block_ff_dim: Size | None = None  # An older name, which wins.
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Annotated[float, Meta(gt=0, le=1000)] | None = 1.0
    block_multiple_of: Size = 256
    full_attn_idxs: list[int] | None = None  # An older way to give the layers' types.

    @property
    def mlp_width(self) -> int:
        """The declared width is that of an MLP without a gate. It is adjusted as in the first Llama's code."""
        width = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return width
        if self.block_ffn_dim_multiplier is None:
            return 2 * width // 3
        step = self.block_multiple_of
        return math.ceil(int(2 * width // 3 * self.block_ffn_dim_multiplier) / step) * step

    def has_attention(self, layer: int) -> bool:
        if self.layer_types or self.full_attn_idxs is None:
            return super().has_attention(layer)
        return layer in self.full_attn_idxs


class Lfm2(LanguageModel):
    config: Lfm2BaseConfig
    name_aliases = NAME_ALIASES

    def decoder_layer(self, layer: int) -> DecoderLayer:
        config, mlp = self.config, self.mlp(layer)
        if config.has_attention(layer):
            return DecoderLayer(config, Attention(config.attention_shape(layer), head_norm=config.norm), mlp)
        conv = ShortConv(config.hidden_size, config.conv_L_cache, bias=config.conv_bias)
        return DecoderLayer(config, conv, mlp, mixer_name="conv")
