"""The operations that a model may compute with, each with its reference implementation in plain PyTorch.

A back end inherits them all, and overrides those for which it has a kernel. So a new operation runs on every device
from the moment that it is written here, in one of three ways:

- With no decorator, it calls only other operations, and a back end may fuse them.
- With `@reference`, it computes with PyTorch. The start's log names it if a back end runs it.
- With `@eager_reference`, it also reads a tensor's values or `batch.lengths` on the host, which a CUDA graph cannot.

Activations are [tokens, width], and their rows need not be neighbours in memory. An operation returns them in the type
that it was given. A back end with its own layout of weights or KV cache overrides every operation that reads that.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from nybble.backends import attention, recurrent, sampling, sparse_attention
from nybble.backends.memory import HostMemory, Memory
from nybble.backends.operands import (
    ACTIVATIONS,
    SWIGLU,
    Activation,
    Expert,
    ExpertActivation,
    LatentHeads,
    LoraSlots,
    Packed,
    Routing,
)
from nybble.backends.sampling import ExactLogits, SamplerState
from nybble.core.batch import Batch, KVCache, RowChoice, States
from nybble.core.specs import AttentionSpec, IndexerSpec, KVCacheDtype, KVCacheSpec, MLAAttentionSpec, StateSpec
from nybble.core.weights import FloatWeight, Weight

Forward = Callable[[Batch], Tensor]
Replay = Callable[[int], Tensor]  # Runs the first so many tokens of the batch that it was made for.
Operation = TypeVar("Operation", bound=Callable[..., Any])


class _NotCapturableError(Exception):
    """An `eager_reference` was called while a graph was being recorded."""


def reference(operation: Operation, *, is_eager: bool = False) -> Operation:
    """Marks an operation that computes with PyTorch, so that a back end which inherits it can capture and report it."""

    @wraps(operation)
    def run(backend: "Backend", *arguments: Any, **keywords: Any) -> Any:
        backend.reference_operations.add(operation.__name__)
        if is_eager and backend.is_recording_graph:
            raise _NotCapturableError
        return backend.run_reference(partial(operation, backend), *arguments, **keywords)

    return cast(Operation, run)


def eager_reference(operation: Operation) -> Operation:
    """Marks a `reference` that needs the host. A GPU's forward pass that calls it is not captured."""
    return reference(operation, is_eager=True)


