"""Qwen3: Qwen2, with a norm on each query and key head in place of the biases."""

from typing import ClassVar

from nybble.layers.attention import Attention
from nybble.models.config import Size
from nybble.models.decoder import LanguageModel
from nybble.models.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False

    harmless_keys: ClassVar[frozenset[str]] = frozenset({"use_qk_norm", "qk_norm"})  # It always has them.


class Qwen3(LanguageModel):
    config: Qwen3Config

    def attention(self, layer: int) -> Attention:
        config, bias = self.config, self.config.attention_bias
        return Attention(config.attention_shape(layer), qkv_bias=bias, output_bias=bias, head_norm=config.norm)
