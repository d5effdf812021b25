"""PagedAttention and bidirectional attention on an NPU, by the vendor's fused attention operator.

Sequences are packed end to end and described by their lengths, and the causal mask is one constant triangle. That
layout (TND) has no large heads. Those take another (BSND), in which a call's sequences have equally many queries.
So do prompts in which an image's tokens see each other, since only that layout takes a mask of any shape.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nybble.backends.ascend import limits
from nybble.core.batch import Batch, KVCache, Lengths

_MASK_SIDE = 2048
_MASK_BYTES = 2**24  # Of a mask that is made for one call.
_CAUSAL, _BAND = 3, 4  # Both are aligned at the last query and the last key.


@dataclass(frozen=True, kw_only=True)
class PaddedCache(KVCache):
    head_size: int  # Without the padding.


class NpuAttention:
    """Calls the operator. Queries, keys, values and results are [tokens, heads, size]."""

    def __init__(self, npu: Any, device: torch.device) -> None:
        self._npu = npu
        self._causal_mask = torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8).triu(1).to(device)

    def call(self, queries: Tensor, keys: Tensor, values: Tensor, new: Sequence[int], **more: Any) -> list[Tensor]:
        """Returns the result and, if asked, each query's log-sum-exp. `new` counts each sequence's queries."""
        results: list[Tensor] = self._npu.npu_fused_infer_attention_score(
            *(queries, keys, values),
            input_layout="TND",
            num_heads=queries.shape[1],
            actual_seq_lengths=list(accumulate(new)),
            **more,
        )
        return results

    def causal(self, window: int | None = None) -> dict[str, Any]:
        return self.band(window - 1, 0) if window else {"atten_mask": self._causal_mask, "sparse_mode": _CAUSAL}

    def band(self, before: int, after: int) -> dict[str, Any]:
        """A query sees its own position, and so many on each side."""
        return {"atten_mask": self._causal_mask, "sparse_mode": _BAND, "pre_tokens": before, "next_tokens": after}

    def paged(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
        ahead: Tensor | None,
    ) -> Tensor:
        batch, ahead = _within_window(batch, window), ahead if max(batch.lengths).new > 1 else None
        is_packed = queries.shape[2] == limits.HEAD_SIZE and ahead is None
        keys, values, results = cache.keys.flatten(2), cache.values.flatten(2), []
        for sequences, rows in split_into_calls(batch.lengths, len(keys), of_one_length=not is_packed):
            new, contexts = zip(*batch.lengths[sequences], strict=True)
            tables = batch.block_tables[sequences]
            more: dict[str, Any] = {"actual_seq_lengths_kv": list(contexts), "block_size": limits.BLOCK_SIZE}
            more |= {"block_table": tables, "num_key_value_heads": cache.keys.shape[2]}
            more |= {"scale": scale, "softmax_lse_flag": sinks is not None}
            if is_packed:
                y, log_totals = self.call(queries[rows], keys, values, new, **more, **self.causal(window))
                results.append(y if sinks is None else _with_sinks(y, log_totals, sinks))
                continue
            by_sequence = queries[rows].unflatten(0, (len(new), -1))
            attend = partial(self._call_by_sequence, keys=keys, values=values, sinks=sinks)
            if (ahead is not None) if new[0] > 1 else window:  # In this layout a lone query ignores the band.
                tables = more["block_table"] = tables[:, : _blocks(max(contexts))].contiguous()
                later = 0 if ahead is None else ahead[rows].view(len(new), -1)
                masks = _masks(batch.context_lengths[sequences], new[0], tables.shape[1], window, later)
                y = joined([attend(by_sequence[:, some], atten_mask=mask, **more) for some, mask in masks], 1)
            else:
                y = attend(by_sequence, **more, **(self.causal(window) if new[0] > 1 else {}))
            results.append(y.flatten(0, 1))
        return joined(results)

    def bidirectional(
        self, queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int], scale: float, window: int | None
    ) -> Tensor:
        results = []
        for segments, rows in split_into_calls([Lengths(each, 0) for each in lengths]):
            y, _ = self.call(
                *(queries[rows], keys[rows], values[rows], lengths[segments]),
                actual_seq_lengths_kv=list(accumulate(lengths[segments])),
                num_key_value_heads=keys.shape[1],
                scale=scale,
                **(self.band(window - 1, window - 1) if window else {}),
            )
            results.append(y)
        return joined(results)

    def _call_by_sequence(
        self, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, **more: Any
    ) -> Tensor:
        """The queries and the result are [sequences, tokens, heads, size]."""
        y: Tensor
        y, log_totals = self._npu.npu_fused_infer_attention_score(
            queries.contiguous(), keys, values, input_layout="BSND", num_heads=queries.shape[2], **more
        )
        return y if sinks is None else _with_sinks(y, log_totals.transpose(1, 2), sinks)


def _with_sinks(y: Tensor, log_totals: Tensor, sinks: Tensor) -> Tensor:
    """Leaves a result the share of the softmax that its sink does not take. The vendor's own sinks are bfloat16."""
    return y.mul_((log_totals - sinks[:, None]).sigmoid())


