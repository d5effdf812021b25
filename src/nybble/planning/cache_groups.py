"""How one budget is divided among the cache groups: full attention, each sliding window, and recurrent states.

Each group first gets what one request of the whole context needs, which for a window or a state is little. Beyond that,
all grow together with one number, the blocks for a crowd of shorter requests, until a group has no use for more.

Short requests want the memory in windows and states, and long ones in full attention. Equal shares of the bytes serve
at least half as many of either as the best division would.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from nybble.backends.platform import KernelSet
from nybble.core.plan import Limits
from nybble.core.specs import CacheSpec, KVCacheDtype, KVCacheSpec, StateSpec, kv_bytes_per_token

SMALL_CROWD_TOKENS, _SMALL_CROWD_SLOTS = 8192, 32
_FEWEST_SLOTS = 4  # A request's own, the snapshot that it resumes from, one that it leaves, and one for a draft.
_SLOTS_PER_SEQUENCE = 16  # More would be snapshots that outlive their keys and values.


@dataclass(frozen=True)
class CacheCosts:
    """The bytes of some layers' caches."""

    per_token: Counter[int | None] = field(default_factory=Counter)  # By window. None is the whole context.
    per_state: int = 0

    @classmethod
    def of(cls, caches: Iterable[CacheSpec], kernels: KernelSet, dtype: KVCacheDtype) -> "CacheCosts":
        per_token, per_state = Counter[int | None](), 0
        for cache in caches:
            if isinstance(cache, KVCacheSpec):
                per_token[cache.window] += kv_bytes_per_token(kernels.padded_cache(cache), dtype)
            elif isinstance(cache, StateSpec):
                per_state += cache.size
        return cls(per_token, per_state)

    def __add__(self, other: "CacheCosts") -> "CacheCosts":
        return CacheCosts(self.per_token + other.per_token, self.per_state + other.per_state)

    def __bool__(self) -> bool:
        return bool(self.per_token.total() or self.per_state)

    def without_windows(self) -> "CacheCosts":
        """The costs if every layer uses the block table of full attention, as a draft model's do."""
        return CacheCosts(Counter({None: self.per_token.total()}), self.per_state)

    def grows_with(self, context: int) -> bool:
        """Whether any layer keeps all the tokens of a context."""
        return any(size for window, size in self.per_token.items() if (window or context) >= context)

    @property
    def has_bounded_groups(self) -> bool:
        """Whether it has a window or a state, which one long request leaves too small for many short ones."""
        return bool(self.per_state or any(self.per_token))

    def size(self, limits: Limits) -> int:
        blocks = sum(size * limits.blocks_in(window) for window, size in self.per_token.items())
        return blocks * limits.block_size + self.per_state * limits.state_slots


def divide(limits: Limits, total: CacheCosts, crowd_blocks: int, *, most_blocks: int) -> Limits:
    """The limits with every group's size, given the `total` of all ranks.

    Full attention gets at most `most_blocks`, unless one context takes more.
    """
    size = limits.block_size
    one_context = math.ceil(limits.context_length / size)
    windows = [each for each in total.per_token if each and each < limits.context_length]
    past_small_crowd = max(0, crowd_blocks - SMALL_CROWD_TOKENS // size)
    for_long_requests = int(past_small_crowd * (_blocks_per_window_block(limits, total, windows) - 1))
    full = max(one_context, min(crowd_blocks + for_long_requests, most_blocks))

    def window_blocks(window: int) -> int:
        each = limits.blocks_behind(window) + 1
        steps = math.ceil(limits.steps_in_flight * limits.max_num_batched_tokens / size)
        most = 2 * limits.max_num_seqs * each + steps  # For each sequence, its window and that of its prompt's end.
        return min(full, max(min(one_context, each + steps), min(crowd_blocks, most)))

    slots = 0
    if total.per_state:
        # States get as many bytes as the crowd's keys and values do, and more while the crowd is small.
        tokens = crowd_blocks * size
        longest = max(limits.context_length, SMALL_CROWD_TOKENS // _SMALL_CROWD_SLOTS)  # Each context needs a slot.
        equal_share = tokens // max(size, min(total.per_state // max(1, total.per_token.total()), longest))
        first = _SMALL_CROWD_SLOTS * min(tokens, SMALL_CROWD_TOKENS) // SMALL_CROWD_TOKENS
        slots = max(_FEWEST_SLOTS, min(max(first, equal_share), _SLOTS_PER_SEQUENCE * limits.max_num_seqs))
    by_window = {each: window_blocks(each) for each in windows}
    return replace(limits, num_kv_blocks=full, window_blocks=by_window, state_slots=slots)


def _blocks_per_window_block(limits: Limits, total: CacheCosts, windows: list[int]) -> float:
    """How much faster full attention grows than the windows: to as many bytes, or to a context for each window."""
    if not windows:
        return 1
    in_windows = sum(total.per_token[each] for each in windows)
    in_full = total.per_token.total() - in_windows
    per_request = math.ceil(limits.context_length / limits.block_size) / (limits.blocks_behind(max(windows)) + 1)
    return max(1, min(per_request, in_windows / in_full if in_full else math.inf))
