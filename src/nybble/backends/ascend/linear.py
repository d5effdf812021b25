"""Linear layers and embeddings on an NPU: floats, or integers, whose weights are (signed codes + offsets) * scales."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nybble.backends.ascend import limits
from nybble.core.specs import WeightSpec

MOST_OUTPUTS = limits.LONGEST_SIDE // 128 * 128  # A wider weight, such as a head, is cut into pieces.


@dataclass(frozen=True, kw_only=True)
class FloatMatrix:
    spec: WeightSpec
    values: Tensor  # [outputs, inputs]
    bias: Tensor | None
    result_type: torch.dtype

    def multiply(self, npu: Any, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.result_type), self.values.to(self.result_type), self.bias)

    def look_up(self, outputs: Tensor) -> Tensor:
        return self.values[outputs]


class OutputSlice(NamedTuple):
    """As many of a quantized weight's outputs as one call takes."""

    codes: Tensor  # [rows, outputs] of int8, or [rows, outputs / 8] of int32
    scales: Tensor  # [groups, outputs], in the activations' type, or for W8A8 in float32
    offsets: Tensor | None  # [groups, outputs], in the activations' type. W8A8 has none.
    bias: Tensor | None


class RowOrder(NamedTuple):
    """Where the inputs lie among the rows of codes, for act-order and for padded groups."""

    inputs: Tensor  # Of each row. Padding names the one after the last.
    rows: Tensor  # Of each input.

    def spread(self, x: Tensor) -> Tensor:
        """Gives each row its input, and padding zeros, since a group with a float offset may have no code for zero."""
        return (functional.pad(x, (0, 1)) if len(self.inputs) > len(self.rows) else x).index_select(1, self.inputs)


@dataclass(frozen=True, kw_only=True)
class IntegerMatrix:
    spec: WeightSpec
    pieces: list[OutputSlice]
    group_size: int  # As in `IntegerShape`.
    order: RowOrder | None

    @property
    def is_w8a8(self) -> bool:
        return self.pieces[0].offsets is None

    def multiply(self, npu: Any, x: Tensor) -> Tensor:
        x = x.contiguous() if self.order is None else self.order.spread(x)
        if self.is_w8a8:
            rounded, token_scales = npu.npu_dynamic_quant(x)
            parts = [
                npu.npu_quant_matmul(
                    rounded, codes, scales[0], pertoken_scale=token_scales, bias=bias, output_dtype=x.dtype
                )
                for codes, scales, _, bias in self.pieces
            ]
        else:
            parts = [
                npu.npu_weight_quant_batchmatmul(
                    x, codes, scales, offsets, bias=bias, antiquant_group_size=self.group_size
                )
                for codes, scales, offsets, bias in self.pieces
            ]
        y: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return y if y.shape[1] == self.spec.outputs else y[:, : self.spec.outputs].contiguous()

    def look_up(self, outputs: Tensor) -> Tensor:
        """Dequantizes the weights of some outputs, as an embedding needs. Returns [outputs, inputs] in float32."""
        found = self._columns(self.pieces[0], outputs)
        for number, piece in enumerate(self.pieces[1:], 1):
            own = outputs - number * MOST_OUTPUTS
            found = found.where(own < 0, self._columns(piece, own))
        return (found if self.order is None else found.index_select(0, self.order.rows)).T.contiguous()

    def _columns(self, piece: OutputSlice, outputs: Tensor) -> Tensor:
        outputs = outputs.clamp(0, piece.scales.shape[1] - 1)
        if piece.codes.dtype == torch.int8:
            values = piece.codes.index_select(1, outputs).float()
        else:
            pairs = piece.codes.view(torch.int8).index_select(1, outputs // 2).float()
            values = pairs.where(outputs % 2 == 0, pairs / 16).floor_().add_(8).remainder_(16).sub_(8)  # Signed.
        groups = torch.arange(len(values), dtype=torch.int32, device=values.device) // (self.group_size or len(values))
        if piece.offsets is not None:
            values += piece.offsets.index_select(1, outputs).index_select(0, groups)
        return values.mul_(piece.scales.index_select(1, outputs).index_select(0, groups))


NpuMatrix = FloatMatrix | IntegerMatrix
