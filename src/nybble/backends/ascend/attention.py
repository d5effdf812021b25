"""PagedAttention and bidirectional attention on an NPU, by the vendor's fused attention operator.

Sequences are packed end to end and described by their lengths, and the causal mask is one constant triangle. That
layout (TND) has no large heads. Those take another (BSND), in which a call's sequences have equally many queries.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nybble.backends.ascend import limits
from nybble.core.batch import Batch, KVCache, Lengths

_MASK_SIDE = 2048
_CAUSAL, _BAND = 3, 4  # Both are aligned at the last query and the last key.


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
        band = {"sparse_mode": _BAND, "pre_tokens": window - 1, "next_tokens": 0} if window else {}
        return {"atten_mask": self._causal_mask, "sparse_mode": _CAUSAL} | band

    def paged(self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None) -> Tensor:
        batch, is_packed = _within_window(batch, window), queries.shape[2] == limits.HEAD_SIZE
        keys, values, results = cache.keys.flatten(2), cache.values.flatten(2), []
        for sequences, rows in split_into_calls(batch.lengths, len(keys), of_one_length=not is_packed):
            new, contexts = zip(*batch.lengths[sequences], strict=True)
            tables = batch.block_tables[sequences]
            more = {"actual_seq_lengths_kv": list(contexts), "block_size": limits.BLOCK_SIZE, "scale": scale}
            more |= {"block_table": tables, "num_key_value_heads": cache.keys.shape[2]}
            if is_packed:
                results.append(self.call(queries[rows], keys, values, new, **more, **self.causal(window))[0])
                continue
            if new[0] > 1:
                more |= self.causal(window)
            elif window:  # In this layout a lone query ignores the band, and takes a mask as wide as the tables.
                tables = more["block_table"] = tables[:, : _blocks(max(contexts))].contiguous()
                positions = torch.arange(tables.shape[1] * limits.BLOCK_SIZE, dtype=torch.int32, device=tables.device)
                more["atten_mask"] = positions < batch.context_lengths[sequences, None, None, None] - window
            by_sequence = queries[rows].unflatten(0, (len(new), -1))
            y, _ = self._npu.npu_fused_infer_attention_score(
                by_sequence, keys, values, input_layout="BSND", num_heads=queries.shape[1], **more
            )
            results.append(y.flatten(0, 1))
        return joined(results)

    def unmasked(self, queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int], scale: float) -> Tensor:
        results = []
        for segments, rows in split_into_calls([Lengths(each, 0) for each in lengths]):
            y, _ = self.call(
                *(queries[rows], keys[rows], values[rows], lengths[segments]),
                actual_seq_lengths_kv=list(accumulate(lengths[segments])),
                num_key_value_heads=keys.shape[1],
                scale=scale,
            )
            results.append(y)
        return joined(results)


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


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def padded(x: Tensor, size: int) -> Tensor:
    """Pads each head with zeros, which change no score and no other part of a result. Returns it contiguous."""
    return x.contiguous() if x.shape[-1] == size else functional.pad(x, (0, size - x.shape[-1]))


def pad_for_kv_cache(x: Tensor, size: int) -> Tensor:
    """Pads keys or values, and makes infinities NaN: that fails the request, where a score of -inf would not."""
    return padded(x.nan_to_num(math.nan, math.nan, math.nan), size)
