"""The GPTQ format: consecutive inputs share a word, and `g_idx` gives each input's group."""

from typing import Any

import msgspec
from torch import Tensor

from nybble.checkpoint.formats.base import GroupedConfig, IntegerFormat, Unpacked, unsupported
from nybble.checkpoint.tensors import Shape, Tensors
from nybble.core.codes import from_rows, unpack_rows
from nybble.core.errors import StartupError
from nybble.core.specs import MatrixSlice, WeightSpec


class _Config(GroupedConfig, frozen=True, kw_only=True):
    sym: bool | None = True
    is_marlin_format: bool | None = False


class Gptq(IntegerFormat):
    name = "gptq"
    title = "GPTQ"
    flag_values = "gptq", "gptq_marlin", "moe_wna16"
    marks = "qweight", "qzeros"
    side_file = "quantize_config.json"
    group_index = "g_idx"
    config: _Config

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = config = msgspec.convert(settings, _Config)
        layout = "marlin" if config.is_marlin_format else (config.checkpoint_format or config.format or "gptq").lower()
        if layout not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ in the {layout} layout")
        pack_dtype = (config.pack_dtype or "int32").removeprefix("torch.")
        if pack_dtype not in ("int8", "int16", "int32", "int64"):
            raise unsupported(f"GPTQ with pack_dtype {pack_dtype}")
        self._is_v1 = layout == "gptq"
        self.word_bits = int(pack_dtype.removeprefix("int"))
        super().__init__(config.schemes(may_reorder=True))
        if self.word_bits != 32 and any(scheme.bits == 3 for scheme in self.schemes):
            raise unsupported(f"GPTQ with 3 bits and pack_dtype {pack_dtype}")

    def _shapes(self, spec: WeightSpec) -> dict[str, Shape]:
        rows, columns, groups = self._words(spec.inputs, spec), self._words(spec.outputs, spec), self._groups(spec)
        return {"qweight": (rows, spec.outputs), "qzeros": (groups, columns), "scales": (groups, spec.outputs)}

    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        spec = super().describe(tensors, module, inputs, outputs)
        # The oldest files have no g_idx, which does no harm while the groups are in order.
        if f"{module}.g_idx" in tensors or spec.scattered:
            tensors.expect(f"{module}.g_idx", ["I32", "I64"], (inputs,))
        return spec

    def _unpack(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Unpacked:
        codes = from_rows(tensors.read(f"{module}.qweight")[:, slice(*part.outputs)], spec.bits, part.inputs)
        return codes, tensors.read(f"{module}.scales"), self._read_zeros(tensors, f"{module}.qzeros", spec)

    def _read_zeros(self, tensors: Tensors, name: str, spec: WeightSpec) -> Tensor:
        words = tensors.read(name)
        fills_words = not self.word_bits % spec.bits  # At 3 bits, a code may lie across two words.
        if self._is_v1 and fills_words:
            # v1 stores each zero less one. That was subtracted from whole words, so a zero of 0 borrowed from its
            # neighbour, and only adding to whole words gives it back.
            words = words + sum(1 << shift for shift in range(0, self.word_bits, spec.bits))
        zeros = unpack_rows(words.T, spec.bits, (0, spec.outputs)).T.contiguous()  # Here outputs share a word.
        if self._is_v1 and not fills_words:
            zeros = (zeros + 1) % 2**spec.bits
        # A symmetric file under the other version's name would load, with every weight off by one step.
        middle = 2 ** (spec.bits - 1)
        mislabelled, other = (middle + 1, "gptq_v2") if self._is_v1 else (middle - 1, "gptq")
        if self.config.sym and (zeros == mislabelled).all():
            raise StartupError(
                f"Tensor {tensors.header(name)} gives zero points of {mislabelled}, where a symmetric model has "
                f"{middle}. Set {self._version_setting(other)} in the quantization config."
            )
        return zeros

    def _version_setting(self, version: str) -> str:
        return f'"checkpoint_format": "{version}"'
