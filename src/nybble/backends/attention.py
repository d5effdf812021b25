"""The parts of the reference's attention: RoPE, writing and reading the paged KV cache, masks, and attention itself."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from nybble.core.batch import Batch, KVCache

_SCORES_AT_ONCE = 2**24


def apply_rope(x: Tensor, cos_sin: Tensor, head_size: int, *, interleaved: bool = False) -> Tensor:
    """Rotary position embedding (RoPE), which rotates dimension i of a head together with i + half.

    An `interleaved` pair is read from 2i and 2i + 1 instead. Scores do not change, if queries and keys are alike.
    """
    (cos, sin), size = cos_sin[:, None].chunk(2, 2), cos_sin.shape[1]
    first, second, rest = x.unflatten(1, (-1, head_size)).tensor_split([size // 2, size], 2)
    if interleaved:
        first, second = torch.cat([first, second], 2).unflatten(2, (-1, 2)).unbind(3)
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


def rotate_and_cache_latents(
    queries: Tensor, latents: Tensor, keys: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch, nope_size: int,
    *, interleaved: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """How MLA begins. Returns the queries' parts without and with RoPE, as [tokens, heads, size] in float32."""
    size = cos_sin.shape[1]
    write_kv(cache, apply_rope(keys, cos_sin, size, interleaved=interleaved), latents.float(), batch)
    nope, rope = queries.float().unflatten(1, (-1, nope_size + size)).tensor_split([nope_size], 2)
    return nope, apply_rope(rope.flatten(1), cos_sin, size, interleaved=interleaved).view(rope.shape)


def read_kv(queries: Tensor, cache: KVCache, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields each sequence's queries, and the keys and values of its whole context, by its block table."""
    for (new, length), table in zip(batch.lengths, batch.block_tables, strict=False):
        blocks = table[: math.ceil(length / cache.keys.shape[1])]
        keys, values = cache.keys[blocks].float(), cache.values[blocks].float()
        if cache.scales is not None:
            keys, values = keys * cache.scales[0, blocks], values * cache.scales[1, blocks]
        yield queries[:new], keys.flatten(0, 1)[:length], values.flatten(0, 1)[:length]
        queries = queries[new:]


def query_blocks(queries: Tensor, keys: Tensor) -> list[slice]:
    """The rows to attend for at a time, so that the scores of a long prompt are never whole."""
    rows = max(1, _SCORES_AT_ONCE // (queries.shape[1] * len(keys)))
    return [slice(first, first + rows) for first in range(0, len(queries), rows)]


def workspace_bytes(query_heads: int, kv_width: int, context: int) -> int:
    """What paged attention holds at once: a few float32 copies of a block's scores, and of a sequence's KV cache."""
    scores = min(query_heads * context**2, max(_SCORES_AT_ONCE, query_heads * context))
    return 4 * torch.float32.itemsize * (scores + kv_width * context)


def causal_mask(
    queries: Tensor, keys: Tensor, window: int | None = None, ahead: Tensor | int = 0, rows: slice = slice(None)
) -> Tensor:
    """Which keys those `rows` of the queries see, with the queries at the last positions."""
    other = torch.arange(len(keys), device=keys.device)
    own = other[-len(queries) :, None][rows]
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
    return added.masked_fill(distances.abs() >= (window or len(rows)), -math.inf)[None]  # An NPU takes no rank of 3.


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
        by_kv_head = 1, k.shape[1], -1
        scores = (q.reshape(*by_kv_head, q.shape[3]) @ k.mT * scale).view(*q.shape[:3], -1)
        scores = (torch.tanh(scores / soft_cap) * soft_cap if soft_cap else scores).masked_fill(~mask, -math.inf)
        total = scores.logsumexp(3, keepdim=True)
        weights = (scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))).exp()
        attended = (weights.view(*by_kv_head, len(keys)) @ v).view(*q.shape[:3], -1)
    return attended[0].transpose(0, 1).flatten(1)
