"""Sorting-free top-k and top-p sampling, as in FlashInfer, and the grammar's token bitmask, as in XGrammar.

Many programs apply the penalties, and note the best logit of each run of tokens. One program for each row then finds
the cut of top-k and top-p by bisection, on the gap between a logit and the best. Each cut that it tries reads only the
runs whose best is within it, which are usually few. backends/sampling.py defines the result.
"""

import triton
import triton.language as tl
from torch import Tensor

from nybble.backends import sampling
from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar, block_size
from nybble.backends.sampling import SamplerState, SamplingMetadata

_MOST_RUNS = 1024
_VALUES = 4096  # That a program reads at a time.
_FIELDS = tl.constexpr(len(SamplingMetadata._fields))
_HAS_BIAS, _REPETITION, _FREQUENCY, _PRESENCE, _INVERSE_TEMPERATURE, _MAX_GAP, _TOP_K, _TOP_P, _LOW, _HIGH = map(
    tl.constexpr, range(len(SamplingMetadata._fields))
)
_MIXER_0, _MIXER_1, _MIXER_2 = map(tl.constexpr, sampling.MIXERS)
_TO_UNIT = tl.constexpr(sampling.TO_UNIT)
_ONE_OUTPUT = tl.constexpr(sampling.ONE_OUTPUT)
_NOT_FINITE, _NO_TOKEN_LEFT = tl.constexpr(sampling.NOT_FINITE), tl.constexpr(sampling.NO_TOKEN_LEFT)
_LARGEST = tl.constexpr(3.4e38)


