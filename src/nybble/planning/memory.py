"""The memory budget, which sizes the KV cache: it gets what the weights and the largest step leave.

vLLM finds these sizes with a profiling run. Here they are computed from shapes, so a model that does not fit is refused
before it is downloaded.
"""

import math
from bisect import bisect_left
from copy import copy

from msgspec.structs import replace

from nybble.backends.registry import kernels_of, platform_of
from nybble.core.errors import StartupError
from nybble.core.plan import Limits, RankPlan, Shortfall
from nybble.core.settings import Settings
from nybble.core.specs import FloatType, KVCacheDtype, KVCacheSpec, float_bytes, kv_bytes_per_token
from nybble.core.text import size_text
from nybble.planning.adapters import slot_bytes
from nybble.planning.inventory import Inventory
from nybble.planning.vision import feature_bytes

SHORTEST_CONTEXT = 2
# A host's memory is shared with everything else on it, and the prefix cache grows into all that it is given.
_HOST_CACHE_SHARE = 0.25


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
        stored += [rank.shortlist] if rank.shortlist else []
        self.weights = sum(shard.size * len(shard.names) for shard in stored)
        self.adapters = slot_bytes(settings, model, stored, dtype)
        self.encoder = 0  # For a vision encoder. The planner sets it, from what the rest leaves.
        can_round = inventory.checkpoint.format.can_round and not device.is_reference
        self.shrinks_at_4_bits = can_round and settings.quantization != "int4"

        tables = inventory.embedding, inventory.head
        in_layers = [each for each in rank.weights if inventory.matrices[each.role].split and each.role not in tables]
        # While loading, codes take a byte each until they are packed, and a pair that is joined exists twice.
        unpacked = [4 * shard.spec.inputs * shard.spec.outputs for shard in in_layers]
        unpacked += [shard.spec.inputs * shard.spec.outputs for shard in stored if shard.spec.is_integer]
        if kernels.stacks_experts:
            largest = {shard.role: shard.size for shard in sorted(rank.weights, key=lambda shard: shard.size)}
            unpacked.append(sum(size * inventory.local_experts(rank, role) for role, size in largest.items()))
        self.loading = max(unpacked, default=0)

        logit_rows = self.platform.sampler_rows(settings, device) if inventory.head in roles else 0
        scratch = max((kernels.scratch_bytes(shard.spec, shard.kernel) for shard in stored), default=0)
        self.per_step = logit_rows * model.config.vocab_size * float_bytes("float32") + scratch
        # Buffers are reused from layer to layer, so a step needs about one layer's inputs and outputs.
        widths = sum(
            inventory.matrices[shard.role].usage * len(shard.names) * (shard.spec.inputs + shard.spec.outputs)
            for shard in in_layers
        )
        activation_bytes = float_bytes(dtype if kernels.uses_dtype else "float32")
        self.per_step_token = round(widths / len(range(*rank.layers))) * activation_bytes
        if model.visual and model.visual.reaches(rank.layers[0]):
            self.per_step_token += feature_bytes(model.visual, model.config.hidden_size)
        self.graph_tokens = 0 if model.encoder else kernels.graph_tokens()

        paged = [cache for cache in rank.kv_caches if isinstance(cache, KVCacheSpec)]
        self.per_kv_token = sum(kv_bytes_per_token(kernels.padded_cache(c), kv_cache_dtype) for c in paged)
        self.max_kv_tokens = min(map(kernels.max_cached_tokens, paged), default=2**31 - 1)

    def with_draft_model(self, draft: "MemoryBudget | None") -> "MemoryBudget":
        if not draft:
            return self
        both = copy(self)
        both.weights += draft.weights
        both.per_step += draft.per_step
        both.per_step_token += draft.per_step_token
        both.per_kv_token += draft.per_kv_token
        both.loading = max(self.loading, draft.loading)
        both.max_kv_tokens = min(self.max_kv_tokens, draft.max_kv_tokens)
        return both

    @property
    def asked_cache(self) -> int | None:
        """The size of the KV cache, if the user has fixed it."""
        if self.settings.num_gpu_blocks_override:
            return self.settings.num_gpu_blocks_override * self.settings.block_size * self.per_kv_token
        return self.settings.kv_cache_memory_bytes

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
        least = settings.max_num_seqs if settings.enable_chunked_prefill else context
        tokens = settings.max_num_batched_tokens or max(self.platform.default_batched_tokens, least)
        return min(tokens, settings.max_num_seqs * context)

    def spare(self) -> int:
        """What is left after the weights, a usual step, and a KV cache whose size the user has fixed."""
        step = self.step_bytes(self.settings.max_num_batched_tokens or self.platform.default_batched_tokens)
        return max(0, int(self.allowed) - self.weights - self.adapters - step - (self.asked_cache or 0))

    def num_kv_blocks(self, context: int) -> int:
        """How many blocks the KV cache gets. It is 0 if the size that was asked for does not fit."""
        settings, asked = self.settings, self.asked_cache
        left = (self.usable if asked else self.allowed) - self._all_but_cache(context)
        if left < (asked or 0) or self.weights + self.loading > self.usable:
            return 0
        most = self.max_kv_tokens // settings.block_size
        if not self.per_kv_token:  # An encoder, or a shard with no heads.
            return most
        blocks = int(asked or left * settings.cache_max_entry_count) // (settings.block_size * self.per_kv_token)
        if self.platform.shares_host_memory and not asked:
            one_context = math.ceil(context / settings.block_size)
            blocks = min(blocks, max(one_context, int(blocks * _HOST_CACHE_SHARE)), settings.max_num_seqs * one_context)
        return min(blocks, most)

    def missing(self, context: int) -> int:
        """How many bytes it lacks for a context of this length."""
        settings, asked, fixed = self.settings, self.asked_cache, self._all_but_cache(context)
        cache = math.ceil(context / settings.block_size) * settings.block_size * self.per_kv_token
        if asked:
            missing = max(fixed + asked - self.usable, cache - asked)
        else:
            missing = math.ceil(fixed + cache / settings.cache_max_entry_count - self.allowed)
        return max(missing, self.weights + self.loading - self.usable)

    def fill_in(self, rank: RankPlan, limits: Limits) -> RankPlan:
        """A rank's plan, with its sizes under these limits."""
        return replace(
            rank,
            weight_bytes=self.weights,
            step_bytes=self.step_bytes(limits.max_num_batched_tokens),
            cache_bytes=self.per_kv_token * limits.num_kv_blocks * limits.block_size,
            encoder_bytes=self.encoder,
            adapter_bytes=self.adapters,
            reserved_bytes=self.reserved,
            logit_rows=self.platform.logit_rows(rank.device),
            graph_tokens=self.graph_tokens,
        )

    def _all_but_cache(self, context: int) -> int:
        return self.weights + self.adapters + self.encoder + self.step_bytes(self.max_num_batched_tokens(context))


