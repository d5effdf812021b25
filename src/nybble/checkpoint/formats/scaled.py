"""The encodings that several makers share: FP8, FP4 or signed bytes as [outputs, inputs], times a grid of scales.

MXFP4 and MXFP8 are those of the OCP Microscaling Formats specification.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from nybble.checkpoint.formats.base import ROUNDING_FLAGS, Encoding, integer_type
from nybble.checkpoint.tensors import E8M0, FLOATS, FP8, MISMATCH_REMEDY, Shape, Tensors
from nybble.core.codes import BitPlane, BlockCodes, Codes, from_rows
from nybble.core.devices import Span
from nybble.core.errors import StartupError
from nybble.core.specs import E2M1, MatrixSlice, WeightSpec
from nybble.core.weights import Fp8Weight, IntegerWeight, Weight

Side = Annotated[int, Meta(ge=1, le=2**16)]
_BYTES_PER_BLOCK = 32  # Signed bytes stay a view of the file if they are cut between such blocks.


@dataclass(frozen=True)
class ScaleGrid:
    """A tensor with a number for each block of so many outputs by so many inputs. A side of 0 is the whole matrix's."""

    outputs: int = 0
    inputs: int = 0
    name: str = "weight_scale"
    dtypes: tuple[str, ...] = tuple(FLOATS)

    def __str__(self) -> str:
        if self.outputs > 1:
            return f"blocks of {self.outputs} by {self.inputs}"
        return f"groups of {self.inputs}" if self.inputs else "per channel" if self.outputs else "per tensor"

    def group_size(self, inputs: int) -> int:
        return min(self.inputs or inputs, inputs)

    def expect(self, tensors: Tensors, module: str, spec: WeightSpec) -> None:
        """Makers differ in the axes of size 1, as in [outputs] and [outputs, 1], so those do not count."""
        name, shape = f"{module}.{self.name}", self._shape(spec)
        stored = tensors.header(name).shape
        is_alike = [size for size in stored if size != 1] == [size for size in shape if size != 1]
        tensors.expect(name, self.dtypes, stored if is_alike else shape)

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, rows: Span, dtype: torch.dtype) -> Tensor:
        """Returns a copy as [rows, groups], in which each output has its own numbers."""
        grid = tensors.read(f"{module}.{self.name}").reshape(self._shape(spec))
        own = grid[slice(*rows)] if self.outputs == 1 else grid[torch.arange(*rows) // (self.outputs or spec.outputs)]
        if own.dtype == torch.float8_e4m3fn:
            return _fp8_as_half(own).to(dtype)
        return (own.view(torch.float8_e8m0fnu) if self.dtypes == E8M0 else own).to(dtype, copy=True)

    def _shape(self, spec: WeightSpec) -> Shape:
        return math.ceil(spec.outputs / (self.outputs or spec.outputs)), math.ceil(
            spec.inputs / (self.inputs or spec.inputs)
        )


MX_SCALES = ScaleGrid(1, 32, dtypes=E8M0)


class _Scaled(Encoding):
    stored_type: ClassVar[str]
    codes = "weight"
    grid: ScaleGrid

    def is_used_by(self, tensors: Tensors, module: str) -> bool:
        codes = f"{module}.{self.codes}"
        has_codes = codes in tensors and tensors.header(codes).dtype == self.stored_type
        return has_codes or f"{module}.{self.grid.name}" in tensors

    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        spec = self.usual_spec(inputs, outputs)
        tensors.expect(f"{module}.{self.codes}", [self.stored_type], self._stored_shape(spec))
        self.grid.expect(tensors, module, spec)
        return spec

    def _stored_shape(self, spec: WeightSpec) -> Shape:
        return spec.outputs, spec.inputs

    def _read_rows(self, tensors: Tensors, module: str, part: MatrixSlice) -> Tensor:
        return tensors.read(f"{module}.{self.codes}")[slice(*part.outputs)].flatten(1)


@dataclass(frozen=True)
class Fp8Values(_Scaled):
    grid: ScaleGrid

    stored_type = FP8

    def __str__(self) -> str:
        return "MXFP8" if self.grid == MX_SCALES else f"FP8, {self.grid}"

    def usual_spec(self, inputs: int, outputs: int) -> WeightSpec:
        return WeightSpec(inputs=inputs, outputs=outputs, element="fp8", group_size=self.grid.group_size(inputs))

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Weight:
        values = self._read_rows(tensors, module, part)
        scales = self.grid.read(tensors, module, spec, part.outputs, torch.float32)
        return Fp8Weight(values=values, scales=scales, group_size=spec.group_size).cut_inputs(part.inputs)


@dataclass(frozen=True)
class SignedBytes(_Scaled):
    """An int8 for each value, as in W8A8. Values of fewer bits may be stored so too."""

    grid: ScaleGrid
    bits: int = 8
    is_symmetric: bool = True

    stored_type = "I8"

    def __str__(self) -> str:
        return f"{self.bits} bits, {self.grid}"

    @property
    def _middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def _zeros(self) -> ScaleGrid:
        return ScaleGrid(self.grid.outputs, self.grid.inputs, "weight_zero_point", ("I8", "I32"))

    def usual_spec(self, inputs: int, outputs: int) -> WeightSpec:
        element, size, zero = integer_type(self.bits), self.grid.group_size(inputs), self._middle
        return WeightSpec(
            inputs=inputs,
            outputs=outputs,
            element=element,
            group_size=size,
            zero_point=zero if self.is_symmetric else None,
        )

    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        spec = super().describe(tensors, module, inputs, outputs)
        if self.is_symmetric and f"{module}.{self._zeros.name}" in tensors:  # Early writers stored them regardless.
            return SignedBytes(self.grid, self.bits, is_symmetric=False).describe(tensors, module, inputs, outputs)
        if not self.is_symmetric:
            self._zeros.expect(tensors, module, spec)
        return spec

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Weight:
        values = self._read_rows(tensors, module, part)[:, slice(*part.inputs)]
        if self.bits == 8 and not values.shape[1] % _BYTES_PER_BLOCK:
            blocks = values.view(torch.uint8).unflatten(1, (-1, _BYTES_PER_BLOCK))
            codes: Codes = BlockCodes((blocks,), _BYTES_PER_BLOCK, (BitPlane(0, 8, _BYTES_PER_BLOCK),), is_signed=True)
        else:
            codes = self._as_codes(values, f"{module}.{self.codes}")
        zeros: Tensor | int = self._middle
        if spec.zero_point is None:
            stored = self._zeros.read(tensors, module, spec, part.outputs, torch.int32)
            zeros = self._as_codes(stored, f"{module}.{self._zeros.name}")
        scales = self.grid.read(tensors, module, spec, part.outputs, torch.float32)
        return integer_weight(spec, part, codes=codes, scales=scales.T, zeros=zeros)

    def _as_codes(self, values: Tensor, name: str) -> Tensor:
        lowest, highest = map(int, values.aminmax())
        if lowest < -self._middle or highest >= self._middle:
            raise StartupError(
                f"Tensor {name} has values from {lowest} to {highest}, but should have only those of {self.bits} bits. "
                f"{MISMATCH_REMEDY}"
            )
        return values.to(torch.uint8).add_(self._middle).T


class _Fp4(_Scaled):
    """Two E2M1 values to a byte, the even input in the low nibble. The table doubles them, so scales are halved."""

    stored_type = "U8"

    def _spec(self, inputs: int, outputs: int, **fields: Any) -> WeightSpec:
        size = self.grid.inputs
        return WeightSpec(
            inputs=inputs, outputs=outputs, element="int4", group_size=size, table=E2M1, zero_point=0, **fields
        )

    def _stored_shape(self, spec: WeightSpec) -> Shape:
        return spec.outputs, math.ceil(spec.inputs / 2)

    def _read_codes(self, tensors: Tensors, module: str, part: MatrixSlice) -> Codes:
        """Four bytes are one of GPTQ's words, so the codes stay packed if the rows begin at whole words."""
        rows = self._read_rows(tensors, module, part)
        is_aligned = not rows.shape[1] % 4 and not rows.data_ptr() % 4
        return from_rows((rows.view(torch.int32) if is_aligned else rows).T, 4, part.inputs)


@dataclass(frozen=True)
class Mxfp4(_Fp4):
    codes: str = "weight"
    grid: ScaleGrid = MX_SCALES

    def __str__(self) -> str:
        return "MXFP4"

    def usual_spec(self, inputs: int, outputs: int) -> WeightSpec:
        return self._spec(inputs, outputs, scale_type="bfloat16")

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Weight:
        scales = self.grid.read(tensors, module, spec, part.outputs, torch.bfloat16).div_(2)
        return integer_weight(spec, part, codes=self._read_codes(tensors, module, part), scales=scales.T, zeros=0)


@dataclass(frozen=True, kw_only=True)
class Nvfp4(_Fp4):
    """FP4 with an FP8 scale for each group, and a float for the whole matrix. A row is one super-block."""

    codes: str = "weight"
    global_scale: str
    divides: bool  # compressed-tensors divides by the global scale, and ModelOpt multiplies.
    grid: ScaleGrid = ScaleGrid(1, 16, dtypes=(FP8,))

    def __str__(self) -> str:
        return "NVFP4"

    def usual_spec(self, inputs: int, outputs: int) -> WeightSpec:
        return self._spec(inputs, outputs, scale_type="float16", super_groups=math.ceil(inputs / self.grid.inputs))

    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        spec = super().describe(tensors, module, inputs, outputs)
        ScaleGrid(name=self.global_scale).expect(tensors, module, spec)
        return spec

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Weight:
        scales = self.grid.read(tensors, module, spec, part.outputs, torch.float16).T
        stored = ScaleGrid(name=self.global_scale).read(tensors, module, spec, part.outputs, torch.float32).T
        factors, codes = 0.5 / stored if self.divides else stored / 2, self._read_codes(tensors, module, part)
        if not (groups := spec.cut(part).super_groups):  # The slice begins inside a group.
            return integer_weight(spec, part, codes=codes, scales=scales * factors, zeros=0)
        return integer_weight(
            spec, part, codes=codes, scales=scales, zeros=0, super_groups=groups, super_scales=factors
        )


def rounding_flags(encodings: Iterable[Encoding]) -> tuple[str, ...]:
    """The values of --quantization that may round a checkpoint. FP8 is fine enough to stand for its float source."""
    return ROUNDING_FLAGS if all(isinstance(each, Fp8Values) for each in encodings) else ()


def _fp8_as_half(values: Tensor) -> Tensor:
    """Moves E4M3's bits into a float16, whose exponent's bias is 8 more. PyTorch converts one value at a time."""
    bits = values.view(torch.int8).short().bitwise_left_shift_(7)  # The sign is now in both of the highest bits.
    return bits.bitwise_and_(~0x4000).view(torch.float16).mul_(2**8)


def integer_weight(spec: WeightSpec, part: MatrixSlice, **fields: Any) -> IntegerWeight:
    """A slice of a module, from its own codes, and the scales and zero points of its outputs' whole rows."""
    group_index, size = torch.arange(*part.inputs) // spec.group_size, spec.cut(part).group_size
    return IntegerWeight.from_group_index(
        bits=spec.bits, table=spec.table, group_index=group_index, group_size=size, **fields
    )
