"""The Ascend back end: the vendor's operators, run eagerly. An operation that has none runs on the reference."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from nybble.backends.ascend import limits, mla, packing, recurrent
from nybble.backends.ascend.attention import NpuAttention, PaddedCache, pad_for_kv_cache, padded
from nybble.backends.ascend.linear import NpuMatrix
from nybble.backends.ascend.moe import NpuExperts
from nybble.backends.ascend.segments import SegmentScan
from nybble.backends.base import Backend
from nybble.backends.memory import Memory
from nybble.backends.operands import SWIGLU, Activation, Expert, ExpertActivation, LatentHeads, LoraSlots, Packed
from nybble.backends.recurrent import time_steps
from nybble.core.batch import Batch, KVCache
from nybble.core.specs import AttentionSpec, FloatType, KVCacheDtype, KVCacheSpec
from nybble.core.weights import FloatWeight, Weight

_RELU_BEYOND = 100  # Past this magnitude, GELU and SiLU are a ReLU. At infinity, their formulas give NaN.


class AscendBackend(Backend):
    """It leaves `route` to the reference, since the vendor's promises nothing for equal scores or NaN."""

    self_test_rows = 1, 150  # Which variants the operators have is not published.

    def __init__(self, npu: Any, memory: Memory, dtype: FloatType, threads: int = 1) -> None:
        """`npu` is the module `torch_npu`."""
        super().__init__(threads, memory)
        self.dtype, self._npu, self._attention = getattr(torch, dtype), npu, NpuAttention(npu, memory.device)
        # Float32 weights and RoPE tables, converted for the operators. An entry lives as long as its key.
        self._vectors, self._rope_tables = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._scan = SegmentScan(npu, memory)
        self._gain = 1  # The rotary operator takes factors of up to 1, and YaRN's are larger. This divides them.

    def pack(self, weight: Weight, kernel: str) -> NpuMatrix:
        return packing.pack(weight, kernel, self.dtype, self.memory.device)

    def pack_experts(self, experts: Sequence[Expert | None]) -> NpuExperts:
        return NpuExperts(self._npu, experts, self.memory.device)

    def pack_kv_b_proj(self, weight: FloatWeight, heads: LatentHeads) -> Packed:
        count = weight.outputs // (heads.qk_nope_head_dim + heads.value_size)
        size = max(heads.qk_nope_head_dim, heads.value_size)
        if heads.cache.indexer or limits.latent_objection(count, heads.cache, size):
            return super().pack_kv_b_proj(weight, heads)
        return mla.pack_kv_b_proj(weight, heads, self.dtype, self.memory.device)

    def allocate_kv_cache(self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: KVCacheDtype) -> KVCache:
        cache = super().allocate_kv_cache(limits.stored_cache(spec), blocks, block_size, dtype)
        return PaddedCache(**vars(cache), head_size=spec.head_size) if isinstance(spec, AttentionSpec) else cache

    def embed(self, token_ids: Tensor, table: NpuMatrix, before: int = 0, after: int = 0) -> Tensor:
        rows = token_ids - before
        nearest = rows.clamp(0, table.spec.outputs - 1)
        return table.look_up(nearest).to(self.dtype).masked_fill_((rows != nearest)[:, None], 0)

    def linear(self, x: Tensor, weight: NpuMatrix) -> Tensor:
        return weight.multiply(self._npu, x)

    def add_low_rank(self, x: Tensor, y: Tensor, updates: LoraSlots, slots: Tensor) -> Tensor:
        """Multi-LoRA as one product over all slots, masked for each token, since only the NPU knows the slots."""
        numbers, rows = (torch.arange(size, dtype=torch.int32, device=x.device) for size in updates.down.shape[:2])
        is_own = ((slots[:, None] == numbers)[:, :, None] & (rows < updates.ranks[:, None])).flatten(1)
        low_rank = (x @ updates.down.flatten(0, 1).T).masked_fill_(~is_own, 0)
        return y.copy_(torch.addmm(y, low_rank, updates.up.flatten(0, 1)).where(is_own.any(1, keepdim=True), y))

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y: Tensor = self._npu.npu_rms_norm(_as_rows(x, len(weight)), self._rounded(weight), epsilon)[0]
        return y.view(x.shape)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        both = (_as_rows(each, len(weight)) for each in (x, residual))
        y, _, total = self._npu.npu_add_rms_norm(*both, self._rounded(weight), epsilon)
        return y.view(x.shape), total.view(x.shape)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, size: int, epsilon: float, *, gate_first: bool
    ) -> Tensor:
        """In float32, since the product with the gate may outgrow float16 before it is normalized."""
        factor = functional.silu(gate.float(), inplace=True)
        rows = _as_rows(factor.mul_(x) if gate_first else x.float(), size)
        y: Tensor = self._npu.npu_rms_norm(rows, rows.new_ones(size), epsilon)[0].view(x.shape).mul_(weight)
        return (y if gate_first else y.mul_(factor)).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return super().layer_norm(x, self._rounded(weight), self._rounded(bias), epsilon)

    def concatenate(self, a: Tensor, b: Tensor) -> Tensor:
        """PyTorch's is one kernel already."""
        return torch.cat([a, b], 1)

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        if times is not None and activation == "silu":
            gated: Tensor = self._npu.npu_swiglu(_side_by_side(x, times))
            return gated
        if activation in ("sigmoid", "relu2", "identity"):
            return super().activate(x, activation, times)
        y = x.where(x > _RELU_BEYOND, super().activate(x.clamp(min=-_RELU_BEYOND), activation))
        return y if times is None else y * times

    def experts(
        self, x: Tensor, chosen: Tensor, weights: Tensor, experts: NpuExperts, activation: ExpertActivation = SWIGLU
    ) -> Tensor:
        def activate(wide: Tensor, is_gated: bool) -> Tensor:
            if not is_gated:
                return self.activate(wide, activation.function)
            gate, up = wide.chunk(2, 1)
            if activation.limit < math.inf:
                gate.clamp_(max=activation.limit)
                up.clamp_(-activation.limit, activation.limit)
            return self.activate(gate, activation.function, up.add_(activation.offset) if activation.offset else up)

        return experts.forward(x, chosen, weights, activate)

    def cos_sin(self, positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        self._gain = max(self._gain, 2 ** math.ceil(math.log2(scale)))
        return super().cos_sin(positions, axes, frequencies, scale)

    def apply_rope(self, x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
        by_head, size = x.unflatten(1, (-1, head_size))[None], cos_sin.shape[1]
        if not limits.can_apply_rope(by_head.shape[2], size):
            return super().apply_rope(x, cos_sin, head_size)
        rotated = self._rotary_mul(by_head[..., :size].contiguous(), cos_sin)
        return (rotated if size == head_size else torch.cat([rotated, by_head[..., size:]], 3)).view(x.shape)

    def apply_rope_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        queries, keys = self._rotate_both(queries, keys, cos_sin, keys.shape[1] // cache.keys.shape[2])
        new = (pad_for_kv_cache(x, cache.keys.shape[3]) for x in (keys, values.unflatten(1, keys.shape[1:])))
        self._npu.npu_scatter_pa_kv_cache(*new, cache.keys, cache.values, batch.slot_mapping, cache_mode="Norm")
        return queries.flatten(1)

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None,
        *,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(cache, PaddedCache)
        stored = AttentionSpec(*cache.keys.shape[2:])
        queries = padded(queries.unflatten(1, (-1, cache.head_size)), stored.head_size)
        if limits.attention_objection(queries.shape[1], stored, has_soft_cap=bool(soft_cap)):
            exact = queries.flatten(1).float()
            y = super().paged_attention(exact, cache, batch, scale, window, soft_cap=soft_cap, sinks=sinks, ahead=ahead)
            y = y.view(queries.shape).to(self.dtype)
        else:
            y = self._attention.paged(queries, cache, batch, scale, window, sinks, ahead)
        return y[:, :, : cache.head_size].flatten(1)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        cos_sin: Tensor,
        kv_b_proj: Packed,
        cache: KVCache,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        if not isinstance(kv_b_proj, mla.NpuKvBProj):
            exact, spec = (queries.float(), latents.float(), rotary_keys.float()), kv_b_proj[1].cache
            unpadded = KVCache(cache.keys[..., : spec.rotary_size], cache.values[..., : spec.latent_size])
            return super().latent_attention(*exact, cos_sin, kv_b_proj, unpadded, batch, scale).to(self.dtype)
        heads = kv_b_proj.heads
        q_nope, q_rope = queries.unflatten(1, (len(kv_b_proj.keys), -1)).tensor_split([heads.qk_nope_head_dim], 2)
        if heads.interleaved:
            q_rope, rotary_keys = (x.unflatten(-1, (-1, 2)).mT for x in (q_rope, rotary_keys))
        q_rope, k_rope = self._rotate_both(q_rope.flatten(1), rotary_keys.flatten(1), cos_sin, heads.cache.rotary_size)
        layer = mla.NpuLatentAttention(self._npu, self._attention, kv_b_proj, cache, scale)
        return layer.attend(q_nope, q_rope, latents[:, None], k_rope, batch).flatten(1)

    def segment_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cos_sin: Tensor | None,
        lengths: Tensor,
        head_size: int,
        *,
        scale: float | None = None,
        window: int | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        heads, spec = queries.shape[1] // head_size, AttentionSpec(keys.shape[1] // head_size, head_size)
        if bias is not None or limits.attention_objection(heads, spec, is_paged=False):  # TND takes no bias.
            exact = queries.float(), keys.float(), values.float()
            y = super().segment_attention(*exact, cos_sin, lengths, head_size, scale=scale, window=window, bias=bias)
            return y.to(self.dtype)
        if cos_sin is not None:
            queries, keys = self._rotate_both(queries, keys, cos_sin, head_size)
        q, k, v = (padded(x.reshape(len(x), -1, head_size), limits.HEAD_SIZE) for x in (queries, keys, values))
        y = self._attention.bidirectional(q, k, v, lengths.tolist(), scale or head_size**-0.5, window)
        return y[:, :, :head_size].flatten(1)

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, states: Tensor, batch: Batch
    ) -> Tensor:
        def finish(y: Tensor) -> Tensor:
            y = y if bias is None else y.add_(bias)
            return functional.silu(y) if activation == "silu" else y

        return self._scan.run(partial(recurrent.convolve, weight, finish), states, batch, x, x.new_ones(len(x), 1))

    def gated_delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        dt: Tensor,
        beta: Tensor,
        rates: Tensor,
        dt_bias: Tensor,
        states: Tensor,
        batch: Batch,
    ) -> Tensor:
        gates = rates * time_steps(dt, dt_bias), beta.float().sigmoid()
        return self._scan.run(recurrent.delta_rule, states, batch, values, queries, keys, *gates)

    def ssm_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        rates: Tensor,
        dt_bias: Tensor,
        skip: Tensor,
        dt_limit: tuple[float, float],
        states: Tensor,
        batch: Batch,
    ) -> Tensor:
        steps = time_steps(dt, dt_bias).clamp(*dt_limit)
        return self._scan.run(partial(recurrent.selective_scan, skip), states, batch, x, b, c, rates * steps, steps)

    def _rotate_both(self, queries: Tensor, keys: Tensor, cos_sin: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
        """Applies RoPE to queries and keys in one call. Both are returned as [tokens, heads, size]."""
        both = self.apply_rope(torch.cat([queries, keys], 1), cos_sin, head_size).unflatten(1, (-1, head_size))
        heads = queries.shape[1] // head_size
        return both[:, :heads], both[:, heads:]

    def _rotary_mul(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        if cos_sin not in self._rope_tables:
            halves = (cos_sin / self._gain).to(self.dtype).chunk(2, 1)
            self._rope_tables[cos_sin] = self._gain, *(each[None, :, None].repeat(1, 1, 1, 2) for each in halves)
        gain, cos, sin = self._rope_tables[cos_sin]
        rotated: Tensor = self._npu.npu_rotary_mul(x if gain == 1 else x * gain, cos, sin)
        return rotated

    def _rounded(self, vector: Tensor) -> Tensor:
        if vector not in self._vectors:
            self._vectors[vector] = vector.to(self.dtype)
        rounded: Tensor = self._vectors[vector]
        return rounded


def _as_rows(x: Tensor, size: int) -> Tensor:
    return x.contiguous().view(-1, size)


def _side_by_side(a: Tensor, b: Tensor) -> Tensor:
    """Concatenates two matrices' columns, with no copy if they are the halves of one product, as is usual."""
    rows, width = a.shape
    are_halves = a.stride() == b.stride() == (2 * width, 1) and b.storage_offset() == a.storage_offset() + width
    if are_halves and a.untyped_storage() is b.untyped_storage():
        return a.as_strided((rows, 2 * width), a.stride())
    return torch.cat([a, b], 1)
