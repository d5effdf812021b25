"""The decoder of Kimi K2.5, which is DeepSeek V3's. Its vision encoder is left out."""

from typing import Literal

from nybble.models.decoder import LANGUAGE_MODEL_ALIASES
from nybble.models.deepseek import Deepseek, DeepseekV3Config

NAME_ALIASES = {
    ".layers.": (".layers.", ".blocks."),  # transformers 5 saves the decoder's under the vision encoder's name.
    **LANGUAGE_MODEL_ALIASES,
    "visual.projector.": ("mm_projector.",),
    "visual.projector_in_memory.": ("model.mm_projector.",),  # One file may have some tensors under each name.
    "visual.": ("model.vision_tower.", "vision_tower."),
}


class KimiK25Config(DeepseekV3Config, frozen=True, kw_only=True):
    text_model_type: Literal["kimi_k2", "deepseek_v3"] | None = None  # See checkpoint/config.py.
    tie_word_embeddings: bool = True

    def notes(self, context: int) -> list[str]:
        unseen = "Nybble runs only Kimi K2.5's decoder, so requests with images or video are refused."
        return [*super().notes(context), unseen]


class KimiK25(Deepseek):
    name_aliases = NAME_ALIASES

    def __init__(self, config: KimiK25Config) -> None:
        super().__init__(config)
        self.drop_vision_encoder()