class Backend:
    """The kernels of one device. Weights are packed from the host, and every other tensor is in `memory`."""

    dtype = torch.float32  # Of activations. Vectors of weights and `cos_sin` are float32, and logits may be.
    self_test_rows: Sequence[int] = (5,)  # Row counts that between them reach every variant of every kernel.

    def __init__(self, threads: int = 1, memory: Memory | None = None) -> None:
        """`threads` is how many PyTorch may use during a step."""
        self._threads, self.memory = threads, memory or HostMemory()
        self.reference_operations: set[str] = set()  # The names of those that have run with no kernel of their own.
        self.is_recording_graph = False

    # Weights and the KV cache

    def pack(self, weight: Weight, kernel: str) -> Packed:
        """Prepares a weight for `linear`, on the kernel that the plan chose."""
        device = self.memory.device
        values = weight.dequantize().to(device, copy=True)  # Float32 values are a view of the checkpoint's file.
        return FloatWeight(values, None if weight.bias is None else weight.bias.to(device))

    def pack_table(self, weight: FloatWeight) -> Packed:
        """Prepares a table of floats with a row per token, for `embed` and `linear`. A quantized one is from `pack`."""
        return self.pack(weight, "reference")

    def as_table(self, packed: Packed) -> Packed:
        """A quantized table from `pack`, with logits of the same type as those of `pack_table`."""
        return packed

    def copy_head(self, table: Packed, group_size: int) -> Packed:
        """A copy of a table in 4 bits, whose logits are estimates for `sample_by_shortlist`. Exact ones serve too."""
        return table

    def pack_experts(self, experts: Sequence[Expert | None]) -> Packed:
        """Prepares a layer's experts, which are all of one shape. Those that another rank holds are None."""
        return experts

    def pack_kv_b_proj(self, weight: FloatWeight, heads: LatentHeads) -> Packed:
        """Prepares MLA's weight that expands a latent vector into each head's key without RoPE, then its value."""
        return weight.dequantize().to(self.memory.device, copy=True), heads

    def allocate_kv_cache(self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: KVCacheDtype) -> KVCache:
        """Allocates one layer's paged KV cache. A slot is never read before it is written."""
        if isinstance(spec, AttentionSpec):
            shapes = [(spec.heads, spec.head_size)] * 2
        else:
            shapes = [(1, spec.rotary_size), (1, spec.latent_size)]
        element = torch.float32 if dtype == "int16" else getattr(torch, dtype)  # int16 only stands in for floats.
        keys, values = (self.memory.reserve((blocks, block_size, *shape), element) for shape in shapes)
        scales = self.memory.reserve((2, *keys.shape[:3], 1), torch.float32) if dtype == "int8" else None
        return KVCache(keys, values, scales, self._allocate_index_keys(spec, blocks, block_size, element))

    def _allocate_index_keys(
        self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: torch.dtype
    ) -> Tensor | None:
        size = spec.index_size if isinstance(spec, MLAAttentionSpec) else 0
        return self.memory.reserve((blocks, block_size, size), dtype) if size else None

    def allocate_states(self, spec: StateSpec, slots: int) -> States:
        """Allocates one recurrent layer's states. A slot is never read before it is written."""
        return tuple(self.memory.reserve((slots, *shape), torch.float32) for shape in spec.shapes)

    # Matrix products

    @reference
    def embed(self, token_ids: Tensor, table: Packed, before: int = 0, after: int = 0) -> Tensor:
        """Looks tokens up. Other shards hold so many rows `before` and `after`, which give zeros, as NO_TOKEN does."""
        rows = token_ids - before
        nearest = rows.clamp(0, table.outputs - 1)
        found: Tensor = table.values[nearest]
        return found.masked_fill_((rows != nearest)[:, None], 0)

    @reference
    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        return functional.linear(x, weight.values, weight.bias)

    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        """`activate(gate) * up`, where the first half of the weight's outputs is the gate, and the second is up."""
        gate, up = self.linear(x, weight).chunk(2, 1)
        return self.activate(gate, activation, up)

    @eager_reference
    def add_low_rank(self, x: Tensor, y: Tensor, updates: LoraSlots, slots: Tensor) -> Tensor:
        """Multi-LoRA: adds `x @ down.T @ up` to `y` in place, with the matrices in each token's slot. Returns `y`.

        A token whose slot is NO_ADAPTER, or has the rank 0, keeps its bits.
        """
        for slot, rank in enumerate(updates.ranks.tolist()):
            if rank:
                updated = y + x @ updates.down[slot, :rank].float().T @ updates.up[slot, :rank].float()
                y.copy_(updated.where(slots[:, None] == slot, y))
        return y

    # Norms and elementwise operations

    @reference
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """RMSNorm of each run of `len(weight)` values: a whole row, or each of its heads."""
        return functional.rms_norm(x.unflatten(1, (-1, len(weight))), [len(weight)], weight, epsilon).flatten(1)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """Returns the RMSNorm of `x + residual`, and that sum."""
        total = self.add(x, residual)
        return self.rms_norm(total, weight, epsilon), total

    @reference
    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, size: int, epsilon: float, *, gate_first: bool
    ) -> Tensor:
        """RMSNorm of each run of `size` values, with a weight as wide as a row, times silu(gate) before or after."""
        y: Tensor = x.float()
        factor = functional.silu(gate.float())
        runs = (y * factor if gate_first else y).unflatten(1, (-1, size))
        y = (runs * torch.rsqrt(runs.square().mean(2, keepdim=True) + epsilon)).flatten(1) * weight
        return (y if gate_first else y * factor).to(x.dtype)

    @reference
    def square_sums(self, x: Tensor, column: int, columns: int) -> Tensor:
        """The first half of an RMSNorm whose values lie on several shards. An all-reduce follows it.

        Returns [tokens, columns] in float32: each row's sum of squares in `column`, if that exists, and else zeros.
        """
        is_own = torch.arange(columns, device=x.device) == column
        return x.float().square().sum(1, keepdim=True).where(is_own, 0)

    @reference
    def divide_by_rms(self, x: Tensor, square_sums: Tensor, weight: Tensor, size: int, epsilon: float) -> Tensor:
        """The second half, given each token's sum of squares over all `size` values, as [tokens, 1]."""
        return (x.float() * torch.rsqrt(square_sums / size + epsilon) * weight).to(x.dtype)

    @reference
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, [len(weight)], weight, bias, epsilon)

    @reference
    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    @reference
    def concatenate(self, a: Tensor, b: Tensor) -> Tensor:
        """The two side by side, so that one collective can carry both."""
        return torch.cat([a, b], 1)

    @reference
    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    @reference
    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        """Applies an activation function. With `times`, the result is multiplied by that, as in SwiGLU."""
        y = ACTIVATIONS[activation](x)
        return y if times is None else y * times

    @reference
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Soft-capping: `cap * tanh(x / cap)`. What is not finite stays as it is, as a masked logit must."""
        return (torch.tanh(x / cap) * cap).where(x.isfinite(), x)

    @reference
    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, length: int) -> Tensor:
        """Attention temperature tuning: each row times `1 + beta * ln(1 + position // length)`."""
        return (x * (1 + beta * (positions[:, :1] // length).float().log1p())).to(x.dtype)

    # Mixture of experts

    @reference
    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's top-k experts, best first, as int32, and their weights. Ties go to the lower number.

        `bias` is added to the scores for choosing, not for weighting. `scales` has a last factor on each expert's
        weight. Whatever the logits, the experts exist and differ. A NaN among a token's logits makes its weights NaN.
        """
        scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
        merits = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
        ranking = merits.topk(routing.scores_per_group).values.sum(2).argsort(descending=True, stable=True)
        passed_over = torch.ones_like(ranking).scatter_(1, ranking[:, : routing.topk_groups], 0) != 0
        merits = merits.masked_fill(passed_over[:, :, None], -math.inf).flatten(1)
        chosen = merits.argsort(descending=True, stable=True)[:, : routing.top_k]
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        if scales is not None:
            weights *= scales[chosen]
        return chosen.int(), (weights * routing.scale).masked_fill(logits.isnan().any(1, keepdim=True), math.nan)

    @eager_reference
    def experts(
        self, x: Tensor, chosen: Tensor, weights: Tensor, experts: Packed, activation: ExpertActivation = SWIGLU
    ) -> Tensor:
        """Returns the weighted sum of each token's chosen experts that this rank holds, summed in that order."""
        results = x.new_zeros(*chosen.shape, next(filter(None, experts)).down.outputs)
        for number in chosen.unique().tolist():
            if expert := experts[number]:
                tokens, places = torch.where(chosen == number)
                gate, up = (each and self.linear(x[tokens], each) for each in (expert.gate, expert.up))
                results[tokens, places] = self.linear(activation(gate, up), expert.down)
        return (results * weights[:, :, None]).sum(1)

    # Attention

    @reference
    def cos_sin(self, positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """Returns RoPE's table, [tokens, 2 * angles]: each token's cosines, then its sines, times `scale`.

        A position has one coordinate or, for M-RoPE, several. Angle i is `positions[token, axes[i]] * frequencies[i]`.
        """
        angles = positions[:, axes].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * scale

    @reference
    def apply_rope(self, x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
        """RoPE alone, as for the queries of a layer that reads another's KV cache."""
        return attention.apply_rope(x, cos_sin, head_size).to(x.dtype)

    @eager_reference
    def apply_rope_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        """Applies RoPE, writes the keys and values to the KV cache, and returns the queries for attention.

        If `cos_sin` is narrower than a head, only the head's first so many values are rotated.
        """
        head_size = cache.keys.shape[3]
        attention.write_kv(cache, attention.apply_rope(keys, cos_sin, head_size), values, batch)
        return attention.apply_rope(queries, cos_sin, head_size)

    @eager_reference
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
        """PagedAttention: each query attends to its own position and those before it, or the last `window` of them.

        Scaled scores are capped at `soft_cap`. `sinks` (Xiao et al., 2023) has one more logit for each head's softmax,
        in float32, which has no value. `ahead` says for each token how many later ones of its chunk it sees too.
        """
        attended, first = [], 0
        for q, keys, values in attention.read_kv(queries.unflatten(1, (-1, cache.keys.shape[3])), cache, batch):
            for rows in attention.query_blocks(q, keys):
                later = 0 if ahead is None else ahead[first : first + len(q), None][rows]
                visible = attention.causal_mask(q, keys, window, later, rows)
                attended.append(attention.attend(q[rows], keys, values, visible, scale, soft_cap, sinks))
            first += len(q)
        return torch.cat(attended)

    @eager_reference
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
        """MLA: applies RoPE, caches the latents and keys, and attends causally. Returns [tokens, heads * value size].

        A back end may expand the cached latents into keys and values, or absorb kv_b_proj into queries and results.
        """
        weight, heads = kv_b_proj
        nope_size, outputs = heads.qk_nope_head_dim, []
        parts = attention.rotate_and_cache_latents(
            queries, latents, rotary_keys, cos_sin, cache, batch, nope_size, interleaved=heads.interleaved
        )
        for q, k_rope, context in attention.read_kv(torch.cat(parts, 2), cache, batch):
            expanded = functional.linear(context[:, 0], weight).unflatten(1, (q.shape[1], -1))
            k_nope, values = expanded.tensor_split([nope_size], 2)
            keys = torch.cat([k_nope, k_rope.expand(-1, q.shape[1], -1)], 2)
            outputs.append(attention.attend(q, keys, values, attention.causal_mask(q, keys), scale))
        return torch.cat(outputs)

    @eager_reference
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
        """The indexer of DeepSeek Sparse Attention (DSA): applies RoPE, caches the keys, and chooses for each token.

        A position scores the sum of `weight * relu(query . key)` over the heads. Returns [tokens, top_k] in int32: the
        slots of the best positions up to the token's own, in their order, and then NO_SLOT if there are too few.
        Ties go to the earlier position, and NaN counts as infinity.
        """
        assert cache.index_keys is not None
        rotate = partial(
            attention.apply_rope, cos_sin=cos_sin, head_size=keys.shape[1], interleaved=indexer.interleaved
        )
        cache.index_keys.flatten(0, 1)[batch.slot_mapping] = rotate(keys).to(cache.index_keys.dtype)
        by_head = rotate(queries).unflatten(1, (indexer.heads, -1))
        return sparse_attention.select(by_head, weights.float(), cache.index_keys, batch, indexer.top_k)

    @eager_reference
    def sparse_latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        cos_sin: Tensor,
        kv_b_proj: Packed,
        cache: KVCache,
        batch: Batch,
        scale: float,
        chosen: Tensor,
    ) -> Tensor:
        """Like `latent_attention`, but each token reads only the slots that `select_tokens` has chosen for it."""
        weight, heads = kv_b_proj
        nope, rope = attention.rotate_and_cache_latents(
            queries, latents, rotary_keys, cos_sin, cache, batch, heads.qk_nope_head_dim, interleaved=heads.interleaved
        )
        cached = cache.keys.flatten(0, 2), cache.values.flatten(0, 2)
        chosen = chosen[:, : max(each.context for each in batch.lengths)]
        return sparse_attention.attend(nope * scale, rope * scale, weight, *cached, chosen).to(queries.dtype)

    @eager_reference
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
        """Bidirectional attention within each run of `lengths` rows, with no KV cache, and RoPE if there is `cos_sin`.

        `lengths` is on the host, and may end in zeros. There may be fewer KV heads than query heads. Scores are scaled
        by `scale`, or 1 / sqrt(head_size). A query sees only keys that are less than `window` rows away. `bias` is T5's
        relative position bias, as [heads, 2 * reach + 1] in float32: a key d rows after its query has the column
        `reach + d` added to its scaled score, and those further than `reach` have the first or the last.
        """
        if cos_sin is not None:
            queries, keys = (attention.apply_rope(x, cos_sin, head_size) for x in (queries, keys))
        sizes, scale = list(filter(None, lengths.tolist())), scale or head_size**-0.5
        segments = zip(*(x.unflatten(1, (-1, head_size)).split(sizes) for x in (queries, keys, values)), strict=True)
        return torch.cat(
            [attention.attend(q, k, v, attention.distance_mask(q, window, bias), scale) for q, k, v in segments]
        )

    # Recurrent layers. recurrent.py says which slots of `states` are read and written.

    @eager_reference
    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, states: Tensor, batch: Batch
    ) -> Tensor:
        """A depthwise causal convolution, and then silu or identity.

        `weight` is [length, channels], with the token's own last. `states` is [slots, length - 1, channels].
        """
        y = recurrent.scan(partial(recurrent.conv_step, weight), states, batch, x.float())
        return ACTIVATIONS[activation](y if bias is None else y + bias).to(x.dtype)

    @eager_reference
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
        """Gated DeltaNet's recurrence (Yang et al., 2024), on states of [slots, value heads, key size, value size].

        Each group of neighbouring value heads shares a query and a key, which are scaled here to unit length. A head
        decays by exp(rates * softplus(dt + dt_bias)), where `rates` is -exp(A_log), and learns by sigmoid(beta).
        """
        decay = (rates * recurrent.time_steps(dt, dt_bias)).exp()
        return recurrent.scan(recurrent.delta_step, states, batch, queries, keys, values, decay, beta.float().sigmoid())

    @eager_reference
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
        """Mamba-2's selective scan (Dao and Gu, 2024), on states of [slots, heads, state size, head size].

        Each group of neighbouring heads shares `b` and `c`. A head's time step is softplus(dt + dt_bias), clamped to
        `dt_limit`, and it decays by exp(rates * that). `skip`, the paper's D, has a factor for each head.
        """
        steps = recurrent.time_steps(dt, dt_bias).clamp(*dt_limit)
        return recurrent.scan(partial(recurrent.ssm_step, skip), states, batch, x, b, c, (rates * steps).exp(), steps)

    # Sampling, on contiguous float32 logits

    @reference
    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Returns each row's k largest values, best first, and their indices. NaN is largest, and ties go by index."""
        best = values.nan_to_num(math.inf, math.inf, -math.inf).sort(descending=True, stable=True)
        return best.values[..., :k], best.indices[..., :k].int()

    @reference
    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        """Sets those `rows` of the logits to minus infinity where `bitmask`, in bytes from the lowest bit, has a 0."""
        bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=logits.device)
        is_masked = (bitmask[:, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0
        logits[rows] = logits[rows].masked_fill_(is_masked, -math.inf)

    @reference
    def sample(self, logits: Tensor, slots: Tensor, metadata: Tensor, state: SamplerState) -> Tensor:
        """Samples a token for each row, as int32, and notes it in that row's slot. It may overwrite `logits`.

        Each row of `metadata` is a `SamplingMetadata`. Back ends give the same tokens, but for the rounding of sums.
        """
        return sampling.sample(logits, slots, metadata, state)

    def sample_by_shortlist(
        self, estimates: Tensor, slots: Tensor, metadata: Tensor, state: SamplerState, exact: ExactLogits
    ) -> Tensor:
        """`sample` of the exact logits, of which a kernel computes only those that the estimates leave in doubt.

        An estimate of minus infinity forbids its token.
        """
        logits = self.linear(exact.hidden, exact.table)
        logits = self.soft_cap(logits, exact.soft_cap) if exact.soft_cap else logits
        return self.sample(logits.masked_fill(estimates == -math.inf, -math.inf), slots, metadata, state)

    # Running a step

    def capture(self, forward: Forward, batch: Batch) -> Replay:
        """Makes `forward` as cheap to repeat as this back end can. The batch's contents are read at each replay."""
        return lambda tokens: forward(batch.first(tokens))

    def capture_graphs(self, record: Callable[[Forward, Batch], Replay], forward: Forward, batch: Batch) -> Replay:
        """Captures `forward` in a device's graphs with `record`, or leaves it eager if it has an `eager_reference`."""
        self.is_recording_graph = True
        try:
            return record(forward, batch)
        except _NotCapturableError:
            return Backend.capture(self, forward, batch)
        finally:
            self.is_recording_graph = False

    @contextmanager
    def reusing_buffers(self) -> Iterator[None]:
        """Surrounds eager work on large activations. A result that outlives the block should be copied out of it.

        PyTorch's allocators for GPUs already keep what is freed.
        """
        yield

    def run_reference(self, operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Runs a `reference` operation. A back end whose capture would miss PyTorch's work overrides this."""
        return operation(*arguments, **keywords)

    def on_rows(self, chosen: RowChoice | None, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, which treats each row alone. If some are chosen, the others may come out as zeros."""
        return function(*inputs)

    def shared_all_reduce(
        self, share: Callable[[int], Tensor | None], rank: int, ranks: int, timeout: int
    ) -> Callable[[Tensor], None] | None:
        """A kernel for all-reduce in place, if there is one, and if `share` gives every rank the same so many bytes.

        It raises PeerError after waiting `timeout` seconds.
        """
        return None

    def between_kernels(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        """Lets Python change a kernel's result in place: now, or during a capture, at each replay."""
        change(x)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Surrounds the work of a step. PyTorch's thread count belongs to the whole process, so it is only borrowed."""
        before = torch.get_num_threads()
        with self.memory.in_use():
            if before != self._threads:
                torch.set_num_threads(self._threads)
            try:
                yield
            finally:
                if before != self._threads:
                    torch.set_num_threads(before)


class ReferenceBackend(Backend):
    """The back end with no kernels: `--kernels reference`, and what the others are checked against."""

    def pack(self, weight: Weight, kernel: str = "reference") -> Packed:
        return super().pack(weight, kernel)
