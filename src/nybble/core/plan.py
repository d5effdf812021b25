"""The plan: who holds what, on which kernel, in how much memory. Plain data, made before a weight is read."""

import math
from typing import Literal

from msgspec import Struct

from nybble.core.devices import Device, ParallelLayout, Place, Span
from nybble.core.multimodal import AnyProcessing, MediaKind
from nybble.core.pooling import PoolingSpec
from nybble.core.specs import CacheSpec, FloatType, KVCacheDtype, MatrixSlice, WeightSpec


class VisionSpec(Struct, frozen=True, kw_only=True):
    """What the frontend must know of a model to lay out its images and video."""

    family: Literal["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm", "gemma3", "gemma4", "pixtral"]
    placeholders: dict[MediaKind, int]  # The token that marks each kind that the model takes.
    processing: dict[MediaKind, AnyProcessing]
    token_side: int  # The side, in pixels, of the square that one token stands for.
    token_frames: int = 1  # The video frames that one token spans.
    tile_side: int = 0  # For a vision encoder that takes only squares of one size.
    most_tokens: int = 0  # For one that takes any shape up to a size.
    has_mrope: bool = False  # Whether an image's tokens have positions in space and time.
    positions_per_second: float = 0  # For a model whose positions follow a video's clock.
    borders: tuple[int, int] | None = None  # The tokens before and after each item, if the config names them.
    feature_token: int | None = None  # The token that features stand in for, if that is not the placeholder.
    row_break: str = ""  # The token between the rows of an image, if there is one.

    @property
    def tile_tokens(self) -> int:
        return (self.tile_side // self.token_side) ** 2


class WeightShard(Struct, frozen=True, kw_only=True):
    """A rank's slice of each of a group of like matrices, in the form that its kernel gets."""

    role: str  # The matrices' name, without the numbers of layers and experts.
    names: list[str]
    part: MatrixSlice
    spec: WeightSpec  # Of the part, after any quantizing at load.
    kernel: str
    size: int  # Of one part, in bytes.

    @property
    def has_bias(self) -> bool:
        """Whether it adds the matrix's bias. If the inputs are split, only the first shard does."""
        return self.part.inputs[0] == 0


class RankPlan(Struct, frozen=True, kw_only=True):
    """One rank's part of the model, and its memory."""

    device: Device
    place: Place
    layers: Span  # Of the decoder or the encoder.
    shard_ranges: dict[str, list[Span]]  # Its heads, widths, experts and vocabulary, by the name of the unit.
    weights: list[WeightShard]
    shortlist: WeightShard | None  # The 4-bit copy of its part of the LM head.
    whole_head: WeightShard | None = None  # On a leader with only a part, for rescoring any token.
    kv_caches: list[CacheSpec]  # One for each layer.
    logit_rows: int = 0  # The positions whose logits are computed at once.
    graph_tokens: int = 0  # The largest step that is captured as a CUDA graph, or 0.
    weight_bytes: int = 0
    step_bytes: int = 0  # For the activations and logits of the largest step.
    cache_bytes: int = 0  # For the KV cache and the recurrent states.
    state_bytes: int = 0  # The part of that for the recurrent states.
    encoder_bytes: int = 0  # For encoding the largest image, and for the encoder cache.
    adapter_bytes: int = 0  # For all the LoRA slots.
    reserved_bytes: int = 0  # For the device's libraries, such as cuBLAS and NCCL.
    read_bytes: int = 0  # The weights that it reads to decode one token.


USUAL_ACCEPTANCE = 0.8  # How often a drafter is taken to be right, until that has been measured.


class DraftLimits(Struct, frozen=True, kw_only=True):
    """The limits on speculative decoding."""

    most_tokens: int  # The longest draft.
    most_streams: int  # A step that decodes more requests has no drafts.
    max_num_batched_tokens: int  # The most tokens in a step with drafts.
    usual_cost: float  # What a draft token adds, as a share of a step of one token, until it has been measured.
    match_lengths: tuple[int, int] = (0, 0)  # The shortest n-gram that counts, and the longest that is sought.
    drafter_tokens: int = 0  # The longest draft from a drafter, which is a draft model or head. 0 if there is none.
    drafter_cost: float = 0  # What it takes to propose a token, as `usual_cost` is what it takes to verify one.
    context_length: int = 0  # How far the drafter can read.
    vocabulary_size: int = 0  # The tokens that both the drafter and the main model have.
    has_states: bool = False  # Whether the drafter has recurrent layers.


class Limits(Struct, frozen=True, kw_only=True):
    """What the scheduler works within. The KV cache always holds one whole context."""

    context_length: int
    block_size: int
    num_kv_blocks: int  # For the layers that attend to the whole context.
    window_blocks: dict[int, int] = {}  # For the layers with each sliding window that is shorter than the context.
    state_slots: int = 0  # For the recurrent layers: the states of running sequences, of drafts, and snapshots.
    max_num_batched_tokens: int
    max_num_seqs: int
    chunked_prefill: bool = True  # When off, `max_num_batched_tokens` is at least `context_length`.
    prefix_caching: bool = True
    by_priority: bool = False
    stages: int = 1  # Of the pipeline. One step is in flight at each.
    async_scheduling: bool = False  # A request's next step is submitted before its token is known.
    mm_item_tokens: int = 0  # The most tokens in one image.
    whole_images: bool = False  # An image's tokens attend to each other in both directions, so no chunk may cut one.
    encoder_budget: int = 0  # A step encodes images up to this many tokens, or a single larger one.
    encoder_cache_tokens: int = 0  # The encoder cache's size, which is at least `mm_item_tokens`.
    adapter_slots: int = 0  # The most LoRA adapters in one step.
    adapter_rank: int = 0  # The highest rank of an adapter.
    gap_seconds: float = 0  # A long prompt is read in steps of about so long while others decode. 0 is no limit.
    drafting: DraftLimits | None = None

    def blocks_in(self, window: int | None) -> int:
        """How many blocks the KV cache has of a layer with that sliding window, or with none."""
        return self.window_blocks.get(window or 0, self.num_kv_blocks)

    def blocks_behind(self, window: int) -> int:
        """How many full blocks a sliding window keeps, behind the one that is being written."""
        return max(1, math.ceil((window - 1) / self.block_size))

    def objection_to_image(self, tokens: int) -> str:
        """Why no step could compute an image of that size, with the remedy. It is empty if one could."""
        if not self.whole_images or tokens <= self.max_num_batched_tokens:
            return ""
        return (
            f"has {tokens:,} tokens, which this model must compute in one step, and a step has at most "
            f"{self.max_num_batched_tokens:,}. Raise --max-num-batched-tokens to {tokens}, or leave it out."
        )

    @property
    def steps_in_flight(self) -> int:
        return self.stages + self.async_scheduling

    @property
    def attachment_tokens(self) -> int:
        """The most tokens for one image or video, with all its tiles or frames."""
        return self.context_length // 2


class Shortfall(Struct, frozen=True):
    """Why a plan cannot run, with the remedy, and how many bytes its fullest device lacks."""

    message: str
    size: int


class Plan(Struct, frozen=True, kw_only=True):
    """All that is decided about a model before it is loaded. `nybble plan` prints it."""

    family: str
    pooling: PoolingSpec | None = None  # For a model that does not generate.
    weight_format: str
    vocabulary_size: int
    ties: dict[str, str]  # For a matrix that is not stored, the one to read instead.
    dtype: FloatType  # Of adapters, and on a GPU, of the activations.
    kv_cache_dtype: KVCacheDtype
    limits: Limits
    vision: VisionSpec | None = None  # With the processor's files and the user's options applied.
    layout: ParallelLayout
    ranks: list[RankPlan]
    notes: list[str] = []  # What differs from what the user asked for or might expect.
    shortfall: Shortfall | None = None
    draft: "Plan | None" = None  # Of the draft model or head.
    digests: list[bytes] = []  # Of the config and the weights that each rank has loaded. Empty until then.

    @property
    def task(self) -> Literal["generate", "embed", "classify"]:
        return self.pooling.task if self.pooling else "generate"

    @property
    def is_encoder(self) -> bool:
        return bool(self.pooling and self.pooling.encoder)

    @property
    def whole_contexts(self) -> int:
        """How many requests can run at once, each with the longest context."""
        limits = self.limits
        blocks = math.ceil(limits.context_length / limits.block_size)
        in_windows = (
            held // min(blocks, limits.blocks_behind(size) + 1) for size, held in limits.window_blocks.items()
        )
        each = min(limits.max_num_seqs, limits.num_kv_blocks // blocks, limits.state_slots or 2**31, *in_windows)
        return each * self.layout.replicas

    def draft_bytes(self, rank: int) -> int:
        """What the drafter's weights, steps and KV cache take on a rank."""
        if not self.draft or rank not in (hosts := self.layout.drafting_ranks(self.draft.layout.shards)):
            return 0
        own = self.draft.ranks[hosts.index(rank)]
        return own.weight_bytes + own.step_bytes + own.cache_bytes

    def decode_bound(self, bandwidth: float) -> float:
        """One stream's tokens a second, if reading weights at each rank's `bandwidth` were all that took time."""
        stages = range(self.layout.stages)
        return bandwidth / sum(max(each.read_bytes for each in self.ranks if each.place.stage == n) for n in stages)
