"""The checkpoints that NVIDIA's Model Optimizer exports. `quant_algo` names one encoding for all, or one for each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from nybble.checkpoint.config import read_json
from nybble.checkpoint.formats.base import (
    ACTIVATION_TENSORS,
    HARMLESS_KEYS,
    Encoding,
    QuantizedFormat,
    Role,
    unsupported,
)
from nybble.checkpoint.formats.scaled import (
    MX_SCALES,
    Fp8Values,
    Mxfp4,
    Nvfp4,
    ScaleGrid,
    Side,
    SignedBytes,
    rounding_flags,
)
from nybble.checkpoint.tensors import FP8
from nybble.core.config_sections import Section

_MIXED = "MIXED_PRECISION"


class _Algorithm(Section, frozen=True):
    quant_algo: str | None = None
    group_size: Side | None = None

    def neutral_values(self) -> Mapping[str, Any]:
        return {"has_zero_point": False, "pre_quant_scale": False}

    @property
    def name(self) -> str:
        return (self.quant_algo or "").upper()

    @property
    def encoding(self) -> Encoding:
        match self.name:
            case "FP8":
                return Fp8Values(ScaleGrid())
            case "FP8_PER_CHANNEL_PER_TOKEN" | "FP8_PC_PT":
                return Fp8Values(ScaleGrid(1))
            case "FP8_PB_WO" | "FP8_PB_REAL":
                return Fp8Values(ScaleGrid(self.group_size or 128, self.group_size or 128))
            case "MXFP8":
                return Fp8Values(MX_SCALES)
            case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8":
                grid = ScaleGrid(1, self.group_size or 16, dtypes=(FP8,))
                return Nvfp4(global_scale="weight_scale_2", divides=False, grid=grid)
            case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
                return Mxfp4()
            case "W8A16":
                return SignedBytes(ScaleGrid(1))
        raise unsupported(f"ModelOpt with quant_algo {self.quant_algo!r}")


class _Config(_Algorithm, frozen=True):
    quantized_layers: dict[str, _Algorithm] | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None  # The same, as config.json spells it.
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None

    harmless_keys: ClassVar[frozenset[str]] = HARMLESS_KEYS | {
        *("producer", "quant_library"),
        "config_groups",  # The algorithms again, in the words of compressed-tensors.
        *("kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported"),
    }


class ModelOpt(QuantizedFormat):
    name = "modelopt"
    other_names = "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"
    title = "ModelOpt"
    flag_values: tuple[str, ...] = name, *other_names
    marks = ("weight_scale",)
    side_file = "hf_quant_config.json"
    passed_over = *ACTIVATION_TENSORS, ".k_proj.k_bias", ".v_proj.v_bias"  # Those two centre a quantized KV cache.
    config: _Config

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = config = msgspec.convert(settings, _Config)
        rounds_cache = bool(config.kv_cache_quant_algo or config.kv_cache_scheme)
        layers = (config.quantized_layers or {}) if config.name == _MIXED else {}
        # With no algorithm, only the KV cache was calibrated.
        algorithms = list(dict.fromkeys(layers.values())) or ([config] if config.name or not rounds_cache else [])
        self._use(algorithm.encoding for algorithm in algorithms)
        self._layers = layers
        self.flag_values += rounding_flags(self.encodings)
        self.quantizes_activations = rounds_cache or any(
            "A16" not in algorithm.name and algorithm.name != "FP8_PB_WO" for algorithm in algorithms
        )

    @classmethod
    def read_side_file(cls, path: Path) -> dict[str, Any]:
        content = read_json(path)
        return content.pop("quantization") | content if isinstance(content.get("quantization"), dict) else content

    def planned_encoding(self, names: Sequence[str], role: Role) -> Encoding | None:
        if self._layers:  # One entry may stand for all of a layer's experts.
            listed = (key for name in names for key in (name, name.partition(".experts.")[0] + ".experts"))
            return next((self._layers[key].encoding for key in listed if key in self._layers), None)
        # A head that stayed in floats is among the exceptions, except in the early files that list none.
        is_quantized = role == "projection" or (role == "head" and (self.config.exclude_modules or self.config.ignore))
        return self.encodings[0] if is_quantized and self.encodings else None
