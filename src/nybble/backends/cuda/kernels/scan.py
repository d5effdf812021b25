"""Gated DeltaNet (Yang et al., 2024) and Mamba-2 (Dao and Gu, 2024), as one linear recurrence.

A head's state S is [key size, value size]. Each token makes it `decay * S + outer(k, u)`, and outputs `q @ S`.

- In Mamba-2, q is C, k is B, and the update u is the time step times x.
- In the delta rule, q and k have unit length, and u is `beta * (v - k @ (decay * S))`.

The columns of S are independent. A program keeps some in registers for all of a sequence's tokens, so it reads them
once, and no other program touches them. One launch takes the sequences that decode, a token at a time. Another takes
the prompts, a chunk at a time, on the tensor cores. A chunk ends early at a token whose state is to be stored.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends import recurrent
from nybble.backends.cuda import tiles
from nybble.backends.cuda.kernels.attention import SMALLEST_DOT, only_decodes
from nybble.backends.cuda.kernels.common import (
    Block,
    Pointer,
    Scalar,
    await_inputs,
    block_size,
    locate,
    overlapped,
    sum_before,
    zero_rows,
)
from nybble.core.batch import Batch
from nybble.core.devices import Gpu

_EPSILON = tl.constexpr(recurrent.UNIT_LENGTH_EPSILON)


def scan(
    gpu: Gpu,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    dt: Tensor,
    rates: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    batch: Batch,
    *,
    beta: Tensor | None = None,
    skip: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """With `beta` it is the delta rule, and with `skip` it is Mamba-2. In float32, prompts too go a token at a time."""
    y, (_, heads, key_size, value_size) = values.new_empty(values.shape), states.shape
    tokens, sequences, key_block = len(y), len(batch.query_lengths), block_size(key_size, SMALLEST_DOT)

    def launch(tile: tiles.Tile, fewest: int, most: int) -> None:
        columns = min(tile.columns, block_size(value_size, SMALLEST_DOT))
        across = heads * triton.cdiv(value_size, columns)
        overlapped(_scan, (across, tiles.grid_height(gpu, tile, across, min(sequences, tokens // fewest))))(
            *(queries, keys, values, dt, beta, rates, dt_bias, skip, states, y),
            *(batch.query_lengths, batch.state_reads, batch.state_writes, sequences, tokens, fewest, most),
            *(0 if x is None else x.stride(0) for x in (queries, keys, values, dt, beta)),
            *map(float, dt_limit),
            HEADS=heads,
            GROUP=heads * key_size // keys.shape[1],
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            SEQUENCES=block_size(sequences, 256),
            ROWS=tile.rows,
            KEY_BLOCK=key_block,
            COLUMNS=columns,
            **tile.options,
        )

    short = tokens if y.dtype == torch.float32 else tiles.MOST_DECODE_TOKENS
    launch(tiles.decode_scan(key_block), 1, short)
    if tokens > short and not only_decodes(batch):
        launch(tiles.prefill_scan(key_block), short + 1, tokens)
    return y


@triton.jit(do_not_specialize=["sequences", "tokens", "fewest", "most"])
def _scan(
    queries: Pointer, keys: Pointer, values: Pointer, dt: Pointer, beta: Pointer,
    rates: Pointer, dt_bias: Pointer, skip: Pointer, states: Pointer, y: Pointer,
    query_lengths: Pointer, state_reads: Pointer, state_writes: Pointer,
    sequences: Scalar, tokens: Scalar, fewest: Scalar, most: Scalar,
    query_stride: Scalar, key_stride: Scalar, value_stride: Scalar, dt_stride: Scalar, beta_stride: Scalar,
    least_step: Scalar, most_step: Scalar,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SEQUENCES: tl.constexpr, ROWS: tl.constexpr, KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some columns of one head, for some of the sequences that have from `fewest` to `most` tokens.

    The state, the values and the outputs are held transposed, so that the state is the first operand of its products.
    """
    DELTA: tl.constexpr = beta is not None
    TILES: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    STATE_SIZE: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    head, column = tl.program_id(0) // TILES, tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    key, row, each = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, ROWS), tl.arange(0, SEQUENCES)
    key_column, is_key = head // GROUP * KEY_SIZE + key, key < KEY_SIZE
    value_column, is_value = head * VALUE_SIZE + column, column < VALUE_SIZE
    cell, is_cell = (head * KEY_SIZE + key) * VALUE_SIZE + column, is_key & is_value
    await_inputs()
    all_new = tl.load(query_lengths + each, each < sequences, 0)
    is_taken = ((all_new >= fewest) & (all_new <= most)).to(tl.int32)
    rate, step_bias = tl.load(rates + head), tl.load(dt_bias + head)

    for item in range(tl.program_id(1), tl.sum(is_taken, 0), tl.num_programs(1)):
        sequence = locate(is_taken, item)[0]
        read = tl.load(state_reads + sequence).to(tl.int64)
        state = tl.load(states + read * STATE_SIZE + cell, is_cell & (read >= 0), 0.0)
        first = sum_before(all_new, sequence)
        stop = first + tl.load(query_lengths + sequence)
        while first < stop:
            count = 1 if ROWS == 1 else _chunk_length(state_writes + first, stop - first, ROWS)
            token, is_token = (first + row).to(tl.int64), row < count
            write = tl.load(state_writes + first + count - 1).to(tl.int64)
            q = tl.load(queries + token[:, None] * query_stride + key_column, is_token[:, None] & is_key, 0.0)
            k = tl.load(keys + token[:, None] * key_stride + key_column, is_token[:, None] & is_key, 0.0)
            v = tl.load(values + token[None, :] * value_stride + value_column, is_token[None, :] & is_value, 0.0)
            step = _softplus(tl.load(dt + token * dt_stride + head, is_token, 0.0).to(tl.float32) + step_bias)
            step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
            log_decay = tl.where(is_token, rate * step, 0.0)

            gain = step
            if DELTA:
                gain = tl.sigmoid(tl.load(beta + token * beta_stride + head, is_token, 0.0).to(tl.float32))
                q, k = _unit_length(q), _unit_length(k)
            if ROWS == 1:
                state, output = _take_token(state, q, k, v, log_decay, gain, DELTA)
            else:
                state, output = _take_chunk(state, q, k, v, log_decay, gain, DELTA)
            output = output * KEY_SIZE**-0.5 if DELTA else output + tl.load(skip + head) * v.to(tl.float32)

            tl.store(y + token[None, :] * (HEADS * VALUE_SIZE) + value_column, output, is_token[None, :] & is_value)
            if write >= 0:
                tl.debug_barrier()  # Every thread has read the state before any overwrites it.
                tl.store(states + write * STATE_SIZE + cell, state, is_cell)
            first += count
    if ROWS == 1:
        zero_rows(y + value_column, is_value, tl.sum(all_new, 0), tokens, HEADS * VALUE_SIZE)


