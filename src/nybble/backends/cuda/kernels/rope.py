"""RoPE (Su et al., 2021), fused with the write to the KV cache.

The cache's tensors are [blocks, heads, block size, head size]. Beside int8 codes are their scales,
[blocks, heads, block size, 2]: the key's, then the value's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar, await_inputs, block_size, overlapped
from nybble.core.batch import KVCache

_ROWS = 16
_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 of this size has no bits left for a fraction.


def cos_sin(positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """An ordinary launch, which waits for all before it. So later kernels may read the batch before their own wait."""
    tokens, pairs = len(positions), len(frequencies)
    y, constants = frequencies.new_empty(tokens, 2 * pairs), {"PAIRS": pairs, "ROWS": 4, "BLOCK": block_size(pairs)}
    _cos_sin[triton.cdiv(tokens, 4),](
        positions, axes, frequencies, y, tokens, positions.stride(0), float(scale), **constants
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _cos_sin(
    positions: Pointer, axes: Pointer, frequencies: Pointer, y: Pointer, tokens: Scalar, stride: Scalar, scale: Scalar,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    exists = (token < tokens) & (pair < PAIRS)
    position = tl.load(positions + token * stride + tl.load(axes + pair, pair < PAIRS, 0), exists, 0)
    angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    tl.store(y + token * 2 * PAIRS + pair, tl.cos(angle) * scale, exists)
    tl.store(y + token * 2 * PAIRS + PAIRS + pair, tl.sin(angle) * scale, exists)


def apply_rope(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    angles: Tensor,
    cache: KVCache | None,
    slots: Tensor | None,
    *,
    interleaved: bool = False,
) -> Tensor:
    """`queries` are [tokens, heads, size], and so is the result. Without `slots`, token i goes to slot i.

    Without `keys`, there is no cache to write.
    """
    (tokens, heads, size), y = queries.shape, queries.new_empty(queries.shape)
    cache = cache or KVCache(y[:, :, None], y[:, :, None])
    _, kv_heads, slots_in_block, value_size = cache.values.shape
    overlapped(_apply_rope, (triton.cdiv(tokens * heads, _ROWS),))(
        *(queries, keys, values, angles, slots, y, cache.keys, cache.values, cache.scales, tokens),
        *(*queries.stride()[:2], *(0 if each is None else each.stride(0) for each in (keys, values, angles))),
        LARGEST=torch.finfo(cache.keys.dtype if cache.scales is None else cache.scales.dtype).max,
        INTERLEAVED=interleaved,
        HEADS=heads,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=slots_in_block,
        PAIRS=size // 2,
        ROTARY_PAIRS=angles.shape[1] // 2,
        VALUE_SIZE=value_size,
        ROWS=_ROWS,
        PAIR_BLOCK=block_size(size // 2),
        VALUE_BLOCK=block_size(value_size),
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _apply_rope(
    queries: Pointer, keys: Pointer, values: Pointer, angles: Pointer, slots: Pointer,
    y: Pointer, cached_keys: Pointer, cached_values: Pointer, scales: Pointer, tokens: Scalar,
    query_stride: Scalar, head_stride: Scalar, key_stride: Scalar, value_stride: Scalar, angle_stride: Scalar,
    LARGEST: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, PAIRS: tl.constexpr, ROTARY_PAIRS: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, PAIR_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one query head of one token. It also takes the key and the value of that number, if there are any.

    A head's values past its ROTARY_PAIRS are paired up too, and rotated by no angle.
    """
    row, pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PAIR_BLOCK)[None, :]
    token, head, is_pair = (row // HEADS).to(tl.int64), row % HEADS, pair < PAIRS
    exists = (token < tokens) & is_pair
    await_inputs()
    cos = tl.load(angles + token * angle_stride + pair, (token < tokens) & (pair < ROTARY_PAIRS), 1.0)
    sin = tl.load(angles + token * angle_stride + ROTARY_PAIRS + pair, (token < tokens) & (pair < ROTARY_PAIRS), 0.0)
    low, high = pair, PAIRS + pair  # Where each pair's halves are in a head.
    if ROTARY_PAIRS < PAIRS:
        low, high = (
            tl.where(pair < ROTARY_PAIRS, low, ROTARY_PAIRS + pair),
            tl.where(pair < ROTARY_PAIRS, ROTARY_PAIRS + pair, high),
        )
    from_low, from_high = low, high
    if INTERLEAVED:
        from_low, from_high = 2 * pair, 2 * pair + 1
    source, target = queries + token * query_stride + head * head_stride, y + row.to(tl.int64) * 2 * PAIRS
    first, second = _rotate(source + from_low, source + from_high, cos, sin, exists)
    tl.store(target + low, first, exists)
    tl.store(target + high, second, exists)

    if keys is not None:
        slot = token if slots is None else tl.load(slots + token, token < tokens, -1).to(tl.int64)
        is_cached = (token < tokens) & (slot >= 0) & (head < KV_HEADS)
        place = (slot // BLOCK_SIZE * KV_HEADS + head) * BLOCK_SIZE + slot % BLOCK_SIZE
        source, target = keys + token * key_stride + head * 2 * PAIRS, cached_keys + place * 2 * PAIRS
        first, second = _rotate(source + from_low, source + from_high, cos, sin, is_cached & is_pair)
        scale = None
        if scales is not None:
            scale = _scale(tl.maximum(_magnitude(first), _magnitude(second)))
            tl.store(scales + 2 * place, scale, is_cached)
        tl.store(target + low, _encode(first, scale, LARGEST), is_cached & is_pair)
        tl.store(target + high, _encode(second, scale, LARGEST), is_cached & is_pair)
    if values is not None:
        index = tl.arange(0, VALUE_BLOCK)[None, :]
        is_value = is_cached & (index < VALUE_SIZE)
        new = tl.load(values + token * value_stride + head * VALUE_SIZE + index, is_value, 0.0).to(tl.float32)
        if scales is not None:
            scale = _scale(_magnitude(new))
            tl.store(scales + 2 * place + 1, scale, is_cached)
        tl.store(cached_values + place * VALUE_SIZE + index, _encode(new, scale, LARGEST), is_value)


@triton.jit
def _rotate(low: Block, high: Block, cos: Block, sin: Block, exists: Block) -> tuple[Block, Block]:
    first, second = tl.load(low, exists, 0.0).to(tl.float32), tl.load(high, exists, 0.0).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _magnitude(x: Block) -> Block:
    """A GPU's maximum passes over NaN, so that counts as infinity."""
    return tl.where(x == x, tl.abs(x), float("inf"))


@triton.jit
def _scale(magnitudes: Block) -> Block:
    largest = tl.max(magnitudes, 1, keep_dims=True)
    return tl.where(largest < float("inf"), tl.div_rn(largest, 127.0), float("nan"))


@triton.jit
def _encode(x: Block, scale: Block, LARGEST: tl.constexpr) -> Block:
    """A key of infinity could score minus infinity, and be ignored. NaN, here or in the scale, fails the request."""
    if scale is None:
        stored = tl.where(tl.abs(x) <= LARGEST, x, float("nan"))
    else:
        steps = tl.where(scale > 0, tl.div_rn(x, scale), 0.0)
        stored = (tl.clamp(steps, -127.0, 127.0) + _ROUNDER) - _ROUNDER
    return stored
