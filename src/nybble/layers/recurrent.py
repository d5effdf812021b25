"""What the recurrent layers share: a state for each sequence, and a short causal convolution before it."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from nybble.backends.operands import Activation
from nybble.core.batch import Batch
from nybble.core.devices import Span
from nybble.layers.base import Layer, Units, WeightLoader

# The runs that an axis is made of, end to end: how each is split, and the values in each of its units.
Runs = list[tuple[Units, int]]


def width_of(runs: Runs, span_of: Callable[[Units], Span] = lambda units: (0, units.number)) -> int:
    """The length of an axis, or of a shard's part of it."""
    return sum(len(range(*span_of(units))) * size for units, size in runs)


def shard_of(values: Tensor, runs: Runs, loader: WeightLoader) -> Tensor:
    """This rank's part of a tensor's first axis."""
    parts = values.split([units.number * size for units, size in runs])
    spans = [(loader.span_of(units), size) for units, size in runs]
    return torch.cat(
        [part[start * size : stop * size] for part, ((start, stop), size) in zip(parts, spans, strict=True)]
    )


class CausalConv1d(Layer):
    """A depthwise convolution over each token and the `length - 1` before it, which are its state."""

    def __init__(self, channels: Runs, length: int, *, bias: bool, activation: Activation) -> None:
        super().__init__()
        self.channels, self.length, self.has_bias, self.activation = channels, length, bias, activation

    def state_shape(self, span_of: Callable[[Units], Span]) -> tuple[int, int]:
        return self.length - 1, width_of(self.channels, span_of)

    def vectors(self, path: str) -> Mapping[str, int | tuple[int, ...]]:
        width = width_of(self.channels)
        return {f"{path}.weight": (width, 1, self.length), **({f"{path}.bias": width} if self.has_bias else {})}

    def load(self, path: str, loader: WeightLoader) -> None:
        weight, *bias = (shard_of(loader.vector(*each), self.channels, loader) for each in self.vectors(path).items())
        self.weight, self.bias = weight[:, 0].T.contiguous(), next(iter(bias), None)

    def forward(self, x: Tensor, batch: Batch, states: Tensor) -> Tensor:
        return self.backend.causal_conv1d(x, self.weight, self.bias, self.activation, states, batch)
