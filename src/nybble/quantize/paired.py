"""A back end on which a model's own code runs the float model and the quantized one side by side.

A batch holds each sequence twice. The first half of the rows meet the original weights, and the second half the
quantized ones. A product whose weight has not been quantized yet records its inputs, and ends the pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from nybble.backends.base import Backend, ReferenceBackend
from nybble.backends.operands import SWIGLU, Expert, ExpertActivation
from nybble.checkpoint.formats.base import QuantScheme
from nybble.core.batch import States
from nybble.core.errors import StartupError
from nybble.core.specs import StateSpec
from nybble.core.weights import FloatWeight, IntegerWeight, join
from nybble.layers.base import Matrix
from nybble.quantize.awq import search_clipping, search_scales
from nybble.quantize.folding import PreviousOp
from nybble.quantize.gptq import CholeskyFactor, InputStatistics, low_precision_matmuls, quantize_gptq
from nybble.quantize.source import Advance, QuantizedBlock, SourceModel, weight_count

_EXPERT_TOKENS_AT_ONCE = 4096
# Every expert also sees so many tokens that may never have chosen it. One that the text does not reach has only those.
_BORROWED_TOKENS = 256
_BORROWED_IMPORTANCE = 0.5  # As a share of the mean routing weight.


@dataclass(frozen=True)
class BlockWork:
    """What the weights of the block that is being quantized share."""

    source: SourceModel
    device: torch.device
    scheme: QuantScheme
    previous_ops: dict[str, PreviousOp]
    result: QuantizedBlock
    advance: Advance


class PairedWeight:
    """The matrices that read one input, joined: in floats, and once `quantize` has run, also quantized."""

    def __init__(self, matrices: list[Matrix], work: BlockWork) -> None:
        self.matrices, self.work = matrices, work
        self.quantized: FloatWeight | None = None  # Dequantized, and without AWQ's scales, for the passes that follow.

    @cached_property
    def original(self) -> FloatWeight:
        weight, device = join(list(map(self.work.source.read, self.matrices))), self.work.device
        assert isinstance(weight, FloatWeight)
        return FloatWeight(weight.values.to(device, copy=True), None if weight.bias is None else weight.bias.to(device))

    @cached_property
    def statistics(self) -> InputStatistics:
        return InputStatistics(self.original.inputs, self.work.device)

    def quantize(self) -> FloatWeight:
        """Applies AWQ's scaling and clipping and then GPTQ, and adds the matrices to the block's result."""
        work, original, size = self.work, self.original, self.work.scheme.group_size
        factor, weight = self._target()
        scales = torch.ones_like(factor.costs)
        if op := work.previous_ops.get(self.matrices[0].name):
            channels = op.channels.to(work.device)
            wanted = search_scales(weight, factor.costs, channels, size).cpu()
            scales = op.fold(wanted, work.result, work.source).to(work.device)[channels]
            work.result.folds |= {f"{matrix.name}.inputs": scales.cpu() for matrix in self.matrices}
            factor.divide_inputs(scales)
            weight *= scales[:, None]
        grid = search_clipping(weight, factor.costs, work.scheme)
        codes = quantize_gptq(weight, factor, grid)

        stored = IntegerWeight(
            bits=grid.bits,
            codes=codes.byte().cpu(),
            scales=grid.scales.cpu(),
            zeros=grid.zeros.byte().cpu(),
            group_size=size,
            bias=None if original.bias is None else original.bias.cpu(),
        )
        spans = pairwise(accumulate((matrix.outputs for matrix in self.matrices), initial=0))
        for matrix, span in zip(self.matrices, spans, strict=True):
            work.result.weights[matrix.name] = stored.cut_outputs(span)
        values = grid.dequantize(codes).div_(scales[:, None])
        self.quantized = FloatWeight(values.T.to(original.values.dtype).contiguous(), original.bias)
        work.advance(weight_count(self.matrices))
        return self.quantized

    def _target(self) -> tuple[CholeskyFactor, Tensor]:
        """Returns the Hessian's factor, and the weights that best give the float model's outputs from drifted inputs.

        Aiming at those is asymmetric calibration, as in GPTAQ (Li et al., 2025), though here it is one least-squares
        step before GPTQ.
        """
        statistics, hessian = self.statistics, self.statistics.damped_hessian()
        del self.statistics
        if not hessian.diagonal().isfinite().all():
            raise StartupError(
                f"The inputs of {self.matrices[0].name} are not finite on the calibration text, so the weights before "
                "it are damaged. Download the model again, or if its training diverged, use an earlier checkpoint."
            )
        factor, weight = CholeskyFactor(hessian), self.original.values.T.float()
        return factor, factor.solve(statistics.drift @ weight).add_(weight).contiguous()


class PairedExperts(list[Expert | None]):
    """A layer's float experts. They are quantized one at a time, since hundreds of Hessians would not fit at once."""

    def __init__(self, experts: Sequence[Expert]) -> None:
        self._weights = [
            (PairedWeight(each.gate.matrices + each.up.matrices, each.up.work) if each.gate else each.up, each.down)
            for each in experts
        ]
        super().__init__(_expert(gate_up.original, down.original) for gate_up, down in self._weights)
        self._recorded: list[tuple[Tensor, ...]] = []
        self.quantized: list[Expert | None] | None = None

    def record(self, x: Tensor, chosen: Tensor, weights: Tensor, activation: ExpertActivation) -> None:
        """Keeps both models' inputs, and the quantized model's routing."""
        self._activation = activation
        self._recorded.append(tuple(each.cpu() for each in (*x.chunk(2), chosen.chunk(2)[1], weights.chunk(2)[1])))

    def quantize(self) -> None:
        original, drifted, chosen, weights = map(torch.cat, zip(*self._recorded, strict=True))
        self._recorded.clear()
        borrowed = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(0))[:_BORROWED_TOKENS]
        least = torch.zeros(len(chosen)).index_fill_(0, borrowed, _BORROWED_IMPORTANCE)
        weights = weights / weights.mean().clamp(min=1e-30)

        def inputs_of(number: int, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
            importance = (weights * (chosen == number)).sum(1).maximum(least)[:, None]
            for tokens in importance[:, 0].nonzero()[:, 0].split(_EXPERT_TOKENS_AT_ONCE):
                yield tuple(each[tokens].to(device) for each in (original, drifted, importance))

        self.quantized = []
        for number, (gate_up, down) in enumerate(self._weights):
            for inputs in inputs_of(number, down.work.device):
                gate_up.statistics.add(*inputs)
            quantized, width = gate_up.quantize(), down.original.inputs
            for x, drifted_x, importance in inputs_of(number, down.work.device):
                wide = self._widened(x, gate_up.original, width), self._widened(drifted_x, quantized, width)
                down.statistics.add(*wide, importance)
            self.quantized.append(_expert(quantized, down.quantize()))

    def _widened(self, x: Tensor, gate_up: FloatWeight, width: int) -> Tensor:
        """The inputs of an expert's down projection."""
        with low_precision_matmuls():
            *gate, up = linear(x, gate_up.values.float(), gate_up.bias).split(width, 1)
        return self._activation(gate[0] if gate else None, up)


def _expert(gate_up: FloatWeight, down: FloatWeight) -> Expert:
    *gate, up = (gate_up.cut_outputs((at, at + down.inputs)) for at in range(0, gate_up.outputs, down.inputs))
    return Expert(gate[0] if gate else None, up, down)


class NotQuantizedYet(Exception):
    """Ends a forward pass at the first weights that have not been quantized."""

    def __init__(self, weights: PairedWeight | PairedExperts) -> None:
        self.weights = weights


class PairedBackend(ReferenceBackend):
    def __init__(self, threads: int, kernels: Backend) -> None:
        """`kernels` runs the recurrent operations, whose references take one token at a time."""
        super().__init__(threads, kernels.memory)
        self._kernels = kernels

    def allocate_states(self, spec: StateSpec, slots: int) -> States:
        return self._kernels.allocate_states(spec, slots)

    def causal_conv1d(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self._kernels.causal_conv1d(*arguments, **keywords)

    def gated_delta_rule(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self._kernels.gated_delta_rule(*arguments, **keywords)

    def ssm_scan(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self._kernels.ssm_scan(*arguments, **keywords)

    def embed(self, token_ids: Tensor, table: FloatWeight, before: int = 0, after: int = 0) -> Tensor:
        """Looks tokens up in a table that stays in its file."""
        return self.memory.upload(table.values[token_ids.cpu()]).float()

    def pack_experts(self, experts: Sequence[Expert | None]) -> Sequence[Expert | None]:
        held = [each for each in experts if each]
        return PairedExperts(held) if isinstance(held[0].down, PairedWeight) else held

    def linear(self, x: Tensor, weight: FloatWeight | PairedWeight) -> Tensor:
        if isinstance(weight, FloatWeight):
            return linear(x, weight.values.float(), weight.bias)
        original, drifted = x.chunk(2)
        if weight.quantized is None:
            weight.statistics.add(original, drifted)
            raise NotQuantizedYet(weight)
        return torch.cat([self.linear(original, weight.original), self.linear(drifted, weight.quantized)])

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        experts: Sequence[Expert | None],
        activation: ExpertActivation = SWIGLU,
    ) -> Tensor:
        run = partial(super().experts, activation=activation)
        if not isinstance(experts, PairedExperts):
            return run(x, chosen, weights, experts)
        if experts.quantized is None:
            experts.record(x, chosen, weights, activation)
            raise NotQuantizedYet(experts)
        return torch.cat(list(map(run, x.chunk(2), chosen.chunk(2), weights.chunk(2), (experts, experts.quantized))))
