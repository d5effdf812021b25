"""Multi-head latent attention (MLA, DeepSeek-V2) in its two forms.

The absorbed form folds `kv_b_proj` into the queries and the results, and reads the cached latents as they are. The
expanded form first makes every head's keys and values, and then takes less than a third of the arithmetic for each
query. So long prompts are expanded. That needs the lengths on the host, so a step that is a CUDA graph, of up to 512
tokens, absorbs everything.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda import layout, tiles
from nybble.backends.cuda.kernels.attention import (
    LOG2_E,
    SMALLEST_DOT,
    empty_softmax,
    load_rows,
    online_softmax,
    paged_attention,
)
from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar, block_size
from nybble.backends.cuda.kernels.matmul import Matmul
from nybble.backends.cuda.packing import Matrices
from nybble.backends.operands import LatentHeads
from nybble.core.batch import Batch, KVCache, Lengths
from nybble.core.devices import Gpu

_CARRIED = tl.constexpr(4)  # After a row's weighted values: its best score, its total, and padding to 16 bytes.


@dataclass(frozen=True)
class CudaKvBProj:
    heads: LatentHeads
    keys: Matrices  # [heads, latent size, qk_nope_head_dim]
    values: Matrices  # [heads, value size, latent size]


def attend(
    gpu: Gpu,
    matmul: Matmul,
    nope: Tensor,
    rope: Tensor,
    kv_b_proj: CudaKvBProj,
    cache: KVCache,
    batch: Batch,
    scale: float,
) -> Tensor:
    """`nope` and `rope` are the two parts of the queries. They and the result are [tokens, heads, size]."""
    y, starts = rope.new_empty(*rope.shape[:2], kv_b_proj.values.outputs), accumulate(x.new for x in batch.lengths)
    prompts = [
        (sequence, stop - lengths.new, lengths)
        for sequence, (stop, lengths) in enumerate(zip(starts, batch.lengths, strict=True))
        if lengths.new >= tiles.FEWEST_EXPANDED_TOKENS
    ]
    if not prompts or len(prompts) < len(batch.lengths):
        matmul(nope, kv_b_proj.keys, absorbed := rope.new_empty(*rope.shape[:2], kv_b_proj.keys.outputs))
        most_new = tiles.FEWEST_EXPANDED_TOKENS - 1 if prompts else None
        matmul(
            paged_attention(gpu, rope, cache, batch, scale, absorbed=absorbed, most_new=most_new), kv_b_proj.values, y
        )
        del absorbed
    for sequence, first_row, lengths in prompts:
        expand(gpu, nope, rope, kv_b_proj, cache, batch.block_tables[sequence], scale, y, first_row, lengths)
    return y


def expand(
    gpu: Gpu, nope: Tensor, rope: Tensor, kv_b_proj: CudaKvBProj, cache: KVCache, table: Tensor, scale: float,
    y: Tensor, first_row: int, lengths: Lengths,
) -> None:  # fmt: skip
    """One prompt's rows of `y`. Its context is expanded a slab at a time, and the online softmax carries over."""
    (_, heads, nope_size), rope_size, value_size = nope.shape, rope.shape[2], y.shape[2]
    _, _, slots_in_block, latent_size = cache.values.shape
    block_bytes = slots_in_block * (heads * (nope_size + value_size) + latent_size + rope_size) * y.element_size()
    at_once, blocks = max(1, layout.EXPANSION_BYTES // block_bytes), triton.cdiv(lengths.context, slots_in_block)
    carried = y.new_empty(
        lengths.new if blocks > at_once else 1, heads, value_size + _CARRIED.value, dtype=torch.float32
    )
    tile = tiles.prefill_attention(gpu, value_size, float32=y.dtype == torch.float32)
    for first in range(0, blocks, at_once):
        own, start = table[first : min(blocks, first + at_once)], first * slots_in_block
        size = min(lengths.context - start, at_once * slots_in_block)
        rope_keys, latents = (x.index_select(0, own).flatten(0, 2)[:size] for x in (cache.keys, cache.values))
        latents = latents.expand(heads, -1, -1)
        keys, values = torch.bmm(latents, kv_b_proj.keys.values), torch.bmm(latents, kv_b_proj.values.values.mT)
        _attend_expanded[triton.cdiv(lengths.new, tile.rows) * heads,](
            *(nope, rope, keys, rope_keys, values, carried, y, first_row, *lengths, start, size),
            *(*nope.stride()[:2], scale * LOG2_E),
            HEADS=heads,
            NOPE_SIZE=nope_size,
            ROPE_SIZE=rope_size,
            VALUE_SIZE=value_size,
            NOPE_BLOCK=block_size(nope_size, SMALLEST_DOT),
            ROPE_BLOCK=block_size(rope_size, SMALLEST_DOT),
            VALUE_BLOCK=block_size(value_size, SMALLEST_DOT),
            ROWS=tile.rows,
            SPAN=tile.columns,
            **tile.options,
        )
        del rope_keys, latents, keys, values  # The next slab takes their memory.


@triton.jit(do_not_specialize=["first_row", "new", "context", "start", "size"])
def _attend_expanded(
    nope: Pointer, rope: Pointer, keys: Pointer, rope_keys: Pointer, values: Pointer, carried: Pointer, y: Pointer,
    first_row: Scalar, new: Scalar, context: Scalar, start: Scalar, size: Scalar,
    token_stride: Scalar, head_stride: Scalar, scale: Scalar,
    HEADS: tl.constexpr, NOPE_SIZE: tl.constexpr, ROPE_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    NOPE_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Causal FlashAttention of one tile of one head's queries, over the `size` positions from `start` on."""
    head, tile = tl.program_id(0) % HEADS, tl.cdiv(new, ROWS) - 1 - tl.program_id(0) // HEADS
    row, index = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, VALUE_BLOCK)[None, :]
    token, is_row = (first_row + row).to(tl.int64), row < new
    queries = (
        load_rows(nope + (token * token_stride + head * head_stride)[:, None], row * 0, is_row, NOPE_SIZE, NOPE_BLOCK),
        load_rows(rope, token * HEADS + head, is_row, ROPE_SIZE, ROPE_BLOCK),
    )
    exists = is_row[:, None] & (index < VALUE_SIZE)
    carried += (row.to(tl.int64) * HEADS + head) * (VALUE_SIZE + _CARRIED)
    best, total, weighted = empty_softmax(ROWS, VALUE_BLOCK)
    if start > 0:
        best, total = tl.load(carried + VALUE_SIZE, is_row, 0.0), tl.load(carried + VALUE_SIZE + 1, is_row, 1.0)
        weighted = tl.load(carried[:, None] + index, exists, 0.0)

    before = context - new - start  # The slab's positions that come before the first query.
    unmasked = tl.maximum(0, tl.minimum(before + tile * ROWS, size)) // SPAN * SPAN
    slab = keys + head.to(tl.int64) * size * NOPE_SIZE, rope_keys, values + head.to(tl.int64) * size * VALUE_SIZE
    best, total, weighted = _sweep(
        best, total, weighted, queries, slab, 0, unmasked, None, scale, NOPE_SIZE, ROPE_SIZE, VALUE_SIZE, SPAN
    )
    stop = tl.minimum(before + tile * ROWS + ROWS, size)
    best, total, weighted = _sweep(
        best,
        total,
        weighted,
        queries,
        slab,
        unmasked,
        stop,
        before + row,
        scale,
        NOPE_SIZE,
        ROPE_SIZE,
        VALUE_SIZE,
        SPAN,
    )

    if start + size == context:
        tl.store(y + ((token * HEADS + head) * VALUE_SIZE)[:, None] + index, weighted / total[:, None], exists)
    else:
        tl.debug_barrier()  # Other threads may not yet have read what this overwrites.
        tl.store(carried[:, None] + index, weighted, exists)
        tl.store(carried + VALUE_SIZE, best, is_row)
        tl.store(carried + VALUE_SIZE + 1, total, is_row)


@triton.jit
def _sweep(
    best: Block, total: Block, weighted: Block, queries: "tuple[Block, Block]", slab: "tuple[Pointer, ...]",
    start: Scalar, stop: Scalar, position: Block, scale: Scalar,
    NOPE_SIZE: tl.constexpr, ROPE_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, SPAN: tl.constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """Takes in the slab's positions from `start` to `stop`. Without each row's own `position`, none is masked."""
    nope, rope = queries
    keys, rope_keys, values = slab
    for first in range(start, stop, SPAN):
        other = first + tl.arange(0, SPAN)
        exists = tl.full((SPAN,), True, tl.int1) if position is None else other < stop
        scores = tl.dot(nope, load_rows(keys, other, exists, NOPE_SIZE, nope.shape[1]).T, input_precision="ieee")
        rope_key = load_rows(rope_keys, other, exists, ROPE_SIZE, rope.shape[1])
        scores = tl.dot(rope, rope_key.T, scores, input_precision="ieee")
        if position is not None:
            scores = tl.where(exists[None, :] & (other[None, :] <= position[:, None]), scores, -float("inf"))
        value = load_rows(values, other, exists, VALUE_SIZE, weighted.shape[1])
        best, total, weighted = online_softmax(best, total, weighted, scores, scale, value)
    return best, total, weighted