def fit(settings: Settings, declared: int, budgets: list[MemoryBudget]) -> tuple[Limits, list[str], Shortfall | None]:
    """Finds the longest context that fits every rank, up to the model's `declared` one.

    Returns the scheduler's limits, notes on them, and any shortfall. With one, the limits are the least that would do.
    """
    wanted, notes = _wanted_context(settings, declared)

    def blocks(context: int) -> int:
        return min(budget.num_kv_blocks(context) for budget in budgets)

    # A search, because without chunked prefill a longer context also needs a larger step.
    context = bisect_left(range(1, wanted + 1), True, key=lambda length: blocks(length) * settings.block_size < length)
    least = settings.max_model_len or SHORTEST_CONTEXT
    if context < least:
        fullest = max(budgets, key=lambda budget: budget.missing(least))
        if context < SHORTEST_CONTEXT:
            cause = _why_nothing_fits(fullest, least)
        else:
            cause = (
                f"context does not fit: there is room for {context:,} tokens, and {least:,} need "
                f"{_needed_for(fullest, least)}. Lower --max-model-len to {context}, or {_how_to_grow(fullest)}."
            )
        where = f"On rank {budgets.index(fullest)}, the" if len(budgets) > 1 else "The"
        shortfall = Shortfall(f"{where} {cause}", fullest.missing(least))
        return _limits(fullest, least, math.ceil(least / settings.block_size)), notes, shortfall
    if context < wanted:
        largest = max(budgets, key=lambda budget: (budget.per_kv_token, budget.per_step_token))
        needed, remedy = _needed_for(largest, wanted), _how_to_grow(largest)
        notes.append(f"The context is cut to {context:,} tokens: {wanted:,} would need {needed}. For more, {remedy}.")
    return _limits(budgets[0], context, blocks(context)), notes, None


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


