"""The names of the GPU's matrix kernels, and the layout of their weights. A plan needs this, and needs no Triton.

A quantized weight is cut into panels of 64 outputs, and a panel into steps of 128 inputs, one after another in memory.
For each output, a step has its codes and a header, which holds its groups' scales and any offsets, in the file's type.
Super-blocks' factors are float32, and lie apart.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import Literal

from nybble.core.specs import E2M1, ScaleType, WeightSpec

PANEL = 64
STEP = 128
SMALLEST_GROUP = 16
SLAB_BYTES = 256 * 2**20  # The most of a weight that is dequantized at once.
EXPANSION_BYTES = 128 * 2**20  # The most of MLA's keys and values that is expanded at once.
SELECTION_BYTES = 256 * 2**20  # The most of the indexer's scores that exist at once.
LARGEST_HEAD = 512  # Of attention. Tiles of larger ones do not fit in shared memory.
TURING = 75  # Older GPUs are refused.
OLDEST_CAPABILITY = 80  # Ampere, the first that gets these kernels.
HOPPER = 90
_WHOLE_ROW = 2**30
_SCALE_BITS = {"int8": 8, "float16": 16, "bfloat16": 16, "float32": 32}


@dataclass(frozen=True)
class PackedForm:
    """How a weight is stored. Kernels are compiled for each form. `IntegerWeight` explains the terms."""

    # FP8 is "widened" to the activations' type, or is "native", and multiplies activations that are rounded to FP8.
    kind: Literal["float", "integer", "fp4", "widened", "native"]
    bits: int = 0
    groups: int = 0  # In a step.
    scale_type: ScaleType = "float32"
    zero_point: int | None = 0  # If None, each group's takes the place of the lowest byte of its float32 scale.
    has_offsets: bool = False
    table: tuple[float, ...] | None = None  # Less any constant zero point. FP4 needs no table.
    super_size: int = 0  # The inputs that share a super-block's factors: a power of two.

    @property
    def low_bits(self) -> int:
        """Codes of 3, 5 and 6 bits are stored as two planes, so that no code lies across two words."""
        return 1 << self.bits.bit_length() >> 1

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def scale_bits(self) -> int:
        return _SCALE_BITS[self.scale_type]

    @property
    def fields(self) -> int:
        """Of a group or a super-block: a scale, and perhaps an offset."""
        return 1 + self.has_offsets

    @property
    def header_words(self) -> int:
        return self.groups * self.fields * self.scale_bits // 32

    @property
    def super_steps(self) -> int:
        """The steps that share their super-blocks' factors."""
        return max(1, self.super_size // STEP)

    @property
    def super_words(self) -> int:
        return self.super_size and max(1, STEP // self.super_size) * self.fields

    @property
    def exponent(self) -> int:
        """Codes are unpacked 2**exponent times too small, and scales are stored as much too large, which is exact.

        A scale is then about its group's largest weight, so float16 has the range for it if it has for the weights.
        """
        if self.kind == "widened":
            return 8  # An e4m3 code's bits, moved into a float16, are 1/256 of its value.
        if self.kind == "native" or (self.scale_type in ("int8", "float16") and not self.super_size):
            return 0
        table = E2M1 if self.kind == "fp4" else self.table
        return math.ceil(math.log2(max(map(abs, table)))) if table else self.bits - 1

    def table_word(self, dtype: str, byte: int, first: int) -> int:
        """That byte of each of four unpacked values of the table, in fp16, bf16 or fp32."""
        assert self.table
        values = [value / 2**self.exponent for value in self.table[first : first + 4]]
        stored = struct.pack("<4e" if dtype == "fp16" else "<4f", *values)
        if dtype == "bf16":
            stored = struct.pack("<4H", *[bits + 0x8000 >> 16 for bits in struct.unpack("<4I", stored)])
        return int.from_bytes(stored[byte :: len(stored) // 4], "little", signed=True)

    def __repr__(self) -> str:
        """Triton's cache on disk knows a form by this, and does not see the code above."""
        derived = self.low_bits, self.header_words, self.super_steps, self.super_words, self.exponent
        return f"PackedForm{(*vars(self).values(), *derived)}"


FLOATS = PackedForm("float")


def kernel_name(spec: WeightSpec, capability: int, *, exact: bool) -> str:
    """Such as w4a16: 4-bit weights times 16-bit activations. An a32 kernel rounds neither inputs nor results."""
    weights = "fp8" if spec.element == "fp8" else f"w{spec.bits}"
    is_native = weights == "fp8" and capability >= HOPPER and packed_form(spec).groups == 1
    return f"{weights}a{32 if exact else 8 if is_native else 16}"


def padded_group_size(group_size: int, inputs: int) -> int:
    """Groups are padded to a multiple of the smallest. A lone one is as long as the steps that hold it."""
    unit = STEP if group_size >= inputs else SMALLEST_GROUP
    return math.ceil(group_size / unit) * unit


def packed_form(spec: WeightSpec) -> PackedForm:
    """Of a quantized weight. A group that is not a step, or a half, quarter or eighth of one, becomes several."""
    size = padded_group_size(spec.group_size, spec.inputs)
    groups = STEP // math.gcd(size, STEP)
    if spec.element == "fp8":
        return PackedForm("widened", 8, groups)
    fills_a_word = groups * (1 + spec.has_offsets) * _SCALE_BITS[spec.scale_type] >= 32
    scale_type = spec.scale_type if fills_a_word and spec.zero_point is not None else "float32"
    is_lone = spec.super_groups * spec.group_size >= spec.inputs
    super_size = spec.super_groups and (_WHOLE_ROW if is_lone else math.gcd(spec.super_groups * size, _WHOLE_ROW))
    table = spec.table and tuple(value - (spec.zero_point or 0) for value in spec.table)
    form = PackedForm("integer", spec.bits, groups, scale_type, spec.zero_point, spec.has_offsets, table, super_size)
    return replace(form, kind="fp4", table=None) if table == E2M1 and spec.zero_point is not None else form


def packed_bytes(spec: WeightSpec) -> int:
    if spec.is_float:
        return spec.inputs * spec.outputs * spec.bits // 8
    form, group = packed_form(spec), padded_group_size(spec.group_size, spec.inputs)
    groups = math.ceil(spec.inputs / spec.group_size)
    steps = math.ceil((spec.inputs if groups == 1 or group == spec.group_size else groups * group) / STEP)
    words = steps * (STEP * form.bits // 32 + form.header_words)
    words += math.ceil(steps / form.super_steps) * form.super_words
    return math.ceil(spec.outputs / PANEL) * PANEL * 4 * words


def scratch_bytes(spec: WeightSpec, kernel: str) -> int:
    """For many rows, a weight is dequantized to 16 bits, along with the one that it may have been joined to."""
    return min(SLAB_BYTES, 4 * spec.inputs * spec.outputs) if kernel.endswith("a16") and not spec.is_float else 0
