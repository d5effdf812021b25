"""Matrices of one input, as they were and as they are once rounded."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from nybble.core.errors import StartupError
from nybble.core.weights import FloatWeight, join
from nybble.layers.base import Matrix
from nybble.quantize.calibrated.folds import Fold, divide
from nybble.quantize.calibrated.gptq import Factors, round_in_turn
from nybble.quantize.calibrated.scales import find_scales
from nybble.quantize.calibrated.statistics import Statistics
from nybble.quantize.grid import Scheme, clipped_range
from nybble.quantize.rounded import Advance, RoundedBlock
from nybble.quantize.source import Source, weight_count


@dataclass(frozen=True)
class BlockWork:
    """What the weights of one block share."""

    source: Source
    device: torch.device
    scheme: Scheme
    folds: dict[str, Fold]
    result: RoundedBlock
    advance: Advance


class PairedWeight:
    def __init__(self, matrices: list[Matrix], work: BlockWork) -> None:
        self.matrices, self.work = matrices, work
        self.rounded: FloatWeight | None = None  # For the model as it is, whose inputs no scales were folded into.

    @cached_property
    def original(self) -> FloatWeight:
        weight, device = join(list(map(self.work.source.read, self.matrices))), self.work.device
        assert isinstance(weight, FloatWeight)
        return FloatWeight(weight.values.to(device, copy=True), None if weight.bias is None else weight.bias.to(device))

    @cached_property
    def statistics(self) -> Statistics:
        return Statistics(self.original.inputs, self.work.device)

    def round(self) -> FloatWeight:
        """Adds the matrices to the block's result."""
        work, original, size = self.work, self.original, self.work.scheme.group_size
        factors, weight = self._aim()
        scales = torch.ones_like(factors.costs)
        if fold := work.folds.get(self.matrices[0].name):
            channels = fold.channels.to(work.device)
            wanted = find_scales(weight, factors.costs, channels, size).cpu()
            scales = divide(fold, wanted, work.result, work.source).to(work.device)[channels]
            work.result.folds |= {f"{matrix.name}.inputs": scales.cpu() for matrix in self.matrices}
            factors.divide_inputs(scales)
            weight *= scales[:, None]
        grid = clipped_range(weight, factors.costs, work.scheme)
        codes = round_in_turn(weight, factors, grid, size)

        stored = grid.stored(codes, original.bias)
        spans = pairwise(accumulate((matrix.outputs for matrix in self.matrices), initial=0))
        for matrix, span in zip(self.matrices, spans, strict=True):
            work.result.weights[matrix.name] = stored.cut_outputs(span)
        values = grid.values(codes).div_(scales[:, None])
        self.rounded = FloatWeight(values.T.to(original.values.dtype).contiguous(), original.bias)
        work.advance(weight_count(self.matrices))
        return self.rounded

    def _aim(self) -> tuple[Factors, Tensor]:
        """The weights to come near: those that best give the float model's outputs from the drifted inputs."""
        statistics, hessian = self.statistics, self.statistics.damped_hessian()
        del self.statistics
        if not hessian.diagonal().isfinite().all():
            raise StartupError(
                f"The inputs of {self.matrices[0].name} are not finite on the calibration text, so the weights before "
                "it are damaged. Download the model again, or if its training diverged, use an earlier checkpoint."
            )
        factors, weight = Factors(hessian), self.original.values.T.float()
        return factors, factors.solve(statistics.drift @ weight).add_(weight).contiguous()
