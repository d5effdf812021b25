"""Intel's AutoRound. Its tensors are GPTQ's or AWQ's, and `extra_config` gives modules their own bits and groups."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, ClassVar

import msgspec

from nybble.checkpoint.formats.awq import Awq
from nybble.checkpoint.formats.base import (
    ACTIVATION_TENSORS,
    HARMLESS_KEYS,
    Encoding,
    QuantizedFormat,
    Role,
    unsupported,
)
from nybble.checkpoint.formats.gptq import Gptq
from nybble.core.config_sections import Section

_GPTQ_V1, _GPTQ_V2 = "auto_round:auto_gptq", "auto_round:gptqmodel"
_LAYOUTS = {
    **dict.fromkeys((_GPTQ_V1, "auto_round:gptq"), "gptq"),
    **dict.fromkeys((_GPTQ_V2, "auto_round"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "gemm"),
}
_FLOAT_BITS = 16


class _Scheme(Section, frozen=True, kw_only=True):
    """What `extra_config` changes for some modules."""

    bits: int | None = None
    group_size: int | list[int] | None = None  # FP8 has blocks. GPTQ and AWQ check any that they are given.
    sym: bool | None = None
    data_type: str | None = None
    act_bits: int | None = None
    rotation_config: Any = None

    harmless_keys: ClassVar[frozenset[str]] = HARMLESS_KEYS


class _Config(_Scheme, frozen=True, kw_only=True):
    bits: int
    packing_format: str | None = None
    backend: str | None = None  # Names the packing in early files, and only a kernel in later ones.
    extra_config: dict[str, _Scheme] | None = None
    spinquant_config: Any = None
    static_kv_dtype: str | None = None
    static_attention_dtype: str | None = None


class _Gptq(Gptq):
    title = "AutoRound"

    def _version_setting(self, version: str) -> str:
        return f'"packing_format": "{_GPTQ_V1 if version == "gptq" else _GPTQ_V2}"'


class AutoRound(QuantizedFormat):
    name = "auto-round"
    other_names = "auto_round", "intel/auto-round"
    title = "AutoRound"
    flag_values = "auto-round", "inc"
    marks = Gptq.marks
    passed_over = ACTIVATION_TENSORS

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = config = msgspec.convert(settings, _Config)
        changes = config.extra_config or {}
        schemes = [config, *changes.values()]
        if config.spinquant_config or any(each.rotation_config for each in schemes):
            key = "spinquant_config" if config.spinquant_config else "rotation_config"
            raise unsupported(f"An AutoRound model whose activations are rotated as it runs ({key})")
        packing = config.packing_format or (config.backend if config.backend not in (None, "auto") else _GPTQ_V1)
        if packing not in _LAYOUTS:
            raise unsupported(f"AutoRound with packing_format {packing!r}")
        known: dict[tuple[int, object], Encoding] = {}

        def encoding_of(own: _Scheme) -> Encoding | None:
            bits, group_size = own.bits or config.bits, own.group_size or config.group_size or -1
            if bits >= _FLOAT_BITS:
                return None
            if (data_type := own.data_type or config.data_type or "int") not in ("int", "int_sym", "int_asym"):
                raise unsupported(f"AutoRound with data_type {data_type!r}")
            if (bits, group_size) not in known:
                given = {"bits": bits, "group_size": group_size, "format": _LAYOUTS[packing], "sym": config.sym}
                known[bits, group_size] = (Awq if given["format"] == "gemm" else _Gptq)(given)
            return known[bits, group_size]

        self._usual = encoding_of(config)
        self._by_module = {key: encoding_of(change) for key, change in changes.items()}
        self._by_pattern = _patterns(self._by_module)
        rounds_inputs = any((each.act_bits or _FLOAT_BITS) < _FLOAT_BITS for each in schemes)
        self.quantizes_activations = bool(rounds_inputs or config.static_kv_dtype or config.static_attention_dtype)
        self._use(known.values())

    def planned_encoding(self, names: Sequence[str], role: Role) -> Encoding | None:
        """A key of `extra_config` is a module's name, some whole parts of it, or a regular expression."""
        if role == "embedding":
            return None
        for name in names:
            parts = name.split(".")
            runs = (".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2))
            if listed := [run for run in runs if run in self._by_module]:
                return self._by_module[max(listed, key=len)]
        matches = (encoding for pattern, encoding in self._by_pattern if any(map(pattern.search, names)))
        return next(matches, self._usual if role == "projection" else None)


def _patterns(by_key: Mapping[str, Encoding | None]) -> list[tuple[re.Pattern[str], Encoding | None]]:
    patterns = []
    for key, encoding in by_key.items():
        if re.search(r"[^\w.]", key):
            with suppress(re.error):
                patterns.append((re.compile(key), encoding))
    return patterns
