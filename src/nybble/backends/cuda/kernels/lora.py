"""Batched LoRA in two launches, as in Punica (Chen et al., 2023): shrink to the rank, and expand onto the product.

There is a program for each tile of tokens and each slot. It ends at once if none of its tokens has that slot, so the
grid does not depend on the mix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar, await_inputs, overlapped
from nybble.backends.operands import LoraSlots

_ROWS = tl.constexpr(16)
_RANKS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_MOST_SPLITS = 8  # A few tokens are one tile, so the inputs are shared among programs.
_FEWEST_STEPS = 4  # Of one split.


def add_low_rank(x: Tensor, y: Tensor, updates: LoraSlots, slots: Tensor) -> None:
    (tokens, outputs), (count, most_rank, inputs) = y.shape, updates.down.shape
    tiles, steps = triton.cdiv(tokens, _ROWS.value), triton.cdiv(inputs, _COLUMNS.value)
    splits = max(1, min(_MOST_SPLITS, steps // _FEWEST_STEPS))
    partials = x.new_empty(tokens, splits, most_rank, dtype=torch.float32)
    overlapped(_shrink, (tiles, splits * triton.cdiv(most_rank, _RANKS.value), count))(
        *(x, updates.down, updates.ranks, slots, partials, tokens, inputs, x.stride(0), most_rank, splits),
    )
    overlapped(_expand, (tiles, triton.cdiv(outputs, _COLUMNS.value), count))(
        *(partials, updates.up, updates.ranks, slots, y, tokens, outputs, y.stride(0), most_rank, splits),
    )


@triton.jit
def _own_rows(ranks: Pointer, slots: Pointer, tokens: Scalar) -> tuple[Block, Block, Scalar]:
    """The program's tokens as a column, which of them have its slot, and that slot's rank: 0 if none has."""
    token, slot = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None], tl.program_id(2)
    is_own = tl.load(slots + token, token < tokens, -1) == slot
    return token, is_own, tl.load(ranks + slot) * tl.max(is_own.to(tl.int32))


@triton.jit(do_not_specialize=["ranks", "tokens", "splits"])
def _shrink(
    x: Pointer, down: Pointer, ranks: Pointer, slots: Pointer, partials: Pointer,
    tokens: Scalar, inputs: Scalar, x_stride: Scalar, most_rank: Scalar, splits: Scalar,
) -> None:  # fmt: skip
    await_inputs()
    token, is_own, rank = _own_rows(ranks, slots, tokens)
    split, first = tl.program_id(1) % splits, tl.program_id(1) // splits * _RANKS
    if first >= rank:
        return
    short, steps = first + tl.arange(0, _RANKS)[None, :], tl.cdiv(inputs, _COLUMNS)
    down += (tl.program_id(2).to(tl.int64) * most_rank + short) * inputs
    sums = tl.zeros((_ROWS, _RANKS), tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        k = step * _COLUMNS + tl.arange(0, _COLUMNS)
        activations = tl.load(x + token * x_stride + k[None, :], is_own & (k < inputs)[None, :], 0.0)
        weights = tl.load(down + k[:, None], (short < rank) & (k < inputs)[:, None], 0.0)
        sums = tl.dot(activations, weights, sums, input_precision="ieee")
    tl.store(partials + (token * splits + split) * most_rank + short, sums, is_own & (short < rank))


@triton.jit(do_not_specialize=["ranks", "tokens", "splits"])
def _expand(
    partials: Pointer, up: Pointer, ranks: Pointer, slots: Pointer, y: Pointer,
    tokens: Scalar, outputs: Scalar, y_stride: Scalar, most_rank: Scalar, splits: Scalar,
) -> None:  # fmt: skip
    await_inputs()
    token, is_own, rank = _own_rows(ranks, slots, tokens)
    if rank == 0:
        return
    output = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    up += tl.program_id(2).to(tl.int64) * most_rank * outputs + output
    y += token * y_stride + output
    sums = tl.load(y, is_own & (output < outputs), 0.0).to(tl.float32)
    for first in range(0, rank, _RANKS):
        short = first + tl.arange(0, _RANKS)
        is_short, shorts = short < rank, tl.zeros((_ROWS, _RANKS), tl.float32)
        for split in range(splits):
            place = (token * splits + split) * most_rank + short[None, :]
            shorts += tl.load(partials + place, is_own & is_short[None, :], 0.0)
        weights = tl.load(up + short[:, None] * outputs, is_short[:, None] & (output < outputs), 0.0)
        sums = tl.dot(shorts.to(weights.dtype), weights, sums, input_precision="ieee")
    tl.store(y, sums, is_own & (output < outputs))
