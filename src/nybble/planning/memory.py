"""The memory budget, which sizes the KV cache: it gets what the weights and the largest step leave.

vLLM finds these sizes with a profiling run. Here they are computed from shapes, so a model that does not fit is refused
before it is downloaded.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial

from msgspec.structs import replace

from nybble.backends.registry import kernels_of, platform_of
from nybble.core.errors import StartupError
from nybble.core.plan import Limits, RankPlan, Shortfall
from nybble.core.settings import Settings
from nybble.core.specs import (
    AttentionSpec,
    FloatType,
    KVCacheDtype,
    KVCacheSpec,
    MLAAttentionSpec,
    StateSpec,
    float_bytes,
)
from nybble.core.text import size_text
from nybble.layers.attention import Attention
from nybble.planning.adapters import slot_bytes
from nybble.planning.cache_groups import SMALL_CROWD_TOKENS, CacheCosts, divide
from nybble.planning.inventory import Inventory
from nybble.planning.partition import split_units
from nybble.planning.vision import feature_bytes, uncut_tokens

SHORTEST_CONTEXT = 2
# A host's memory is shared with everything else on it, and the prefix cache grows into all that it is given.
_HOST_CACHE_SHARE = 0.25
_SMALL_CROWD_CONTEXT = 1024
_SPARSE_PAIR_BYTES = 8192  # Sparse attention takes less for a token and a position, even to gather a latent.
_PER_LAYER_INPUT_COPIES = 5  # Two terms, each before and after its scaling, and their sum.


class MemoryBudget:
    """One rank's free memory, and what each thing takes of it, in bytes."""

    def __init__(
        self, settings: Settings, inventory: Inventory, rank: RankPlan, dtype: FloatType, kv_cache_dtype: KVCacheDtype
    ) -> None:
        device, model = rank.device, inventory.model
        self.settings, self.platform, kernels = settings, platform_of(device.kind), kernels_of(device)
        self.free = device.free_bytes
        has_collectives = settings.layout.stages * settings.layout.shards > 1
        self.reserved = self.platform.library_bytes + self.platform.collective_bytes * has_collectives

        roles = {shard.role for shard in rank.weights}
        stored = [shard for shard in rank.weights if inventory.ties.get(shard.role) not in roles]
        stored += filter(None, (rank.shortlist, rank.whole_head))
        self.weights = sum(shard.size * len(shard.names) for shard in stored)
        self.adapters = slot_bytes(settings, model, stored, dtype)
        self.encoder = 0  # For a vision encoder. The planner sets it, from what the rest leaves.
        can_round = inventory.checkpoint.format.can_round and not device.is_reference
        self.shrinks_at_4_bits = can_round and settings.quantization != "int4"

        splits = ((each, inventory.matrices[each.role].split) for each in rank.weights)
        in_layers = [each for each, split in splits if split and split.units.name != "vocabulary"]
        in_layers.sort(key=lambda shard: shard.spec.inputs + shard.spec.outputs)  # Of a role, the widest counts below.
        # While loading, codes take a byte each until they are packed, and a pair that is joined exists twice.
        unpacked = [4 * shard.spec.inputs * shard.spec.outputs for shard in in_layers]
        read = filter(None, (*rank.weights, rank.whole_head))
        unpacked += [shard.spec.inputs * shard.spec.outputs for shard in read if shard.spec.is_integer]
        if kernels.stacks_experts:
            largest = {shard.role: shard.size for shard in sorted(rank.weights, key=lambda shard: shard.size)}
            unpacked.append(sum(size * inventory.local_experts(rank, role) for role, size in largest.items()))
        self.loading = max(unpacked, default=0)

        logit_rows = self.platform.sampler_rows(settings, device) if inventory.head in roles else 0
        scratch = max((kernels.scratch_bytes(shard.spec, shard.kernel) for shard in stored), default=0)
        states = [cache for cache in rank.kv_caches if isinstance(cache, StateSpec)]
        scratch += max(map(kernels.scan_bytes, states), default=0)
        scratch += max(_attention_workspaces(settings, inventory, rank), default=0)
        indexers = {cache.indexer for cache in rank.kv_caches if isinstance(cache, MLAAttentionSpec) and cache.indexer}
        if indexers:
            pairs = (settings.max_num_batched_tokens or math.inf) * (settings.max_model_len or math.inf)
            scratch += int(min(kernels.sparse_attention_bytes, pairs * _SPARSE_PAIR_BYTES))
        self.per_step = logit_rows * model.config.vocab_size * float_bytes("float32") + scratch
        # Buffers are reused from layer to layer, so a step needs about the inputs and outputs of one of each kind.
        widths = sum(
            inventory.matrices[role].usage * (inventory.local_experts(rank, role) or 1) * (spec.inputs + spec.outputs)
            for role, spec in {shard.role: shard.spec for shard in in_layers}.items()
        )
        widths += max((each.outputs for each in states), default=0)
        widths += _PER_LAYER_INPUT_COPIES * (model.stream_width(rank.layers[0]) - model.config.hidden_size)
        widths += model.scratch_width
        activation_bytes = float_bytes(dtype if kernels.uses_dtype else "float32")
        widths += sum(2 * each.heads * each.head_size for each in indexers)  # Their queries, before and after RoPE.
        self.per_step_token = round(widths) * activation_bytes + sum(4 * each.top_k for each in indexers)
        if model.visual and model.visual.reaches(rank.layers[0]):
            self.per_step_token += feature_bytes(model.visual, model.config.hidden_size)
        self.uncut_tokens = uncut_tokens(model)
        self.graph_tokens = 0 if model.encoder else kernels.graph_tokens()

        paged = [cache for cache in rank.kv_caches if isinstance(cache, KVCacheSpec)]
        self.cache = CacheCosts.of(rank.kv_caches, kernels, kv_cache_dtype)
        self.max_kv_tokens = min(map(kernels.max_cached_tokens, paged), default=2**31 - 1)

    def with_draft_model(self, draft: "MemoryBudget | None") -> "MemoryBudget":
        if not draft:
            return self
        both = copy(self)
        both.weights += draft.weights
        both.per_step += draft.per_step
        both.per_step_token += draft.per_step_token
        both.cache += draft.cache.without_windows()
        both.loading = max(self.loading, draft.loading)
        both.max_kv_tokens = min(self.max_kv_tokens, draft.max_kv_tokens)
        return both

    def asked_cache(self, limits: Limits) -> int | None:
        """The size of the KV cache, if the user has fixed it."""
        return self.cache.size(limits) if self.settings.num_gpu_blocks_override else self.settings.kv_cache_memory_bytes

    @property
    def usable(self) -> int:
        """The free memory, less what the device's libraries are yet to take."""
        return max(0, self.free - self.reserved)

    @property
    def allowed(self) -> float:
        """The part that --gpu-memory-utilization allows. The libraries come out of the rest, as far as it goes."""
        return min(self.free * self.settings.gpu_memory_utilization, self.usable)

    def step_bytes(self, tokens: int) -> int:
        return self.per_step + (tokens + min(tokens, self.graph_tokens)) * self.per_step_token

    def max_num_batched_tokens(self, context: int) -> int:
        settings = self.settings
        least = settings.max_num_seqs + min(self.uncut_tokens, context) if settings.enable_chunked_prefill else context
        tokens = settings.max_num_batched_tokens or max(self.platform.default_batched_tokens, least)
        return min(tokens, settings.max_num_seqs * context)

    def spare(self) -> int:
        """What is left after the weights, a usual step, and a KV cache whose size the user has fixed."""
        settings = self.settings
        step = self.step_bytes(settings.max_num_batched_tokens or self.platform.default_batched_tokens)
        asked = self.asked_cache(_CacheSizes([self]).limits(SHORTEST_CONTEXT))
        return max(0, int(self.allowed) - self.weights - self.adapters - step - (asked or 0))

    def missing(self, limits: Limits, share: float = 1) -> int:
        """How many bytes it lacks for these limits, if the KV cache may take that share of what is left for it."""
        fixed = self.weights + self.adapters + self.encoder + self.step_bytes(limits.max_num_batched_tokens)
        cache = self.cache.size(limits)
        if asked := self.asked_cache(limits):
            missing = max(fixed + asked - self.usable, math.ceil(cache / share) - asked)
        else:
            missing = math.ceil(fixed + cache / share / self.settings.cache_max_entry_count - self.allowed)
        return max(missing, self.weights + self.loading - self.usable)

    def fill_in(self, rank: RankPlan, limits: Limits) -> RankPlan:
        """A rank's plan, with its sizes under these limits."""
        return replace(
            rank,
            weight_bytes=self.weights,
            step_bytes=self.step_bytes(limits.max_num_batched_tokens),
            cache_bytes=self.cache.size(limits),
            state_bytes=self.cache.per_state * limits.state_slots,
            encoder_bytes=self.encoder,
            adapter_bytes=self.adapters,
            reserved_bytes=self.reserved,
            logit_rows=self.platform.logit_rows(rank.device),
            graph_tokens=self.graph_tokens,
        )


