"""What the vendor's operators take on an Atlas A2. The plan and the back end both ask here, and it needs no NPU.

A shape is padded up to a limit where it can be. Otherwise an `objection` says why it gets a slower operation.
"""

import math
import re
from typing import NamedTuple

from msgspec.structs import replace

from nybble.core.specs import AttentionSpec, KVCacheSpec, MLAAttentionSpec, StateSpec, WeightSpec

BLOCK_SIZE = 128
HEAD_SIZE = 128  # Of attention over sequences that are packed end to end.
LARGEST_HEAD = 512  # Of attention over sequences of one length.
LATENT = MLAAttentionSpec(latent_size=512, rotary_size=64)
LONGEST_CONTEXT = 262_144
LONGEST_SIDE = 65_535  # Of a quantized weight.
MOST_SEQUENCES = 4096  # In one call.
SCAN_CHUNK = 64  # The tokens that a recurrence takes as one matrix.
SCAN_TOKENS, SCAN_STATES = 512, 32  # The most that a recurrence works on at once, which bounds its workspace.
_MOST_ELEMENTS = 2**31 - 1  # Of a layer's keys, or of its values.
_GROUP_STEP = 32
_GROUP_BITS = 32  # A scale and an offset of 16 bits each, or for W8A8, a scale in float32.


def has_operators(npu_name: str) -> bool:
    """Whether an NPU is an Atlas A2 or A3. A plain 910B, with no digit after it, is of the generation before."""
    return bool(re.match(r"Ascend910(B\d|_93)", npu_name))


def float_cause(spec: WeightSpec) -> str | None:
    """Why a quantized weight becomes 16-bit floats, if so. Otherwise its codes become int4 or int8, exactly."""
    if spec.element == "fp8":
        return "have no FP8"
    if not all(value in range(-128, 128) for value in spec.table or ()):
        return "have no table of code values"
    shape = integer_shape(spec)
    if shape.groups > 1 and bits_per_weight(spec) >= 16:
        return f"take no groups of {spec.group_size}"  # Padded, they would be larger than floats.
    return f"take quantized matrices of up to {LONGEST_SIDE:,} inputs" if shape.inputs > LONGEST_SIDE else None


def stays_quantized(spec: WeightSpec) -> bool:
    return spec.is_integer and not float_cause(spec)


def stored_bits(spec: WeightSpec) -> int:
    """The narrowest of int4 and int8 that holds every code, or every value of the table."""
    return 4 if spec.bits <= 4 and not spec.table else 8


def takes_int8_activations(spec: WeightSpec) -> bool:
    """Whether a weight fits the W8A8 product: int8 with one scale for each output, and nothing to add."""
    is_symmetric = spec.element == "int8" and spec.zero_point == 128 and not spec.has_offsets
    return is_symmetric and spec.inputs <= min(spec.group_size, LONGEST_SIDE) and not spec.scattered


class IntegerShape(NamedTuple):
    inputs: int
    outputs: int
    groups: int
    group_size: int  # 0 if there is one group, since the operator refuses a group as long as the inputs.


def integer_shape(spec: WeightSpec) -> IntegerShape:
    """A quantized weight's padded shape: outputs fill whole words of codes, and groups are a multiple of 32."""
    outputs, groups = round_up(spec.outputs, 8), math.ceil(spec.inputs / spec.group_size)
    if groups == 1:
        return IntegerShape(spec.inputs, outputs, 1, 0)
    size = round_up(spec.group_size, _GROUP_STEP)
    may_be_ragged = size == spec.group_size and not spec.scattered
    return IntegerShape(spec.inputs if may_be_ragged else groups * size, outputs, groups, size)


def kernel_name(spec: WeightSpec, *, exact: bool) -> str:
    """A kernel's name, such as w4a16 for 4-bit weights and 16-bit activations."""
    if takes_int8_activations(spec) and not exact:
        return "w8a8"
    return f"w{stored_bits(spec)}a16" if stays_quantized(spec) else f"w16a{32 if exact else 16}"


