"""Weights and caches without their values: their shapes, their types, and how they are cut."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import ClassVar, Literal, NamedTuple, cast, get_args

from msgspec import Struct
from msgspec.structs import replace

from nybble.core.devices import Span

FloatType = Literal["float32", "float16", "bfloat16"]
# Integers come with a float32 scale for each token's key, and one for its value, in each head.
KVCacheDtype = Literal[FloatType, "int16", "int8"]

IntegerType = Literal["int2", "int3", "int4", "int5", "int6", "int8"]
ScaleType = Literal[FloatType, "int8"]

SMALLEST_GROUP = 32  # That a cut makes. A file's own groups may be of 16.
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # FP4's values, doubled so that they are integers.


def float_bytes(dtype: FloatType) -> int:
    return 4 if dtype == "float32" else 2


class MatrixSlice(NamedTuple):
    """A rectangle of a matrix, as tensor parallelism cuts it."""

    outputs: Span
    inputs: Span


class Rows(NamedTuple):
    """Where a matrix lies in a module, which may hold other projections of the same input too.

    A module that interleaves its matrices head by head is so many equal `blocks`, and a matrix has a part of each.
    """

    module: str
    span: Span  # Within each block.
    outputs: int  # Of the whole module.
    blocks: int = 1
    is_required: bool = False  # No checkpoint or adapter has the matrix as a module of its own.

    @property
    def size(self) -> int:
        """The matrix's own outputs."""
        return (self.span[1] - self.span[0]) * self.blocks

    def spans(self, part: Span | None = None) -> list[Span]:
        """The runs of the module's rows that hold some of the matrix's rows, or by default all, in their order."""
        (start, stop), run = part or (0, self.size), self.span[1] - self.span[0]
        spans = []
        for block in range(start // run, math.ceil(stop / run)):
            shift = block * (self.outputs // self.blocks - run) + self.span[0]
            spans.append((max(start, block * run) + shift, min(stop, (block + 1) * run) + shift))
        return spans

    def indices(self) -> list[int]:
        """The module's row for each of the matrix's."""
        return [row for span in self.spans() for row in range(*span)]


def stacked(module: str, widths: Sequence[int], blocks: int = 1, *, is_required: bool = False) -> list[Rows]:
    """Where matrices with so many outputs lie, if they are fused one after another in each block of a module."""
    spans = pairwise(accumulate((width // blocks for width in widths), initial=0))
    return [Rows(module, span, sum(widths), blocks, is_required) for span in spans]


# The modules that an adapter may update: each one's inputs, and the rows in it of each of the model's matrices.
Targets = dict[str, tuple[int, dict[str, Rows]]]


def group_size_within(span: Span, inputs: int, group_size: int, *, scattered: bool) -> int:
    """The group size for some of a matrix's inputs.

    A group of 128 is two groups of 64 with the same scale, so a cut inside a group is still exact. Where even the
    smallest groups do not line up with the cut, they are padded.
    """
    if span == (0, inputs):
        return group_size
    if group_size >= max(inputs, SMALLEST_GROUP + 1) and not scattered:  # One scale for each output stays one.
        return max(span[1] - span[0], SMALLEST_GROUP)
    lined_up = 0 if scattered else math.gcd(group_size, span[0], span[1] % inputs)
    return max(lined_up, min(SMALLEST_GROUP, group_size))


def super_groups_within(span: Span, group_size: int, super_groups: int) -> int:
    """The groups in a super-block for some of a matrix's inputs. It is 0, for none, if the cut is inside a group."""
    first, last = span[0] // group_size, (span[1] - 1) // group_size
    if not super_groups or span[0] % group_size:
        return 0
    return last + 1 - first if first // super_groups == last // super_groups else math.gcd(super_groups, first)


class WeightSpec(Struct, frozen=True, kw_only=True):
    """A linear layer's weight, without its values."""

    inputs: int
    outputs: int
    element: Literal[IntegerType, "fp8", FloatType]
    group_size: int = 0  # The inputs that share a scale, if there are scales.
    scattered: bool = False  # Act-order: a group's inputs lie anywhere.
    # The rest is of integer weights only. `IntegerWeight` explains each.
    table: tuple[float, ...] | None = None
    zero_point: int | None = None  # If all groups have the same.
    scale_type: ScaleType = "float32"
    has_offsets: bool = False
    super_groups: int = 0

    def cut(self, part: MatrixSlice) -> "WeightSpec":
        group_size = self.group_size
        if self.is_integer:
            group_size = group_size_within(part.inputs, self.inputs, group_size, scattered=self.scattered)
        elif self.element == "fp8":
            group_size = math.gcd(group_size, part.inputs[0])
        outputs, inputs = (stop - start for start, stop in part)
        spec = replace(self, inputs=inputs, outputs=outputs, group_size=group_size)
        if not self.super_groups or inputs == self.inputs:
            return spec
        super_groups = super_groups_within(part.inputs, self.group_size, self.super_groups)
        return replace(spec, super_groups=super_groups, scale_type=self.scale_type if super_groups else "float32")

    @property
    def is_integer(self) -> bool:
        return self.element in get_args(IntegerType)

    @property
    def is_float(self) -> bool:
        """Whether it is plain floats, with no scales."""
        return self.element in get_args(FloatType)

    @property
    def bits(self) -> int:
        return int(self.element[-1]) if not self.is_float else 8 * float_bytes(cast(FloatType, self.element))


class AttentionSpec(Struct, frozen=True, tag=True):
    """The KV cache of one attention layer: for each token, a key and a value per KV head."""

    heads: int
    head_size: int
    window: int | None = None  # A sliding window: each query sees only so many positions, its own included.

    @property
    def width(self) -> int:
        return 2 * self.heads * self.head_size


class IndexerSpec(Struct, frozen=True):
    """The indexer of DeepSeek Sparse Attention (DSA), which chooses the `top_k` positions that a token attends to."""

    heads: int
    head_size: int
    top_k: int
    interleaved: bool  # RoPE pairs dimension 2i with 2i + 1, instead of i with i + half.


class MLAAttentionSpec(Struct, frozen=True, tag=True):
    """The KV cache of multi-head latent attention: for each token, one latent and one RoPE key, for all heads."""

    latent_size: int
    rotary_size: int
    indexer: IndexerSpec | None = None  # If attention is sparse. Its key is cached too, unless the layer has none.
    reuses_choice: bool = False  # It has no indexer of its own, and attends to what the layer before it did.
    window: ClassVar[None] = None

    @property
    def index_size(self) -> int:
        return self.indexer.head_size if self.indexer and not self.reuses_choice else 0

    @property
    def width(self) -> int:
        return self.latent_size + self.rotary_size + self.index_size


class StateSpec(Struct, frozen=True, tag=True):
    """The state of one recurrent layer: for each sequence, however long, float32 tensors of these shapes."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return 4 * sum(map(math.prod, self.shapes))

    @property
    def outputs(self) -> int:
        """The values that the convolution and the scan give for a token. Each sums over its second-to-last axis."""
        return sum(math.prod(shape[:-2]) * shape[-1] for shape in self.shapes)


class SharedCacheSpec(Struct, frozen=True, tag=True):
    """Cross-layer attention (Brandon et al., 2024): a layer that reads an earlier layer's KV cache, and writes none."""

    layer: int


KVCacheSpec = AttentionSpec | MLAAttentionSpec
CacheSpec = KVCacheSpec | StateSpec | SharedCacheSpec | None  # What a decoder layer keeps between steps.


def kv_bytes_per_token(spec: KVCacheSpec, dtype: KVCacheDtype) -> int:
    scales = 2 * spec.heads if isinstance(spec, AttentionSpec) and dtype in ("int16", "int8") else 0
    return spec.width * {"float32": 4, "int8": 1}.get(dtype, 2) + 4 * scales
