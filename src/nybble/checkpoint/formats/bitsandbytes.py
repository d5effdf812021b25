"""bitsandbytes: QLoRA's NF4 and its FP4, with or without double quantization, and LLM.int8().

At 4 bits a matrix is flattened, and each block of values has one scale, its absmax. So a block may run across rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from nybble.checkpoint.formats.base import Encoding, QuantizedFormat, Role, unsupported
from nybble.checkpoint.formats.scaled import ScaleGrid, SignedBytes, integer_weight
from nybble.checkpoint.tensors import FLOATS, MISMATCH_REMEDY, Tensors
from nybble.core.codes import from_rows
from nybble.core.config_sections import Section
from nybble.core.devices import Span
from nybble.core.errors import StartupError
from nybble.core.specs import MatrixSlice, WeightSpec
from nybble.core.weights import FloatWeight, Weight

# NormalFloat's values are quantiles of a normal distribution (QLoRA, appendix E).
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3))  # Not OCP's E2M1.
_TABLES = {"nf4": NF4, "fp4": _FP4}
_USUAL_BLOCK = 64
_SMALLEST_GROUP = 16
_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}  # For FSDP, the same bytes pass as floats.
_BlockSize = Annotated[int, Meta(ge=1, le=2**16)]


class _QuantState(Struct):
    """The JSON that each module has in a tensor of bytes. The nested fields are those of double quantization."""

    shape: tuple[int, ...]
    blocksize: _BlockSize
    nested_blocksize: _BlockSize | None = None
    nested_offset: float = 0.0


@dataclass(frozen=True)
class _FourBits(Encoding):
    quant_type: str

    def __str__(self) -> str:
        return self.quant_type.upper()

    def is_used_by(self, tensors: Tensors, module: str) -> bool:
        return f"{module}.weight.absmax" in tensors

    def usual_spec(self, inputs: int, outputs: int) -> WeightSpec:
        return self._spec(inputs, outputs, _USUAL_BLOCK)

    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        name, state = f"{module}.weight", self._read_state(tensors, module)
        header, blocks = tensors.header(name), math.ceil(inputs * outputs / state.blocksize)
        if state.shape != (outputs, inputs):
            raise StartupError(
                f"Tensor {header} stands for shape {list(state.shape)}, but should for {[outputs, inputs]}. "
                f"{MISMATCH_REMEDY}"
            )
        words = math.ceil(inputs * outputs / 2 / _STORAGE_BYTES.get(header.dtype, 1))
        tensors.expect(name, _STORAGE_BYTES, (words, 1))
        tensors.expect(f"{name}.quant_map", FLOATS, (16,))  # bitsandbytes too goes by the type's name instead.
        tensors.expect(f"{name}.absmax", ["U8"] if state.nested_blocksize else FLOATS, (blocks,))
        if state.nested_blocksize:
            tensors.expect(f"{name}.nested_quant_map", FLOATS, (256,))
            tensors.expect(f"{name}.nested_absmax", FLOATS, (math.ceil(blocks / state.nested_blocksize),))
        return self._spec(inputs, outputs, state.blocksize)

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Weight:
        state, (first, stop) = self._read_state(tensors, module), part.outputs
        stored = tensors.read(f"{module}.weight").flatten().view(torch.uint8)
        row_starts = torch.arange(first, stop)[:, None] * spec.inputs
        if spec.is_float:
            places = row_starts + torch.arange(*part.inputs)
            codes = stored[places // 2] >> 4 * (1 - places % 2) & 0xF
            values = torch.tensor(_TABLES[self.quant_type], dtype=torch.float32)[codes]
            return FloatWeight(values * _read_absmax(tensors, module, state)[places // state.blocksize])
        absmax = _read_absmax(tensors, module, state)
        if spec.group_size == state.blocksize:
            scales = absmax.view(spec.outputs, -1)[first:stop]
        else:
            scales = absmax[(row_starts + torch.arange(0, spec.inputs, spec.group_size)) // state.blocksize]
        words, inputs = _as_words(stored.view(spec.outputs, -1)[first:stop], part.inputs)
        return integer_weight(spec, part, codes=from_rows(words.T, 4, inputs), scales=scales.T, zeros=0)

    def _spec(self, inputs: int, outputs: int, block_size: int) -> WeightSpec:
        """Groups must lie within a row and within a block. Where only tiny ones would, the matrix becomes floats."""
        if (size := math.gcd(inputs, block_size)) % _SMALLEST_GROUP:
            return WeightSpec(inputs=inputs, outputs=outputs, element="float32")
        table = _TABLES[self.quant_type]
        return WeightSpec(inputs=inputs, outputs=outputs, element="int4", group_size=size, table=table, zero_point=0)

    def _read_state(self, tensors: Tensors, module: str) -> _QuantState:
        name = f"{module}.weight.quant_state.bitsandbytes__{self.quant_type}"
        header = tensors.expect(name, ["U8"], (max(1, math.prod(tensors.header(name).shape)),))
        try:
            return msgspec.json.decode(tensors.read(name).numpy().data, type=_QuantState)
        except ValueError as error:
            raise StartupError(f"Tensor {header} is damaged ({error}). Download the model again.") from error


def _as_words(rows: Tensor, inputs: Span) -> tuple[Tensor, Span]:
    """GPTQ's words for some inputs, and where they lie in those. The file has the even input in the high nibble."""
    skipped = inputs[0] // 8 * 8
    rows = rows[:, skipped // 2 : math.ceil(inputs[1] / 8) * 4]
    return (rows << 4).bitwise_or_(rows >> 4).view(torch.int32), (inputs[0] - skipped, inputs[1] - skipped)


def _read_absmax(tensors: Tensors, module: str, state: _QuantState) -> Tensor:
    """Each block's scale. Double quantization stores those less their mean, in 8-bit blocks of their own."""
    name = f"{module}.weight"
    if not state.nested_blocksize:
        return tensors.read_floats(f"{name}.absmax")
    values = tensors.read_floats(f"{name}.nested_quant_map").index_select(0, tensors.read(f"{name}.absmax").int())
    factors = tensors.read_floats(f"{name}.nested_absmax").repeat_interleave(state.nested_blocksize)
    return values * factors[: len(values)] + state.nested_offset


@dataclass(frozen=True)
class _RowAbsmax(ScaleGrid):
    """LLM.int8() stores each row's largest magnitude, for which code 127 stands."""

    outputs: int = 1
    name: str = "SCB"

    def expect(self, tensors: Tensors, module: str, spec: WeightSpec) -> None:
        super().expect(tensors, module, spec)
        if (name := f"{module}.weight_format") in tensors:
            header = tensors.expect(name, ["U8"], ())
            if tensors.read(name).item():
                raise unsupported(f"LLM.int8() in the tiled layout that tensor {header} names")

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, rows: Span, dtype: torch.dtype) -> Tensor:
        return super().read(tensors, module, spec, rows, dtype) / 127


