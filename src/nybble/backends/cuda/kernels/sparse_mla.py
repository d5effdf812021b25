"""DeepSeek Sparse Attention (DSA): absorbed MLA, in which each token gathers only the slots that were chosen for it.

A tile's rows are heads of one token. While a prompt is shorter than the choice, its tokens attend to everything, so
those take dense MLA's expanded form.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda import tiles
from nybble.backends.cuda.kernels import mla
from nybble.backends.cuda.kernels.attention import LOG2_E, SMALLEST_DOT, empty_softmax, load_rows, online_softmax
from nybble.backends.cuda.kernels.common import Pointer, Scalar, await_inputs, block_size, overlapped
from nybble.backends.cuda.kernels.matmul import Matmul
from nybble.core.batch import Batch, KVCache, Lengths
from nybble.core.devices import Gpu

_MOST_SPLITS = 32
_MERGED_VALUES = 128  # By one program.


def attend(
    gpu: Gpu, matmul: Matmul, nope: Tensor, rope: Tensor, kv_b_proj: mla.CudaKvBProj, cache: KVCache, batch: Batch,
    scale: float, chosen: Tensor,
) -> Tensor:  # fmt: skip
    """`nope` and `rope` are the two parts of the queries. They and the result are [tokens, heads, size]."""
    dense, sparse, done = [], [], 0
    for sequence, stop in enumerate(accumulate(each.new for each in batch.lengths)):
        new, context = batch.lengths[sequence]
        beyond = max(0, context - chosen.shape[1])
        if new - beyond >= tiles.FEWEST_EXPANDED_TOKENS:
            dense.append((sequence, stop - new, Lengths(new - beyond, context - beyond)))
            sparse.append((done, stop - new))
            done = stop - beyond
    y = rope.new_empty(*rope.shape[:2], kv_b_proj.values.outputs)
    if sparse := [(start, stop) for start, stop in (*sparse, (done, len(y))) if start < stop]:
        matmul(nope, kv_b_proj.keys, absorbed := rope.new_empty(*rope.shape[:2], kv_b_proj.keys.outputs))
        for start, stop in sparse:
            _attend_rows(gpu, rope, absorbed, cache, chosen, scale, start, stop - start)
        matmul(absorbed, kv_b_proj.values, y)
        del absorbed
    for sequence, first_row, lengths in dense:
        mla.expand(gpu, nope, rope, kv_b_proj, cache, batch.block_tables[sequence], scale, y, first_row, lengths)
    return y


def _attend_rows(
    gpu: Gpu, rope: Tensor, absorbed: Tensor, cache: KVCache, chosen: Tensor, scale: float, first_row: int, rows: int
) -> None:
    """Replaces these rows' absorbed queries with their weighted sums of latents. Few rows have their choices split."""
    (_, heads, rope_size), latent_size, top_k = rope.shape, absorbed.shape[2], chosen.shape[1]
    tile = tiles.sparse_attention(gpu, heads, latent_size, float32=rope.dtype == torch.float32)
    count = rows * triton.cdiv(heads, tile.rows)
    worthwhile = top_k // tiles.shortest_split(decodes=True)
    splits = max(1, min(tile.occupancy * gpu.multiprocessors // count, worthwhile, _MOST_SPLITS))
    log_totals = rope.new_empty(rows if splits > 1 else 1, heads, splits, dtype=torch.float32)
    means = log_totals.new_empty(*log_totals.shape, latent_size)
    overlapped(_attend_chosen, (count, splits))(
        *(rope, absorbed, cache.keys, cache.values, chosen, means, log_totals, first_row, top_k, scale * LOG2_E),
        HEADS=heads,
        ROPE_SIZE=rope_size,
        LATENT_SIZE=latent_size,
        ROPE_BLOCK=block_size(rope_size, SMALLEST_DOT),
        LATENT_BLOCK=block_size(latent_size, SMALLEST_DOT),
        ROWS=tile.rows,
        SPAN=tile.columns,
        **tile.options,
    )
    if splits > 1:
        overlapped(_merge_chosen, (rows * heads, triton.cdiv(latent_size, _MERGED_VALUES)))(
            *(means, log_totals, absorbed, first_row * heads, splits),
            LATENT_SIZE=latent_size,
            SPLITS=_MOST_SPLITS,
            BLOCK=_MERGED_VALUES,
        )


@triton.jit(do_not_specialize=["first_row", "top_k"])
def _attend_chosen(
    rope: Pointer, absorbed: Pointer, keys: Pointer, latents: Pointer, chosen: Pointer,
    means: Pointer, log_totals: Pointer, first_row: Scalar, top_k: Scalar, scale: Scalar,
    HEADS: tl.constexpr, ROPE_SIZE: tl.constexpr, LATENT_SIZE: tl.constexpr,
    ROPE_BLOCK: tl.constexpr, LATENT_BLOCK: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some heads of one token, and every so-manyth span of its choice, so short ones split too."""
    TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    row, head = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    token, is_head, split, splits = (first_row + row).to(tl.int64), head < HEADS, tl.program_id(1), tl.num_programs(1)
    chosen += token * top_k
    await_inputs()
    stop = top_k * 0  # Of the spans that begin with a slot.
    for first in range(0, top_k, 128 * SPAN):
        begins = first + tl.arange(0, 128) * SPAN
        stop += tl.sum(tl.where(tl.load(chosen + begins, begins < top_k, -1) >= 0, SPAN, 0), 0)
    query = load_rows(rope, token * HEADS + head, is_head, ROPE_SIZE, ROPE_BLOCK)
    latent_query = load_rows(absorbed, token * HEADS + head, is_head, LATENT_SIZE, LATENT_BLOCK)
    best, total, weighted = empty_softmax(ROWS, LATENT_BLOCK)
    for first in range(split * SPAN, stop, splits * SPAN):
        each = first + tl.arange(0, SPAN)
        slot = tl.load(chosen + each, each < top_k, -1).to(tl.int64)
        key = load_rows(keys, slot, slot >= 0, ROPE_SIZE, ROPE_BLOCK)
        latent = load_rows(latents, slot, slot >= 0, LATENT_SIZE, LATENT_BLOCK)
        scores = tl.dot(latent_query, latent.T, tl.dot(query, key.T, input_precision="ieee"), input_precision="ieee")
        scores = tl.where((slot >= 0)[None, :], scores, -float("inf"))
        best, total, weighted = online_softmax(best, total, weighted, scores, scale, latent)

    index = tl.arange(0, LATENT_BLOCK)[None, :]
    mean, exists = weighted / tl.where(total == 0, 1.0, total)[:, None], is_head[:, None] & (index < LATENT_SIZE)
    if splits == 1:
        tl.debug_barrier()  # Other threads may not yet have read what this overwrites.
        tl.store(absorbed + (token * HEADS + head)[:, None] * LATENT_SIZE + index, mean, exists)
    else:
        part = (row * HEADS + head) * splits + split
        tl.store(log_totals + part, best + tl.log2(total), is_head)
        tl.store(means + part[:, None] * LATENT_SIZE + index, mean, exists)


@triton.jit(do_not_specialize=["first", "splits"])
def _merge_chosen(
    means: Pointer, log_totals: Pointer, y: Pointer, first: Scalar, splits: Scalar,
    LATENT_SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One head's result is the mean of its splits' results, by their total weights."""
    split, index = tl.arange(0, SPLITS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part, is_part = tl.program_id(0) * splits + split, split < splits
    await_inputs()
    logs = tl.load(log_totals + part, is_part, -float("inf"))
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, 0), -1e30))
    exists = is_part[:, None] & (index < LATENT_SIZE)[None, :]
    parts, total = tl.load(means + part[:, None] * LATENT_SIZE + index[None, :], exists, 0.0), tl.sum(weights, 0)
    mean = tl.sum(parts * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(y + (first + tl.program_id(0)).to(tl.int64) * LATENT_SIZE + index, mean, index < LATENT_SIZE)