def _limits(budget: MemoryBudget, context: int, num_kv_blocks: int) -> Limits:
    settings, tokens = budget.settings, budget.max_num_batched_tokens(context)
    if not settings.enable_chunked_prefill and tokens < context:
        raise StartupError(
            f"Without chunked prefill a step must hold a whole context of {context:,} tokens, but "
            f"--max-num-batched-tokens is {tokens:,}. Raise it, lower --max-model-len, or allow chunked prefill."
        )
    can_overlap = settings.pipeline_parallel_size == 1 and not settings.speculation.is_asked
    return Limits(
        context_length=context,
        block_size=settings.block_size,
        num_kv_blocks=num_kv_blocks,
        max_num_batched_tokens=tokens,
        max_num_seqs=min(settings.max_num_seqs, tokens),
        chunked_prefill=settings.enable_chunked_prefill,
        prefix_caching=settings.enable_prefix_caching,
        by_priority=settings.scheduling_policy == "priority",
        stages=settings.pipeline_parallel_size,
        adapter_slots=settings.adapter_slots,
        adapter_rank=settings.adapter_rank,
        gap_seconds=settings.gap_seconds,
        async_scheduling=budget.platform.supports_async_scheduling
        and can_overlap
        and settings.async_scheduling is not False,
    )


def _why_nothing_fits(budget: MemoryBudget, context: int) -> str:
    """The cause and the remedy, to follow "The"."""
    settings, asked = budget.settings, budget.asked_cache
    block_bytes = settings.block_size * budget.per_kv_token
    if asked and asked < max(block_bytes, SHORTEST_CONTEXT * budget.per_kv_token):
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
    tokens = budget.max_num_batched_tokens(context)
    usage += f", a step of {tokens:,} tokens {size_text(budget.step_bytes(tokens))}"
    if budget.encoder:
        usage += f", images {size_text(budget.encoder)} (less with a lower max_pixels in --mm-processor-kwargs)"
    if budget.adapters:
        usage += f", adapters {size_text(budget.adapters)} (less with a lower --max-loras or --max-lora-rank)"
    if asked:
        lower = f"Lower {_cache_flag(settings)}, or leave it out"
        return f"model does not fit in {free}: {usage}, and the cache {size_text(asked)}. {lower}."
    if block_bytes:
        usage += f", and one block of the cache {size_text(block_bytes)}"
    if budget.allowed < budget.usable:
        free = f"{size_text(budget.allowed)} ({settings.gpu_memory_utilization:.0%} of the free memory)"
    lower = "lower --max-num-batched-tokens" + " or --block-size" * bool(block_bytes)
    return f"model does not fit in {free}: {usage}. {remedy}; or raise {_share_flag(settings)}, or {lower}."


def _needed_for(budget: MemoryBudget, context: int) -> str:
    if budget.per_kv_token:
        return f"{size_text(context * budget.per_kv_token)} of cache"
    return f"{size_text(budget.step_bytes(budget.max_num_batched_tokens(context)))} for a step"


def _how_to_grow(budget: MemoryBudget) -> str:
    settings = budget.settings
    if settings.num_gpu_blocks_override or settings.kv_cache_memory_bytes:
        return f"raise {_cache_flag(settings)}"
    if not budget.per_kv_token:
        return f"lower --max-num-seqs, free some memory or raise {_share_flag(settings)}"
    chunking = "" if settings.enable_chunked_prefill else "allow chunked prefill, which makes steps small, "
    return f"{chunking}free some memory or raise {_share_flag(settings)}"


def _share_flag(settings: Settings) -> str:
    return "--cache-max-entry-count" if settings.cache_max_entry_count < 1 else "--gpu-memory-utilization"


def _cache_flag(settings: Settings) -> str:
    return "--num-gpu-blocks-override" if settings.num_gpu_blocks_override else "--kv-cache-memory-bytes"
