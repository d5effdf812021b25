"""The back end for NVIDIA GPUs. No method waits for it, once the weights are packed."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nybble.backends.base import Backend, Forward, Replay
from nybble.backends.cuda import packing, tiles
from nybble.backends.cuda.experts import StackedExperts
from nybble.backends.cuda.graphs import Graphs
from nybble.backends.cuda.kernels import (
    attention,
    conv,
    elementwise,
    lora,
    matmul,
    mla,
    moe,
    quantization,
    rope,
    sampling,
    scan,
    sparse_mla,
)
from nybble.backends.cuda.kernels.indexer import select
from nybble.backends.cuda.layout import FLOATS
from nybble.backends.cuda.packing import Matrices
from nybble.backends.memory import Memory
from nybble.backends.operands import SWIGLU, Activation, Expert, ExpertActivation, LatentHeads, LoraSlots, Routing
from nybble.backends.sampling import SamplerState
from nybble.core.batch import Batch, KVCache
from nybble.core.devices import Gpu
from nybble.core.specs import AttentionSpec, FloatType, IndexerSpec, KVCacheDtype, KVCacheSpec
from nybble.core.weights import FloatWeight, Weight


class CudaBackend(Backend):
    def __init__(self, gpu: Gpu, memory: Memory, dtype: FloatType, threads: int = 1) -> None:
        super().__init__(threads, memory)
        self.dtype = getattr(torch, dtype)
        self.self_test_rows = tiles.self_test_rows(float32=dtype == "float32")
        self._gpu = gpu
        self._matmul = matmul.Matmul(gpu, memory.device)
        self._padded_slots: Tensor | None = None  # The batch's, while a graph is captured.

    def pack(self, weight: Weight, kernel: str) -> Matrices:
        return packing.pack(weight, kernel, self.dtype, self.memory.device)

    def pack_table(self, weight: FloatWeight) -> Matrices:
        """Logits are float32: in bfloat16, those from 16 to 32 would be an eighth apart."""
        return self.pack(weight, "w16a32")

    def as_table(self, packed: Matrices) -> Matrices:
        return replace(packed, result_type=torch.float32)

    def pack_experts(self, experts: Sequence[Expert | None]) -> StackedExperts:
        return StackedExperts(experts, self._matmul, self.memory.device)

    def pack_kv_b_proj(self, weight: FloatWeight, heads: LatentHeads) -> mla.CudaKvBProj:
        by_head = weight.values.to(self.memory.device, self.dtype).unflatten(
            0, (-1, heads.qk_nope_head_dim + heads.value_size)
        )
        keys, values = by_head.tensor_split([heads.qk_nope_head_dim], 1)
        return mla.CudaKvBProj(heads, packing.float_stack(keys.mT), packing.float_stack(values))

    def allocate_kv_cache(self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: KVCacheDtype) -> KVCache:
        if isinstance(spec, AttentionSpec):
            heads, sizes = spec.heads, (spec.head_size, spec.head_size)
        else:
            heads, sizes = 1, (spec.rotary_size, spec.latent_size)
        slots = blocks, heads, block_size
        keys, values = (self.memory.reserve((*slots, size), getattr(torch, dtype)) for size in sizes)
        scales = self.memory.reserve((*slots, 2), torch.float32) if dtype == "int8" else None
        return KVCache(keys, values, scales, self._allocate_index_keys(spec, blocks, block_size, keys.dtype))

    def embed(self, token_ids: Tensor, table: Matrices, before: int = 0, after: int = 0) -> Tensor:
        y = token_ids.new_empty(len(token_ids), table.inputs - table.padding, dtype=self.dtype)
        if table.form == FLOATS:
            elementwise.embed(token_ids, table.values[0], before, y)
        else:
            quantization.embed(token_ids, table, before, y)
        return y

    def linear(self, x: Tensor, weight: Matrices) -> Tensor:
        y = x.new_empty(len(x), weight.outputs, dtype=weight.result_type)
        (matmul.with_cublas if _suits_cublas(x, weight) else self._matmul)(_in_order(x, weight), weight, y)
        return y

    def gated_linear(self, x: Tensor, weight: Matrices, activation: Activation) -> Tensor:
        if _suits_cublas(x, weight):
            return super().gated_linear(x, weight, activation)
        y = x.new_empty(len(x), weight.outputs // 2)
        self._matmul(_in_order(x, weight), weight, y, activation=ExpertActivation(activation))
        return y

    def add_low_rank(self, x: Tensor, y: Tensor, updates: LoraSlots, slots: Tensor) -> Tensor:
        lora.add_low_rank(_by_rows(x), updated := _by_rows(y), updates, slots)
        return y if updated is y else y.copy_(updated)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return elementwise.norm(_by_rows(x), weight, epsilon)[0]

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        return elementwise.norm(_by_rows(x), weight, epsilon, residual=_by_rows(residual))

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, size: int, epsilon: float, *, gate_first: bool
    ) -> Tensor:
        return elementwise.norm(_by_rows(x), weight, epsilon, size=size, gate=_by_rows(gate), gate_first=gate_first)[0]

    def square_sums(self, x: Tensor, column: int, columns: int) -> Tensor:
        return elementwise.square_sums(_by_rows(x), column, columns)

    def divide_by_rms(self, x: Tensor, square_sums: Tensor, weight: Tensor, size: int, epsilon: float) -> Tensor:
        return elementwise.divide_by_rms(_by_rows(x), square_sums, weight, size, epsilon)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return elementwise.norm(_by_rows(x), weight, epsilon, bias=bias)[0]

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return elementwise.apply("add", _by_rows(a), _by_rows(b))

    def concatenate(self, a: Tensor, b: Tensor) -> Tensor:
        """PyTorch's is one kernel already."""
        return torch.cat([a, b], 1)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return elementwise.apply("scale", _by_rows(x), factor=factor)

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        return elementwise.apply(activation, _by_rows(x), None if times is None else _by_rows(times))

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return elementwise.apply("soft_cap", _by_rows(x), factor=cap)

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, length: int) -> Tensor:
        return elementwise.scale_by_position(_by_rows(x), positions, beta, length)

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return moe.route(logits, routing, bias, scales, self._padded_slots)

    def experts(
        self, x: Tensor, chosen: Tensor, weights: Tensor, experts: StackedExperts, activation: ExpertActivation = SWIGLU
    ) -> Tensor:
        return experts.forward(_by_rows(x), chosen.contiguous(), weights.contiguous(), activation)

    def cos_sin(self, positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        return rope.cos_sin(_by_rows(positions), axes, frequencies, scale)

    def apply_rope(self, x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
        return rope.apply_rope(_by_heads(_by_rows(x), head_size), None, None, cos_sin, None, None).flatten(1)

    def apply_rope_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        by_head = _by_heads(queries, cache.keys.shape[3])
        return rope.apply_rope(by_head, keys, values, cos_sin, cache, batch.slot_mapping).flatten(1)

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
        by_head = _by_heads(queries.contiguous(), cache.keys.shape[3])
        return attention.paged_attention(
            self._gpu, by_head, cache, batch, scale, window=window, soft_cap=soft_cap, sinks=sinks, ahead=ahead
        ).flatten(1)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        cos_sin: Tensor,
        kv_b_proj: mla.CudaKvBProj,
        cache: KVCache,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        nope, rotated = _rotate_and_cache_latents(queries, latents, rotary_keys, cos_sin, kv_b_proj.heads, cache, batch)
        return mla.attend(self._gpu, self._matmul, nope, rotated, kv_b_proj, cache, batch, scale).flatten(1)

    def select_tokens(
        self,
        queries: Tensor,
        keys: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        indexer: IndexerSpec,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        assert cache.index_keys is not None
        by_head, pages = _by_heads(queries, indexer.head_size), cache.index_keys[:, None]
        rotated = rope.apply_rope(
            by_head, keys, None, cos_sin, KVCache(pages, pages), batch.slot_mapping, interleaved=indexer.interleaved
        )
        return select(self._gpu, rotated, _by_rows(weights), pages, batch, indexer.top_k)

    def sparse_latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        cos_sin: Tensor,
        kv_b_proj: mla.CudaKvBProj,
        cache: KVCache,
        batch: Batch,
        scale: float,
        chosen: Tensor,
    ) -> Tensor:
        parts = _rotate_and_cache_latents(queries, latents, rotary_keys, cos_sin, kv_b_proj.heads, cache, batch)
        return sparse_mla.attend(self._gpu, self._matmul, *parts, kv_b_proj, cache, batch, scale, chosen).flatten(1)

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
        if cos_sin is not None:
            rotated = keys.new_empty(len(keys), keys.shape[1] // head_size, 1, head_size)
            queries = rope.apply_rope(
                _by_heads(queries, head_size), keys, None, cos_sin, KVCache(rotated, rotated), None
            )
            queries, keys = queries.flatten(1), rotated.flatten(1)
        lengths, bias = self.memory.upload(lengths), None if bias is None else bias.contiguous()
        return attention.segment_attention(
            self._gpu, queries, keys, values, lengths, head_size, scale=scale, window=window, bias=bias
        )

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, states: Tensor, batch: Batch
    ) -> Tensor:
        return conv.causal_conv1d(self._gpu, _by_rows(x), weight.contiguous(), bias, activation, states, batch)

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
        queries, keys, values, dt, beta = map(_by_rows, (queries, keys, values, dt, beta))
        return scan.scan(self._gpu, queries, keys, values, dt, rates, dt_bias, states, batch, beta=beta)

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
        x, b, c, dt = map(_by_rows, (x, b, c, dt))
        return scan.scan(self._gpu, c, b, x, dt, rates, dt_bias, states, batch, skip=skip, dt_limit=dt_limit)

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """PyTorch's selection leaves equals in any order, so each value's bits and its index make one key."""
        bits = (values.nan_to_num(math.inf, math.inf, -math.inf) + 0.0).view(torch.int32).long()
        ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
        indices = ((ordered << 32) - torch.arange(values.shape[-1], device=values.device)).topk(k).indices
        return values.gather(-1, indices), indices.int()

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        sampling.apply_token_bitmask(logits, rows, bitmask)

    def sample(self, logits: Tensor, slots: Tensor, metadata: Tensor, state: SamplerState) -> Tensor:
        return sampling.sample(logits, slots, metadata, state)

    def capture(self, forward: Forward, batch: Batch) -> Replay:
        self._padded_slots = batch.slot_mapping
        try:
            return self.capture_graphs(Graphs, forward, batch)
        finally:
            self._padded_slots = None


def _rotate_and_cache_latents(
    queries: Tensor, latents: Tensor, keys: Tensor, cos_sin: Tensor, heads: LatentHeads, cache: KVCache, batch: Batch
) -> tuple[Tensor, Tensor]:
    """How MLA begins. Returns the queries' parts without and with RoPE."""
    by_head = _by_heads(queries, heads.qk_nope_head_dim + heads.cache.rotary_size)
    nope, rotary = by_head.tensor_split([heads.qk_nope_head_dim], 2)
    slots = batch.slot_mapping
    return nope, rope.apply_rope(rotary, keys, latents, cos_sin, cache, slots, interleaved=heads.interleaved)


def _suits_cublas(x: Tensor, weight: Matrices) -> bool:
    most_rows = tiles.MOST_FUSED_ROWS
    if weight.form == FLOATS:  # Triton loads rows that are not aligned a value at a time.
        most_rows = 0 if weight.inputs % 16 else tiles.MOST_FUSED_FLOAT_ROWS
    return weight.result_type != torch.float32 and weight.form.kind != "native" and len(x) > most_rows


def _in_order(x: Tensor, weight: Matrices) -> Tensor:
    return _by_rows(x) if weight.order is None else quantization.gather(_by_rows(x), weight.order)


def _by_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _by_heads(x: Tensor, size: int) -> Tensor:
    """Unlike `unflatten`, this keeps the stride of a lone row, and with it the kernel that was compiled."""
    return x.as_strided((len(x), x.shape[1] // size, size), (x.stride(0), size, 1))
