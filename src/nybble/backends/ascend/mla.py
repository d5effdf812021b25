"""Multi-head latent attention (MLA) on an NPU.

Decode uses the absorbed form, which attends to the cached latents themselves. Prefill expands them into keys and
values, a chunk of the context at a time, and merges the chunks' results by their log-sum-exp.
"""

from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nybble.backends.ascend import limits
from nybble.backends.ascend.attention import NpuAttention, joined, pad_for_kv_cache, padded, split_into_calls
from nybble.backends.ascend.limits import BLOCK_SIZE, HEAD_SIZE, LATENT
from nybble.backends.operands import LatentHeads
from nybble.core.batch import Batch, KVCache, Lengths
from nybble.core.weights import FloatWeight

CONTEXT_CHUNK = 32 * BLOCK_SIZE  # The cached positions that are expanded at once.
_EXPANDED_TYPE = torch.bfloat16  # The vendor documents no other for this form.


@dataclass(frozen=True)
class NpuKvBProj:
    """kv_b_proj, as one matrix for each head's key and one for its value."""

    heads: LatentHeads
    keys: Tensor  # [heads, head size, latent size], padded to the operator's sizes.
    values: Tensor  # [heads, head size, latent size], padded.


def pack_kv_b_proj(weight: FloatWeight, heads: LatentHeads, dtype: torch.dtype, device: torch.device) -> NpuKvBProj:
    weights = padded(weight.values.to(dtype), LATENT.latent_size)
    by_head = weights.unflatten(0, (-1, heads.qk_nope_head_dim + heads.value_size))
    parts = by_head.tensor_split([heads.qk_nope_head_dim], 1)
    return NpuKvBProj(heads, *(functional.pad(x, (0, 0, 0, HEAD_SIZE - x.shape[1])).to(device) for x in parts))


@dataclass(frozen=True)
class _Tokens:
    """The attention inputs of some of a step's tokens, padded to the operator's sizes."""

    q_nope: Tensor  # [tokens, heads, size]
    q_rope: Tensor
    latents: Tensor  # [tokens, 1, size]
    keys: Tensor  # [tokens, 1, size]: the part with RoPE, which all heads share.

    def __getitem__(self, rows: slice) -> "_Tokens":
        return _Tokens(self.q_nope[rows], self.q_rope[rows], self.latents[rows], self.keys[rows])


@dataclass(frozen=True)
class NpuLatentAttention:
    """One layer's MLA, for one step."""

    npu: Any
    attention: NpuAttention
    kv_b_proj: NpuKvBProj
    cache: KVCache
    scale: float

    def attend(self, q_nope: Tensor, q_rope: Tensor, latents: Tensor, keys: Tensor, batch: Batch) -> Tensor:
        tokens = _Tokens(
            *(padded(q_nope, HEAD_SIZE), padded(q_rope, LATENT.rotary_size)),
            *(pad_for_kv_cache(latents, LATENT.latent_size), pad_for_kv_cache(keys, LATENT.rotary_size)),
        )
        for pages, new in (self.cache.values, tokens.latents), (self.cache.keys, tokens.keys):
            self.npu.npu_scatter_nd_update_(pages.flatten(0, 1), batch.slot_mapping[:, None], new)
        results, tables = [], batch.block_tables
        for decodes, group in groupby(batch.lengths, lambda each: each.new == 1):
            alike, form = list(group), self._absorbed if decodes else self._expanded
            for sequences, rows in split_into_calls(alike, len(self.cache.keys)):
                results.append(form(tokens[rows], alike[sequences], tables[sequences]))
            tokens, tables = tokens[rows.stop :], tables[sequences.stop :]
        return joined(results)[:, :, : self.kv_b_proj.heads.value_size]

    def _absorbed(self, tokens: _Tokens, lengths: list[Lengths], tables: Tensor) -> Tensor:
        count = tokens.q_nope.shape[1]

        def pad_heads(x: Tensor) -> Tensor:
            return functional.pad(x, (0, 0, 0, limits.absorbed_heads(count) - count)).contiguous()

        latents, keys = (x.flatten(1, 2).unsqueeze(1) for x in (self.cache.values, self.cache.keys))
        attended, _ = self.attention.call(
            *(pad_heads(_times_each_head(tokens.q_nope, self.kv_b_proj.keys)), latents, latents),
            new=[1] * len(lengths),
            query_rope=pad_heads(tokens.q_rope),
            key_rope=keys,
            actual_seq_lengths_kv=[each.context for each in lengths],
            block_table=tables,
            block_size=BLOCK_SIZE,
            num_key_value_heads=1,
            scale=self.scale,
        )
        return _times_each_head(attended[:, :count], self.kv_b_proj.values.mT)

    def _expanded(self, tokens: _Tokens, lengths: list[Lengths], tables: Tensor) -> Tensor:
        """Prefill: all prompts attend to their new tokens in one call, then each to its cached context, by chunks."""
        new = [each.new for each in lengths]
        y, lse = self._call_expanded(tokens, tokens.latents, tokens.keys, new, new, **self.attention.causal())
        for stop, (count, context), table in zip(accumulate(new), lengths, tables, strict=True):
            rows, cached = slice(stop - count, stop), context - count
            own, own_lse = y[rows], lse[rows]
            for start in range(0, cached, CONTEXT_CHUNK):
                size = min(CONTEXT_CHUNK, cached - start)
                blocks = table[start // BLOCK_SIZE : (start + size - 1) // BLOCK_SIZE + 1]
                latents, keys = (
                    x.index_select(0, blocks).flatten(0, 1)[:size] for x in (self.cache.values, self.cache.keys)
                )
                part, part_lse = self._call_expanded(tokens[rows], latents, keys, [count], [size])
                own = torch.lerp(own.float(), part.float(), (part_lse - own_lse).sigmoid())
                own_lse = torch.logaddexp(own_lse, part_lse)
            if cached:
                y[rows] = own
        return y.to(tokens.q_nope.dtype)

    def _call_expanded(
        self, tokens: _Tokens, latents: Tensor, keys: Tensor, new: list[int], seen: list[int], **mask: Any
    ) -> list[Tensor]:
        count = len(self.kv_b_proj.keys)
        k_nope, values = (
            functional.linear(latents[:, 0], x.flatten(0, 1)).unflatten(1, (count, -1)).to(_EXPANDED_TYPE)
            for x in (self.kv_b_proj.keys, self.kv_b_proj.values)
        )
        return self.attention.call(
            *(tokens.q_nope.to(_EXPANDED_TYPE), k_nope, values, new),
            query_rope=tokens.q_rope.to(_EXPANDED_TYPE),
            key_rope=keys.to(_EXPANDED_TYPE).repeat(1, count, 1),
            actual_seq_lengths_kv=list(accumulate(seen)),
            num_key_value_heads=count,
            scale=self.scale,
            softmax_lse_flag=True,
            **mask,
        )


def _times_each_head(x: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), weights).transpose(0, 1)
