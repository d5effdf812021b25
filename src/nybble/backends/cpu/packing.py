"""Packs weights into the CPU kernels' panels, on huge pages."""

import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.backends.cpu import layout
from nybble.backends.memory import HugePages
from nybble.core.codes import BitPlane, BlockCodes, Codes, PackedCodes
from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight, Weight


@dataclass(frozen=True, kw_only=True)
class Panels:
    """A weight of any form, in the panels that csrc/matmul/panels.h describes."""

    native: Any  # Holds bare addresses into the tensors below.
    inputs: int
    outputs: int
    data: Tensor
    bias: Tensor | None


class Packer:
    """Takes a module of compiled kernels, and its `Kernels`."""

    def __init__(self, module: ModuleType, kernels: Any) -> None:
        self._module, self._kernels, self._pages = module, kernels, HugePages()

    def pack(self, weight: Weight, activation_bits: int) -> Panels:
        if isinstance(weight, IntegerWeight):
            native, data = self._pack_integers(weight, activation_bits)
        elif activation_bits == 16:
            native, data = self._pack_int16(weight)
        else:
            native, data = self._pack_floats(weight) if isinstance(weight, FloatWeight) else self._pack_fp8(weight)
        return Panels(native=native, inputs=weight.inputs, outputs=weight.outputs, data=data, bias=weight.bias)

    def copy(self, values: Tensor) -> Tensor:
        return self._allocate(values.shape, values.dtype).copy_(values)

    def copy_head(self, table: Panels | FloatWeight, group_size: int) -> Panels:
        shape = self._module.IntegerShape(4, table.outputs, table.inputs // group_size, group_size)
        data = self._pages.allocate(shape.packed_bytes)
        native = self._kernels.copy_head(shape, as_head(table), data)
        return Panels(native=native, inputs=table.inputs, outputs=table.outputs, data=data, bias=None)

    def cut_strips(self, matrices: Tensor) -> Tensor:
        """Turns [heads, inputs, outputs] into [heads, strips, inputs, a strip's outputs]."""
        width = self._module.PANEL
        return self.copy(pad(matrices, (0, -matrices.shape[2] % width)).unflatten(2, (-1, width)).transpose(1, 2))

    def _pack_floats(self, weight: FloatWeight) -> tuple[Any, Tensor]:
        shape = math.ceil(weight.outputs / self._module.PANEL), weight.inputs, self._module.PANEL
        data = self._allocate(shape, weight.values.dtype)
        return self._kernels.pack_floats(weight.values.contiguous(), weight.bias, data), data

    def _pack_fp8(self, weight: Fp8Weight) -> tuple[Any, Tensor]:
        shape = self._module.Fp8Shape(weight.outputs, weight.inputs, weight.group_size)
        data = self._pages.allocate(shape.packed_bytes)
        return self._kernels.pack_fp8(shape, *_codes_and_scales(weight), weight.bias, data), data

    def _pack_int16(self, weight: FloatWeight | Fp8Weight) -> tuple[Any, Tensor]:
        group_size = weight.group_size if isinstance(weight, Fp8Weight) else None
        values, scales = _codes_and_scales(weight) if isinstance(weight, Fp8Weight) else (weight.values, None)
        shape = self._module.Int16Shape(weight.outputs, weight.inputs, group_size)
        data = self._pages.allocate(shape.packed_bytes)
        return self._kernels.pack_int16(shape, values.contiguous(), scales, weight.bias, data), data

    def _pack_integers(self, weight: IntegerWeight, activation_bits: int) -> tuple[Any, Tensor]:
        has_zeros = isinstance(weight.zeros, Tensor)
        weight = _padded(weight.with_float_scales() if has_zeros else weight)
        spec, types = weight.spec, self._module.ScaleType
        supers = _narrowed(weight.super_scales, weight.super_offsets)
        sizes = weight.bits, weight.outputs, len(weight.scales), weight.group_size
        scaling = types.with_zero if has_zeros else types[spec.scale_type], spec.zero_point or 0, spec.has_offsets
        super_type = types.float16 if supers[0] is not None and supers[0].itemsize == 2 else types.float32
        shape = self._module.IntegerShape(*sizes, *scaling, spec.super_groups, super_type, spec.table)
        data = self._pages.allocate(shape.packed_bytes)
        by_output = weight.scales.stride(0) == 1  # As in a file that has a row for each output.
        factors = weight.scales, weight.zero_points() if has_zeros else None, weight.offsets, *supers
        arrays = (None if each is None else _in_rows(each.T if by_output else each) for each in factors)
        others = by_output, weight.inputs, weight.order, weight.bias, activation_bits
        return self._kernels.pack_integers(shape, *self._with_layout(weight.codes), *arrays, *others, data), data

    def _with_layout(self, codes: Codes) -> tuple[Any, Any]:
        layouts = self._module.CodeLayout
        if isinstance(codes, PackedCodes):
            return codes.values.contiguous().view(torch.uint32), layouts[codes.layout]
        if isinstance(codes, Tensor):
            if codes.stride(0) != 1:
                return codes.contiguous(), layouts.bytes
            codes = BlockCodes((codes.T.unflatten(1, (-1, 32)),), 32, (BitPlane(0, 8, 32),))
        blocks = codes.block_size, codes.pieces[0].shape[2], list(map(tuple, codes.planes)), codes.is_signed
        return [_in_rows(piece.flatten(1)) for piece in codes.pieces if len(piece)], blocks

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._pages.allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def as_head(table: Panels | FloatWeight) -> Any:
    """A table of either kind, as the bindings take an LM head."""
    return table.values if isinstance(table, FloatWeight) else table.native


def _codes_and_scales(weight: Fp8Weight) -> tuple[Tensor, Tensor]:
    if weight.values.dtype != torch.float8_e4m3fn:
        raise ValueError(f"values are {weight.values.dtype}, and not float8_e4m3fn")
    return weight.values.view(torch.uint8).contiguous(), weight.scales.contiguous()


def _padded(weight: IntegerWeight) -> IntegerWeight:
    """The same weight, in groups as `layout.padded_groups` has them."""
    groups, size = layout.padded_groups(len(weight.scales), weight.group_size)
    if groups > len(weight.scales):
        supers = math.ceil(groups / (weight.super_groups or 1))
        rows = dict.fromkeys(("scales", "zeros", "offsets"), groups) | {"super_scales": supers, "super_offsets": supers}
        tensors = {name: x for name in rows if isinstance(x := getattr(weight, name), Tensor)}
        longer: dict[str, Any] = {name: pad(x, (0, 0, 0, rows[name] - len(x))) for name, x in tensors.items()}
        weight = replace(weight, **longer)
    return weight.pad_groups(size)


def _narrowed(*factors: Tensor | None) -> tuple[Tensor | None, ...]:
    """They become float16 if that changes none, as in GGUF. Decoding is as fast as the weights are small."""
    halves = tuple(None if each is None else each.half() for each in factors)
    pairs = zip(halves, factors, strict=True)
    return halves if all(a is None or b is None or torch.equal(a.float(), b) for a, b in pairs) else factors


def _in_rows(matrix: Tensor) -> Tensor:
    """As the binding takes it: each row is contiguous, and values of 16 bits are uint16."""
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix.view(torch.uint16) if matrix.itemsize == 2 else matrix
