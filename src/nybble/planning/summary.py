"""A plan in words, for the start-up log and for `nybble plan`."""

import math
from collections import Counter

from nybble.backends.registry import GPU_PLATFORMS
from nybble.core.devices import Device, Span
from nybble.core.messages import EngineReady
from nybble.core.plan import DraftLimits, Limits, Plan, RankPlan, VisionSpec
from nybble.core.pooling import PoolingSpec
from nybble.core.specs import MLAAttentionSpec
from nybble.core.text import size_text


def describe(ready: EngineReady) -> list[str]:
    """The lines that a start logs."""
    phases = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in ready.phase_seconds.items())
    plan = ready.plan
    ranks = [
        f"{title(number, plan)}: {share_text(rank)}; "
        f"{size_text(rank.weight_bytes)} of weights; {device_text(rank.device)}"
        for number, rank in enumerate(plan.ranks)
    ]
    model, *others = overview(plan)
    return [
        model,
        *(ranks if len(ranks) > 1 else []),
        f"Kernels: {_kernels(plan)}",
        *others,
        *plan.notes,
        f"Engine start: {phases}",
    ]


def overview(plan: Plan) -> list[str]:
    """The lines on the model, the KV cache and the limits. Sizes are totals over the ranks."""
    limits, ranks = plan.limits, plan.ranks
    return [
        f"Model: {plan.family}; {plan.weight_format}; {size_text(sum(rank.weight_bytes for rank in ranks))} of weights",
        *([_task(plan.pooling)] if plan.pooling else []),
        "Cache: none, since an encoder reads each prompt in one step" if plan.is_encoder else _cache(plan),
        *(_window(plan, window) for window in limits.window_blocks),
        *([_states(plan)] if limits.state_slots else []),
        f"Limits: a context of {limits.context_length:,} tokens; {limits.max_num_batched_tokens:,} tokens "
        f"({size_text(sum(rank.step_bytes for rank in ranks))}) and {limits.max_num_seqs:,} sequences a step",
        *([_images(plan.vision, limits, ranks[0])] if plan.vision else []),
        *([_adapters(plan)] if limits.adapter_slots else []),
        *([_drafts(limits.drafting, plan.draft)] if limits.drafting else []),
    ]


def title(number: int, plan: Plan) -> str:
    layout, place = plan.layout, plan.ranks[number].place
    sizes = layout.replicas, layout.stages, layout.shards
    where = [f"{axis} {index}" for axis, index, size in zip(place._fields, place, sizes, strict=True) if size > 1]
    return f"Rank {number} ({', '.join(where)})" if len(where) > 1 else f"Rank {number}"


def share_text(rank: RankPlan) -> str:
    return "; ".join(
        f"{name} "
        + " and ".join(_run_text(run) + (_groups(rank, run) if name.endswith("width") else "") for run in runs)
        for name, runs in {"layers": [rank.layers], **rank.shard_ranges}.items()
    )


def device_text(device: Device) -> str:
    if device.gpu:
        return f"{GPU_PLATFORMS[device.gpu.kind].noun} {device.gpu.index} ({device.gpu.name}) on {device.host}"
    return f"{_threads(device.threads)}{' pinned' if device.processors else ''} on {device.host}"


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count != 1)}"


def _run_text(run: Span) -> str:
    start, stop = run
    return "none" if start == stop else f"{start}" if start + 1 == stop else f"{start}-{stop - 1}"


def _groups(rank: RankPlan, width: Span) -> str:
    for shard in rank.weights:
        spec = shard.spec
        if shard.role.endswith("down_proj") and shard.part.inputs == width and spec.group_size and not spec.scattered:
            return f" ({math.ceil(spec.inputs / spec.group_size)} groups of {spec.group_size})"
    return ""


def _kernels(plan: Plan) -> str:
    kernels = {name: shard.kernel for rank in plan.ranks for shard in rank.weights for name in shard.names}
    uses = [f"{kernel} for {count} matrices" for kernel, count in Counter(kernels.values()).most_common()]
    if shortlist := plan.ranks[-1].shortlist:
        uses.append(f"{shortlist.kernel} for the head's shortlist")
    gpus = Counter(rank.device.gpu.name for rank in plan.ranks if rank.device.gpu)
    where = " and ".join(f"{count} {name}" for name, count in gpus.items())
    where = where or _threads(sum(rank.device.threads for rank in plan.ranks))
    return f"{plan.ranks[0].device.kernels} on {where}; {', '.join(uses)}"


