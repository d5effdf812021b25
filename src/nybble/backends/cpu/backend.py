"""The CPU back end, on the C++ kernels in csrc/. Activations are float32 from one kernel to the next."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from nybble.backends.base import Backend, Forward, Replay
from nybble.backends.cpu import layout
from nybble.backends.cpu.packing import Packer, Panels, as_head
from nybble.backends.cpu.tape import Tape
from nybble.backends.memory import BufferPool, HugePages
from nybble.backends.operands import SWIGLU, Activation, Expert, ExpertActivation, LatentHeads, LoraSlots, Routing
from nybble.backends.sampling import ExactLogits, SamplerState
from nybble.core.batch import Batch, KVCache, RowChoice, States
from nybble.core.codes import PackedCodes
from nybble.core.rtn import quantize_rtn
from nybble.core.specs import AttentionSpec, IndexerSpec, KVCacheDtype, KVCacheSpec, StateSpec
from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight, Weight


@dataclass(frozen=True)
class PackedExperts:
    """A layer's experts, of which `held` are on this rank."""

    native: Any  # Holds bare addresses into the experts' panels.
    held: Sequence[Expert]


@dataclass(frozen=True, kw_only=True)
class PackedKvBProj:
    """MLA's kv_b_proj, in the strips that csrc/kernels.h describes."""

    native: Any  # Holds bare addresses into the tensors below.
    outputs: int  # Of the attention.
    keys: Tensor
    values: Tensor


