"""The start-up log."""

from collections import Counter

from nybble.core.messages import Ready
from nybble.core.plan import RankPlan, size_text


def describe(ready: Ready) -> list[str]:
    plan, limits = ready.plan, ready.plan.limits
    [rank] = plan.ranks
    phases = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in ready.phase_seconds.items())
    return [
        f"Model: {plan.family}; {plan.weight_format}; {size_text(rank.weight_bytes)} of weights",
        f"Kernels: {_kernels(rank)}",
        f"Cache: {limits.cache_blocks * limits.block_size:,} tokens in {plan.cache_dtype}, in blocks of "
        f"{limits.block_size}; up to {size_text(rank.cache_bytes)}; prefix caching "
        + ("on" if limits.prefix_caching else "off"),
        f"Limits: a context of {limits.context_length:,} tokens; {limits.step_tokens:,} tokens "
        f"({size_text(rank.step_bytes)}) and {limits.max_sequences:,} sequences a step",
        *plan.notes,
        f"Engine start: {phases}",
    ]


def _kernels(rank: RankPlan) -> str:
    counts = Counter(share.kernel for share in rank.shares.values())
    uses = [f"{kernel} for {count} matrices" for kernel, count in counts.most_common()]
    if rank.shortlist:
        uses.append(f"{rank.shortlist.kernel} for the head's shortlist")
    return f"{rank.device.kernels} on {rank.device.threads} threads; {', '.join(uses)}"