class _CacheSizes:
    """Searches for the sizes of the cache groups that fit every rank."""

    def __init__(self, budgets: list[MemoryBudget]) -> None:
        self._budgets, self._settings = budgets, budgets[0].settings
        self._total = sum((budget.cache for budget in budgets), CacheCosts())
        self._exact_blocks = (self._total and self._settings.num_gpu_blocks_override) or 0
        indexable = min(budget.max_kv_tokens for budget in budgets) // self._settings.block_size
        self._most_blocks = min(self._exact_blocks or indexable, indexable)
        is_asked = self._exact_blocks or self._settings.kv_cache_memory_bytes
        self._spares_host = budgets[0].platform.shares_host_memory and not is_asked

    def limits(self, context: int, crowd_blocks: int = 0) -> Limits:
        """The limits for one whole context, or for a crowd with so many blocks if that takes more."""
        most, one_context = self._most_blocks, math.ceil(context / self._settings.block_size)
        if self._total and not self._exact_blocks and (self._spares_host or not self._total.grows_with(context)):
            most = min(most, self._settings.max_num_seqs * one_context)
        crowd_blocks = min(self._exact_blocks or crowd_blocks, self._most_blocks)
        return divide(_limits(self._budgets[0], context), self._total, crowd_blocks, most_blocks=most)

    def fit(self, context: int, crowd_blocks: int, share: float = 1) -> bool:
        limits = self.limits(context, crowd_blocks)
        return limits.num_kv_blocks <= self._most_blocks and all(b.missing(limits, share) <= 0 for b in self._budgets)

    def small_crowd(self) -> int:
        """The blocks for a small crowd, which windows and states get before the context is long, in up to half."""
        if not self._total.has_bounded_groups:
            return 0
        context = min(self._settings.max_model_len or _SMALL_CROWD_CONTEXT, _SMALL_CROWD_CONTEXT)
        return _largest(SMALL_CROWD_TOKENS // self._settings.block_size, partial(self.fit, context, share=0.5))

    def largest(self, context: int) -> Limits:
        blocks = _largest(self._most_blocks, partial(self.fit, context))
        if self._spares_host:
            modest = _largest(blocks, partial(self.fit, context, share=_HOST_CACHE_SHARE))
            blocks = min(blocks, max(modest, self.small_crowd()))
        return self.limits(context, blocks)


def _attention_workspaces(settings: Settings, inventory: Inventory, rank: RankPlan) -> Iterator[int]:
    kernels, context = kernels_of(rank.device), settings.max_model_len or inventory.model.config.usual_context
    for layer, cache in zip(inventory.mixers[slice(*rank.layers)], rank.kv_caches, strict=True):
        if isinstance(layer, Attention) and isinstance(cache, AttentionSpec):
            heads = len(range(*split_units(layer.query_heads, rank.place.shard, settings.layout.shards)))
            yield kernels.attention_bytes(heads, cache, context, has_soft_cap=bool(layer.soft_cap))


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `most` that fits, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not fits(number))


