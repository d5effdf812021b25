"""PagedAttention (Kwon et al., 2023), computed as FlashAttention-2 (Dao, 2023) with Flash-Decoding's split contexts.

A tile's rows are the query heads that read one KV head, token after token, so those heads share each load. The grids
depend on the number of tokens alone: programs find their sequence from the lengths, so a CUDA graph can replay them.

Multi-head latent attention (MLA) in its absorbed form is the same, with one KV head. Its "keys" are the RoPE keys, and
its "values" the latents, which a second, absorbed part of each query also scores.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda import tiles
from nybble.backends.cuda.kernels.common import (
    Block,
    Pointer,
    Scalar,
    await_inputs,
    block_size,
    locate,
    overlapped,
    sum_before,
)
from nybble.backends.cuda.kernels.elementwise import capped
from nybble.core.batch import Batch, KVCache
from nybble.core.devices import Gpu

LOG2_E = math.log2(math.e)  # Scores are in base 2.
SMALLEST_DOT = 16
_LOG2_E = tl.constexpr(LOG2_E)
_SEGMENTS = 256  # That a program looks through at a time.


def paged_attention(
    gpu: Gpu,
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    *,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
    absorbed: Tensor | None = None,
    most_new: int | None = None,
) -> Tensor:
    """`queries`, `absorbed` and the result are contiguous, and [tokens, heads, size].

    One launch takes the sequences that decode, with any draft tokens. Another, with larger tiles, takes the prompts.
    The rows of a sequence with more than `most_new` tokens are left unwritten.
    """
    (tokens, heads, key_size), (_, kv_heads, slots_in_block, value_size) = queries.shape, cache.values.shape
    y, group, float32 = queries.new_empty(tokens, heads, value_size), heads // kv_heads, queries.dtype == torch.float32

    def launch(tile: tiles.Tile, fewest: int, most: int, *, decodes: bool) -> None:
        sequences = min(tokens, len(batch.query_lengths))
        most_tiles = tokens * group // tile.rows + min(sequences, tokens // fewest)
        most_tiles = min(most_tiles, tokens * triton.cdiv(group, tile.rows))
        splits = max(2, tile.occupancy * gpu.multiprocessors // kv_heads)
        log_totals = y.new_empty(splits, kv_heads, tile.rows, dtype=torch.float32)
        means = log_totals.new_empty(*log_totals.shape, value_size)
        shared = batch.query_lengths, batch.context_lengths, sequences, fewest, most, splits, means, log_totals, y
        constants = {
            "WINDOW": window,
            "GROUP": group,
            "KV_HEADS": kv_heads,
            "VALUE_SIZE": value_size,
            "SEQUENCES": block_size(len(batch.query_lengths), 256),
            "ROWS": tile.rows,
            "SPAN": tile.columns,
            "SHORTEST": tiles.shortest_split(decodes=decodes),
        }
        overlapped(_attend, ((most_tiles + splits) * kv_heads,))(
            *(*shared, queries, absorbed, sinks, ahead, cache.keys, cache.values),
            *(cache.scales, batch.block_tables, batch.block_tables.stride(0), scale * LOG2_E),
            **constants,
            CAP=soft_cap * LOG2_E if soft_cap else None,
            DECODES=decodes,
            BLOCK_SIZE=slots_in_block,
            KEY_SIZE=key_size,
            KEY_BLOCK=block_size(key_size, SMALLEST_DOT),
            VALUE_BLOCK=block_size(value_size, SMALLEST_DOT),
            **tile.options,
        )
        rows, block = 1 if decodes else 8, min(128, block_size(value_size))
        grid = min(most_tiles, splits // 2) * kv_heads, triton.cdiv(min(tile.rows, tokens * group), rows)
        overlapped(_merge, (*grid, triton.cdiv(value_size, block)))(*shared, **constants, AT_ONCE=rows, BLOCK=block)

    short = tiles.MOST_DECODE_TOKENS
    launch(tiles.decode_attention(gpu, value_size, key_size, float32=float32), 1, short, decodes=True)
    if tokens > short and not only_decodes(batch):
        tile = tiles.prefill_attention(gpu, value_size, key_size, float32=float32)
        launch(tile, short + 1, most_new or tokens, decodes=False)
    return y


def only_decodes(batch: Batch) -> bool:
    """Whether the host knows that a step has no prompt."""
    return bool(batch.lengths) and max(batch.lengths).new <= tiles.MOST_DECODE_TOKENS


@triton.jit
def _partition(
    query_lengths: Pointer, context_lengths: Pointer, sequences: Scalar, fewest: Scalar, most: Scalar,
    most_splits: Scalar, WINDOW: tl.constexpr, GROUP: tl.constexpr, SEQUENCES: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr, SHORTEST: tl.constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """Each sequence's new tokens, its tiles if it has from `fewest` to `most`, and the splits of each tile.

    A few tiles cannot fill a GPU, so long contexts are split into pieces of about one length. The tiles that are split
    have at most `most_splits` pieces in all.

    The lengths are read before `await_inputs`. That is safe because `rope.cos_sin`, an ordinary launch, comes between
    the copy that writes them and any attention.
    """
    each = tl.arange(0, SEQUENCES)
    new, seen = tl.load(query_lengths + each, each < sequences, 0), tl.load(context_lengths + each, each < sequences, 0)
    query_tiles = tl.where((new >= fewest) & (new <= most), tl.cdiv(new * GROUP, ROWS), 0)
    spans = tl.cdiv(seen if WINDOW is None else tl.minimum(seen, WINDOW), SPAN)
    piece = tl.maximum(tl.cdiv(tl.sum(query_tiles * spans, 0), most_splits), tl.cdiv(SHORTEST, SPAN))
    return new, query_tiles, tl.maximum(spans // piece, 1)


@triton.jit
def _of(values: Block, index: Scalar) -> Scalar:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0), 0)


@triton.jit(do_not_specialize=["sequences", "fewest", "most", "most_splits", "table_stride"])
def _attend(
    query_lengths: Pointer, context_lengths: Pointer, sequences: Scalar, fewest: Scalar, most: Scalar,
    most_splits: Scalar, means: Pointer, log_totals: Pointer, y: Pointer, queries: Pointer, absorbed: Pointer,
    sinks: Pointer, ahead: Pointer, keys: Pointer, values: Pointer, scales: Pointer,
    tables: Pointer, table_stride: Scalar, scale: Scalar,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SEQUENCES: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, SHORTEST: tl.constexpr,
    CAP: tl.constexpr, DECODES: tl.constexpr, BLOCK_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of queries, one KV head and one split of their context."""
    all_new, all_tiles, all_splits = _partition(
        query_lengths, context_lengths, sequences, fewest, most, most_splits,
        WINDOW, GROUP, SEQUENCES, ROWS, SPAN, SHORTEST,
    )  # fmt: skip
    kv_head = tl.program_id(0) % KV_HEADS
    sequence, item = locate(all_tiles * all_splits, tl.program_id(0) // KV_HEADS)
    if sequence >= sequences:
        await_inputs()
        return

    new, length = tl.load(query_lengths + sequence), tl.load(context_lengths + sequence)
    splits, count = _of(all_splits, sequence), tl.cdiv(new * GROUP, ROWS)
    tile, split = count - 1 - item % count, item // count  # A prompt's last tile takes longest, so it starts first.
    slot = sum_before(tl.where(all_splits > 1, all_tiles * all_splits, 0), sequence) + tile * splits + split
    row = tile * ROWS + tl.arange(0, ROWS)
    is_row, head = row < new * GROUP, kv_head * GROUP + row % GROUP
    token = sum_before(all_new, sequence) + row // GROUP
    place = token.to(tl.int64) * (KV_HEADS * GROUP) + head

    position = tl.minimum(length - new + row // GROUP, length - 1)
    first_position = length - new + tile * ROWS // GROUP
    begin = first_position * 0 if WINDOW is None else tl.maximum(first_position + 1 - WINDOW, 0)
    end = tl.minimum(length - new + (tile * ROWS + ROWS - 1) // GROUP + 1, length)
    last = position  # That a row sees.
    if ahead is not None:  # It is copied with the lengths, so it too may be read already.
        last = tl.minimum(position + tl.load(ahead + token, is_row, 0), length - 1)
        end = tl.max(last, 0) + 1
    spans = tl.cdiv(end - begin, SPAN)
    start, stop = begin + spans * split // splits * SPAN, tl.minimum(begin + spans * (split + 1) // splits * SPAN, end)

    await_inputs()
    query = load_rows(queries, place, is_row, KEY_SIZE, KEY_BLOCK)
    if absorbed is not None:
        absorbed = load_rows(absorbed, place, is_row, VALUE_SIZE, VALUE_BLOCK)
    table = tables + sequence.to(tl.int64) * table_stride
    best, total, weighted = empty_softmax(ROWS, VALUE_BLOCK)
    if sinks is not None:  # The first split starts with the sink as its one score, so a merge counts it once.
        sink = tl.load(sinks + head, split == 0, -float("inf")) * _LOG2_E
        best, total = tl.where(sink < best, best, sink), tl.where(sink < best, total, 1.0)
    if WINDOW is None and not DECODES:  # Every row sees all of these, so they need no mask.
        unmasked = tl.maximum(start, tl.minimum(first_position, stop) // SPAN * SPAN)
        best, total, weighted = _sweep(
            best, total, weighted, query, absorbed, keys, values, scales, table, kv_head, start, unmasked,
            None, None, scale, CAP, WINDOW, KV_HEADS, BLOCK_SIZE, KEY_SIZE, VALUE_SIZE, SPAN,
        )  # fmt: skip
        start = unmasked
    best, total, weighted = _sweep(
        best, total, weighted, query, absorbed, keys, values, scales, table, kv_head, start, stop,
        position, last, scale, CAP, WINDOW, KV_HEADS, BLOCK_SIZE, KEY_SIZE, VALUE_SIZE, SPAN,
    )  # fmt: skip

    index = tl.arange(0, VALUE_BLOCK)[None, :]
    mean, exists = weighted / tl.where(total == 0, 1.0, total)[:, None], is_row[:, None] & (index < VALUE_SIZE)
    if splits == 1:
        tl.store(y + place[:, None] * VALUE_SIZE + index, mean, exists)
    else:
        part = (slot * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        tl.store(log_totals + part, best + tl.log2(total), is_row)
        tl.store(means + part[:, None] * VALUE_SIZE + index, mean, exists)


@triton.jit
def _sweep(
    best: Block, total: Block, weighted: Block, query: Block, absorbed: Block, keys: Pointer, values: Pointer,
    scales: Pointer, table: Pointer, kv_head: Scalar, start: Scalar, stop: Scalar, position: Block, last: Block,
    scale: Scalar, CAP: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, SPAN: tl.constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """Takes in the positions from `start` to `stop`. Without each row's `position` and `last`, none is masked."""
    for first in range(start, stop, SPAN):
        other = first + tl.arange(0, SPAN)
        exists = tl.full((SPAN,), True, tl.int1) if position is None else other < stop
        block = tl.load(table + other // BLOCK_SIZE, exists, 0).to(tl.int64)
        place = (block * KV_HEADS + kv_head) * BLOCK_SIZE + other % BLOCK_SIZE
        key = load_rows(keys, place, exists, KEY_SIZE, query.shape[1]).to(query.dtype)
        value = load_rows(values, place, exists, VALUE_SIZE, weighted.shape[1])
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if scales is not None:
            # Codes are exact in 16 bits, so a key's scale waits for its score. A value's, put on its weight, would
            # leave the range of float16.
            scores *= tl.load(scales + 2 * place, exists, 0.0)[None, :]
            value = value.to(tl.float32) * tl.load(scales + 2 * place + 1, exists, 0.0)[:, None]
        value = value.to(query.dtype)
        if absorbed is not None:
            scores = tl.dot(absorbed, tl.trans(value), scores, input_precision="ieee")
        if CAP is not None:
            scores = capped(scores * scale, CAP)
        if position is not None:
            is_seen = exists[None, :] & (other[None, :] <= last[:, None])
            if WINDOW is not None:
                is_seen &= other[None, :] > position[:, None] - WINDOW
            scores = tl.where(is_seen, scores, -float("inf"))
        best, total, weighted = online_softmax(best, total, weighted, scores, scale if CAP is None else 1.0, value)
    return best, total, weighted


@triton.jit
def load_rows(base: Pointer, place: Block, exists: Block, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    index = tl.arange(0, BLOCK)[None, :]
    return tl.load(base + place[:, None] * SIZE + index, exists[:, None] & (index < SIZE), 0.0)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tuple[Block, Block, Block]:
    """Each row's best score, total weight and weighted values. A row may see nothing of a tile, so none is -inf."""
    return tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, SIZE), tl.float32)


@triton.jit
def online_softmax(
    best: Block, total: Block, weighted: Block, scores: Block, scale: Scalar, values: Block
) -> tuple[Block, Block, Block]:
    """Takes in one more tile of scores (Milakov and Gimelshein, 2018), so that no row of them is ever whole."""
    new_best = tl.maximum(best, tl.max(scores, 1) * scale)
    weights, rescale = tl.exp2(scores * scale - new_best[:, None]), tl.exp2(best - new_best)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None], input_precision="ieee")
    return new_best, total * rescale + tl.sum(weights, 1), weighted


@triton.jit(do_not_specialize=["sequences", "fewest", "most", "most_splits"])
def _merge(
    query_lengths: Pointer, context_lengths: Pointer, sequences: Scalar, fewest: Scalar, most: Scalar,
    most_splits: Scalar, means: Pointer, log_totals: Pointer, y: Pointer,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SEQUENCES: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, SHORTEST: tl.constexpr,
    AT_ONCE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The result of a tile that was split is the mean of its splits' results, by their total weights."""
    SPLITS: tl.constexpr = 32 // AT_ONCE
    all_new, all_tiles, all_splits = _partition(
        query_lengths, context_lengths, sequences, fewest, most, most_splits,
        WINDOW, GROUP, SEQUENCES, ROWS, SPAN, SHORTEST,
    )  # fmt: skip
    all_tiles, kv_head = tl.where(all_splits > 1, all_tiles, 0), tl.program_id(0) % KV_HEADS
    sequence, tile = locate(all_tiles, tl.program_id(0) // KV_HEADS)
    if sequence >= sequences:
        await_inputs()
        return

    splits, within = _of(all_splits, sequence), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    slot, row = sum_before(all_tiles * all_splits, sequence) + tile * splits, tile * ROWS + within
    is_row, index = row < tl.load(query_lengths + sequence) * GROUP, tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    place = ((sum_before(all_new, sequence) + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    best, total, weighted = empty_softmax(AT_ONCE, BLOCK)
    await_inputs()
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[None, :]
        part, is_part = ((slot + split) * KV_HEADS + kv_head) * ROWS + within, is_row & (split < splits)
        logs = tl.load(log_totals + part, is_part, -float("inf"))
        exists = is_part[:, :, None] & (index < VALUE_SIZE)[None, None, :]
        parts = tl.load(means + part[:, :, None] * VALUE_SIZE + index[None, None, :], exists, 0.0)
        new_best = tl.maximum(best, tl.max(logs, 1))
        weights, rescale = tl.exp2(logs - new_best[:, None]), tl.exp2(best - new_best)
        weighted = weighted * rescale[:, None] + tl.sum(parts * weights[:, :, None], 1)
        best, total = new_best, total * rescale + tl.sum(weights, 1)
    tl.store(y + place * VALUE_SIZE + index[None, :], weighted / total[:, None], is_row & (index < VALUE_SIZE)[None, :])


def segment_attention(
    gpu: Gpu,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    size: int,
    *,
    scale: float | None = None,
    window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """FlashAttention in both directions, within each run of `lengths` rows. Vision and text encoders use it."""
    y = queries.new_empty(queries.shape)
    tile = tiles.prefill_attention(gpu, size, size, float32=y.dtype == torch.float32)
    _attend_segments[len(y) // tile.rows + len(lengths), y.shape[1] // size](
        *(queries, keys, values, bias, lengths, y, len(lengths), queries.stride(0), keys.stride(0), values.stride(0)),
        SCALE=LOG2_E * (scale or size**-0.5),
        WINDOW=window,
        REACH=None if bias is None else bias.shape[1] // 2,
        GROUP=queries.shape[1] // keys.shape[1],
        SIZE=size,
        BLOCK=block_size(size, SMALLEST_DOT),
        SEGMENTS=_SEGMENTS,
        ROWS=tile.rows,
        SPAN=tile.columns,
        **tile.options,
    )
    return y


@triton.jit(do_not_specialize=["segments"])
def _attend_segments(
    queries: Pointer, keys: Pointer, values: Pointer, bias: Pointer, lengths: Pointer, y: Pointer,
    segments: Scalar, query_stride: Scalar, key_stride: Scalar, value_stride: Scalar,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, REACH: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, SEGMENTS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    segment, tile, start = 0, tl.program_id(0), 0
    for first in range(0, segments, SEGMENTS):
        if segment == first:  # It has not been found yet.
            each = first + tl.arange(0, SEGMENTS)
            some = tl.load(lengths + each, each < segments, 0)
            passed, tile = locate(tl.cdiv(some, ROWS), tile)
            segment, start = segment + passed, start + sum_before(some, passed)
    if segment >= segments:
        return

    length, index = tl.load(lengths + segment), tl.arange(0, BLOCK)[None, :]
    column, own = tl.program_id(1) * SIZE + index, tile * ROWS + tl.arange(0, ROWS)[:, None]
    row, is_own = (start + own).to(tl.int64), (own < length) & (index < SIZE)
    query = tl.load(queries + row * query_stride + column, is_own, 0.0)
    best, total, weighted = empty_softmax(ROWS, BLOCK)
    kv_column, begin, end = tl.program_id(1) // GROUP * SIZE + index, 0, length
    if WINDOW is not None:
        begin, end = tl.maximum(tile * ROWS + 1 - WINDOW, 0), tl.minimum(tile * ROWS + ROWS - 1 + WINDOW, length)
    for first in range(begin, end, SPAN):
        other = first + tl.arange(0, SPAN)
        other_row, exists = (start + other).to(tl.int64)[:, None], (other < length)[:, None] & (index < SIZE)
        key = tl.load(keys + other_row * key_stride + kv_column, exists, 0.0)
        value = tl.load(values + other_row * value_stride + kv_column, exists, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        is_seen, distance = (other < length)[None, :], other[None, :] - own
        if bias is not None:
            entry = tl.program_id(1) * (2 * REACH + 1) + REACH + tl.minimum(tl.maximum(distance, -REACH), REACH)
            scores += tl.load(bias + entry) * (_LOG2_E / SCALE)
        if WINDOW is not None:
            is_seen &= tl.abs(distance) < WINDOW
        scores = tl.where(is_seen, scores, -float("inf"))
        best, total, weighted = online_softmax(best, total, weighted, scores, SCALE, value)
    tl.store(y + row * (tl.num_programs(1) * SIZE) + column, weighted / total[:, None], is_own)