def packed_bytes(spec: WeightSpec) -> int:
    if not stays_quantized(spec):
        return 2 * spec.inputs * spec.outputs
    shape = integer_shape(spec)
    return shape.outputs // 8 * (shape.inputs * stored_bits(spec) + _GROUP_BITS * shape.groups)


def bits_per_weight(spec: WeightSpec) -> float:
    """What the codes, the scale and the offset of a whole group take, for each of its weights."""
    return ((integer_shape(spec).group_size or spec.group_size) * stored_bits(spec) + _GROUP_BITS) / spec.group_size


def grouping_objection(spec: WeightSpec, experts: int) -> str | None:
    """Why so many experts cannot share a grouped GEMM, and must run one at a time, if so."""
    if not 2 <= experts <= 1024:
        return "takes 2 to 1,024 experts"
    if max(spec.inputs, 2 * round_up(spec.outputs, 8)) > LONGEST_SIDE:
        return f"takes sides of up to {LONGEST_SIDE:,}"
    if not stays_quantized(spec):
        return None
    if spec.scattered:
        return "cannot give each expert its own order of inputs"
    if (shape := integer_shape(spec)).groups == 1:
        return None
    if stored_bits(spec) == 8:
        return "takes 8-bit weights only with one scale for each output"
    return "takes only whole groups" if shape.inputs % shape.group_size else None


def stored_cache(spec: KVCacheSpec) -> KVCacheSpec:
    """A KV cache's shape once padded to the operator's sizes."""
    if isinstance(spec, AttentionSpec):
        return replace(spec, head_size=max(round_up(spec.head_size, 16), HEAD_SIZE))
    return LATENT if spec.width and _fits_latent(spec) and not spec.indexer else spec


def most_cached_tokens(spec: KVCacheSpec) -> int:
    stored = stored_cache(spec)
    width = stored.heads * stored.head_size if isinstance(stored, AttentionSpec) else stored.latent_size
    return _MOST_ELEMENTS // max(1, width)


def scan_bytes(spec: StateSpec) -> int:
    """The workspace of a recurrent layer: a few float32 copies of the states and the tokens that it works on."""

    def values(shape: tuple[int, ...]) -> int:
        per_token = shape[0] * (sum(shape[1:]) + SCAN_CHUNK) if len(shape) == 3 else shape[-1]  # Or a convolution's.
        return 3 * SCAN_STATES * math.prod(shape) + 6 * SCAN_TOKENS * per_token

    return 4 * max(map(values, spec.shapes))


def attention_objection(
    query_heads: int, spec: AttentionSpec, *, is_paged: bool = True, has_soft_cap: bool = False
) -> str | None:
    if has_soft_cap:
        return "has no soft cap"
    if spec.head_size > (largest := LARGEST_HEAD if is_paged else HEAD_SIZE):
        return f"takes heads of up to {largest} values"
    if query_heads > min(256, 64 * spec.heads):
        return "takes up to 256 query heads, and 64 for each KV head"
    return None


def latent_objection(query_heads: int, spec: MLAAttentionSpec, head_size: int) -> str | None:
    """Why MLA must run on the reference, if so. `head_size` is the larger of qk_nope_head_dim and v_head_dim."""
    if not _fits_latent(spec) or head_size > HEAD_SIZE:
        return f"takes latents of up to {LATENT.latent_size} and {LATENT.rotary_size} values, and heads of {HEAD_SIZE}"
    return "takes up to 128 heads" if query_heads > 128 else None


def absorbed_heads(query_heads: int) -> int:
    """The query heads of absorbed MLA, once padded. The vendor's pages agree on 32, 64 and 128."""
    return max(32, 1 << (query_heads - 1).bit_length())


def can_apply_rope(heads: int, head_size: int) -> bool:
    return heads < 1000 and head_size < 896


def _fits_latent(spec: MLAAttentionSpec) -> bool:
    return spec.latent_size <= LATENT.latent_size and spec.rotary_size <= LATENT.rotary_size


def round_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step
