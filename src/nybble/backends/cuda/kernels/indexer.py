"""The lightning indexer of DeepSeek Sparse Attention (DSA), which chooses the positions that each token attends to.

Scores are stored as integers of the same order, and a radix select finds each row's k-th largest: four passes, each a
histogram of one more byte. A row is cut into parts that are counted apart, so even one token fills the GPU. The same
counts tell each part where its choices go, so nothing is atomic, and every shard reaches the same choice.

The grids depend on the number of tokens and on the longest context that is served, so a CUDA graph can replay them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda import layout, tiles
from nybble.backends.cuda.kernels.attention import SMALLEST_DOT, load_rows, only_decodes
from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar, await_inputs, block_size, locate, overlapped
from nybble.core.batch import NO_SLOT, Batch
from nybble.core.devices import Gpu

_DIGITS, _BINS = tl.constexpr(4), tl.constexpr(256)
_NO_SLOT = tl.constexpr(NO_SLOT)
_MOST_PARTS = tl.constexpr(32)
_RUN = tl.constexpr(1024)  # The scores that a program takes at a time.
_WARPS = 8


def select(gpu: Gpu, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, top_k: int) -> Tensor:
    """`queries` are contiguous, and [tokens, heads, size]. `keys` are the cache's. Rows take turns in the workspace."""
    (tokens, heads, size), slots_in_block, tables = queries.shape, keys.shape[2], batch.block_tables
    is_known = batch.lengths and not only_decodes(batch)  # Otherwise this may be a graph, for any context.
    longest = max(each.context for each in batch.lengths) if is_known else tables.shape[1] * slots_in_block
    runs = triton.cdiv(longest, _RUN.value)
    row_bytes = 4 * (runs * _RUN.value + _DIGITS.value * _BINS.value)
    at_once = min(tokens, max(1, layout.SELECTION_BYTES // row_bytes))
    tile = tiles.index_scores(float32=queries.dtype == torch.float32)
    programs = triton.cdiv(tile.occupancy * gpu.multiprocessors, at_once)  # For each row.
    parts = min(programs, runs, _MOST_PARTS.value)
    chosen = tables.new_empty(tokens, top_k)
    ranks, counts = tables.new_empty(at_once, runs * _RUN.value), tables.new_empty(at_once, _DIGITS, parts, _BINS)
    lengths = batch.query_lengths, batch.context_lengths, len(batch.query_lengths)
    constants = {"SEQUENCES": block_size(len(batch.query_lengths), 256)}
    for first_row in range(0, tokens, at_once):
        rows, shared = min(at_once, tokens - first_row), (*lengths, first_row, top_k, ranks, runs)
        if longest > top_k or not is_known:
            overlapped(_score, (rows, min(programs, triton.cdiv(longest, tile.rows))))(
                *(*shared, queries, weights, weights.stride(0), keys, tables, tables.stride(0)),
                **constants,
                BLOCK_SIZE=slots_in_block,
                HEADS=heads,
                SIZE=size,
                HEAD_BLOCK=block_size(heads, SMALLEST_DOT),
                SIZE_BLOCK=block_size(size, SMALLEST_DOT),
                SPAN=tile.rows,
                **tile.options,
            )
            for digit in range(_DIGITS):
                overlapped(_count, (rows, parts))(*shared, counts, digit, **constants, num_warps=_WARPS)
        overlapped(_collect, (rows, parts))(
            *shared, counts, tables, tables.stride(0), chosen, **constants, BLOCK_SIZE=slots_in_block, num_warps=_WARPS
        )
    return chosen


@triton.jit
def _find(
    query_lengths: Pointer, context_lengths: Pointer, sequences: Scalar, row: Scalar, SEQUENCES: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """A row's sequence, and how many positions it sees. A row that only pads a graph sees none."""
    each = tl.arange(0, SEQUENCES)
    sequence, index = locate(tl.load(query_lengths + each, each < sequences, 0), row)
    exists = sequence < sequences
    cached = tl.load(context_lengths + sequence, exists, 0) - tl.load(query_lengths + sequence, exists, 0)
    return sequence.to(tl.int64), tl.where(exists, cached + index + 1, 0)


@triton.jit
def _slots(table: Pointer, position: Block, exists: Block, BLOCK_SIZE: tl.constexpr) -> Block:
    return tl.load(table + position // BLOCK_SIZE, exists, 0) * BLOCK_SIZE + position % BLOCK_SIZE


@triton.jit(do_not_specialize=["sequences", "first_row", "top_k", "runs", "table_stride"])
def _score(
    query_lengths: Pointer, context_lengths: Pointer, sequences: Scalar, first_row: Scalar, top_k: Scalar,
    ranks: Pointer, runs: Scalar, queries: Pointer, weights: Pointer, weight_stride: Scalar,
    keys: Pointer, tables: Pointer, table_stride: Scalar,
    SEQUENCES: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A row's programs take the spans of its context in turns. NaN ranks as infinity, and the two zeros as one."""
    await_inputs()
    row, head = first_row + tl.program_id(0), tl.arange(0, HEAD_BLOCK)
    sequence, seen = _find(query_lengths, context_lengths, sequences, row, SEQUENCES)
    if seen <= top_k:
        return

    query = load_rows(queries, row.to(tl.int64) * HEADS + head, head < HEADS, SIZE, SIZE_BLOCK)
    weight = tl.load(weights + row.to(tl.int64) * weight_stride + head, head < HEADS, 0.0).to(tl.float32)
    ranks += tl.program_id(0).to(tl.int64) * runs * _RUN
    for first in range(tl.program_id(1) * SPAN, seen, tl.num_programs(1) * SPAN):
        position = first + tl.arange(0, SPAN)
        slot = _slots(tables + sequence * table_stride, position, position < seen, BLOCK_SIZE)
        key = load_rows(keys, slot.to(tl.int64), position < seen, SIZE, SIZE_BLOCK)
        products = tl.dot(key, query.T, input_precision="ieee")
        score = tl.sum(tl.where(products < 0, 0.0, products) * weight[None, :], 1)
        bits = tl.where(score == 0, 0.0, tl.where(score == score, score, float("inf"))).to(tl.int32, bitcast=True)
        tl.store(ranks + position, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), position < seen)


@triton.jit
def _own_part(seen: Scalar) -> tuple[Scalar, Scalar]:
    size = tl.cdiv(seen, tl.num_programs(1) * _RUN) * _RUN
    return tl.program_id(1) * size, tl.minimum(tl.program_id(1) * size + size, seen)


@triton.jit
def _narrow(counts: Pointer, digits: Scalar, top_k: Scalar) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Reads the histograms of so many leading digits, which fix the same digits of the k-th largest rank.

    Returns those as a signed number, and how many ranks that begin with them are chosen. Then, for the parts before
    this program's, how many ranks begin higher, and how many the same.
    """
    parts, part, value = tl.num_programs(1), tl.arange(0, _MOST_PARTS)[:, None], tl.arange(0, _BINS)
    prefix, wanted, higher, same = top_k * 0, top_k, top_k * 0, top_k * 0
    for digit in range(digits):
        found = tl.load(counts + (digit * parts + part) * _BINS + value[None, :], part < parts, 0)
        total, earlier = tl.sum(found, 0), tl.sum(tl.where(part < tl.program_id(1), found, 0), 0)
        own = tl.sum((tl.cumsum(total, 0, reverse=True) >= wanted).to(tl.int32), 0) - 1
        prefix = prefix * _BINS + own - tl.where(digit == 0, _BINS // 2, 0)
        wanted -= tl.sum(tl.where(value > own, total, 0), 0)
        higher += tl.sum(tl.where(value > own, earlier, 0), 0)
        same = tl.sum(tl.where(value == own, earlier, 0), 0)
    return prefix, wanted, higher, same


@triton.jit(do_not_specialize=["sequences", "first_row", "top_k", "runs", "digit"])
def _count(
    query_lengths: Pointer, context_lengths: Pointer, sequences: Scalar, first_row: Scalar, top_k: Scalar,
    ranks: Pointer, runs: Scalar, counts: Pointer, digit: Scalar, SEQUENCES: tl.constexpr,
) -> None:  # fmt: skip
    """One part's histogram of one digit, among the ranks whose earlier digits are those of the k-th largest."""
    await_inputs()
    _, seen = _find(query_lengths, context_lengths, sequences, first_row + tl.program_id(0), SEQUENCES)
    if seen <= top_k:
        return

    ranks += tl.program_id(0).to(tl.int64) * runs * _RUN
    counts += tl.program_id(0) * _DIGITS * tl.num_programs(1) * _BINS
    prefix = _narrow(counts, digit, top_k)[0]
    lowest = tl.where(digit == 0, -(_BINS // 2), prefix * _BINS)  # The leading digit has the sign.
    start, stop = _own_part(seen)
    histogram = tl.zeros((_BINS,), tl.int32)
    for first in range(start, stop, _RUN):
        position = first + tl.arange(0, _RUN)
        leading = tl.load(ranks + position, position < stop, 0) >> 8 * (_DIGITS - 1 - digit)
        counted = (position < stop) & (leading >= lowest) & (leading <= lowest + (_BINS - 1))
        histogram += tl.histogram(tl.where(counted, leading, lowest) - lowest, _BINS, counted)
    tl.store(counts + (digit * tl.num_programs(1) + tl.program_id(1)) * _BINS + tl.arange(0, _BINS), histogram)


@triton.jit(do_not_specialize=["sequences", "first_row", "top_k", "runs", "table_stride"])
def _collect(
    query_lengths: Pointer, context_lengths: Pointer, sequences: Scalar, first_row: Scalar, top_k: Scalar,
    ranks: Pointer, runs: Scalar, counts: Pointer, tables: Pointer, table_stride: Scalar, chosen: Pointer,
    SEQUENCES: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the slots of the ranks above the k-th largest, and of the first few that equal it, in their order."""
    await_inputs()
    row = first_row + tl.program_id(0)
    sequence, seen = _find(query_lengths, context_lengths, sequences, row, SEQUENCES)
    table, chosen = tables + sequence * table_stride, chosen + row.to(tl.int64) * top_k
    if seen <= top_k:
        for first in range(tl.program_id(1) * _RUN, top_k, tl.num_programs(1) * _RUN):
            position = first + tl.arange(0, _RUN)
            slot = _slots(table, position, position < seen, BLOCK_SIZE)
            tl.store(chosen + position, tl.where(position < seen, slot, _NO_SLOT), position < top_k)
        return

    ranks += tl.program_id(0).to(tl.int64) * runs * _RUN
    bar, ties, higher, same = _narrow(counts + tl.program_id(0) * _DIGITS * tl.num_programs(1) * _BINS, _DIGITS, top_k)
    start, stop = _own_part(seen)
    for first in range(start, stop, _RUN):
        position = first + tl.arange(0, _RUN)
        rank = tl.load(ranks + position, position < stop, 0)
        is_higher, is_same = (position < stop) & (rank > bar), (position < stop) & (rank == bar)
        # Both running counts are found in one scan, in the halves of a word.
        marks = is_higher.to(tl.int32) + (is_same.to(tl.int32) << 16)
        before, total = tl.cumsum(marks, 0) - marks, tl.sum(marks, 0)
        same_before = same + (before >> 16)
        is_chosen = is_higher | (is_same & (same_before < ties))
        place = higher + (before & 0xFFFF) + tl.minimum(same_before, ties)
        tl.store(chosen + place, _slots(table, position, is_chosen, BLOCK_SIZE), is_chosen)
        higher, same = higher + (total & 0xFFFF), same + (total >> 16)
