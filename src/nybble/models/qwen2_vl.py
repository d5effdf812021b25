"""Qwen2-VL: Qwen2 behind a plain vision transformer that takes images of any size."""

from typing import ClassVar

from msgspec import field
from torch import Tensor, nn

from nybble.core.multimodal import CLIP_MEAN, CLIP_STD, AreaProcessing
from nybble.layers.mlp import Mlp
from nybble.layers.norm import LayerNorm
from nybble.layers.rotary import Positive
from nybble.layers.vision import Merger
from nybble.models.config import ActivationName, Depth, Epsilon, Size, TokenId, activation
from nybble.models.qwen2 import Qwen2, Qwen2Config
from nybble.models.qwen_vl import (
    IMAGE_TOKEN,
    NAME_ALIASES,
    NORM_EPSILON,
    VIDEO_TOKEN,
    QwenVisionConfig,
    QwenVisionEncoder,
    sections,
    vision_block,
)

MERGER_NAMES = ("ln_q", "mlp.0", "mlp.2")
PROCESSING = AreaProcessing(
    min_pixels=4 * 28 * 28,
    max_pixels=1280 * 28 * 28,
    image_mean=CLIP_MEAN,
    image_std=CLIP_STD,
)


class Qwen2VisionConfig(QwenVisionConfig, frozen=True, kw_only=True):
    """The vision encoder's config, whose `hidden_size` is the decoder's."""

    embed_dim: Size = 1280
    mlp_ratio: Positive = 4
    hidden_act: ActivationName = "quick_gelu"

    @property
    def width(self) -> int:
        return self.embed_dim


class Qwen2VLTextConfig(Qwen2Config, frozen=True, kw_only=True):
    """The config of Qwen2-VL, and of Qwen2.5-VL's decoder."""

    vocab_size: Size = 152064
    hidden_size: Size = 8192
    intermediate_size: Size = 29568
    num_hidden_layers: Depth = 80
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float = 1e6
    max_window_layers: int = 80
    image_token_id: TokenId = IMAGE_TOKEN
    video_token_id: TokenId = VIDEO_TOKEN

    interleaves_axes: ClassVar[bool | None] = False

    def rotary_axes(self) -> list[int]:
        """Time has the fastest pairs, then come the row's and the column's."""
        return [axis for axis, pairs in enumerate(sections(self, default=(16, 24, 24))) for _ in range(pairs)]


class Qwen2VLConfig(Qwen2VLTextConfig, frozen=True, kw_only=True):
    vision_config: Qwen2VisionConfig = field(default_factory=Qwen2VisionConfig)


class Qwen2VisionEncoder(QwenVisionEncoder):
    def __init__(self, model: Qwen2VLConfig) -> None:
        config, width = model.vision_config, model.vision_config.width
        super().__init__("qwen2_vl", model, config, PROCESSING)

        def mlp() -> Mlp:
            return Mlp(("fc1", "fc2"), width, int(width * config.mlp_ratio), width, activation(config.hidden_act))

        self.blocks = nn.ModuleList(vision_block(config, LayerNorm, mlp()) for _ in range(config.depth))
        self.merger = Merger(MERGER_NAMES, LayerNorm(width, NORM_EPSILON), config.merged_width, model.hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        x, cos_sin, _ = self.embed(pixels)
        for block in self.blocks:
            x = block(x, cos_sin)
        return self.merger.forward(x)[:, None]


class Qwen2VL(Qwen2):
    name_aliases = NAME_ALIASES

    def __init__(self, config: Qwen2VLConfig) -> None:
        super().__init__(config)
        self.visual = Qwen2VisionEncoder(config)
