"""Mistral: Llama, with every layer attending to a sliding window."""

from nybble.layers.attention import Attention
from nybble.models.config import DecoderConfig, Size
from nybble.models.decoder import Block, LanguageModel


class MistralConfig(DecoderConfig, frozen=True, kw_only=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096


class Mistral(LanguageModel):
    def __init__(self, config: MistralConfig) -> None:
        def block() -> Block:
            return Block(config, Attention(config.hidden_size, config.attention_shape(config.sliding_window)))

        super().__init__(config, (block() for _ in range(config.num_hidden_layers)))
