"""KV cache allocation for every kind of layer, with automatic prefix caching.

The plan divides one budget among the cache groups, and each gets a pool of blocks. `cache_groups.py` says what a
sequence holds in each. Here they are put together, so that the scheduler deals only in numbers of tokens. Only block
numbers are handled, and the runner holds the tensors.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nybble.core.messages import Request
from nybble.core.multimodal import item_across
from nybble.core.plan import Limits
from nybble.core.step import NO_SLOT, Chunk, Lookahead
from nybble.engine.block_pool import BlockHashes, BlockPool
from nybble.engine.cache_groups import (
    BlockTable,
    CacheGroup,
    ResumePoints,
    SlidingWindowTable,
    StateSlots,
    resume_points,
)


class KVCacheManager:
    """The pools of all the cache groups. There is always one for full attention, even if no layer is in it."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.full = limits, BlockPool(limits.num_kv_blocks)
        self.windows = {window: BlockPool(blocks) for window, blocks in limits.window_blocks.items()}
        self.states = BlockPool(limits.state_slots) if limits.state_slots else None
        self.pools = [self.full, *self.windows.values(), *filter(None, [self.states])]

    @property
    def usage(self) -> float:
        """The share in use of the fullest pool."""
        return max(pool.usage for pool in self.pools)

    @property
    def num_free(self) -> list[int]:
        return [pool.num_free for pool in self.pools]


class PrefixHit(NamedTuple):
    """The start of a sequence, as found in the prefix cache."""

    length: int  # In tokens. Every group can resume there.
    matched: int  # The blocks that full attention has cached, which may reach further.
    sought: int  # The blocks that it could have used.
    hashes: BlockHashes


