"""The MXFP4 of gpt-oss. Only experts are quantized. `Tensors` takes their stacks and their rows apart."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from nybble.checkpoint.formats.base import HARMLESS_KEYS, ROUNDING_FLAGS, Encoding, QuantizedFormat, Role
from nybble.checkpoint.formats.scaled import MX_SCALES, Mxfp4
from nybble.checkpoint.tensors import Shape
from nybble.core.config_sections import Section
from nybble.core.specs import WeightSpec


class _Config(Section, frozen=True):
    harmless_keys: ClassVar[frozenset[str]] = HARMLESS_KEYS | {"dequantize"}


class _Blocks(Mxfp4):
    """Each group's bytes have an axis of their own."""

    def _stored_shape(self, spec: WeightSpec) -> Shape:
        return spec.outputs, math.ceil(spec.inputs / spec.group_size), spec.group_size // 2


class GptOssMxfp4(QuantizedFormat):
    name = "mxfp4"
    other_names = ("gpt_oss_mxfp4",)
    title = "gpt-oss"
    flag_values = name, *other_names, *ROUNDING_FLAGS  # Those round attention, whose floats are much of a token's work.
    marks = ("blocks",)

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = msgspec.convert(settings, _Config)
        self.encodings = [_Blocks("blocks", replace(MX_SCALES, name="scales"))]
        self.description = "MXFP4 experts"

    @property
    def can_round(self) -> bool:
        """Its experts, which are nearly all of it, stay as they are."""
        return False

    def planned_encoding(self, names: Sequence[str], role: Role) -> Encoding | None:
        return self.encodings[0] if ".experts." in names[0] else None
