"""One file per stored format. The config says which it is, because AWQ and GPTQ use the same tensor names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from nybble.checkpoint.config import read_json
from nybble.checkpoint.formats.awq import Awq
from nybble.checkpoint.formats.base import FloatFormat, Format, unsupported
from nybble.checkpoint.formats.compressed_tensors import CompressedTensors
from nybble.checkpoint.formats.fp8 import Fp8
from nybble.checkpoint.formats.gptq import Gptq
from nybble.core.errors import StartupError

__all__ = ["Format", "detect_format"]

FORMATS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
}
# Files that the quantizers wrote before config.json held their settings, and the method that each implies.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def detect_format(folder: Path, config: dict[str, Any]) -> Format:
    """Needs no weights, so a format that cannot be served is refused before they are downloaded."""
    found = _find_settings(folder, config)
    if found is None:
        return FloatFormat()
    place, settings = found
    if "quant_method" not in settings:
        raise unsupported(f"{place} has no quant_method. Such a format, as MLX and early bitsandbytes write,")
    method = str(settings["quant_method"]).lower()
    if method not in FORMATS:
        raise unsupported(f"Quantization method {method!r}, which {place} names,")
    try:
        return FORMATS[method](settings)
    except msgspec.ValidationError as error:
        raise StartupError(f"{place} is not a valid {method} config: {error}. Restore the published one.") from error


def _find_settings(folder: Path, config: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """The quantizer's settings, and the place that they came from."""
    side_files = [
        (str(folder / name), {"quant_method": method} | read_json(folder / name))
        for name, method in SIDE_FILES.items()
        if (folder / name).exists()
    ]
    for section in (config, config.get("llm_config")):
        for key in ("quantization_config", "compression_config"):
            if not isinstance(section, dict) or not section.get(key):
                continue
            place, settings = f"{key} in {folder / 'config.json'}", section[key]
            if not isinstance(settings, dict):
                raise StartupError(f"{place} must be a JSON object. Restore the published one.")
            # config.json wins, but its copy may lack a key that matters, such as GPTQ's checkpoint_format.
            for _, more in side_files:
                if more["quant_method"] == settings.get("quant_method", more["quant_method"]):
                    settings = more | settings
            return place, settings
    return side_files[0] if side_files else None
