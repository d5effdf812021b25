"""The registry of quantized checkpoint formats. A format is a file here and an entry in `FORMATS`.

The config says which one a checkpoint has, because AWQ and GPTQ use the same tensor names.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from nybble.checkpoint.formats.auto_round import AutoRound
from nybble.checkpoint.formats.awq import Awq
from nybble.checkpoint.formats.base import ROUNDING_FLAGS, Format, QuantizedFormat, unsupported
from nybble.checkpoint.formats.bitsandbytes import BitsAndBytes
from nybble.checkpoint.formats.compressed_tensors import CompressedTensors
from nybble.checkpoint.formats.fp8 import FbgemmFp8, Fp8
from nybble.checkpoint.formats.gpt_oss import GptOssMxfp4
from nybble.checkpoint.formats.gptq import Gptq
from nybble.checkpoint.formats.modelopt import ModelOpt
from nybble.checkpoint.formats.modelslim import ModelSlim
from nybble.core.config_sections import KeyPath, refuse_unapplied
from nybble.core.errors import StartupError

FORMATS: tuple[type[QuantizedFormat], ...] = (
    *(Awq, Gptq, AutoRound, BitsAndBytes, ModelSlim),
    *(CompressedTensors, Fp8, FbgemmFp8, ModelOpt, GptOssMxfp4),
)
_SECTION_KEYS = "quantization_config", "compression_config"


def detect_format(folder: Path, config: dict[str, Any]) -> Format:
    """Reads the format from the config alone, so that an unsupported one is refused before weights are downloaded."""
    found = _find_settings(folder, config)
    if found is None:
        refuse_unapplied(_other_signs(config), str(folder / "config.json"))
        return Format()
    place, key, settings = found
    if "quant_method" not in settings:
        raise unsupported(f"{place} has no quant_method. Such a format, as MLX and early bitsandbytes write,")
    method = str(settings["quant_method"]).lower()
    if (kind := next((each for each in FORMATS if method in _names(each)), None)) is None:
        raise unsupported(f"Quantization method {method!r}, which {place} names,")
    try:
        weight_format = kind(settings)
    except msgspec.ValidationError as error:
        raise StartupError(f"{place} is not a valid {method} config: {error}. Restore the published one.") from error
    weight_format.settings = settings
    refuse_unapplied(weight_format.config.unapplied(settings, (key,)), f"The {method} config of {folder}")
    refuse_unapplied(_vision_quantization(config), str(folder / "config.json"))
    return weight_format


def check_quantization(asked: str | None, stored: Format, flag: str = "--quantization") -> None:
    """Refuses a value of --quantization that does not go with the checkpoint's format."""
    if asked is None or asked in stored.flag_values:
        return
    if asked in ROUNDING_FLAGS:
        raise StartupError(
            f"--quantization {asked} is for float or FP8 weights, but this checkpoint's are {stored.description}, "
            "and rounding them again would lose quality. Leave the flag out, or give the float model."
        )
    every: list[type[Format]] = [Format, *FORMATS]
    if not (needed := " or ".join(each.name for each in every if asked in each.flag_values)):
        choices = ", ".join(dict.fromkeys(value for each in every for value in each.flag_values))
        raise StartupError(f"--quantization {asked!r} is not supported. Leave it out, or choose from: {choices}.")
    remedy = ", or quantize at load with int4 or int8" if stored.name == "float" else ""
    raise StartupError(
        f"{flag} {asked} is for {needed} weights, but this checkpoint's are {stored.name}. Leave the flag out{remedy}."
    )


def _names(kind: type[QuantizedFormat]) -> tuple[str, ...]:
    return kind.name, *kind.other_names


def _other_signs(config: dict[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    """Keys by which other tools say that the weights are quantized, such as MLX's and MindIE's."""
    yield from (((key,), config[key]) for key in ("quantization", "quantize", "quantization_bit") if config.get(key))
    yield from _vision_quantization(config)


def _vision_quantization(config: dict[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    """The vision encoder's own quantization config, if it differs from the decoder's. A checkpoint has one format."""
    vision_encoder, key = config.get("vision_config"), "quantization_config"
    if isinstance(vision_encoder, dict) and vision_encoder.get(key) and vision_encoder[key] != config.get(key):
        yield ("vision_config", key), vision_encoder[key]


def _find_settings(folder: Path, config: dict[str, Any]) -> tuple[str, str, dict[str, Any]] | None:
    """Finds the quantization config. Returns where it came from, the key that overrides it, and its settings."""
    side_files = [
        (_names(each), str(path), {"quant_method": each.name} | each.read_side_file(path))
        for each in sorted(FORMATS, key=lambda each: each is not Gptq)  # GPTQ's file wins over AWQ's.
        if each.side_file
        for path in sorted(folder.glob(each.side_file))
    ]
    for section in (config, config.get("llm_config")):
        for key in _SECTION_KEYS:
            if not isinstance(section, dict) or not section.get(key):
                continue
            place, settings = f"{key} in {folder / 'config.json'}", section[key]
            if not isinstance(settings, dict):
                raise StartupError(f"{place} must be a JSON object. Restore the published one.")
            # config.json wins, but its copy may lack a key that matters, such as GPTQ's checkpoint_format.
            for names, _, more in side_files:
                if settings.get("quant_method", names[0]) in (*names, more["quant_method"]):
                    settings = more | settings
            return place, key, settings
    return next(((place, _SECTION_KEYS[0], settings) for _, place, settings in side_files), None)
