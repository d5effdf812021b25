"""Mixture of experts on an NPU: tokens are sorted by expert, go through a grouped GEMM, and are summed back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.backends.ascend import limits
from nybble.backends.ascend.linear import FloatMatrix, IntegerMatrix, NpuMatrix
from nybble.backends.operands import Expert

Activate = Callable[[Tensor, bool], Tensor]  # Takes outputs to overwrite, and whether their first half is a gate.


class NpuExperts:
    """The experts of one layer that this rank holds."""

    def __init__(self, npu: Any, experts: Sequence[Expert | None], device: torch.device) -> None:
        held = [each for each in experts if each]
        self._npu, self._count = npu, len(held)
        self._matmuls = _Grouped(npu, held) if _can_group(held) else _OneByOne(npu, held)
        is_held = torch.tensor([each is not None for each in experts])
        self._local_ids = None if is_held.all() else (is_held.cumsum(0) * is_held - 1).int().to(device)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, activate: Activate) -> Tensor:
        # The operators must have an expert for every row. So our first stands in for another rank's.
        local_ids = None if self._local_ids is None else self._local_ids.index_select(0, chosen.flatten())
        if local_ids is not None:
            chosen = local_ids.clamp(min=0).view(chosen.shape)
        rows, row_indices, counts, _ = self._npu.npu_moe_init_routing_v2(
            x.contiguous(),
            chosen.contiguous(),
            active_num=chosen.numel(),
            expert_num=self._count,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            quant_mode=-1,
            active_expert_range=[0, self._count],
            row_idx_type=0,
        )
        results = self._matmuls.forward(rows, counts, activate)
        if local_ids is not None:  # A weight of 0 would not do, since what it computed may have overflowed.
            results.masked_fill_(local_ids.scatter(0, row_indices.long(), local_ids)[:, None] < 0, 0)
        mixed: Tensor = self._npu.npu_moe_token_unpermute(results, row_indices, probs=weights.to(x.dtype))
        return mixed


def _gate_up(expert: Expert) -> list[NpuMatrix]:
    return [expert.up] if expert.gate is None else [expert.gate, expert.up]


def _bias(matrix: NpuMatrix) -> Tensor | None:
    """In the type that the operator takes, which is float32 beside bfloat16."""
    if isinstance(matrix, IntegerMatrix):
        return matrix.pieces[0].bias
    dtype = torch.float16 if matrix.values.dtype == torch.float16 else torch.float32
    return None if matrix.bias is None else matrix.bias.to(dtype)


def _kind(matrix: NpuMatrix) -> object:
    """Equal for matrices that can be stacked."""
    return matrix.spec, _bias(matrix) is None


def _projections(experts: list[Expert]) -> list[list[NpuMatrix]]:
    """Every expert's gate, if there is one, then every up projection, and every down projection."""
    return [list(each) for each in zip(*([*_gate_up(expert), expert.down] for expert in experts), strict=True)]


def _can_group(experts: list[Expert]) -> bool:
    return all(
        _kind(x) == _kind(alike[0]) and not limits.grouping_objection(x.spec, len(experts))
        for alike in _projections(experts)
        for x in alike
    )


class _Grouped:
    def __init__(self, npu: Any, experts: list[Expert]) -> None:
        self._npu, self._width, self._outputs = npu, experts[0].up.spec.outputs, experts[0].down.spec.outputs
        *gate_up, down = _projections(experts)
        self._is_gated = len(gate_up) == 2
        is_fused = _kind(gate_up[0][0]) == _kind(gate_up[-1][0])
        self._gate_up = [_Stack(gate_up)] if is_fused else [_Stack([each]) for each in gate_up]
        self._down = _Stack([down])

    def forward(self, rows: Tensor, counts: Tensor, activate: Activate) -> Tensor:
        parts = [each.multiply(self._npu, rows, counts) for each in self._gate_up]
        both = parts[0] if len(parts) == 1 else torch.cat([part[:, : self._width] for part in parts], 1)
        wide = activate(both, self._is_gated)
        return self._down.multiply(self._npu, wide[:, : self._width], counts)[:, : self._outputs].contiguous()


class _Stack:
    """Some projections of one form, side by side, for every expert: the arguments of one grouped GEMM."""

    def __init__(self, projections: Sequence[Sequence[Any]]) -> None:
        first, experts = projections[0][0], list(zip(*projections, strict=True))

        def stacked(name: str) -> Tensor:
            return torch.stack([torch.cat([getattr(x.pieces[0], name) for x in each], 1) for each in experts])

        self._order = first.order if isinstance(first, IntegerMatrix) else None  # Of padding, so the same for all.
        if isinstance(first, FloatMatrix):
            self._weights = {"weight": torch.stack([torch.cat([x.values for x in each]) for each in experts]).mT}
        elif first.is_w8a8:
            self._weights = {"weight": stacked("codes"), "scale": stacked("scales").squeeze(1)}
        else:
            self._weights = {
                "weight": stacked("codes"),
                "antiquant_scale": stacked("scales").squeeze(1),
                "antiquant_offset": stacked("offsets").squeeze(1),
            }
        biases = [bias for each in experts for bias in map(_bias, each) if bias is not None]
        self._bias = torch.cat(biases).view(len(experts), -1) if biases else None

    def multiply(self, npu: Any, x: Tensor, counts: Tensor) -> Tensor:
        """The result may have more outputs than the weights, from padding."""
        x = x.contiguous() if self._order is None else self._order.spread(x)
        arguments: dict[str, Any] = {name: [each] for name, each in self._weights.items()}
        if "scale" in self._weights:
            if x.dtype == torch.bfloat16:  # For this type of result, the operator takes no float32 scales.
                arguments["scale"] = [self._weights["scale"].bfloat16()]
            arguments["output_dtype"] = x.dtype
            x, token_scales = npu.npu_dynamic_quant(x)
            arguments["per_token_scale"] = [token_scales]
        elif self._bias is not None:
            arguments["bias"] = [self._bias]
        results: list[Tensor] = npu.npu_grouped_matmul(
            [x], **arguments, group_list=counts, split_item=2, group_type=0, group_list_type=1
        )
        if self._bias is not None and "bias" not in arguments:  # For W8A8, the operator's bias would be int32.
            results[0] += self._bias.repeat_interleave(counts, 0, output_size=len(x))
        return results[0]


class _OneByOne:
    """Runs the experts one at a time, where the grouped GEMM cannot. It waits for the NPU, to learn the counts."""

    def __init__(self, npu: Any, experts: list[Expert]) -> None:
        self._npu, self._experts = npu, experts

    def forward(self, rows: Tensor, counts: Tensor, activate: Activate) -> Tensor:
        runs = rows.split(counts.tolist()) if len(self._experts) > 1 else [rows]
        return torch.cat([self._run(each, x, activate) for each, x in zip(self._experts, runs, strict=True) if len(x)])

    def _run(self, expert: Expert, x: Tensor, activate: Activate) -> Tensor:
        both = torch.cat([matrix.multiply(self._npu, x).to(x.dtype) for matrix in _gate_up(expert)], 1)
        y: Tensor = expert.down.multiply(self._npu, activate(both, expert.gate is not None))
        return y.to(x.dtype)
