"""SmolVLM and Idefics3: Llama behind a SigLIP vision encoder, which sees an image as square tiles."""

from typing import ClassVar

from msgspec import field
from torch import Tensor

from nybble.core.multimodal import LANCZOS, TileProcessing
from nybble.core.plan import VisionSpec
from nybble.layers.linear import RowLinear
from nybble.models.config import Size, TokenId
from nybble.models.llama import Llama, LlamaConfig
from nybble.models.siglip import Siglip, SiglipConfig

NAME_ALIASES = {
    "model.": ("model.text_model.",),
    "visual.blocks.": ("model.vision_model.encoder.layers.",),
    "visual.post_layernorm.": ("model.vision_model.post_layernorm.",),
    "visual.proj": ("model.connector.modality_projection.proj",),
    "visual.": ("model.vision_model.embeddings.",),
}


class SmolVisionConfig(SiglipConfig, frozen=True, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class SmolVLMConfig(LlamaConfig, frozen=True, kw_only=True):
    image_token_id: TokenId = 128257
    scale_factor: Size = 2
    vision_config: SmolVisionConfig = field(default_factory=SmolVisionConfig)
    text_model_type: str | None = None  # See checkpoint/config.py.

    # Granite Docling sets it, though Idefics3 has no such norm.
    harmless_keys: ClassVar[frozenset[str]] = frozenset({"use_qk_norm"})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_model_type not in (None, "llama"):
            raise ValueError(f"the model_type in text_config is {self.text_model_type!r}, and must be 'llama'")
        patches = self.vision_config.patches_a_side
        if patches % self.scale_factor or not patches:
            raise ValueError(
                f"a scale_factor of {self.scale_factor} does not divide a tile of {patches} patches a side"
            )


class SmolVision(Siglip):
    def __init__(self, model: SmolVLMConfig) -> None:
        config, width, merge = model.vision_config, model.vision_config.hidden_size, model.scale_factor
        spec = VisionSpec(
            family="smolvlm",
            placeholders={"image": model.image_token_id},
            processing={"image": TileProcessing(longest_edge=4 * config.image_size, resample=LANCZOS)},
            token_side=config.patch_size * merge,
            tile_side=config.image_size,
        )
        super().__init__(spec, config)
        self.connector = RowLinear("proj", width * merge**2, model.hidden_size, bias=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.connector.forward(self.encode_patches(pixels).flatten(1))[:, None]


class SmolVLM(Llama):
    name_aliases = NAME_ALIASES

    def __init__(self, config: SmolVLMConfig) -> None:
        super().__init__(config)
        self.visual = SmolVision(config)
