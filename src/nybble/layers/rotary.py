"""Rotary position embedding (RoPE), and the ways of scaling it past the context that a model was trained on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from nybble.backends.base import Backend
from nybble.backends.communicator import Communicator
from nybble.core.config_sections import KeyPath, Section
from nybble.core.errors import StartupError
from nybble.layers.base import Layer

Positive = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(gt=0, le=1)]


class Rope(Section, frozen=True, kw_only=True, tag_field="rope_type"):
    """A checkpoint's RoPE settings, spelled as in its config."""

    rope_theta: Annotated[float, Meta(gt=1)]
    partial_rotary_factor: Fraction = 1

    harmless_keys: ClassVar[frozenset[str]] = frozenset(
        {
            *("rope_type", "type"),  # They chose the class.
            *("max_position_embeddings", "original_max_position_embeddings"),  # To a type that has no use for them.
            *("mrope_section", "mrope_interleaved"),  # The families that have several axes read these.
            "finetuned",  # Only dynamic YaRN looks at it.
        }
    )

    def neutral_values(self) -> Mapping[str, Any]:
        return {"factor": 1, "extrapolation_factor": 1, "apply_yarn_scaling": True, "llama_4_scaling_beta": 0}

    @property
    def share_of_head(self) -> float:
        """RoPE pairs up this share of a head's values, its first."""
        return self.partial_rotary_factor

    def frequencies(self, size: int, context: int = 0) -> Tensor:
        """The frequency of each pair of a head's `size` rotary values, for sequences of up to `context` tokens."""
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return self._scale(torch.reciprocal(torch.pow(self.rope_theta, exponents)))

    def magnitude(self) -> float:
        """The factor on the cosines and sines."""
        return 1.0

    def scaled_context(self) -> int:
        """The context that scaling gives, where configs leave it out of `max_position_embeddings`."""
        return 0

    def usual_context(self, longest: int) -> int:
        return longest

    def notes(self, context: int) -> list[str]:
        return []

    def check_context(self, length: int) -> None:
        """Refuses a length that the user asked for, if these frequencies would be the wrong ones for it."""

    def _scale(self, frequencies: Tensor) -> Tensor:
        return frequencies


class PlainRope(Rope, frozen=True, tag="default"):
    pass


