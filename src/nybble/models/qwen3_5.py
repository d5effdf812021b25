"""Qwen3.5, and so 3.6 and 3.8: Qwen's hybrid decoder, behind the vision encoder of Qwen3-VL without DeepStack."""

from typing import ClassVar

from nybble.models.config import Size, TokenId
from nybble.models.qwen3_vl import Qwen3VisionConfig, Qwen3VisionEncoder, interleaved_axes
from nybble.models.qwen_hybrid import QwenHybrid, QwenHybridConfig
from nybble.models.qwen_vl import NAME_ALIASES, sections


class Qwen35VisionConfig(Qwen3VisionConfig, frozen=True, kw_only=True):
    deepstack_visual_indexes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.deepstack_visual_indexes:
            raise ValueError("this family has no DeepStack, so deepstack_visual_indexes must be empty")
        super().__post_init__()


class Qwen35Config(QwenHybridConfig, frozen=True, kw_only=True):
    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 4
    image_token_id: TokenId = 248056
    video_token_id: TokenId = 248057
    vision_config: Qwen35VisionConfig | None = None
    architectures: list[str] | None = None
    language_model_only: bool | None = None

    interleaves_axes: ClassVar[bool | None] = True

    @property
    def is_text_only(self) -> bool:
        """A checkpoint that was saved without its vision encoder may still have that encoder's config."""
        return self.language_model_only or any(name.endswith("ForCausalLM") for name in self.architectures or ())

    def rotary_axes(self) -> list[int]:
        return interleaved_axes(self, sections(self, default=(11, 11, 10), must_add_up=False))


class Qwen35(QwenHybrid):
    name_aliases = NAME_ALIASES

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__(config)
        if config.vision_config and not config.is_text_only:
            self.visual = Qwen3VisionEncoder(config, config.vision_config, config.hidden_size)
        else:
            self.drop_vision_encoder()