def fit(settings: Settings, declared: int, budgets: list[MemoryBudget]) -> tuple[Limits, list[str], Shortfall | None]:
    """Finds the longest context that fits every rank, up to the model's `declared` one.

    Returns the scheduler's limits, notes on them, and any shortfall. With one, the limits are the least that would do.
    """
    wanted, notes = _wanted_context(settings, declared)
    sizes, least = _CacheSizes(budgets), settings.max_model_len or SHORTEST_CONTEXT
    crowd_blocks = 0 if settings.max_model_len else sizes.small_crowd()
    # A search, because without chunked prefill a longer context also needs a larger step.
    context = _largest(wanted, lambda length: sizes.fit(length, crowd_blocks))
    limits = sizes.largest(context) if context >= least else sizes.limits(least)
    if not settings.enable_chunked_prefill and limits.max_num_batched_tokens < limits.context_length:
        raise StartupError(
            f"Without chunked prefill a step must hold a whole context of {limits.context_length:,} tokens, but "
            f"--max-num-batched-tokens is {limits.max_num_batched_tokens:,}. Raise it, lower --max-model-len, or allow "
            "chunked prefill."
        )
    if context < least:
        fullest = max(budgets, key=lambda budget: budget.missing(limits))
        if context < SHORTEST_CONTEXT:
            cause = _why_nothing_fits(fullest, sizes.limits(SHORTEST_CONTEXT), limits.max_num_batched_tokens)
        else:
            cause = (
                f"context does not fit: there is room for {context:,} tokens, and {least:,} need "
                f"{_needed_for(fullest, limits)}. Lower --max-model-len to {context}, or {_how_to_grow(fullest)}."
            )
        where = f"On rank {budgets.index(fullest)}, the" if len(budgets) > 1 else "The"
        missing = fullest.missing(limits)
        if missing <= 0:  # There is memory enough, but the number of blocks is limited.
            missing = fullest.cache.size(limits) - fullest.cache.size(sizes.limits(context))
        return limits, notes, Shortfall(f"{where} {cause}", missing)
    if context < wanted:
        whole = sizes.limits(wanted, crowd_blocks)
        largest = max(budgets, key=lambda budget: (budget.cache.size(whole), budget.per_step_token))
        needed, remedy = _needed_for(largest, whole), _how_to_grow(largest)
        notes.append(f"The context is cut to {context:,} tokens: {wanted:,} would need {needed}. For more, {remedy}.")
    return limits, notes, None


