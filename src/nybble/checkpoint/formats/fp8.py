"""The FP8 formats of transformers: by block (DeepSeek, Qwen), by tensor (Mistral, AutoFP8) and by channel (FBGEMM)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from nybble.checkpoint.formats.base import (
    ACTIVATION_TENSORS,
    HARMLESS_KEYS,
    ROUNDING_FLAGS,
    QuantizedFormat,
    unsupported,
)
from nybble.checkpoint.formats.scaled import Fp8Values, ScaleGrid, Side
from nybble.core.config_sections import Section


class _Config(Section, frozen=True):
    weight_block_size: tuple[Side, Side] | None = None
    fmt: str | None = None

    harmless_keys: ClassVar[frozenset[str]] = HARMLESS_KEYS | {
        "dequantize",
        *("activation_scheme", "kv_cache_scheme"),  # Neither is rounded as the maker does.
        *("modules_to_convert", "ignored_layers", "extra_config"),  # The tensors tell which modules are quantized.
        "scale_fmt",  # Whether the scales are powers of two. Their stored type is checked.
    }

    def neutral_values(self) -> Mapping[str, Any]:
        return {
            "expert_dtype": "fp8",
            "weight_per_tensor": self.weight_block_size is None,
            "act_per_tensor": self.weight_block_size is None,
            # The format again, in AutoRound's words.
            "bits": 8,
            "act_bits": 8,
            "data_type": "fp",
            "sym": True,
            "group_size": list(self.weight_block_size or ()),
        }


class Fp8(QuantizedFormat):
    name = "fp8"
    title = "FP8"
    flag_values = "fp8", *ROUNDING_FLAGS
    marks = ("weight_scale_inv",)
    passed_over, quantizes_activations = ACTIVATION_TENSORS, True

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = config = msgspec.convert(settings, _Config)
        if config.fmt not in (None, "e4m3", "float8_e4m3fn"):
            raise unsupported(f"FP8 of type {config.fmt}")
        outputs, inputs = config.weight_block_size or (0, 0)
        grid = ScaleGrid(outputs, inputs, "weight_scale_inv")  # Despite the name, these multiply.
        # The second is AutoFP8's for every module, and transformers' for an embedding.
        self.encodings = Fp8Values(grid), Fp8Values(ScaleGrid())
        self.description = str(self.encodings[0])


class _FbgemmConfig(Section, frozen=True):
    harmless_keys: ClassVar[frozenset[str]] = HARMLESS_KEYS | {"activation_scale_ub"}


class FbgemmFp8(QuantizedFormat):
    name = "fbgemm_fp8"
    title = "FBGEMM"
    flag_values = "fbgemm_fp8", *ROUNDING_FLAGS
    marks = ("weight_scale",)
    passed_over, quantizes_activations = ACTIVATION_TENSORS, True

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = msgspec.convert(settings, _FbgemmConfig)
        self._use([Fp8Values(ScaleGrid(1))])
