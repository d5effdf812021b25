"""Qwen3-VL: Qwen3, whose first layers also get features from the middle of the vision encoder (DeepStack)."""

from typing import ClassVar

import torch
from msgspec import field
from torch import Tensor, nn

from nybble.core.multimodal import AreaProcessing
from nybble.layers.mlp import Mlp
from nybble.layers.norm import LayerNorm
from nybble.layers.vision import Merger, PositionTable
from nybble.models.config import ActivationName, DecoderConfig, Depth, Size, TokenId, activation
from nybble.models.qwen3 import Qwen3, Qwen3Config
from nybble.models.qwen_vl import (
    IMAGE_TOKEN,
    NAME_ALIASES,
    NORM_EPSILON,
    VIDEO_TOKEN,
    Placeholders,
    QwenVisionConfig,
    QwenVisionEncoder,
    Sections,
    sections,
    vision_block,
)

MLP_NAMES = ("linear_fc1", "linear_fc2")
PROCESSING = AreaProcessing(min_pixels=64 * 32 * 32, max_pixels=16384 * 32 * 32)


class Qwen3VisionConfig(QwenVisionConfig, frozen=True, kw_only=True):
    depth: Depth = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    patch_size: Size = 16
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    def __post_init__(self) -> None:
        super().__post_init__()
        taps = self.deepstack_visual_indexes
        if len({tap for tap in taps if 0 <= tap < self.depth}) < len(taps):
            raise ValueError(f"deepstack_visual_indexes must name different blocks, from 0 to {self.depth - 1}")


class Qwen3VLConfig(Qwen3Config, frozen=True, kw_only=True):
    max_position_embeddings: Size = 128000
    rope_theta: float = 500000.0
    image_token_id: TokenId = IMAGE_TOKEN
    video_token_id: TokenId = VIDEO_TOKEN
    vision_config: Qwen3VisionConfig = field(default_factory=Qwen3VisionConfig)

    interleaves_axes: ClassVar[bool | None] = True

    def rotary_axes(self) -> list[int]:
        return interleaved_axes(self)


def interleaved_axes(config: DecoderConfig, counts: Sections | None = None) -> list[int]:
    """Interleaved M-RoPE: the axes alternate, so each has fast and slow pairs. What is left over goes to time."""
    counts = counts or sections(config, default=(24, 20, 20))
    return [pair % 3 if pair < 3 * counts[pair % 3] else 0 for pair in range(config.rotary_size // 2)]


class Qwen3VisionEncoder(QwenVisionEncoder):
    def __init__(self, model: Placeholders, config: Qwen3VisionConfig, outputs: int) -> None:
        width, self.taps = config.width, config.deepstack_visual_indexes
        super().__init__("qwen3_vl", model, config, PROCESSING, patch_bias=True, depth=1 + len(self.taps))

        def mlp() -> Mlp:
            return Mlp(MLP_NAMES, width, config.intermediate_size, width, activation(config.hidden_act))

        def merger(norm_size: int) -> Merger:
            norm = LayerNorm(norm_size, NORM_EPSILON)
            return Merger(("norm", *MLP_NAMES), norm, config.merged_width, outputs)

        self.pos_embed = PositionTable(config.num_position_embeddings, width)
        self.blocks = nn.ModuleList(vision_block(config, LayerNorm, mlp()) for _ in range(config.depth))
        self.deepstack_merger_list = nn.ModuleList(merger(config.merged_width) for _ in self.taps)
        self.merger = merger(width)

    def forward(self, pixels: Tensor) -> Tensor:
        x, cos_sin, grid = self.embed(pixels)
        x = self.backend.add(x, self.pos_embed(grid))
        tapped = []
        for index, block in enumerate(self.blocks):
            x = block(x, cos_sin)
            if index in self.taps:
                tapped.append(self.deepstack_merger_list[self.taps.index(index)](x))
        return torch.stack([self.merger(x), *tapped], 1)


class Qwen3VL(Qwen3):
    name_aliases = NAME_ALIASES

    def __init__(self, config: Qwen3VLConfig) -> None:
        super().__init__(config)
        self.visual = Qwen3VisionEncoder(config, config.vision_config, config.hidden_size)
