"""What Qwen3-Next and Qwen3.5 share: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from nybble.layers.attention import Attention
from nybble.layers.delta_net import DeltaNetShape, GatedDeltaNet
from nybble.layers.norm import RmsNorm
from nybble.models.config import ConvLength, DecoderConfig, Depth, Size, check_layer_types
from nybble.models.decoder import DecoderLayer, LanguageModel


class QwenHybridConfig(DecoderConfig, frozen=True, kw_only=True):
    num_attention_heads: Size = 16
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Depth = 4  # Counts only if there are no layer_types.
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: ConvLength = 4
    output_gate_type: Literal["silu", "swish"] | None = None  # Of Gated DeltaNet's norm.

    has_partial_rope: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_layer_types(self.layer_types, self.num_hidden_layers)
        if self.mlp_activation != "silu":
            raise ValueError(f"Gated DeltaNet runs only with a hidden_act of silu, not {self.hidden_act}")
        self.delta_net()
        super().__post_init__()

    def neutral_values(self) -> Mapping[str, Any]:
        return {**super().neutral_values(), "attn_output_gate": True}

    def norm(self, size: int) -> RmsNorm:
        return RmsNorm(size, self.rms_norm_eps, offset=1.0)

    def has_full_attention(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0

    def delta_net(self) -> DeltaNetShape:
        return DeltaNetShape(
            hidden_size=self.hidden_size,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            conv_length=self.linear_conv_kernel_dim,
        )


class QwenHybrid(LanguageModel):
    config: QwenHybridConfig
    interleaves_projections = False  # See `GatedDeltaNet`.

    def __init__(self, config: QwenHybridConfig) -> None:
        super().__init__(config)
        self.left_out.append("mtp.")  # The layer for multi-token prediction.

    def decoder_layer(self, layer: int) -> DecoderLayer:
        config = self.config
        if config.has_full_attention(layer):
            return DecoderLayer(config, self.attention(layer), self.mlp(layer))
        mixer = GatedDeltaNet(config.delta_net(), config.rms_norm_eps, interleaved=self.interleaves_projections)
        return DecoderLayer(config, mixer, self.mlp(layer), mixer_name="linear_attn")

    def mtp_layer(self) -> DecoderLayer:
        return DecoderLayer(self.config, self.attention(0), self.mlp(self.config.num_hidden_layers - 1))

    def attention(self, layer: int) -> Attention:
        shape, bias = self.config.attention_shape(layer), self.config.attention_bias
        return Attention(shape, qkv_bias=bias, output_bias=bias, head_norm=self.config.norm, gated=True)
