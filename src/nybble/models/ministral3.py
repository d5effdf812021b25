"""Ministral 3 and Devstral 2: Mistral, with queries that grow past the context that it was first trained on.

`mistral3` puts a vision encoder beside that decoder, or beside Mistral's own, as in Mistral Small 3.1 and 3.2.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from torch import Tensor

from nybble.core.batch import Batch
from nybble.core.config_sections import KeyPath
from nybble.layers.attention import Attention, AttentionShape
from nybble.models.config import ActivationName, Depth, Epsilon, Size, TokenId
from nybble.models.decoder import LANGUAGE_MODEL_ALIASES
from nybble.models.mistral import Mistral, MistralConfig
from nybble.models.pixtral import Pixtral, PixtralConfig, Projector

NAME_ALIASES = {
    **LANGUAGE_MODEL_ALIASES,
    "visual.blocks.": ("visual.transformer.layers.",),
    "visual.projector.": ("model.multi_modal_projector.", "multi_modal_projector."),
    "visual.": ("model.vision_tower.", "vision_tower."),
}
_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Temperature(msgspec.Struct, frozen=True):
    """Attention temperature tuning, as in Llama 4. Its keys are among RoPE's."""

    original_max_position_embeddings: Size
    llama_4_scaling_beta: Annotated[float, Meta(ge=0, lt=1e30)] = 0


class TunedMistralConfig(MistralConfig, frozen=True, kw_only=True):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.temperature()

    def temperature(self) -> Temperature:
        given = {key: value for key, value in self.rope_settings().items() if value is not None}
        return msgspec.convert({"original_max_position_embeddings": self.max_position_embeddings} | given, Temperature)

    def unapplied(self, given: Mapping[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
        applied = {(place, "llama_4_scaling_beta") for place in ("rope_parameters", "rope_scaling")}
        return (each for each in super().unapplied(given, path) if each[0] not in applied)


class Ministral3Config(TunedMistralConfig, frozen=True, kw_only=True):
    vocab_size: Size = 131072
    num_hidden_layers: Depth = 34
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float = 1e6
    sliding_window: Size | None = None

    def rope_settings(self, layer: int = 0) -> dict[str, Any]:
        return super().rope_settings(layer) or _USUAL_ROPE


class Mistral3Config(TunedMistralConfig, frozen=True, kw_only=True):
    text_model_type: Literal["mistral", "ministral3"] | None = None  # See checkpoint/config.py.
    vocab_size: Size = 131072
    hidden_size: Size = 5120
    intermediate_size: Size = 32768
    num_hidden_layers: Depth = 40
    head_dim: Size | None = 128
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float = 1e9
    sliding_window: Size | None = None
    vision_config: PixtralConfig = PixtralConfig(image_size=1540, patch_size=14)
    vision_feature_layer: Literal[-1] = -1
    image_token_index: TokenId = 10
    spatial_merge_size: Size = 2
    projector_hidden_act: ActivationName = "gelu"
    multimodal_projector_bias: bool = False


class TunedAttention(Attention):
    def __init__(self, shape: AttentionShape, temperature: Temperature) -> None:
        super().__init__(shape)
        self.beta, self.length = temperature.llama_4_scaling_beta, temperature.original_max_position_embeddings

    def before_rope(self, queries: Tensor, keys: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.backend.scale_by_position(queries, batch.positions, self.beta, self.length), keys


class Ministral3(Mistral):
    config: TunedMistralConfig

    def attention(self, layer: int) -> Attention:
        shape, temperature = self.config.attention_shape(layer), self.config.temperature()
        return TunedAttention(shape, temperature) if temperature.llama_4_scaling_beta else Attention(shape)


class Mistral3(Ministral3):
    config: Mistral3Config
    name_aliases = NAME_ALIASES

    def __init__(self, config: Mistral3Config) -> None:
        super().__init__(config)
        vision, merge = config.vision_config, config.spatial_merge_size
        projector = Projector(
            vision.hidden_size,
            merge**2,
            config.hidden_size,
            epsilon=config.rms_norm_eps,
            function=config.projector_hidden_act,
            bias=config.multimodal_projector_bias,
        )
        self.visual = Pixtral(vision, projector, merge=merge, image_token=config.image_token_index)