@triton.jit
def _take_token(
    state: Block, q: Block, k: Block, v: Block, log_decay: Block, gain: Block, DELTA: tl.constexpr
) -> tuple[Block, Block]:
    """The recurrence itself, in float32. Returns the next state and the output. `gain` is beta, or the time step."""
    q, k, update = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
    state *= tl.exp(log_decay)
    if DELTA:
        update -= tl.sum(state * k, 1, keep_dims=True)
    state += gain * update * k
    return state, tl.sum(state * q, 1, keep_dims=True)


@triton.jit
def _take_chunk(
    state: Block, q: Block, k: Block, v: Block, log_decay: Block, gain: Block, DELTA: tl.constexpr
) -> tuple[Block, Block]:
    """The same for a chunk, as causal attention within it plus the state before it: state space duality (SSD).

    Each update of the delta rule depends on those before it, so together they solve a triangular system: the WY
    representation. Operands are rounded to the activations' type, and sums are float32.
    """
    q, k, rounded_state, row = q.to(v.dtype), k.to(v.dtype), state.to(v.dtype), tl.arange(0, q.shape[0])
    # How much is left of the state at each token, of each token at the end, and of each token at each later one.
    so_far, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)
    since_start, until_end = tl.exp(so_far)[None, :], tl.exp(whole - so_far)[None, :]
    between = tl.where(row[:, None] <= row[None, :], tl.exp(so_far[None, :] - so_far[:, None]), 0.0)

    scores = (between * tl.dot(k, tl.trans(q))).to(v.dtype)
    if DELTA:
        inverse = _invert(gain[None, :] * between * tl.dot(k, tl.trans(k)))
        errors = v.to(tl.float32) - since_start * tl.dot(rounded_state, tl.trans(k))
        updates = tl.dot((gain[None, :] * errors).to(v.dtype), inverse.to(v.dtype))
    else:
        updates = gain[None, :] * v.to(tl.float32)
    output = tl.dot(updates.to(v.dtype), scores, since_start * tl.dot(rounded_state, tl.trans(q)))

    # The state outlasts the step, so it also takes in what rounding the updates left over.
    updates *= until_end
    rounded = updates.to(v.dtype)
    state = tl.dot(rounded, k, tl.exp(whole) * state)
    return tl.dot((updates - rounded.to(tl.float32)).to(v.dtype), k, state), output


@triton.jit
def _invert(a: Block) -> Block:
    """The inverse of the matrix that has ones on its diagonal, `a` above it, and zeros below.

    This is blockwise inversion: the inverted blocks on the diagonal double in size, by joining neighbours in pairs.
    """
    row, column = tl.arange(0, a.shape[0])[:, None], tl.arange(0, a.shape[0])[None, :]
    apart = tl.where(row <= column, row ^ column, -1)  # Its highest bit is the size of the two blocks that it joins.
    inverse, size = tl.where(apart == 0, 1.0, tl.where(apart == 1, -a, 0.0)), 2
    while size < a.shape[0]:
        joining = tl.where((apart >= size) & (apart < 2 * size), a, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining), inverse)
        size *= 2
    return inverse


@triton.jit
def _chunk_length(state_writes: Pointer, left: Scalar, ROWS: tl.constexpr) -> Scalar:
    """Of so many tokens that are `left`, those up to the first whose state is stored, and at most ROWS."""
    row = tl.arange(0, ROWS)
    return tl.min(tl.where(tl.load(state_writes + row, row < left, -1) >= 0, row + 1, tl.minimum(left, ROWS)), 0)


@triton.jit
def _unit_length(x: Block) -> Block:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _EPSILON)


@triton.jit
def _softplus(x: Block) -> Block:
    """Time steps are small, so the logarithm is corrected for what adding 1 rounded away, as in Kahan's log1p."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(1 + small) * small / rounded)
