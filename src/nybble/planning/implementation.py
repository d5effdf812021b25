"""Chooses what runs a model (--model-impl): its native family, or else the transformers fallback."""

from pathlib import Path
from typing import Any

from nybble.checkpoint.config import read_nested_config
from nybble.checkpoint.gguf.origin import read_origin
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.models.base import Model
from nybble.models.families import build_model, is_native


def uses_fallback(settings: Settings, config: dict[str, Any]) -> bool:
    return settings.model_impl == "transformers" or (settings.model_impl == "auto" and not is_native(config))


def choose_model(settings: Settings, folder: Path, config: dict[str, Any]) -> Model:
    """The whole model as shapes, with no weights."""
    if not uses_fallback(settings, config):
        return build_model(config, settings.media_limit)
    if read_origin(folder):
        raise StartupError("The transformers fallback reads no GGUF. Leave out --model-impl, or give safetensors.")

    from nybble.models.fallback.model import build_fallback  # Only such a model's workers import transformers.

    model = build_fallback(read_nested_config(folder, settings.hf_overrides), settings.max_model_len)
    if model is None and is_native(config):
        raise StartupError("transformers has no decoder for this config.json. Leave out --model-impl.")
    if model is None:
        return build_model(config)  # That refuses it by name.
    if settings.adapter_slots:
        raise StartupError(
            f"LoRA adapters need a native family, and this model is {model.family}. Merge the adapter into the "
            "weights, with PEFT's merge_and_unload, and serve the result."
        )
    return model
