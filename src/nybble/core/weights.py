"""The forms that every checkpoint format is read into. Cutting, joining and dequantizing are written once, here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nybble.core.plan import Span

SMALLEST_GROUP = 32
NO_INPUT = -1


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

    def cut_outputs(self, span: Span) -> Self:
        rows = slice(*span)
        return replace(self, values=self.values[rows], bias=None if self.bias is None else self.bias[rows])

    def cut_inputs(self, span: Span) -> Self:
        return replace(self, values=self.values[:, slice(*span)])

    def can_join(self, other: "Weight") -> bool:
        return isinstance(other, FloatWeight) and other.values.dtype == self.values.dtype


@dataclass(frozen=True, kw_only=True)
class IntegerWeight:
    """weight[n, order[k]] = (codes[k, n] - zeros[g, n]) * scales[g, n], where g = k // group_size.

    Without an order, row k is input k, and the last group may be short. With one, groups are whole, and rows whose
    order is NO_INPUT are padding.
    """

    bits: int  # 4 or 8
    codes: Tensor  # [rows, outputs], uint8, one code a byte
    scales: Tensor  # [groups, outputs], float32
    zeros: Tensor  # [groups, outputs], uint8
    group_size: int
    order: Tensor | None = None  # [rows], int32; names each input once
    bias: Tensor | None = None  # [outputs], float32

    @classmethod
    def from_group_index(
        cls, *, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor, group_index: Tensor, bias: Tensor | None
    ) -> Self:
        """For act-order files, where `group_index[k]` is the group of input k: makes each group's rows neighbours."""
        group_index = group_index.long()
        counts = torch.bincount(group_index, minlength=len(scales))
        size = int(counts.max())
        inputs = torch.arange(len(codes))
        if len(scales) == math.ceil(len(codes) / size) and torch.equal(group_index, inputs // size):
            return cls(bits=bits, codes=codes, scales=scales, zeros=zeros, group_size=size, bias=bias)
        groups, by_group = torch.sort(group_index, stable=True)
        place_in_group = inputs - (counts.cumsum(0) - counts)[groups]
        order = torch.full((len(scales) * size,), NO_INPUT, dtype=torch.int32)
        order[groups * size + place_in_group] = by_group.int()
        codes = codes[order.clamp(min=0)]
        return cls(bits=bits, codes=codes, scales=scales, zeros=zeros, group_size=size, order=order, bias=bias)

    @property
    def inputs(self) -> int:
        return len(self.codes) if self.order is None else int((self.order != NO_INPUT).sum())

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    def dequantize(self) -> Tensor:
        """Returns [outputs, inputs], in float32."""
        groups = torch.arange(len(self.codes)) // self.group_size
        rows = (self.codes.float() - self.zeros[groups]) * self.scales[groups]
        if self.order is not None:
            rows = rows[self.order.argsort()[len(rows) - self.inputs :]]  # Padding sorts first.
        return rows.T

    def cut_outputs(self, span: Span) -> Self:
        part = slice(*span)
        bias = None if self.bias is None else self.bias[part]
        return replace(
            self, codes=self.codes[:, part], scales=self.scales[:, part], zeros=self.zeros[:, part], bias=bias
        )

    def cut_inputs(self, span: Span) -> Self:
        start, stop = span
        if span == (0, self.inputs):
            return self
        # A group of 128 is two groups of 64 with the same scale, so a cut inside a group is still exact.
        size = math.gcd(self.group_size, start)
        if self.order is None and size >= min(SMALLEST_GROUP, self.group_size):
            groups = torch.arange(start, stop, size) // self.group_size
            codes = self.codes[start:stop]
            return replace(self, codes=codes, scales=self.scales[groups], zeros=self.zeros[groups], group_size=size)
        whole = self.pad_groups(self.group_size)
        order = whole._order_or_identity()
        order = torch.where((order >= start) & (order < stop), order - start, NO_INPUT)
        groups = (order.view(-1, self.group_size) != NO_INPUT).any(1)
        rows = groups.repeat_interleave(self.group_size)
        return replace(
            self, codes=whole.codes[rows], scales=self.scales[groups], zeros=self.zeros[groups], order=order[rows]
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
        codes = self.codes.new_zeros(groups * size, self.outputs)
        codes[target] = self.codes
        return replace(self, codes=codes, group_size=size, order=order)

    def can_join(self, other: "Weight") -> bool:
        return (
            isinstance(other, IntegerWeight)
            and (other.bits, other.group_size) == (self.bits, self.group_size)
            and torch.equal(other._order_or_identity(), self._order_or_identity())
        )

    def _order_or_identity(self) -> Tensor:
        return torch.arange(len(self.codes), dtype=torch.int32) if self.order is None else self.order


@dataclass(frozen=True, kw_only=True)
class Fp8Weight:
    """weight[n, k] = values[n, k] * scales[n, k // group_size]. The last group may be short.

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

    def cut_outputs(self, span: Span) -> Self:
        rows = slice(*span)
        bias = None if self.bias is None else self.bias[rows]
        return replace(self, values=self.values[rows], scales=self.scales[rows], bias=bias)

    def cut_inputs(self, span: Span) -> Self:
        size = math.gcd(self.group_size, span[0])
        groups = torch.arange(*span, size) // self.group_size
        return replace(self, values=self.values[:, slice(*span)], scales=self.scales[:, groups], group_size=size)

    def can_join(self, other: "Weight") -> bool:
        return isinstance(other, Fp8Weight) and other.group_size == self.group_size


Weight = FloatWeight | IntegerWeight | Fp8Weight


def join(parts: Sequence[Weight]) -> Weight:
    """One weight with the outputs of all `parts`, each of which the first `can_join`."""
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
    return replace(first, codes=joined("codes", 1), scales=joined("scales", 1), zeros=joined("zeros", 1), bias=bias)