class NoRope(Rope, frozen=True, tag="nope"):
    """No position embedding (NoPE). Frequencies of zero turn nothing, so attention needs no other kernel."""

    def unapplied(self, given: Mapping[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
        return iter(())

    def _scale(self, frequencies: Tensor) -> Tensor:
        return torch.zeros_like(frequencies)


class LinearRope(Rope, frozen=True, tag="linear"):
    factor: Positive

    def _scale(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class ProportionalRope(Rope, frozen=True, tag="proportional"):
    """p-RoPE (Barbero et al., 2024): the whole head has the usual pairs, of which only the fastest few turn."""

    factor: Positive = 1

    @property
    def share_of_head(self) -> float:
        return 1

    def _scale(self, frequencies: Tensor) -> Tensor:
        turns = torch.arange(len(frequencies)) < int(self.partial_rotary_factor * len(frequencies))
        return frequencies / self.factor * turns


class DynamicRope(Rope, frozen=True, tag="dynamic"):
    """Dynamic NTK scaling, which is plain RoPE up to `max_position_embeddings`.

    Past that, the base grows with each new token, so keys that are cached and shared would have no one right rotation.
    """

    factor: Positive
    max_position_embeddings: int

    def check_context(self, length: int) -> None:
        if length > (longest := self.max_position_embeddings):
            raise StartupError(
                f"Past {longest:,} tokens, dynamic RoPE scaling changes with every token, which Nybble does "
                f"not do. Lower --max-model-len to {longest}, or choose a fixed scaling, as in "
                f"""--hf-overrides '{{"rope_scaling": {{"rope_type": "yarn", "factor": {self.factor}}}}}'."""
            )


class Llama3Rope(Rope, frozen=True, tag="llama3"):
    """Llama 3's RoPE scaling, which lowers the low frequencies and leaves the high ones alone."""

    factor: Positive
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: Positive

    def _scale(self, frequencies: Tensor) -> Tensor:
        periods = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        kept = ((periods - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


class PerFrequencyRope(Rope, frozen=True, tag="per_frequency"):
    """Each frequency is divided by a factor of its own. This is how a GGUF records Llama 3's scaling."""

    factors: tuple[Positive, ...]

    def _scale(self, frequencies: Tensor) -> Tensor:
        if len(self.factors) != len(frequencies):
            raise ValueError(f"RoPE's factors must be {len(frequencies)}, one for each frequency")
        return frequencies / torch.tensor(self.factors, dtype=torch.float32)


class YarnRope(Rope, frozen=True, tag="yarn"):
    """YaRN (Peng et al., 2023), which lowers the low frequencies, and scales attention's scores up (mscale)."""

    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: float | None = None  # The whole magnitude, as transformers has it.
    attn_factor: Positive = 1  # A factor on the usual magnitude, as YaRN's authors have it.
    mscale: float = 0
    mscale_all_dim: float = 0

    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.attn_factor * self.yarn_mscale(self.mscale) / self.yarn_mscale(self.mscale_all_dim)
        return self.attn_factor * self.yarn_mscale(1)

    def yarn_mscale(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    def scaled_context(self) -> int:
        return int(self.original_max_position_embeddings * self.factor)

    def _scale(self, frequencies: Tensor) -> Tensor:
        pairs = len(frequencies)

        def pair_that_makes(periods: float) -> float:
            return pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * periods), self.rope_theta)

        first, last = pair_that_makes(self.beta_fast), pair_that_makes(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = ((torch.arange(pairs, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.factor, slowed)


class LongRope(Rope, frozen=True, tag="longrope"):
    """LongRoPE (Ding et al., 2024): a factor for each frequency, from a list for short contexts or one for long.

    A sequence cannot change lists as it grows, since its cached keys are rotated already, and may be shared. So the
    longest context that is served chooses for all.
    """

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    original_max_position_embeddings: Annotated[int, Meta(gt=1)]
    max_position_embeddings: int
    factor: Positive | None = None
    attention_factor: Positive | None = None

    def frequencies(self, size: int, context: int = 0) -> Tensor:
        if {len(self.short_factor), len(self.long_factor)} != {size // 2}:
            raise ValueError(f"short_factor and long_factor must each list {size // 2} factors")
        factors = self.long_factor if context > self.original_max_position_embeddings else self.short_factor
        return super().frequencies(size) / torch.tensor(factors, dtype=torch.float32)

    def magnitude(self) -> float:
        original = self.original_max_position_embeddings
        growth = max(1, self.factor or self.max_position_embeddings / original)
        return self.attention_factor or math.sqrt(1 + math.log(growth, original))

    def usual_context(self, longest: int) -> int:
        return min(longest, self.original_max_position_embeddings)

    def notes(self, context: int) -> list[str]:
        original = self.original_max_position_embeddings
        if context > original:
            return [f"The context is past {original:,} tokens, so short requests too get LongRoPE's long factors."]
        remedy = f"--max-model-len may be up to {self.max_position_embeddings}, which changes short answers too"
        return [f"LongRoPE's short factors serve a context of up to {original:,} tokens. For more, {remedy}."]


AnyRope = PlainRope | LinearRope | ProportionalRope | DynamicRope | Llama3Rope | YarnRope | LongRope | PerFrequencyRope


class Rotary(Layer):
    """Computes a step's RoPE cosines and sines once for all layers, so no table grows with the context."""

    def __init__(self, frequencies: Tensor, axes: Sequence[int], magnitude: float = 1.0) -> None:
        """Each pair of a head's dimensions has a frequency, and the axis of the position that it encodes."""
        super().__init__()
        self.frequencies, self.axes, self.magnitude = frequencies, torch.tensor(axes, dtype=torch.int32), magnitude

    def attach(self, backend: Backend, communicator: Communicator) -> None:
        super().attach(backend, communicator)
        self.frequencies, self.axes = map(backend.memory.upload, (self.frequencies, self.axes))

    def forward(self, positions: Tensor) -> Tensor:
        return self.backend.cos_sin(positions, self.axes, self.frequencies, self.magnitude)
