"""Rotary position embedding, and the ways of stretching it past the context that a model was trained on."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor

from nybble.backends.protocol import Backend, Communicator
from nybble.layers.base import Layer

Positive = Annotated[float, Meta(gt=0)]
WholeHead = Annotated[float, Meta(ge=1, le=1)]  # Turning only part of a head is refused, not ignored.


class Rope(Struct, frozen=True, kw_only=True, tag_field="rope_type"):
    """The fields are spelled as in a checkpoint's config."""

    rope_theta: Annotated[float, Meta(gt=1)]
    partial_rotary_factor: WholeHead = 1

    def frequencies(self, head_size: int) -> Tensor:
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        return self._stretch(torch.reciprocal(torch.pow(self.rope_theta, exponents)))

    def magnitude(self) -> float:
        """What queries and keys are multiplied by as they turn."""
        return 1.0

    def reach(self) -> int:
        """The context that stretching gives, where configs leave it out of `max_position_embeddings`."""
        return 0

    def _stretch(self, frequencies: Tensor) -> Tensor:
        return frequencies


class PlainRope(Rope, frozen=True, tag="default"):
    pass


class LinearRope(Rope, frozen=True, tag="linear"):
    factor: Positive

    def _stretch(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class Llama3Rope(Rope, frozen=True, tag="llama3"):
    """Slows the pairs that turned only a few times over the original context, and leaves the fast ones alone."""

    factor: Positive
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: Positive

    def _stretch(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


class YarnRope(Rope, frozen=True, tag="yarn"):
    """Like Llama 3's, but blended by the pair's index, and with sharper attention to make up for the longer context."""

    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0

    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)

    def sharpening(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    def reach(self) -> int:
        return int(self.original_max_position_embeddings * self.factor)

    def _stretch(self, frequencies: Tensor) -> Tensor:
        pairs = len(frequencies)

        def pair_that_makes(turns: float) -> float:
            return pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)

        first, last = pair_that_makes(self.beta_fast), pair_that_makes(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = ((torch.arange(pairs, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.factor, slowed)


AnyRope = PlainRope | LinearRope | Llama3Rope | YarnRope


class Rotary(Layer):
    """Computes a step's angles once for all layers, so no table grows with the context."""

    def __init__(self, frequencies: Tensor, axes: Sequence[int], magnitude: float = 1.0) -> None:
        """Each pair of a head's dimensions has a frequency, and the axis of the position that it turns with."""
        super().__init__()
        self.frequencies, self.axes, self.magnitude = frequencies, torch.tensor(axes, dtype=torch.int32), magnitude

    def attach(self, backend: Backend, communicator: Communicator) -> None:
        super().attach(backend, communicator)
        self.frequencies, self.axes = map(backend.memory.upload, (self.frequencies, self.axes))

    def forward(self, positions: Tensor) -> Tensor:
        return self.backend.rotation(positions, self.axes, self.frequencies, self.magnitude)
