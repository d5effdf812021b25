"""The start-up log."""

import math
from collections import Counter

from nybble.core.messages import Ready
from nybble.core.plan import LatentCacheSpec, Limits, RankPlan, VisionSpec, size_text
from nybble.core.processing import AreaProcessing


def describe(ready: Ready) -> list[str]:
    plan, limits = ready.plan, ready.plan.limits
    [rank] = plan.ranks
    phases = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in ready.phase_seconds.items())
    return [
        f"Model: {plan.family}; {plan.weight_format}; {size_text(rank.weight_bytes)} of weights",
        f"Kernels: {_kernels(rank)}",
        f"Cache: {limits.cache_blocks * limits.block_size:,} tokens in {plan.cache_dtype}{_latent(rank)}, in blocks of "
        f"{limits.block_size}; up to {size_text(rank.cache_bytes)}; prefix caching "
        + ("on" if limits.prefix_caching else "off"),
        f"Limits: a context of {limits.context_length:,} tokens; {limits.step_tokens:,} tokens "
        f"({size_text(rank.step_bytes)}) and {limits.max_sequences:,} sequences a step",
        *([_pictures(plan.vision, limits, rank)] if plan.vision else []),
        *plan.notes,
        f"Engine start: {phases}",
    ]


def _kernels(rank: RankPlan) -> str:
    counts = Counter(share.kernel for share in rank.shares.values())
    uses = [f"{kernel} for {count} matrices" for kernel, count in counts.most_common()]
    if rank.shortlist:
        uses.append(f"{rank.shortlist.kernel} for the head's shortlist")
    return f"{rank.device.kernels} on {rank.device.threads} threads; {', '.join(uses)}"


def _latent(rank: RankPlan) -> str:
    cache = rank.caches[0]
    return f" (latent: {cache.width} values a token a layer)" if isinstance(cache, LatentCacheSpec) else ""


def _pictures(vision: VisionSpec, limits: Limits, rank: RankPlan) -> str:
    images, token_pixels = vision.processing["image"], vision.token_side**2
    if isinstance(images, AreaProcessing):
        pixels = min(images.max_pixels, limits.picture_tokens * token_pixels)
        tokens = pixels // token_pixels
    else:
        side = math.ceil(images.longest_edge / vision.tile_side) if images.do_image_splitting else 1
        tiles = max(1, min(side**2, limits.attachment_tokens // vision.tile_tokens - 1))
        pixels, tokens = tiles * vision.tile_side**2, (tiles + (tiles > 1)) * vision.tile_tokens
    return (
        f"Images: up to {pixels:,} pixels ({tokens:,} tokens) each, and larger ones are scaled down; "
        f"{size_text(rank.encoder_bytes)} to encode them and keep {limits.encoder_cache_tokens:,} tokens"
    )
