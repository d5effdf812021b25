"""The weight forms that every checkpoint format is read into, with their cutting, joining and dequantizing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from msgspec import structs
from torch import Tensor

from nybble.core.codes import Codes, as_bytes, cut_columns, join_columns
from nybble.core.devices import Span
from nybble.core.specs import MatrixSlice, WeightSpec, group_size_within, super_groups_within

NO_INPUT = -1
_BY_GROUP = "scales", "zeros", "offsets"
_BY_SUPER_BLOCK = "super_scales", "super_offsets"


@dataclass(frozen=True)
class FloatWeight:
    values: Tensor  # [outputs, inputs], in float32, float16 or bfloat16
    bias: Tensor | None = None  # [outputs], float32

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    def dequantize(self) -> Tensor:
        return self.values.float()

    def cut_outputs(self, span: Span, step: int = 1) -> Self:
        rows = slice(*span, step)
        values = self.values[rows] if step == 1 else self.values[rows].clone()  # Each pass over a view would be slow.
        return replace(self, values=values, bias=_cut_bias(self.bias, rows))

    def cut_inputs(self, span: Span) -> Self:
        return replace(self, values=self.values[:, slice(*span)])

    def can_join(self, other: "Weight") -> bool:
        return isinstance(other, FloatWeight) and other.values.dtype == self.values.dtype


@dataclass(frozen=True, kw_only=True)
class IntegerWeight:
    """A weight with group-wise integer quantization. Every format of codes is read into it, exactly.

        weight[n, order[k]] = (table[codes[k, n]] - zeros[g, n]) * scales[g, n] + offsets[g, n],  g = k // group_size

    AWQ and GPTQ have only scales and zero points. FP4, IQ4 and NF4 have a table, and GGUF's Q4_1 has offsets. GGUF's
    K-quants and NVFP4 quantize the scales too: each super-block of `super_groups` groups has a factor for its scales,
    and one for its offsets. A format's scales keep their type, so that a back end can store them as compactly.

    Without an order, row k is input k, and the last group and super-block may be short. With one, as for GPTQ's
    act-order, groups are whole, and rows whose order is NO_INPUT are padding.
    """

    bits: int  # 2, 3, 4, 5, 6 or 8
    codes: Codes  # [rows, outputs]
    scales: Tensor  # [groups, outputs], in a float type, or with super-blocks also in int8
    zeros: Tensor | int  # [groups, outputs] in uint8, or one for all
    group_size: int
    table: tuple[float, ...] | None = None  # The values of 4-bit codes. Without it, a code is its own value.
    offsets: Tensor | None = None  # [groups, outputs], in the type of `scales`
    super_groups: int = 0
    super_scales: Tensor | None = None  # [super-blocks, outputs], float32
    super_offsets: Tensor | None = None  # The same, if there are super-blocks and offsets.
    order: Tensor | None = None  # [rows], int32; names each input once
    bias: Tensor | None = None  # [outputs], float32

    @classmethod
    def from_group_index(cls, *, group_index: Tensor, group_size: int, **fields: Any) -> Self:
        """Builds a weight whose input k is in stored group `group_index[k]` (GPTQ's g_idx), for act-order and cuts.

        Each stored group becomes as many groups of `group_size` as its inputs need, all with its scale, so this is
        exact. Rows move only if they are out of order, or if a group that is not the last needs padding.
        """
        stored, by_group = torch.sort(group_index.long(), stable=True)
        counts = torch.bincount(stored)
        pieces = (counts + group_size - 1) // group_size
        groups = torch.repeat_interleave(pieces)
        weight = cls(**fields, group_size=group_size)._indexed(_BY_GROUP, groups)
        codes = weight.codes
        padding = pieces * group_size - counts
        rows = torch.arange(len(codes)) + (padding.cumsum(0) - padding)[stored]
        if torch.equal(rows, by_group):
            return weight
        order = torch.full((len(groups) * group_size,), NO_INPUT, dtype=torch.int32)
        order[rows] = by_group.int()
        return replace(weight, codes=as_bytes(codes)[order.clamp(min=0)], order=order)

    @property
    def inputs(self) -> int:
        return len(self.codes) if self.order is None else int((self.order != NO_INPUT).sum())

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    @property
    def spec(self) -> WeightSpec:
        """Its form, with any padding counted as inputs."""
        types: dict[str, Any] = {"element": f"int{self.bits}", "scale_type": str(self.scales.dtype).split(".")[1]}
        return WeightSpec(
            inputs=len(self.codes),
            outputs=self.outputs,
            group_size=self.group_size,
            table=self.table,
            zero_point=self.zeros if isinstance(self.zeros, int) else None,
            has_offsets=self.offsets is not None,
            super_groups=self.super_groups,
            **types,
        )

    def zero_points(self) -> Tensor:
        """Returns [groups, outputs] in uint8, even if one serves all."""
        return torch.as_tensor(self.zeros, dtype=torch.uint8).expand(self.scales.shape)

    def with_float_scales(self) -> Self:
        """The same weight with float32 scales and offsets, into which those of any super-blocks are multiplied."""
        supers = torch.arange(len(self.scales)) // (self.super_groups or 1)

        def product(own: Tensor, factors: Tensor | None) -> Tensor:
            return own.float() if factors is None else own.float() * factors[supers]

        offsets = None if self.offsets is None else product(self.offsets, self.super_offsets)
        scales = product(self.scales, self.super_scales)
        return replace(self, scales=scales, offsets=offsets, super_groups=0, super_scales=None, super_offsets=None)

    def dequantize(self) -> Tensor:
        """Returns [outputs, inputs], in float32."""
        by_row = self.with_float_scales()._indexed(_BY_GROUP, torch.arange(len(self.codes)) // self.group_size)
        codes = as_bytes(self.codes)
        values = codes.float() if self.table is None else torch.tensor(self.table, dtype=torch.float32)[codes.int()]
        rows = (values - by_row.zeros) * by_row.scales
        if by_row.offsets is not None:
            rows += by_row.offsets
        return (rows if self.order is None else rows[self._rows_by_input()]).T

    def cut_outputs(self, span: Span, step: int = 1) -> Self:
        part = slice(*span, step)
        bias = _cut_bias(self.bias, part)
        weight = self._indexed(_BY_GROUP + _BY_SUPER_BLOCK, (slice(None), part))
        codes = cut_columns(self.codes, span)
        return replace(weight, codes=codes if step == 1 else as_bytes(codes)[:, ::step], bias=bias)

    def cut_inputs(self, span: Span) -> Self:
        if span == (0, self.inputs):
            return self
        if self.order is None and (size := super_groups_within(span, self.group_size, self.super_groups)):
            first, stop = span[0] // self.group_size, math.ceil(span[1] / self.group_size)
            weight = self._indexed(_BY_SUPER_BLOCK, torch.arange(first, stop, size) // self.super_groups)
            weight = weight._indexed(_BY_GROUP, slice(first, stop))
            return replace(weight, codes=as_bytes(self.codes)[slice(*span)], super_groups=size)
        rows, weight = self._rows_by_input()[slice(*span)], self.with_float_scales() if self.super_groups else self
        return self.from_group_index(
            **{name: getattr(weight, name) for name in ("bits", "table", "bias", *_BY_GROUP)},
            codes=as_bytes(self.codes)[rows],
            group_index=rows // self.group_size,
            group_size=group_size_within(span, self.inputs, self.group_size, scattered=self.order is not None),
        )

    def pad_groups(self, size: int) -> Self:
        """The same weight, with every group padded to exactly `size` rows."""
        groups = len(self.scales)
        if size == self.group_size and len(self.codes) == groups * size:
            return self
        source = torch.arange(len(self.codes))
        target = source // self.group_size * size + source % self.group_size
        order = torch.full((groups * size,), NO_INPUT, dtype=torch.int32)
        order[target] = self._order_or_identity()
        codes = torch.zeros(groups * size, self.outputs, dtype=torch.uint8)
        codes[target] = as_bytes(self.codes)
        return replace(self, codes=codes, group_size=size, order=order)

    def can_join(self, other: "Weight") -> bool:
        return (
            isinstance(other, IntegerWeight)
            and structs.replace(other.spec, outputs=self.outputs) == self.spec
            and torch.equal(other._order_or_identity(), self._order_or_identity())
        )

    def _indexed(self, names: Sequence[str], index: Any) -> Self:
        """The weight with each of those fields indexed, if it is a tensor."""
        tensors: dict[str, Any] = {name: x[index] for name in names if isinstance(x := getattr(self, name), Tensor)}
        return replace(self, **tensors)

    def _rows_by_input(self) -> Tensor:
        return self._order_or_identity().argsort()[len(self.codes) - self.inputs :]  # Padding sorts first.

    def _order_or_identity(self) -> Tensor:
        return torch.arange(len(self.codes), dtype=torch.int32) if self.order is None else self.order


@dataclass(frozen=True, kw_only=True)
class Fp8Weight:
    """An FP8 weight: weight[n, k] = values[n, k] * scales[n, k // group_size]. The last group may be short.

    Files give a scale to a block of outputs. Here each output has its own copy, so cuts and joins may fall anywhere.
    """

    values: Tensor  # [outputs, inputs], float8_e4m3fn
    scales: Tensor  # [outputs, groups], float32
    group_size: int
    bias: Tensor | None = None  # [outputs], float32

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales[:, torch.arange(self.inputs) // self.group_size]

    def cut_outputs(self, span: Span, step: int = 1) -> Self:
        rows = slice(*span, step)
        return replace(self, values=self.values[rows], scales=self.scales[rows], bias=_cut_bias(self.bias, rows))

    def cut_inputs(self, span: Span) -> Self:
        size = math.gcd(self.group_size, span[0])
        groups = torch.arange(*span, size) // self.group_size
        return replace(self, values=self.values[:, slice(*span)], scales=self.scales[:, groups], group_size=size)

    def can_join(self, other: "Weight") -> bool:
        return isinstance(other, Fp8Weight) and other.group_size == self.group_size


Weight = FloatWeight | IntegerWeight | Fp8Weight


def _cut_bias(bias: Tensor | None, outputs: slice) -> Tensor | None:
    return None if bias is None else bias[outputs].contiguous()


def cut(weight: Weight, part: MatrixSlice) -> Weight:
    return weight.cut_outputs(part.outputs).cut_inputs(part.inputs)


def join(parts: Sequence[Weight]) -> Weight:
    """Fuses weights of one input, such as Q, K and V, along their outputs. The first must `can_join` each other one."""
    first = parts[0]
    if len(parts) == 1:
        return first
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat([torch.zeros(part.outputs).float() if part.bias is None else part.bias for part in parts])

    def joined(name: str, axis: int) -> Tensor:
        return torch.cat([getattr(part, name) for part in parts], axis)

    if isinstance(first, FloatWeight):
        return FloatWeight(joined("values", 0), bias)
    if isinstance(first, Fp8Weight):
        return replace(first, values=joined("values", 0), scales=joined("scales", 0), bias=bias)
    codes = join_columns([part.codes for part in parts if isinstance(part, IntegerWeight)])
    names = [name for name in _BY_GROUP + _BY_SUPER_BLOCK if isinstance(getattr(first, name), Tensor)]
    tensors: dict[str, Any] = {name: joined(name, 1) for name in names}
    return replace(first, codes=codes, bias=bias, **tensors)