def _task(pooling: PoolingSpec) -> str:
    if pooling.labels:
        result = "one score" if pooling.width == 1 else f"{pooling.width:,} classes"
    else:
        result = f"{pooling.dimensions or pooling.width:,} dimensions"
    last = pooling.activation if pooling.use_activation else "no activation" if pooling.labels else "not normalized"
    prompt = f"; each text follows {pooling.text.default_prompt!r}" if pooling.text.default_prompt else ""
    return f"Task: {pooling.task}; {' and '.join(pooling.methods)} pooling; {result}; {last}{prompt}"


def _cache(plan: Plan) -> str:
    limits, ranks = plan.limits, plan.ranks
    each = " on each replica" if plan.layout.replicas > 1 else ""
    return (
        f"Cache: {limits.num_kv_blocks * limits.block_size:,} tokens{each} in {plan.kv_cache_dtype}"
        f"{_latent(ranks[0])}, in blocks of {limits.block_size}; "
        f"up to {size_text(sum(rank.cache_bytes for rank in ranks))}; prefix caching "
        + ("on" if limits.prefix_caching else "off")
    )


def _window(plan: Plan, window: int) -> str:
    tokens = plan.limits.window_blocks[window] * plan.limits.block_size
    return f"Sliding window: layers that see {window:,} tokens give back the rest, and have room for {tokens:,} in all"


def _states(plan: Plan) -> str:
    slots, size = plan.limits.state_slots, sum(rank.state_bytes for rank in plan.ranks)
    uses = "running requests" + ", drafts" * bool(plan.limits.drafting) + ", snapshots" * plan.limits.prefix_caching
    each = size_text(size // slots // plan.layout.replicas)
    return f"Recurrent states: {slots:,} of {each} ({uses}), which are {size_text(size)} of the cache"


def _adapters(plan: Plan) -> str:
    limits, size = plan.limits, size_text(sum(rank.adapter_bytes for rank in plan.ranks))
    return (
        f"Adapters: {limits.adapter_slots:,} in a step, with a rank of up to {limits.adapter_rank:,}; {size} of slots"
    )


def _drafts(drafting: DraftLimits, draft: Plan | None) -> str:
    sources = []
    if any(drafting.match_lengths):
        shortest, longest = drafting.match_lengths
        sources.append(f"up to {drafting.most_tokens} tokens, from matches of {shortest} to {longest} tokens")
    if draft:
        weights, cache = sum(rank.weight_bytes for rank in draft.ranks), sum(rank.cache_bytes for rank in draft.ranks)
        sources.append(
            f"up to {drafting.drafter_tokens} tokens, from {draft.family}; {draft.weight_format}; "
            f"{size_text(weights)} of weights, {size_text(cache)} of cache"
        )
    return f"Drafts: {'; or '.join(sources)}"


def _latent(rank: RankPlan) -> str:
    cache = rank.kv_caches[0]
    if not isinstance(cache, MLAAttentionSpec):
        return ""
    sparse = f", and {cache.index_size} an indexer, which picks {cache.indexer.top_k:,} tokens" if cache.indexer else ""
    return f" (latent: {cache.width - cache.index_size} values a token a layer{sparse})"


def _images(vision: VisionSpec, limits: Limits, rank: RankPlan) -> str:
    images, token_pixels = vision.processing["image"], vision.token_side**2
    ceiling = ""
    if images.size_option:
        tokens = min(images.most_tokens(vision.token_side), limits.mm_item_tokens)
        pixels, most = tokens * token_pixels, limits.mm_item_tokens * token_pixels
        if pixels < most:
            ceiling = f" (a request's {images.size_option} may raise that to {most:,})"
    else:
        tiles = max(1, min(images.most_tiles(vision.tile_side), limits.attachment_tokens // vision.tile_tokens - 1))
        pixels, tokens = tiles * vision.tile_side**2, (tiles + (tiles > 1)) * vision.tile_tokens
    return (
        f"Images: up to {pixels:,} pixels ({tokens:,} tokens) each{ceiling}, and larger ones are scaled down; "
        f"{size_text(rank.encoder_bytes)} to encode them and keep {limits.encoder_cache_tokens:,} tokens"
    )