def _wanted_context(settings: Settings, declared: int) -> tuple[int, list[str]]:
    wanted, notes = settings.max_model_len or declared, []
    if wanted > declared:
        cause = f"--max-model-len {wanted} is past the model's own limit of {declared}"
        if not settings.allow_long_max_model_len:
            raise StartupError(
                f"{cause}. Lower it, or stretch the model's positions with a yarn rope_scaling in --hf-overrides, or "
                "add --allow-long-max-model-len."
            )
        notes.append(f"{cause}, so answers may degrade beyond that.")
    if wanted < SHORTEST_CONTEXT:
        raise StartupError("A context of 1 token has no room for a prompt and a reply. Raise --max-model-len.")
    return wanted, notes


def _limits(budget: MemoryBudget, context: int) -> Limits:
    """The limits, before the cache groups have their sizes."""
    settings, tokens = budget.settings, budget.max_num_batched_tokens(context)
    can_overlap = settings.pipeline_parallel_size == 1 and not settings.speculation.is_asked
    return Limits(
        context_length=context,
        block_size=settings.block_size,
        num_kv_blocks=0,
        max_num_batched_tokens=tokens,
        max_num_seqs=min(settings.max_num_seqs, tokens),
        chunked_prefill=settings.enable_chunked_prefill,
        prefix_caching=settings.enable_prefix_caching,
        by_priority=settings.scheduling_policy == "priority",
        whole_images=budget.uncut_tokens > 0,
        stages=settings.pipeline_parallel_size,
        adapter_slots=settings.adapter_slots,
        adapter_rank=settings.adapter_rank,
        gap_seconds=settings.gap_seconds,
        async_scheduling=budget.platform.supports_async_scheduling
        and can_overlap
        and settings.async_scheduling is not False,
    )


