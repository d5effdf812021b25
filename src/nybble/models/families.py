"""Which family a config.json describes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from nybble.core.errors import StartupError
from nybble.models.config import DecoderConfig
from nybble.models.decoder import LanguageModel
from nybble.models.llama import Llama, LlamaConfig
from nybble.models.mistral import Mistral, MistralConfig
from nybble.models.qwen2 import Qwen2, Qwen2Config
from nybble.models.qwen3 import Qwen3, Qwen3Config


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    config: type[DecoderConfig]
    build: Callable[[Any], LanguageModel]


FAMILIES = (
    Family("llama", "LlamaForCausalLM", LlamaConfig, Llama),
    Family("mistral", "MistralForCausalLM", MistralConfig, Mistral),
    Family("qwen2", "Qwen2ForCausalLM", Qwen2Config, Qwen2),
    Family("qwen3", "Qwen3ForCausalLM", Qwen3Config, Qwen3),
)


class _Identity(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


def build_model(config: dict[str, Any]) -> LanguageModel:
    """The whole model as shapes, with no weights."""
    try:
        family = _find_family(msgspec.convert(config, _Identity))
        return family.build(msgspec.convert(config, family.config))
    except msgspec.ValidationError as error:
        raise StartupError(
            f"config.json is not usable: {error}. Correct the file, or patch it with --hf-overrides."
        ) from None


def _find_family(identity: _Identity) -> Family:
    # The architecture comes first, because a classifier shares its model type with the model that generates.
    names = identity.architectures or [identity.model_type or ""]
    for family in FAMILIES:
        if {family.architecture.lower(), family.model_type} & {name.lower() for name in names}:
            return family
    found = f"the architecture {names[0]!r}, which Nybble does not run" if names[0] else "no architecture"
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise StartupError(f"config.json names {found}. Use a model of one of these: {supported}.")
