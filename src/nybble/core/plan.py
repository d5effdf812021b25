"""The plan: who holds what, on which kernel, in how much memory. Plain data, made before a weight is read."""

from typing import Literal, get_args

from msgspec import Struct

from nybble.core.pictures import MediaKind
from nybble.core.processing import AnyProcessing

FloatType = Literal["float32", "float16", "bfloat16"]
Span = tuple[int, int]  # [start, stop)

LOGIT_ROWS = 32  # The positions whose logits exist at once, so that memory does not grow with prompt times vocabulary.


def float_bytes(dtype: FloatType) -> int:
    return 4 if dtype == "float32" else 2


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


class WeightSpec(Struct, frozen=True, kw_only=True):
    """A linear layer's weight, without its values."""

    inputs: int
    outputs: int
    element: Literal["int4", "int8", "fp8"] | FloatType
    group_size: int = 0  # The inputs that share a scale, if there are scales.

    @property
    def is_integer(self) -> bool:
        return self.element in ("int4", "int8")

    @property
    def is_float(self) -> bool:
        """Plain floats, with no scales."""
        return self.element in get_args(FloatType)

    @property
    def bits(self) -> int:
        return {"int4": 4, "int8": 8, "fp8": 8, "float32": 32}.get(self.element, 16)


class CacheSpec(Struct, frozen=True, tag=True):
    """What one attention layer keeps for each token: a key and a value per head."""

    heads: int
    head_size: int

    @property
    def width(self) -> int:
        return 2 * self.heads * self.head_size


class LatentCacheSpec(Struct, frozen=True, tag=True):
    """What latent attention keeps for each token: one compressed vector and one rotary key, for all heads."""

    latent_size: int
    rotary_size: int

    @property
    def width(self) -> int:
        return self.latent_size + self.rotary_size


AnyCacheSpec = CacheSpec | LatentCacheSpec


class VisionSpec(Struct, frozen=True, kw_only=True):
    """What the frontend must know of a model to lay out its images and video."""

    family: Literal["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm"]
    placeholders: dict[MediaKind, int]  # The token that marks each kind that the model takes.
    processing: dict[MediaKind, AnyProcessing]
    token_side: int  # A token stands for a square of so many pixels a side,
    token_frames: int = 1  # in so many frames.
    tile_side: int = 0  # For a tower that takes only squares of one size.
    positions_per_second: float = 0  # For a model whose positions follow a video's clock.

    @property
    def tile_tokens(self) -> int:
        return (self.tile_side // self.token_side) ** 2


class Device(Struct, frozen=True, kw_only=True):
    kernels: str  # An instruction set, or "reference".
    threads: int
    free_bytes: int

    @property
    def is_reference(self) -> bool:
        return self.kernels == "reference"


class Share(Struct, frozen=True, kw_only=True):
    """The part of one stored matrix that a rank holds, in the form that its kernel gets."""

    source: str  # The module that stores it: its own name, unless it is tied to another.
    spec: WeightSpec  # Of the part, after any quantizing at load.
    outputs: Span
    inputs: Span
    has_bias: bool  # A layer that is cut along its inputs adds its bias on one rank only.
    kernel: str


class RankPlan(Struct, frozen=True, kw_only=True):
    device: Device
    shares: dict[str, Share]  # By module name.
    shortlist: Share | None  # The 4-bit copy of the output head.
    caches: list[AnyCacheSpec]  # One per attention layer.
    weight_bytes: int
    step_bytes: int
    cache_bytes: int
    encoder_bytes: int  # For encoding the largest picture, and for the features that are kept.


class Limits(Struct, frozen=True, kw_only=True):
    """What the scheduler works within. The cache always holds one whole context."""

    context_length: int
    block_size: int
    cache_blocks: int
    step_tokens: int
    max_sequences: int
    chunked_prefill: bool = True  # When off, `step_tokens` is at least `context_length`.
    prefix_caching: bool = True
    by_priority: bool = False
    picture_tokens: int = 0  # The most in one picture.
    encoder_step_tokens: int = 0  # A step encodes pictures up to this many tokens, or a single larger one.
    encoder_cache_tokens: int = 0  # At least `picture_tokens`.

    @property
    def attachment_tokens(self) -> int:
        """The most for one image or video, with all its tiles or frames."""
        return self.context_length // 2


class Plan(Struct, frozen=True, kw_only=True):
    family: str
    weight_format: str
    vocabulary_size: int
    cache_dtype: FloatType
    limits: Limits
    vision: VisionSpec | None  # With the processor's files and the user's options applied.
    ranks: list[RankPlan]
    notes: list[str]  # What differs from what the user asked for or might expect.
