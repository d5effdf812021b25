"""RMSNorm and LayerNorm."""

import torch
from torch import Tensor

from nybble.layers.base import Layer, WeightLoader


class RmsNorm(Layer):
    def __init__(
        self, size: int, epsilon: float, offset: float = 0.0, *, factor: float = 1.0, weighted: bool = True
    ) -> None:
        """The weight is the stored one plus `offset`, or else ones. A constant `factor` is folded into it."""
        super().__init__()
        self.size, self.epsilon, self.offset, self.factor, self.is_weighted = size, epsilon, offset, factor, weighted
        self.bias: Tensor | None = None

    def vectors(self, path: str) -> dict[str, int]:
        return {f"{path}.weight": self.size} if self.is_weighted else {}

    def optional_vectors(self, path: str) -> dict[str, int]:
        """Smoothing that also centres each channel, as Outlier Suppression+ does, leaves a bias."""
        return {f"{path}.bias": self.size}

    def load(self, path: str, loader: WeightLoader) -> None:
        if self.is_weighted:
            self.weight = (loader.vector(f"{path}.weight", self.size) + self.offset) * self.factor
        else:
            self.weight = self.backend.memory.upload(torch.full((self.size,), self.factor, dtype=torch.float32))
        self.bias = loader.optional_vector(f"{path}.bias", self.size)

    def forward(self, x: Tensor) -> Tensor:
        return self._shifted(self.backend.rms_norm(x, self.weight, self.epsilon))

    def after_adding(self, update: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds an update to the residual stream, or starts the stream with it. Returns its norm, and the stream."""
        if residual is None:
            return self(update), update
        y, total = self.backend.add_rms_norm(update, residual, self.weight, self.epsilon)
        return self._shifted(y), total

    def _shifted(self, y: Tensor) -> Tensor:
        if self.bias is None:
            return y
        runs = y.view(-1, self.size)
        return self.backend.add(runs, self.bias.to(y.dtype).expand_as(runs)).view(y.shape)


class LayerNorm(Layer):
    def __init__(self, size: int, epsilon: float, *, bias: bool = True) -> None:
        super().__init__()
        self.size, self.epsilon, self.has_bias = size, epsilon, bias

    def vectors(self, path: str) -> dict[str, int]:
        return {f"{path}.weight": self.size} | ({f"{path}.bias": self.size} if self.has_bias else {})

    def load(self, path: str, loader: WeightLoader) -> None:
        self.weight, *bias = (loader.vector(name, size) for name, size in self.vectors(path).items())
        self.bias = bias[0] if bias else self.weight.new_zeros(self.size)

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.layer_norm(x, self.weight, self.bias, self.epsilon)
