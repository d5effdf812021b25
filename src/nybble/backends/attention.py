"""The parts of the reference's attention: RoPE, writing and reading the paged KV cache, masks, and attention itself."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from nybble.core.batch import Batch, KVCache


def apply_rope(x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
    """Rotary position embedding (RoPE), which rotates dimension i of a head together with i + half."""
    (cos, sin), size = cos_sin[:, None].chunk(2, 2), cos_sin.shape[1]
    first, second, rest = x.unflatten(1, (-1, head_size)).tensor_split([size // 2, size], 2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).flatten(1)


def write_kv(cache: KVCache, keys: Tensor, values: Tensor, batch: Batch) -> None:
    """Writes to the batch's slots. What the cache's type cannot hold becomes NaN, which fails the request."""
    for side, (pages, new) in enumerate([(cache.keys, keys), (cache.values, values)]):
        rows = new.unflatten(1, pages.shape[2:])
        if cache.scales is None:
            rows = rows.where(rows.abs() <= torch.finfo(pages.dtype).max, math.nan)
        else:
            scales = rows.abs().amax(2, keepdim=True) / 127
            cache.scales[side].flatten(0, 1)[batch.slot_mapping] = scales.where(scales.isfinite(), math.nan)
            rows = (rows / scales).nan_to_num().round().clamp(-127, 127)
        pages.flatten(0, 1)[batch.slot_mapping] = rows.to(pages.dtype)


def read_kv(queries: Tensor, cache: KVCache, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields each sequence's queries, and the keys and values of its whole context, by its block table."""
    for (new, length), table in zip(batch.lengths, batch.block_tables, strict=False):
        blocks = table[: math.ceil(length / cache.keys.shape[1])]
        keys, values = cache.keys[blocks].float(), cache.values[blocks].float()
        if cache.scales is not None:
            keys, values = keys * cache.scales[0, blocks], values * cache.scales[1, blocks]
        yield queries[:new], keys.flatten(0, 1)[:length], values.flatten(0, 1)[:length]
        queries = queries[new:]


def causal_mask(queries: Tensor, keys: Tensor, window: int | None = None, ahead: Tensor | int = 0) -> Tensor:
    """Which keys each query sees, with the queries at the last positions."""
    other = torch.arange(len(keys), device=keys.device)
    own = other[-len(queries) :, None]
    return (other <= own + ahead) & (other > own - (window or len(keys)))


def distance_mask(queries: Tensor, window: int | None, bias: Tensor | None) -> Tensor | None:
    """What is added to the scores of attention in both directions, by the distance from a query to a key."""
    if window is None and bias is None:
        return None
    rows = torch.arange(len(queries), device=queries.device)
    distances = rows - rows[:, None]
    added = queries.new_zeros(1, 1) if bias is None else bias
    reach = added.shape[1] // 2
    added = added[:, distances.clamp(-reach, reach) + reach]
    return added.masked_fill(distances.abs() >= (window or len(rows)), -math.inf)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Grouped-query attention over [positions, heads, size]. A soft cap or sinks need a mask of booleans."""
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    if soft_cap is None and sinks is None:
        attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    else:
        assert mask is not None
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * scale
        scores = (torch.tanh(scores / soft_cap) * soft_cap if soft_cap else scores).masked_fill(~mask, -math.inf)
        total = scores.logsumexp(3, keepdim=True)
        attended = (scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))).exp() @ v
    return attended[0].transpose(0, 1).flatten(1)