class CpuBackend(Backend):
    """Runs each kernel, or records it on a tape.

    Kernels that run outside a tape in every step take DLPack capsules, which convert faster than tensors.
    """

    self_test_rows = 5, 1  # A lone row has kernels of its own.

    def __init__(self, instruction_set: str, threads: int, *, exact: bool = True) -> None:
        """Unless `exact`, an encoder's attention rounds as an int16 KV cache does."""
        super().__init__(threads=1)  # PyTorch's threads stay asleep, or they would spin against the kernels' own.
        self._module = kernel_module(instruction_set)
        self._kernels = self._module.Kernels(threads)
        self._packer = Packer(self._module, self._kernels)
        self._recording: Tape | None = None
        self._exact = exact
        self._buffers: BufferPool | None = None

    def pack(self, weight: Weight, kernel: str) -> Panels:
        return self._packer.pack(weight, layout.activation_bits(kernel))

    def pack_table(self, weight: FloatWeight) -> FloatWeight:
        """Copies the rows as they are. A view of the checkpoint's file would change if that were overwritten."""
        return FloatWeight(self._packer.copy(weight.values), weight.bias)

    def copy_head(self, table: Panels | FloatWeight, group_size: int) -> Panels:
        return self._packer.copy_head(table, group_size)

    def pack_experts(self, experts: Sequence[Expert | None]) -> PackedExperts:
        weights = [each and (each.gate and each.gate.native, each.up.native, each.down.native) for each in experts]
        return PackedExperts(self._module.Experts(weights), tuple(filter(None, experts)))

    def pack_kv_b_proj(self, weight: FloatWeight, heads: LatentHeads) -> PackedKvBProj:
        size = heads.qk_nope_head_dim + heads.value_size
        if weight.inputs != heads.cache.latent_size or weight.outputs % size or weight.bias is not None:
            raise ValueError("weight does not fit the heads, or has a bias")
        key_weight, value_weight = weight.values.unflatten(0, (-1, size)).tensor_split([heads.qk_nope_head_dim], 1)
        keys, values = self._packer.cut_strips(key_weight), self._packer.cut_strips(value_weight.mT)
        native = self._module.KvBProj(keys, values, heads.value_size, heads.interleaved)
        return PackedKvBProj(native=native, outputs=len(values) * heads.value_size, keys=keys, values=values)

    def allocate_kv_cache(self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: KVCacheDtype) -> KVCache:
        """Allocates it in the layouts that csrc/kernels.h describes."""
        element: torch.dtype = getattr(torch, dtype)

        def pages(*shape: int, dtype: torch.dtype = element) -> Tensor:
            return self.memory.reserve((blocks, *shape), dtype)

        if not isinstance(spec, AttentionSpec):
            index_keys = self._allocate_index_keys(spec, blocks, block_size, element)
            return KVCache(pages(block_size, spec.rotary_size), pages(block_size, spec.latent_size), None, index_keys)
        heads, size = spec.heads, spec.head_size
        if element.is_floating_point:
            return KVCache(pages(heads, size, block_size), pages(heads, block_size, size))
        keys, values = pages(heads, size // 2, block_size, 2), pages(heads, (block_size + 1) // 2, size, 2)
        return KVCache(keys, values, pages(heads, 2, block_size, dtype=torch.float32))

    def allocate_states(self, spec: StateSpec, slots: int) -> States:
        """Allocates them in huge pages, since a step writes whole states, and often to a slot that is still fresh."""
        pages = HugePages(slab_bytes=0)
        return tuple(
            pages.allocate(4 * slots * math.prod(shape)).view(torch.float32).view(slots, *shape)
            for shape in spec.shapes
        )

    def embed(self, token_ids: Tensor, table: Panels | FloatWeight, before: int = 0, after: int = 0) -> Tensor:
        y = self._new(len(token_ids), table.inputs)
        if isinstance(table, FloatWeight):
            self._kernels.embed(token_ids, table.values, before, after, y)
        else:
            self._kernels.embed_packed(token_ids, table.native, before, after, y)
        return y

    def linear(self, x: Tensor, weight: Panels | FloatWeight) -> Tensor:
        y = self._new(len(x), weight.outputs)
        if isinstance(weight, FloatWeight):
            self._kernels.table_matmul(x, weight.values, weight.bias, y)
        else:
            self._kernels.linear(to_dlpack(x), weight.native, to_dlpack(y))
        return y

    def gated_linear(self, x: Tensor, weight: Panels, activation: Activation) -> Tensor:
        if weight.outputs % (2 * self._module.PANEL):
            return super().gated_linear(x, weight, activation)
        y = self._new(len(x), weight.outputs // 2)
        self._kernels.gated_linear(x, weight.native, self._module.Activation[activation], y)
        return y

    def add_low_rank(self, x: Tensor, y: Tensor, updates: LoraSlots, slots: Tensor) -> Tensor:
        self._kernels.add_low_rank(x, slots, updates.down, updates.up, updates.ranks, y)
        return y

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.rms_norm(x, weight, epsilon, y)
        return y

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        total, y = self._new(*x.shape), self._new(*x.shape)
        self._kernels.add_rms_norm(x, residual, weight, epsilon, total, y)
        return y, total

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, size: int, epsilon: float, *, gate_first: bool
    ) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.gated_rms_norm(x, gate, weight, size, epsilon, gate_first, y)
        return y

    def square_sums(self, x: Tensor, column: int, columns: int) -> Tensor:
        y = self._new(len(x), columns)
        self._kernels.square_sums(x, column, y)
        return y

    def divide_by_rms(self, x: Tensor, square_sums: Tensor, weight: Tensor, size: int, epsilon: float) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.divide_by_rms(x, square_sums, weight, size, epsilon, y)
        return y

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.layer_norm(x, weight, bias, epsilon, y)
        return y

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        y = self._new(*a.shape)
        self._kernels.add(a, b, y)
        return y

    def concatenate(self, a: Tensor, b: Tensor) -> Tensor:
        y = self._new(len(a), a.shape[1] + b.shape[1])
        for x, part in zip((a, b), y.tensor_split([a.shape[1]], 1), strict=True):
            self._kernels.scale(x, 1, part)
        return y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.scale(x, factor, y)
        return y

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.activate(x, self._module.Activation[activation], times, y)
        return y

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.soft_cap(to_dlpack(x), cap, to_dlpack(y))
        return y

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, length: int) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.scale_by_position(x, positions, beta, length, y)
        return y

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        chosen, weights = (self._new(len(logits), routing.top_k, dtype=each) for each in (torch.int32, torch.float32))
        weighing = routing.scoring == "sigmoid", routing.normalize, routing.scale
        grouping = routing.groups, routing.topk_groups, routing.scores_per_group
        self._kernels.route(logits, *weighing, *grouping, bias, scales, chosen, weights)
        return chosen, weights

    def experts(
        self, x: Tensor, chosen: Tensor, weights: Tensor, experts: PackedExperts, activation: ExpertActivation = SWIGLU
    ) -> Tensor:
        y = self._new(len(x), experts.held[0].down.outputs)
        function = self._module.Activation[activation.function]
        self._kernels.experts(x, chosen, weights, experts.native, function, activation.limit, activation.offset, y)
        return y

    def cos_sin(self, positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        y = self._new(len(positions), 2 * len(frequencies))
        self._kernels.compute_cos_sin(positions, axes, frequencies, scale, y)
        return y

    def apply_rope(self, x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.apply_rope(x, cos_sin, head_size, y)
        return y

    def apply_rope_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        y = self._new(*queries.shape)
        pages = cache.keys, cache.values, cache.scales
        self._kernels.apply_rope_and_cache(queries, keys, values, cos_sin, batch.slot_mapping, *pages, y)
        return y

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
        chosen = batch.only_rows if ahead is None else None
        sequences = (chosen or batch).query_lengths, batch.context_lengths, batch.block_tables
        scoring = scale, window, soft_cap or None, sinks, ahead

        def attend(queries: Tensor) -> Tensor:
            y = self._new(*queries.shape)
            self._kernels.paged_attention(queries, cache.keys, cache.values, cache.scales, *sequences, *scoring, y)
            return y

        return self.on_rows(chosen, attend, queries)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        cos_sin: Tensor,
        kv_b_proj: PackedKvBProj,
        cache: KVCache,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        y = self._new(len(queries), kv_b_proj.outputs)
        places = (
            batch.slot_mapping,
            cache.keys,
            cache.values,
            batch.query_lengths,
            batch.context_lengths,
            batch.block_tables,
        )
        self._kernels.latent_attention(queries, latents, rotary_keys, cos_sin, kv_b_proj.native, *places, scale, y)
        return y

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
        chosen = self._new(len(queries), indexer.top_k, dtype=torch.int32)
        places = batch.slot_mapping, cache.index_keys, batch.query_lengths, batch.context_lengths, batch.block_tables
        self._kernels.select_tokens(queries, keys, weights, cos_sin, indexer.interleaved, *places, chosen)
        return chosen

    def sparse_latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        cos_sin: Tensor,
        kv_b_proj: PackedKvBProj,
        cache: KVCache,
        batch: Batch,
        scale: float,
        chosen: Tensor,
    ) -> Tensor:
        y = self._new(len(queries), kv_b_proj.outputs)
        places = batch.slot_mapping, cache.keys, cache.values, chosen
        self._kernels.sparse_latent_attention(
            queries, latents, rotary_keys, cos_sin, kv_b_proj.native, *places, scale, y
        )
        return y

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
        y = self._new(*queries.shape)
        scoring = scale or head_size**-0.5, window, bias
        self._kernels.segment_attention(queries, keys, values, cos_sin, lengths, head_size, *scoring, self._exact, y)
        return y

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, states: Tensor, batch: Batch
    ) -> Tensor:
        y = self._new(*x.shape)
        self._kernels.causal_conv1d(
            x, weight, bias, self._module.Activation[activation], states, *state_slots(batch), y
        )
        return y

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
        y = self._new(*values.shape)
        self._kernels.gated_delta_rule(queries, keys, values, dt, beta, rates, dt_bias, states, *state_slots(batch), y)
        return y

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
        y = self._new(*x.shape)
        self._kernels.ssm_scan(x, b, c, dt, rates, dt_bias, skip, dt_limit, states, *state_slots(batch), y)
        return y

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        best, indices = (torch.empty(len(values), k, dtype=each) for each in (torch.float32, torch.int32))
        self._kernels.top_k(*map(to_dlpack, (values, best, indices)))
        return best, indices

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        self._kernels.apply_token_bitmask(*map(to_dlpack, (logits, rows, bitmask)))

    def sample(self, logits: Tensor, slots: Tensor, metadata: Tensor, state: SamplerState) -> Tensor:
        tokens = torch.empty_like(slots)
        self._kernels.sample(*map(to_dlpack, (logits, slots, metadata, *state, tokens)))
        return tokens

    def sample_by_shortlist(
        self, estimates: Tensor, slots: Tensor, metadata: Tensor, state: SamplerState, exact: ExactLogits
    ) -> Tensor:
        tokens, given = torch.empty_like(slots), map(to_dlpack, (estimates, slots, metadata, *state, exact.hidden))
        self._kernels.sample_by_shortlist(*given, as_head(exact.table), exact.soft_cap or 0, to_dlpack(tokens))
        return tokens

    def capture(self, forward: Forward, batch: Batch) -> Replay:
        self._buffers = BufferPool()
        self._recording = tape = Tape(self._kernels, batch, self._buffers)
        try:
            tape.record(forward)
        finally:
            self._recording = self._buffers = None
        return tape

    @contextmanager
    def reusing_buffers(self) -> Iterator[None]:
        self._buffers = BufferPool()
        try:
            yield
        finally:
            self._buffers = None

    def run_reference(self, operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        tape, buffers = self._recording, self._buffers
        self._recording = self._buffers = None  # Any operation that this one calls runs as part of it.
        try:
            return tape.add_reference(operation, arguments, keywords) if tape else operation(*arguments, **keywords)
        finally:
            self._recording, self._buffers = tape, buffers

    def on_rows(self, chosen: RowChoice | None, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Rows are gathered and put back as an embedding looks them up."""
        if chosen is None:
            return function(*inputs)
        tape = self._recording
        with tape.counting(chosen) if tape else nullcontext():
            rows = chosen.rows if tape else chosen.rows[: chosen.count]
            y = function(*(self.embed(rows, FloatWeight(x)) for x in inputs))
        return self.embed(chosen.places[: len(inputs[0])], FloatWeight(y))

    def shared_all_reduce(
        self, share: Callable[[int], Tensor | None], rank: int, ranks: int, timeout: int
    ) -> Callable[[Tensor], None] | None:
        if (memory := share(ranks * self._module.MEMBER_BYTES)) is None:
            return None
        return partial(self._kernels.all_reduce, self._module.SharedGroup(memory, rank, ranks, timeout))

    def between_kernels(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        if self._recording:
            self._recording.add_python(change, x)
        else:
            change(x)

    def _new(self, rows: int, width: int, *, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._buffers:
            return self._buffers.allocate((rows, width), dtype)
        return torch.empty(rows, width, dtype=dtype)


class Rounder:
    """Round-to-nearest (RTN) quantization in C++, which gives the bits of core/rtn.py many times sooner."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._module = kernel_module(instruction_set)
        self._kernels, self._threads = self._module.Kernels(threads), threads

    def __call__(self, weight: FloatWeight | Fp8Weight, bits: int, group_size: int) -> IntegerWeight:
        if isinstance(weight, Fp8Weight) or weight.inputs % group_size:
            return quantize_rtn(weight, bits, group_size, self._threads)
        groups = weight.inputs // group_size
        words = torch.empty(weight.outputs, weight.inputs * bits // 32, dtype=torch.int32)
        scales = torch.empty(groups, weight.outputs, dtype=torch.float32)
        zeros = torch.empty(groups, weight.outputs, dtype=torch.uint8)
        shape = self._module.IntegerShape(bits, weight.outputs, groups, group_size)
        self._kernels.round_to_integers(shape, weight.values.contiguous(), words.view(torch.uint32), scales, zeros)
        codes = PackedCodes(words, bits, "transposed_rows")
        return IntegerWeight(
            bits=bits, codes=codes, scales=scales, zeros=zeros, group_size=group_size, bias=weight.bias
        )


def state_slots(batch: Batch) -> tuple[Tensor | None, ...]:
    """What tells a recurrent kernel where each sequence's state is read and written."""
    return batch.query_lengths, batch.state_reads, batch.state_writes


def kernel_module(instruction_set: str) -> ModuleType:
    """Imports the compiled kernels, which are one module for each instruction set."""
    return import_module(f"nybble.backends.cpu._{instruction_set.replace('-', '_')}")
