"""Llama 1 to 3, and the many models of its shape, such as SmolLM2."""

from nybble.layers.attention import Attention
from nybble.models.config import DecoderConfig
from nybble.models.decoder import Block, LanguageModel


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class Llama(LanguageModel):
    def __init__(self, config: LlamaConfig) -> None:
        def block() -> Block:
            bias = config.attention_bias
            attention = Attention(config.hidden_size, config.attention_shape(), qkv_bias=bias, output_bias=bias)
            return Block(config, attention, mlp_bias=config.mlp_bias)

        super().__init__(config, (block() for _ in range(config.num_hidden_layers)))