class _Config(Section, frozen=True, kw_only=True):
    load_in_4bit: bool | None = None
    load_in_8bit: bool | None = None
    bnb_4bit_quant_type: str | None = None
    llm_int8_skip_modules: list[str] | None = None

    # The tensors show the storage and double quantization. The rest is about how bitsandbytes computes.
    harmless_keys: ClassVar[frozenset[str]] = frozenset(
        (
            *("quant_method", "_load_in_4bit", "_load_in_8bit"),
            *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_use_double_quant"),
            *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight", "llm_int8_threshold"),
        )
    )


class BitsAndBytes(QuantizedFormat):
    name = title = "bitsandbytes"
    flag_values = ("bitsandbytes",)
    marks = "weight.absmax", "SCB"
    config: _Config

    def __init__(self, settings: dict[str, Any]) -> None:
        flags = {key.removeprefix("_"): value for key, value in settings.items() if key.startswith("_load_in_")}
        self.config = config = msgspec.convert(flags | settings, _Config)
        if bool(config.load_in_4bit) == bool(config.load_in_8bit):
            raise msgspec.ValidationError("exactly one of load_in_4bit and load_in_8bit must be true")
        quant_type = config.bnb_4bit_quant_type or "fp4"
        if config.load_in_4bit and quant_type not in _TABLES:
            raise unsupported(f"bitsandbytes with bnb_4bit_quant_type {quant_type!r}")
        self.quantizes_activations = bool(config.load_in_8bit)
        self._use([_FourBits(quant_type) if config.load_in_4bit else SignedBytes(_RowAbsmax())])

    def planned_encoding(self, names: Sequence[str], role: Role) -> Encoding | None:
        """A list of modules to skip replaces the default one, which has the head."""
        has_list = self.config.llm_int8_skip_modules is not None
        return self.encodings[0] if role == "projection" or (role == "head" and has_list) else None
