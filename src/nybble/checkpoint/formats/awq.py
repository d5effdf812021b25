"""The AWQ format, in its GEMM layout: eight outputs to an int32 word, interleaved."""

from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from nybble.checkpoint.formats.base import GroupedConfig, GroupSize, IntegerFormat, QuantScheme, Unpacked, unsupported
from nybble.checkpoint.tensors import Shape, Tensors
from nybble.core.codes import as_bytes, from_interleaved_columns, pack_nibbles, unpack_interleaved_columns
from nybble.core.specs import MatrixSlice, WeightSpec
from nybble.core.weights import IntegerWeight

OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}  # AutoAWQ before 0.2
_INTERLEAVING = 0, 2, 4, 6, 1, 3, 5, 7  # The output that each nibble of a word holds, from the lowest up.


class _Config(GroupedConfig, frozen=True, kw_only=True):
    bits: int = 4
    group_size: GroupSize = 128
    version: str | None = None  # Names the layout, as `format` and `checkpoint_format` do.
    backend: str | None = None

    harmless_keys: ClassVar[frozenset[str]] = GroupedConfig.harmless_keys.union(OLD_KEYS)  # Read under the new names.


class Awq(IntegerFormat):
    name = "awq"
    title = "AWQ"
    flag_values = "awq", "awq_marlin", "moe_wna16"
    marks = "qweight", "qzeros"
    side_file = "quant_config.json"

    def __init__(self, settings: dict[str, Any]) -> None:
        renamed = {OLD_KEYS.get(key, key): value for key, value in settings.items()}
        self.config = config = msgspec.convert(renamed, _Config)
        for layout in (config.version, config.format, config.checkpoint_format):
            if layout and layout.lower() != "gemm":
                raise unsupported(f"AWQ in the {layout.lower()} layout")
        if config.backend == "llm-awq":  # The other back ends only name a kernel.
            raise unsupported("AWQ in the llm-awq layout")
        if config.pack_dtype not in (None, "int32", "torch.int32"):
            raise unsupported(f"AWQ with pack_dtype {config.pack_dtype}")
        schemes = config.schemes(may_reorder=False)
        if other := next((scheme for scheme in schemes if scheme.bits != 4), None):
            raise unsupported(f"AWQ with {other.bits} bits")
        super().__init__(schemes)

    def _shapes(self, spec: WeightSpec) -> dict[str, Shape]:
        words, groups = self._words(spec.outputs, spec), self._groups(spec)
        return {"qweight": (spec.inputs, words), "qzeros": (groups, words), "scales": (groups, spec.outputs)}

    def _unpack(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Unpacked:
        codes = from_interleaved_columns(tensors.read(f"{module}.qweight")[slice(*part.inputs)], part.outputs)
        zeros = unpack_interleaved_columns(tensors.read(f"{module}.qzeros"), (0, spec.outputs))
        return codes, tensors.read(f"{module}.scales"), zeros

    @staticmethod
    def tensors_for(weight: IntegerWeight, scheme: QuantScheme, float_type: torch.dtype) -> dict[str, Tensor]:
        """A 4-bit module's tensors, for writing."""
        stored = as_bytes(weight.codes), weight.zero_points()
        qweight, qzeros = (pack_nibbles(each, _INTERLEAVING) for each in stored)
        return {"qweight": qweight, "qzeros": qzeros, "scales": weight.scales.half()}

    @staticmethod
    def config_for(scheme: QuantScheme, float_modules: list[str], float_prefixes: list[str]) -> dict[str, Any]:
        """The `quantization_config` to write. Some engines shorten a prefix, so its last part is listed too."""
        prefixes = [name for prefix in float_prefixes for name in (prefix, prefix.rpartition(".")[2])]
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            "zero_point": True,
            "modules_to_not_convert": list(dict.fromkeys(prefixes + float_modules)),
        }