def apply_token_bitmask(logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
    size = logits.shape[1]
    _apply_token_bitmask[len(rows), triton.cdiv(size, _VALUES)](logits, rows, bitmask, SIZE=size, BLOCK=_VALUES)


def sample(logits: Tensor, slots: Tensor, metadata: Tensor, state: SamplerState) -> Tensor:
    (rows, size), (counts, biases, last_tokens) = logits.shape, state
    run = max(128, block_size(size) // _MOST_RUNS)
    runs, at_once = block_size(triton.cdiv(size, run), 32), max(1, _VALUES // run)
    shape = {"SIZE": size, "RUN": run, "RUNS": runs, "AT_ONCE": at_once, "num_warps": 8}
    peaks, lists, tokens = logits.new_empty(rows, runs), slots.new_empty(rows, runs), slots.new_empty(rows)
    _penalize[rows, triton.cdiv(size, run * at_once)](logits, peaks, slots, metadata, counts, biases, **shape)
    _sample[rows,](logits, peaks, lists, slots, metadata, counts, last_tokens, tokens, **shape)
    return tokens


@triton.jit
def _apply_token_bitmask(
    logits: Pointer, rows: Pointer, bitmask: Pointer, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(bitmask + index * ((SIZE + 7) // 8) + token // 8, token < SIZE, 0).to(tl.int32)
    is_masked = (token < SIZE) & ((bits >> token % 8 & 1) == 0)
    tl.store(logits + tl.load(rows + index).to(tl.int64) * SIZE + token, -float("inf"), is_masked)


@triton.jit
def _has_penalties(options: Pointer) -> Scalar:
    is_counted = (tl.load(options + _FREQUENCY) != 0) | (tl.load(options + _PRESENCE) != 0)
    return is_counted | (tl.load(options + _REPETITION) != 1)


@triton.jit
def _penalize(
    logits: Pointer, peaks: Pointer, slots: Pointer, metadata: Pointer, counts: Pointer, biases: Pointer,
    SIZE: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """A row with no bias and no penalty reads nothing of its slot, and writes only its peaks."""
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    token, slot = run[:, None] * RUN + tl.arange(0, RUN)[None, :], tl.load(slots + row).to(tl.int64)
    options = metadata + row * _FIELDS
    has_bias, has_penalties = tl.load(options + _HAS_BIAS) != 0, _has_penalties(options)
    values = tl.load(logits + row * SIZE + token, token < SIZE, -float("inf"))
    if has_bias:
        bias = tl.load(biases + slot * SIZE + token, token < SIZE, 0.0)
        values = tl.where(bias == -float("inf"), bias, values + bias)
    if has_penalties:
        count, repetition = tl.load(counts + slot * SIZE + token, token < SIZE, 0), tl.load(options + _REPETITION)
        repeated = tl.clamp(tl.where(values > 0, values / repetition, values * repetition), -_LARGEST, _LARGEST)
        values = tl.where((count > 0) & (tl.abs(values) < float("inf")), repeated, values)
        outputs = (count // _ONE_OUTPUT).to(tl.float32)
        values -= tl.where(outputs > 0, outputs * tl.load(options + _FREQUENCY) + tl.load(options + _PRESENCE), 0.0)
    if has_bias | has_penalties:
        tl.store(logits + row * SIZE + token, values, token < SIZE)
    tl.store(peaks + row * RUNS + run, tl.max(tl.where(values == values, values, float("inf")), 1))


@triton.jit
def _sample(
    logits: Pointer, peaks: Pointer, lists: Pointer, slots: Pointer, metadata: Pointer,
    counts: Pointer, last_tokens: Pointer, tokens: Pointer,
    SIZE: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    row, run, index = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS), tl.arange(0, RUN)
    logits, options, listed = logits + row * SIZE, metadata + row * _FIELDS, lists + row * RUNS
    peak = tl.load(peaks + row * RUNS + run, run * RUN < SIZE, -float("inf"))
    best, top_k = tl.max(peak, 0), tl.load(options + _TOP_K)
    if tl.abs(best) == float("inf"):
        token = tl.where(best > 0, _NOT_FINITE, _NO_TOKEN_LEFT)
    elif top_k == 1:
        candidate = tl.min(tl.where(peak == best, run, RUNS), 0) * RUN + index
        token = tl.min(tl.where(tl.load(logits + candidate, candidate < SIZE, 0.0) == best, candidate, SIZE), 0)
    else:
        view = logits, listed, best - peak, best, tl.load(options + _INVERSE_TEMPERATURE)
        cut, top_p = tl.load(options + _MAX_GAP), tl.load(options + _TOP_P)
        count, mass = _measure(view, cut, SIZE, RUN, AT_ONCE)
        if count > top_k:
            cut, count, mass = _narrow(view, cut, count, mass, top_k, True, SIZE, RUN, AT_ONCE)
        if top_p < 1:
            cut, count, mass = _narrow(view, cut, count, mass, top_p * mass, False, SIZE, RUN, AT_ONCE)
        token = _race(view, cut, options, SIZE, RUN, AT_ONCE)

    slot = tl.load(slots + row).to(tl.int64)
    tl.store(tokens + row, token)
    tl.store(last_tokens + slot, tl.maximum(token, 0))
    if _has_penalties(options):
        tl.atomic_add(counts + slot * SIZE + tl.maximum(token, 0), _ONE_OUTPUT, sem="relaxed")


View = tuple[Pointer, Pointer, Block, Scalar, Scalar]  # Logits, room to list runs, each run's gap, the best, 1 / T.


@triton.jit
def _narrow(
    view: "View", cut: Scalar, count: Scalar, mass: Scalar, wanted: Scalar,
    BY_COUNT: tl.constexpr, SIZE: tl.constexpr, RUN: tl.constexpr, AT_ONCE: tl.constexpr,
) -> tuple[Scalar, Scalar, Scalar]:  # fmt: skip
    """The least cut that holds the `wanted` count or mass. Floats that are not negative are ordered as their bits."""
    too_few, low, high = 0.0, -1, cut.to(tl.int32, bitcast=True)
    while (high - low > 1) & (count > (wanted if BY_COUNT else too_few + 1)):
        middle = low + (high - low) // 2
        new_count, new_mass = _measure(view, middle.to(tl.float32, bitcast=True), SIZE, RUN, AT_ONCE)
        if (new_count if BY_COUNT else new_mass) >= wanted:
            high, count, mass = middle, new_count, new_mass
        else:
            low, too_few = middle, new_count
    return high.to(tl.float32, bitcast=True), count, mass


@triton.jit
def _measure(
    view: "View", cut: Scalar, SIZE: tl.constexpr, RUN: tl.constexpr, AT_ONCE: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """How many tokens are within a cut, and their total weight."""
    counts, masses, runs = (
        tl.zeros((AT_ONCE, RUN), tl.float32),
        tl.zeros((AT_ONCE, RUN), tl.float32),
        _list_runs(view, cut),
    )
    for first in range(0, runs, AT_ONCE):
        weights, _ = _weigh(view, cut, first, runs, SIZE, RUN, AT_ONCE)
        counts, masses = counts + (weights > 0).to(tl.float32), masses + weights
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def _race(
    view: "View", cut: Scalar, options: Pointer, SIZE: tl.constexpr, RUN: tl.constexpr, AT_ONCE: tl.constexpr
) -> Scalar:
    """The token with the most weight for its waiting time."""
    low, high = tl.load(options + _LOW).to(tl.int32), tl.load(options + _HIGH).to(tl.int32)
    fastest, leaders = tl.zeros((AT_ONCE, RUN), tl.float32), tl.zeros((AT_ONCE, RUN), tl.int32)
    runs = _list_runs(view, cut)
    for first in range(0, runs, AT_ONCE):
        weights, token = _weigh(view, cut, first, runs, SIZE, RUN, AT_ONCE)
        speeds = weights / _waiting_times(token, low, high)
        fastest, leaders = tl.maximum(speeds, fastest), tl.where(speeds > fastest, token, leaders)
    return tl.max(tl.where(fastest == tl.max(fastest), leaders, 0))


@triton.jit
def _waiting_times(token: Block, low: Scalar, high: Scalar) -> Block:
    x = (token + low) * _MIXER_0
    x = ((x ^ (x >> 16 & 0xFFFF)) + high) * _MIXER_1
    x = (x ^ (x >> 15 & 0x1FFFF)) * _MIXER_2
    u = (((x ^ (x >> 15 & 0x1FFFF)) & 0x7FFFFFFF).to(tl.float32) + 0.5) * _TO_UNIT
    # The short times win, and rounding 1 - u would spoil them. So they come from the series.
    return tl.where(u < 1 / 16, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5)))), -tl.log(1 - u))


@triton.jit
def _list_runs(view: "View", cut: Scalar) -> Scalar:
    """Lists the runs that have a token within the cut, and returns how many."""
    _, listed, gaps, _, _ = view
    is_within = (gaps <= cut).to(tl.int32)
    tl.debug_barrier()  # Other threads may still be reading the last list,
    tl.store(listed + tl.cumsum(is_within, 0) - 1, tl.arange(0, gaps.shape[0]), is_within != 0)
    tl.debug_barrier()  # and are about to read this one.
    return tl.sum(is_within, 0)


@triton.jit
def _weigh(
    view: "View", cut: Scalar, first: Scalar, runs: Scalar, SIZE: tl.constexpr, RUN: tl.constexpr, AT_ONCE: tl.constexpr
) -> tuple[Block, Block]:
    """The weights and the tokens of some listed runs. A token outside the cut weighs nothing."""
    logits, listed, _, best, inverse_temperature = view
    place = first + tl.arange(0, AT_ONCE)[:, None]
    token = tl.load(listed + place, place < runs, 0) * RUN + tl.arange(0, RUN)[None, :]
    gap = best - tl.load(logits + token, (place < runs) & (token < SIZE), -float("inf"))
    return tl.where(gap <= cut, tl.exp(-gap * inverse_temperature), 0.0), token
