"""Gemma 3: mostly local attention, a norm on each side of every sublayer, and a SigLIP encoder for images."""

import math
from typing import Any, ClassVar

from torch import Tensor

from nybble.core.multimodal import BILINEAR, SquareProcessing
from nybble.core.plan import VisionSpec
from nybble.layers.attention import Attention
from nybble.layers.base import Layer, WeightLoader
from nybble.layers.norm import RmsNorm
from nybble.models.config import Factor, Size, TokenId
from nybble.models.decoder import LANGUAGE_MODEL_ALIASES, DecoderLayer, LanguageModel
from nybble.models.gemma2 import NORM_ALIASES, GemmaConfig
from nybble.models.siglip import Siglip, SiglipConfig

NAME_ALIASES = NORM_ALIASES | {
    **LANGUAGE_MODEL_ALIASES,
    "visual.blocks.": ("visual.encoder.layers.",),
    "visual.patch_embedding": ("visual.embeddings.patch_embedding",),
    "visual.position_embedding": ("visual.embeddings.position_embedding",),
    "visual.projector.": ("model.multi_modal_projector.", "multi_modal_projector."),
    "visual.": (
        "model.vision_tower.vision_model.",
        "model.vision_tower.",
        "vision_tower.vision_model.",
        "vision_tower.",
    ),
}


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    query_pre_attn_scalar: Factor = 256
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6  # Every sixth layer sees the whole context.
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    vision_config: SiglipConfig | None = None
    mm_tokens_per_image: Size = 256
    boi_token_index: TokenId = 255999
    eoi_token_index: TokenId = 256000
    image_token_index: TokenId = 262144

    harmless_keys: ClassVar[frozenset[str]] = frozenset({"use_qk_norm", "qk_norm"})  # It always has them.

    def __post_init__(self) -> None:
        super().__post_init__()
        if vision := self.vision_config:
            if self.final_logit_softcapping:
                raise ValueError("transformers ignores final_logit_softcapping beside a vision encoder, so remove it")
            tokens, side = self.mm_tokens_per_image, math.isqrt(self.mm_tokens_per_image)
            if side**2 != tokens or vision.image_size % (side * vision.patch_size):
                raise ValueError(f"{vision.patches_a_side} patches a side cannot be pooled into {tokens} tokens")

    def norm(self, size: int) -> RmsNorm:
        return RmsNorm(size, self.rms_norm_eps, offset=1)

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.layer_types or (layer + 1) % self.sliding_window_pattern else None

    def rope_settings(self, layer: int = 0) -> dict[str, Any]:
        """Only the layers that see far are stretched."""
        local = {"rope_theta": self.rope_local_base_freq} | (self.rope_sliding_parameters or {})
        return local if self.window(layer) else super().rope_settings(layer)


class PoolingProjector(Layer):
    """Averages a token's patches, and projects them. The matrix is stored as a bare tensor, with its inputs first."""

    def __init__(self, config: SiglipConfig, outputs: int) -> None:
        super().__init__()
        self.shape = config.hidden_size, outputs
        self.mm_soft_emb_norm = RmsNorm(config.hidden_size, config.layer_norm_eps, offset=1)

    def vectors(self, path: str) -> dict[str, tuple[int, ...]]:
        return {f"{path}.mm_input_projection_weight": self.shape}

    def load(self, path: str, loader: WeightLoader) -> None:
        [self.weight] = (loader.vector(name, shape) for name, shape in self.vectors(path).items())

    def forward(self, patches: Tensor) -> Tensor:
        return (self.mm_soft_emb_norm.forward(patches.mean(1)).float() @ self.weight).to(patches.dtype)


class Gemma3Vision(Siglip):
    def __init__(self, model: Gemma3Config, config: SiglipConfig) -> None:
        spec = VisionSpec(
            family="gemma3",
            placeholders={"image": model.boi_token_index},
            processing={"image": SquareProcessing(resample=BILINEAR)},
            token_side=config.image_size // math.isqrt(model.mm_tokens_per_image),
            tile_side=config.image_size,
            borders=(model.boi_token_index, model.eoi_token_index),
            # It is never looked up, so a vocabulary may end before it.
            feature_token=model.image_token_index if model.image_token_index < model.vocab_size else 0,
        )
        super().__init__(spec, config)
        self.projector = PoolingProjector(config, model.hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector.forward(self.encode_patches(pixels))[:, None]


class Gemma3(LanguageModel):
    config: Gemma3Config
    name_aliases = NAME_ALIASES

    def __init__(self, config: Gemma3Config) -> None:
        super().__init__(config)
        if config.vision_config:
            self.visual = Gemma3Vision(config, config.vision_config)
            self.left_out.append("visual.head.")  # SigLIP's own pooling, which nothing reads.
        else:
            self.drop_vision_encoder()

    def decoder_layer(self, layer: int) -> DecoderLayer:
        return DecoderLayer(self.config, self.attention(layer), self.mlp(layer), norms_outputs=True)

    def attention(self, layer: int) -> Attention:
        config, bias, scale = self.config, self.config.attention_bias, self.config.query_pre_attn_scalar**-0.5
        shape, norm = config.attention_shape(layer), config.norm
        return Attention(shape, qkv_bias=bias, output_bias=bias, head_norm=norm, scale=scale, sees_whole_images=True)
