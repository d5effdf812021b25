"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and optional windows in the upper layers."""

from typing import Literal

from nybble.layers.attention import Attention
from nybble.models.config import DecoderConfig, Size
from nybble.models.decoder import Block, LanguageModel


class Qwen2Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(f"layer_types lists {len(self.layer_types)} of the {self.num_hidden_layers} layers")

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen2(LanguageModel):
    def __init__(self, config: Qwen2Config) -> None:
        def block(layer: int) -> Block:
            shape = config.attention_shape(config.window(layer))
            return Block(config, Attention(config.hidden_size, shape, qkv_bias=True))

        super().__init__(config, map(block, range(config.num_hidden_layers)))
