"""Granite: Llama, with constant factors on the embedding, attention, updates and logits."""

from nybble.layers.attention import Attention
from nybble.layers.base import Layer
from nybble.models.config import DecoderConfig, Factor, Multipliers
from nybble.models.decoder import LanguageModel


class GraniteBaseConfig(DecoderConfig, frozen=True, kw_only=True):
    """What the dense models share with the mixtures and the hybrids."""

    attention_bias: bool = False
    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0

    def scales(self) -> Multipliers:
        return Multipliers(self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling)


class GraniteConfig(GraniteBaseConfig, frozen=True, kw_only=True):
    mlp_bias: bool = False


class GraniteBase(LanguageModel):
    config: GraniteBaseConfig

    def attention(self, layer: int) -> Attention:
        bias, scale = self.config.attention_bias, self.config.attention_multiplier
        return Attention(self.config.attention_shape(layer), qkv_bias=bias, output_bias=bias, scale=scale)


class Granite(GraniteBase):
    config: GraniteConfig

    def mlp(self, layer: int) -> Layer:
        return self.gated_mlp(bias=self.config.mlp_bias)
