"""AWQ, activation-aware weight quantization (Lin et al., 2023): channel scaling and weight clipping.

An input whose weights are scaled up gets finer steps, at its group's expense. The model computes the same as long as
the operation before is divided by those scales. Weights are [inputs, outputs] here, and `costs` is that of a squared
error at each input, which comes from GPTQ's Hessian. The paper weighs inputs by their mean magnitude instead.
"""

from itertools import product

import torch
from torch import Tensor

from nybble.checkpoint.formats.base import QuantScheme
from nybble.core.rtn import QuantGrid, min_max

# The grid search: a scale is an input's cost to one power, over the size of its weights to another.
_POWERS_OF_COST = 0, 0.1, 0.2, 0.3, 0.4, 0.5
_POWERS_OF_SIZE = 0, 0.25, 0.5
_LARGEST_SCALE = 32.0  # So that what scales are folded into stays well within float16.
_OUTPUTS_TRIED = 512
# The shares of a group's lowest and highest value that are tried as the ends of its range.
_CLIPPINGS = [(share, share) for share in (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7)]
_CLIPPINGS += (1, 0.9), (0.9, 1), (0.95, 0.8), (0.8, 0.95)


def search_scales(weight: Tensor, costs: Tensor, channels: Tensor, group_size: int) -> Tensor:
    """AWQ's scale search: one scale for each output of the operation before. `channels` maps inputs to those."""
    sample = weight[:, :: max(1, weight.shape[1] // _OUTPUTS_TRIED)].contiguous()
    squares = weight.square()
    sizes = (squares / squares.mean(0).clamp(min=1e-30)).mean(1).clamp(min=1e-6)
    log_cost, log_size = (_by_channel(each, channels).log() for each in (costs, sizes))

    def candidate(of_cost: float, of_size: float) -> Tensor:
        logs = of_cost * log_cost - of_size * log_size
        return (logs - logs.mean()).exp().clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)

    def expected_error(scales: Tensor) -> float:
        """Rounding adds noise in proportion to a group's range, which the inputs then meet scaled down."""
        groups = (sample * scales[channels, None]).unflatten(0, (-1, group_size))
        noise = (groups.amax(1) - groups.amin(1)).square().sum(1)
        return float(noise @ (costs / scales[channels].square()).view(-1, group_size).sum(1))

    return min((candidate(*powers) for powers in product(_POWERS_OF_COST, _POWERS_OF_SIZE)), key=expected_error)


def search_clipping(weight: Tensor, costs: Tensor, scheme: QuantScheme) -> QuantGrid:
    """Weight clipping: narrows each group's range as far as finer steps for all outweigh the loss of outliers."""
    (low, high), costs = min_max(weight, scheme.group_size), costs.view(-1, 1, scheme.group_size)
    grids = [QuantGrid.between(below * low, above * high, scheme.bits, scheme.symmetric) for below, above in _CLIPPINGS]
    errors = (grid.dequantize(grid.quantize(weight)).sub_(weight).square_() for grid in grids)
    best = torch.cat([costs @ each.view(len(costs), scheme.group_size, -1) for each in errors], 1).argmin(1, True)
    scales = torch.stack([grid.scales for grid in grids], 1).gather(1, best)[:, 0]
    zeros = torch.stack([grid.zeros for grid in grids], 1).gather(1, best)[:, 0]
    return QuantGrid(scales, zeros, scheme.bits)


def _by_channel(values: Tensor, channels: Tensor) -> Tensor:
    """Averages the inputs that share a channel, as do those of query heads that read one KV head."""
    return values[channels.argsort(stable=True)].view(int(channels.max()) + 1, -1).mean(1)
