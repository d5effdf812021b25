"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and optional windows in the upper layers."""

from nybble.layers.attention import Attention
from nybble.models.config import Size, WindowedConfig
from nybble.models.decoder import Block, LanguageModel


class Qwen2Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def window(self, layer: int) -> int | None:
        may_slide = self.use_sliding_window and (self.layer_types or layer >= self.max_window_layers)
        return super().window(layer) if may_slide else None


class Qwen2(LanguageModel):
    def __init__(self, config: Qwen2Config) -> None:
        def block(layer: int) -> Block:
            shape = config.attention_shape(config.window(layer))
            return Block(config, Attention(config.hidden_size, shape, qkv_bias=True))

        super().__init__(config, map(block, range(config.num_hidden_layers)))