def _why_nothing_fits(budget: MemoryBudget, least: Limits, tokens: int) -> str:
    """The cause and the remedy, to follow "The". `least` is for the shortest context, and a step has `tokens`."""
    settings, asked, cache = budget.settings, budget.asked_cache(least), budget.cache.size(least)
    if asked and (asked < cache or (settings.num_gpu_blocks_override or least.num_kv_blocks) < least.num_kv_blocks):
        return f"cache is too small for a prompt and a reply: {_how_to_grow(budget)}."
    free = f"the {size_text(budget.free)} of free memory"
    if budget.reserved:
        free += f", less {size_text(budget.reserved)} for the device's libraries"
    usage = f"the weights take {size_text(budget.weights)}"
    more_devices = "Add devices with --tensor-parallel-size or --pipeline-parallel-size"
    remedy = "Free some memory" if budget.platform.shares_host_memory else more_devices
    remedy += ", or use " + ("--quantization int4" if budget.shrinks_at_4_bits else "a smaller model")
    if budget.weights + budget.loading > budget.usable:
        return f"model does not fit in {free}: {usage}, and loading them {size_text(budget.loading)} more. {remedy}."
    usage += f", a step of {tokens:,} tokens {size_text(budget.step_bytes(tokens))}"
    if budget.encoder:
        usage += f", images {size_text(budget.encoder)} (less with a lower max_pixels in --mm-processor-kwargs)"
    if budget.adapters:
        usage += f", adapters {size_text(budget.adapters)} (less with a lower --max-loras or --max-lora-rank)"
    if asked:
        lower = f"Lower {_cache_flag(settings)}, or leave it out"
        return f"model does not fit in {free}: {usage}, and the cache {size_text(asked)}. {lower}."
    if cache:
        usage += f", and the smallest cache {size_text(cache)}"
    if budget.allowed < budget.usable:
        free = f"{size_text(budget.allowed)} ({settings.gpu_memory_utilization:.0%} of the free memory)"
    lower = "lower --max-num-batched-tokens" + " or --block-size" * bool(cache)
    return f"model does not fit in {free}: {usage}. {remedy}; or raise {_share_flag(settings)}, or {lower}."


def _needed_for(budget: MemoryBudget, limits: Limits) -> str:
    if budget.cache:
        return f"{size_text(budget.cache.size(limits))} of cache"
    return f"{size_text(budget.step_bytes(limits.max_num_batched_tokens))} for a step"


def _how_to_grow(budget: MemoryBudget) -> str:
    settings = budget.settings
    if settings.num_gpu_blocks_override or settings.kv_cache_memory_bytes:
        return f"raise {_cache_flag(settings)}"
    if not budget.cache:
        return f"lower --max-num-seqs, free some memory or raise {_share_flag(settings)}"
    chunking = "" if settings.enable_chunked_prefill else "allow chunked prefill, which makes steps small, "
    return f"{chunking}free some memory or raise {_share_flag(settings)}"


def _share_flag(settings: Settings) -> str:
    return "--cache-max-entry-count" if settings.cache_max_entry_count < 1 else "--gpu-memory-utilization"


def _cache_flag(settings: Settings) -> str:
    return "--num-gpu-blocks-override" if settings.num_gpu_blocks_override else "--kv-cache-memory-bytes"