class SequenceCache:
    """All that one sequence holds in the cache groups.

    On admission, the scheduler calls `find_prefix`, `fits` and `start`. Then `allocate_slots` and `place` come before
    each step, and `update` after it, until `free` when the sequence finishes or is preempted.
    """

    def __init__(self, manager: KVCacheManager, tokens: list[int], request: Request) -> None:
        """`tokens` is the sequence's own list, to which it only appends."""
        self._limits = limits = manager.limits
        self.hashes = hashes = BlockHashes(request, tokens, limits.block_size)
        self._tokens, self._request, self.points = tokens, request, ResumePoints()
        self.full = BlockTable(manager.full, hashes, limits)
        self._uncut = uncut = request.mm_items if limits.whole_images else []  # No chunk may end inside one of these.
        self._windows = {
            size: SlidingWindowTable(pool, hashes, limits, size, uncut) for size, pool in manager.windows.items()
        }
        self._states = StateSlots(manager.states, hashes, limits) if manager.states else None
        self._tables: list[BlockTable] = [self.full, *self._windows.values()]
        self._groups: list[CacheGroup] = [*self._tables, *filter(None, [self._states])]

    def find_prefix(self, length: int) -> PrefixHit:
        """Returns the longest hit among the first `length` tokens that every group can serve."""
        sought = self._cacheable_blocks(length)
        prefix = matched = self.full.longest_hit(sought)
        while (shorter := min((group.longest_hit(prefix) for group in self._groups[1:]), default=prefix)) < prefix:
            prefix = shorter
        return PrefixHit(prefix * self._limits.block_size, matched, sought, self.hashes)

    def fits(self, hit: PrefixHit, length: int, others: Sequence[tuple["SequenceCache", int]]) -> bool:
        """Whether it could run from a hit up to `length`, while other sequences run up to theirs."""
        return all(
            group.blocks_to_start(hit.length // self._limits.block_size, length)
            + sum(other._groups[index].blocks_needed(its_length) for other, its_length in others)
            <= group.pool.num_free
            for index, group in enumerate(self._groups)
        )

    def start(self, hit: PrefixHit) -> None:
        if self._limits.prefix_caching and len(self._groups) > 1:
            self.points = resume_points(self._request, self._limits.block_size, diverged_at=hit.matched)
        for group in self._groups:
            group.start(hit.length // self._limits.block_size, self.points)

    def allocate_slots(self, length: int, num_scheduled: int) -> bool:
        """Allocates for all `length` tokens, but in a window only for the shortest chunk. False if a pool is short."""
        return self.full.allocate_slots(length) and all(
            table.allocate_slots(min(length, self.shortest_stop(num_scheduled))) for table in self._windows.values()
        )

    def shortest_stop(self, start: int) -> int:
        """Where the shortest chunk from `start` ends: after one token, or after an image that cannot be cut."""
        item = self._uncut and item_across(self._uncut, start + 1)
        return item.stop if item else start + 1

    def room_for(self, length: int, spare_blocks: int = 0) -> int:
        """How far towards `length` a chunk could go now, and leave each pool so many blocks."""
        stop = min(length, *(table.longest_length(spare_blocks) for table in self._tables))
        item = self._uncut and item_across(self._uncut, stop)
        return item.start if item else stop

    def allocate_lookahead(self, length: int, more: int, spare_blocks: int) -> int:
        """Allocates for up to `more` draft tokens after `length`, leaving the pools some blocks. Returns how many."""
        stop = self.room_for(length + more, spare_blocks)
        for table in self._tables:
            table.allocate_slots(stop)
        return stop - length

    def place(self, chunk: Chunk) -> Chunk:
        """Gives a chunk, which there is `room_for`, its blocks and slots."""
        if self._states:
            writes = self._states.allocate_writes(chunk.start, chunk.stop, len(self._tokens))
            chunk = replace(chunk, state_read=self._states.read(chunk.start), state_writes=writes)
        return self._with_tables(chunk)

    def place_draft(self, chunk: Chunk, draft: list[int]) -> Chunk:
        """Appends to a chunk as many draft tokens as there are slots for their states."""
        if self._states:
            writes = self._states.allocate_drafts(chunk.stop, len(draft))
            chunk, draft = replace(chunk, state_writes=chunk.state_writes | writes), draft[: len(writes)]
        return self._with_tables(replace(chunk, token_ids=chunk.token_ids + draft, drafted=len(draft)))

    def place_lookahead(self, chunk: Chunk, tokens: int, spare_blocks: int) -> Chunk:
        """Asks for a draft of up to so many tokens after a chunk, if the pools can lend the drafter room for it."""
        stop, slot = min(chunk.stop + tokens, self.full.longest_length(spare_blocks)), NO_SLOT
        if stop <= chunk.stop:
            return chunk
        if self._states and self._limits.drafting and self._limits.drafting.has_states:
            # No token reaches this slot, so it comes back as a rejected draft token's does.
            slot = self._states.allocate_drafts(chunk.stop, 1).get(chunk.stop + 1, NO_SLOT)
            if slot == NO_SLOT:
                return chunk
        self.full.allocate_slots(stop)
        return replace(chunk, lookahead=Lookahead(stop - chunk.stop, self.full.up_to(stop), slot))

    def update(self, num_computed: int, num_scheduled: int) -> None:
        for group in self._groups:
            group.update(num_computed, num_scheduled)

    def free(self) -> None:
        for group in self._groups:
            group.free()

    def will_extend(self, hit: PrefixHit) -> bool:
        """Whether this sequence is about to cache what would make another's `hit` longer."""
        prefix, ahead = hit.length // self._limits.block_size, self._cacheable_blocks(len(self._tokens))
        return any(
            max(prefix, self.full.num_cached) < end <= min(ahead, hit.matched + 1, hit.sought)
            and self.hashes[end - 1] == hit.hashes[end - 1]
            for end in (hit.matched + 1, *self.points)
        )

    def _with_tables(self, chunk: Chunk) -> Chunk:
        stop, window_blocks = chunk.stop, {}
        for size, table in self._windows.items():
            table.allocate_slots(stop)
            window_blocks[size] = table.up_to(stop)
        return replace(chunk, blocks=self.full.up_to(stop), window_blocks=window_blocks)

    def _cacheable_blocks(self, length: int) -> int:
        return length // self._limits.block_size if self._limits.prefix_caching else 0
