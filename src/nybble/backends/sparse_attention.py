"""The reference's DeepSeek Sparse Attention (DSA). It works on a few rows at a time, so any context fits in memory."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from nybble.core.batch import NO_SLOT, Batch

_MOST_SCORES = 2**21  # That are sorted at once, unless one row has more.
_MOST_VALUES = 2**23  # In any other temporary tensor.


def select(queries: Tensor, weights: Tensor, index_keys: Tensor, batch: Batch, top_k: int) -> Tensor:
    """`queries` are [tokens, heads, size], after RoPE. `index_keys` are the cache's, as [blocks, block size, size]."""
    chosen = torch.full((len(queries), top_k), NO_SLOT, dtype=torch.int32, device=queries.device)
    for rows, slots in _runs_of_rows(batch, index_keys.shape[1]):
        positions = torch.arange(len(slots), device=slots.device)
        own = positions[rows.start - rows.stop :, None]
        best = positions.expand(len(own), -1)
        if len(slots) > top_k:
            scores = _scores(queries[rows], weights[rows], index_keys.flatten(0, 1), slots)
            scores = scores.nan_to_num(math.inf, math.inf, -math.inf).masked_fill(positions > own, -math.inf)
            best = scores.argsort(descending=True, stable=True)[:, :top_k].sort().values
        chosen[rows, : best.shape[1]] = slots[best].masked_fill(best > own, NO_SLOT)
    return chosen


def _runs_of_rows(batch: Batch, block_size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields some rows of one sequence, and the slot of each position up to the last of them."""
    row = 0
    for (new, context), table in zip(batch.lengths, batch.block_tables, strict=False):
        offsets = torch.arange(block_size, dtype=torch.int32, device=table.device)
        slots = (table[: math.ceil(context / block_size), None] * block_size + offsets).flatten()
        step = max(1, _MOST_SCORES // context)
        for start in range(0, new, step):
            stop = min(start + step, new)
            yield slice(row + start, row + stop), slots[: context - new + stop]
        row += new


def _scores(queries: Tensor, weights: Tensor, keys: Tensor, slots: Tensor) -> Tensor:
    rows, heads, size = queries.shape
    parts = slots.split(max(1, _MOST_VALUES // max(rows * heads, size)))
    return torch.cat([(weights[:, None] @ (queries @ keys[part].float().T).relu())[:, 0] for part in parts], 1)


def attend(nope: Tensor, rope: Tensor, weight: Tensor, keys: Tensor, latents: Tensor, chosen: Tensor) -> Tensor:
    """MLA's absorbed form. `nope` and `rope` are the scaled queries' parts, and `keys` and `latents` are by slot."""
    key_weight, value_weight = weight.unflatten(0, (nope.shape[1], -1)).tensor_split([nope.shape[2]], 1)
    step = max(1, _MOST_VALUES // (max(chosen.shape[1], nope.shape[1]) * latents.shape[1]))
    results = []
    for q_nope, q_rope, slots in zip(*(x.split(step) for x in (nope, rope, chosen)), strict=True):
        is_spare = slots == NO_SLOT
        read = slots.where(~is_spare, slots[:, :1])  # Any other slot may hold NaN, which a weight of 0 would keep.
        seen = latents[read].float()
        scores = (q_nope.transpose(0, 1) @ key_weight).transpose(0, 1) @ seen.mT + q_rope @ keys[read].float().mT
        attended = scores.masked_fill(is_spare[:, None], -math.inf).softmax(2) @ seen
        results.append((attended.transpose(0, 1) @ value_weight.mT).transpose(0, 1).flatten(1))
    return torch.cat(results)
