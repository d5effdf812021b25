"""Chooses what runs a model (--model-impl): its native family, or else the transformers fallback."""

from pathlib import Path
from typing import Any

from nybble.checkpoint.config import read_nested_config
from nybble.checkpoint.gguf.origin import read_origin
from nybble.core.config_sections import refuse_unapplied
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

    nested = read_nested_config(folder, settings.hf_overrides)
    try:
        model = build_fallback(nested, settings.max_model_len)
    except StartupError as error:
        if is_native(config):
            raise StartupError(f"{error} Or leave out --model-impl, since it has a native family.") from error.__cause__
        raise
    if model is None and is_native(config):
        raise StartupError("transformers has no decoder for this config.json. Leave out --model-impl.")
    if model is None:
        return build_model(config)  # That refuses it by name.
    # A key that transformers does not read is stale, unless the user set it or the checkpoint's own code may read it.
    has_own_code = any(name.startswith("AutoModel") for name in config.get("auto_map") or ())
    text_config = nested.get("text_config") or nested
    meant = {key: value for key, value in text_config.items() if has_own_code or key in settings.hf_overrides}
    refuse_unapplied(model.config.unapplied(meant), "config.json")
    if settings.adapter_slots:
        raise StartupError(
            f"LoRA adapters need a native family, and this model is {model.family}. Merge the adapter into the "
            "weights, with PEFT's merge_and_unload, and serve the result."
        )
    return model
