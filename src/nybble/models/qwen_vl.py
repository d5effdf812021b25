"""What Qwen's vision models share: patches two frames deep, and rotary positions along several axes (M-RoPE)."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Protocol

import msgspec
from msgspec import Meta
from torch import Tensor, nn

from nybble.core.multimodal import AreaProcessing
from nybble.core.plan import VisionSpec
from nybble.layers.attention import SegmentAttention
from nybble.layers.base import Layer
from nybble.layers.norm import LayerNorm, RmsNorm
from nybble.layers.rotary import PlainRope, Rotary
from nybble.layers.vision import AxialRope, PatchEmbedding, PatchGrid, VisionBlock, VisionEncoder
from nybble.models.config import DecoderConfig, Depth, OpenSection, Size

IMAGE_TOKEN, VIDEO_TOKEN = 151655, 151656
NORM_EPSILON = 1e-6
# As published, and as transformers has named them in memory since.
NAME_ALIASES = {"model.": ("model.language_model.", "model."), "visual.": ("model.visual.", "visual.")}

Pairs = Annotated[int, Meta(ge=0, lt=2**16)]
Sections = tuple[Pairs, Pairs, Pairs]


class QwenVisionConfig(OpenSection, frozen=True, kw_only=True):
    hidden_size: Size = 3584
    depth: Depth = 32
    num_heads: Size = 16
    patch_size: Size = 14
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    rope_parameters: AxialRope | None = None

    def __post_init__(self) -> None:
        if self.width % (4 * self.num_heads):
            raise ValueError(f"a width of {self.width} is not {self.num_heads} heads of a size that 4 divides")

    def neutral_values(self) -> Mapping[str, Any]:
        return {"is_causal": False, "num_attention_heads": self.num_heads, "rope_theta": self.rope.rope_theta}

    @property
    def rope(self) -> PlainRope:
        return PlainRope(rope_theta=(self.rope_parameters or AxialRope()).rope_theta or 1e4)

    @property
    def width(self) -> int:
        return self.hidden_size

    @property
    def merged_width(self) -> int:
        return self.width * self.spatial_merge_size**2


class Placeholders(Protocol):
    @property
    def image_token_id(self) -> int: ...

    @property
    def video_token_id(self) -> int: ...


def sections(config: DecoderConfig, *, default: Sections, must_add_up: bool = True) -> Sections:
    """M-RoPE's sections: how many pairs of a head's dimensions encode time, the row and the column."""
    given = config.rope_settings().get("mrope_section") or default
    counts: Sections = msgspec.convert(given, Sections)
    if must_add_up and sum(counts) != (pairs := config.rotary_size // 2):
        raise ValueError(f"mrope_section {list(counts)} does not add up to {pairs}, half of the head size")
    return counts


class QwenVisionEncoder(VisionEncoder):
    def __init__(
        self,
        family: Literal["qwen2_vl", "qwen2_5_vl", "qwen3_vl"],
        model: Placeholders,
        config: QwenVisionConfig,
        processing: AreaProcessing,
        *,
        patch_bias: bool = False,
        depth: int = 1,
        positions_per_second: float = 0,
    ) -> None:
        side, merge, frames = config.patch_size, config.spatial_merge_size, config.temporal_patch_size
        spec = VisionSpec(
            family=family,
            placeholders={"image": model.image_token_id, "video": model.video_token_id},
            processing={"image": processing, "video": processing},
            token_side=side * merge,
            token_frames=frames,
            has_mrope=True,
            positions_per_second=positions_per_second,
        )
        super().__init__(spec, patches_per_token=merge**2, depth=depth)
        embedding = PatchEmbedding(config.width, side=side, merge=merge, frames=frames, bias=patch_bias)
        self.patch_embed = nn.ModuleDict({"proj": embedding})
        # 2D RoPE: half of a head encodes the patch's row, and half its column.
        frequencies = config.rope.frequencies(config.width // config.num_heads // 2)
        self.rotary = Rotary(frequencies.repeat(2), [0] * len(frequencies) + [1] * len(frequencies))

    def embed(self, pixels: Tensor) -> tuple[Tensor, Tensor, PatchGrid]:
        """Each patch's vector and RoPE angles, and the image's grid."""
        x, grid = self.patch_embed["proj"](pixels)
        return x, self.rotary(self.backend.memory.upload(grid.coordinates())), grid


def vision_block(config: QwenVisionConfig, norm: type[LayerNorm | RmsNorm], mlp: Layer) -> VisionBlock:
    attention = SegmentAttention(config.width, config.num_heads, inputs=("qkv",), output="proj")
    return VisionBlock(
        norm1=norm(config.width, NORM_EPSILON), attn=attention, norm2=norm(config.width, NORM_EPSILON), mlp=mlp
    )
