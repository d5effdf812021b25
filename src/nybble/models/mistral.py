"""Mistral: Llama, with attention over a sliding window."""

from nybble.layers.attention import Attention
from nybble.models.config import Size, WindowedConfig
from nybble.models.decoder import Block, LanguageModel


class MistralConfig(WindowedConfig, frozen=True, kw_only=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072


class Mistral(LanguageModel):
    def __init__(self, config: MistralConfig) -> None:
        def block(layer: int) -> Block:
            return Block(config, Attention(config.hidden_size, config.attention_shape(config.window(layer))))

        super().__init__(config, map(block, range(config.num_hidden_layers)))