def _masks(
    contexts: Tensor, new: int, blocks: int, window: int | None, ahead: Tensor | int
) -> Iterator[tuple[slice, Tensor]]:
    """Yields a few of each sequence's `new` queries at a time, and which slots of its `blocks` are hidden from them."""
    other = torch.arange(blocks * limits.BLOCK_SIZE, dtype=torch.int32, device=contexts.device)
    own = contexts[:, None] - new + other[:new]
    last, at_once = own + ahead, max(1, _MASK_BYTES // (len(contexts) * len(other)))
    for first in range(0, new, at_once):
        some = slice(first, first + at_once)
        hidden = other > last[:, None, some, None]
        yield some, hidden.logical_or_(other <= own[:, None, some, None] - window) if window else hidden


def _within_window(batch: Batch, window: int | None) -> Batch:
    """Drops the blocks that no query sees. The operator would count them, and a window's cache has too few for that."""
    size = limits.BLOCK_SIZE
    if not window or all(context - new - window + 1 < size for new, context in batch.lengths):
        return batch
    lengths = [
        Lengths(new, context - max(0, context - new - window + 1) // size * size) for new, context in batch.lengths
    ]
    tables, contexts = batch.block_tables[: len(lengths)], batch.context_lengths[: len(lengths)]
    dropped = (contexts - batch.query_lengths[: len(lengths)] - (window - 1)).clamp(min=0) // size
    columns = dropped[:, None] + torch.arange(_blocks(max(each.context for each in lengths)), device=tables.device)
    tables = tables.gather(1, columns.clamp(max=tables.shape[1] - 1))
    return replace(batch, lengths=lengths, block_tables=tables, context_lengths=contexts - dropped * size)


def _blocks(tokens: int) -> int:
    return math.ceil(tokens / limits.BLOCK_SIZE)


def split_into_calls(
    lengths: Sequence[Lengths], num_kv_blocks: float = math.inf, *, of_one_length: bool = False
) -> Iterator[tuple[slice, slice]]:
    """Yields the sequences and the rows of each call to the operator. Packed sequences nearly always take one call.

    A call's sequences may not have more blocks between them than the cache has, as they can if they share a prefix.
    """
    first = first_row = row = blocks = 0
    for index, (new, context) in enumerate(lengths):
        own, differs = _blocks(context), of_one_length and new != lengths[first].new
        if index - first == limits.MOST_SEQUENCES or blocks + own > num_kv_blocks or differs:
            yield slice(first, index), slice(first_row, row)
            first, first_row, blocks = index, row, 0
        row, blocks = row + new, blocks + own
    yield slice(first, len(lengths)), slice(first_row, row)


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def padded(x: Tensor, size: int) -> Tensor:
    """Pads each head with zeros, which change no score and no other part of a result. Returns it contiguous."""
    return x.contiguous() if x.shape[-1] == size else functional.pad(x, (0, size - x.shape[-1]))


def pad_for_kv_cache(x: Tensor, size: int) -> Tensor:
    """Pads keys or values, and makes infinities NaN: that fails the request, where a score of -inf would not."""
    return padded(x.nan_to_num(math.nan, math.nan, math.nan), size)
