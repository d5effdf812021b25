"""What one sequence holds in each kind of cache group: full attention, a sliding window, or recurrent states.

Layers that keep the same tokens form a group, and share a block table. With blocks of 4 tokens and a window of 5:

    tokens           a b c d | e f g h | i j k l | m
    full attention      0         1         2      3     Every block.
    sliding window      -         -         7      4     Only those that the next token can see.
    recurrent state                        [5]     2     One slot, and snapshots at the ends of some blocks.

Full attention can resume after any cached block. The others can resume only where they have kept enough, so they keep
it where a later request is likely to resume.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nybble.core.messages import Request
from nybble.core.multimodal import MultiModalItem
from nybble.core.plan import Limits
from nybble.core.step import NO_SLOT
from nybble.engine.block_pool import BlockHashes, BlockPool

# A chat template may end a prompt with tokens that it leaves out of the next turn's history, such as <think>.
_TEMPLATE_TAIL = 16
_INTERVAL_GROWTH = 4

# Where later requests may resume, as numbers of blocks. For each, whether that is likely, or only possible.
ResumePoints = dict[int, bool]


def resume_points(request: Request, block_size: int, *, diverged_at: int) -> ResumePoints:
    """Where in a prompt to keep a state or a window. `diverged_at` is how many blocks it shares with earlier ones.

    The next turn of a chat resumes at its end, and another user of its system prompt at the end of its first message.
    A prompt that differs only in its last words could resume anywhere, so there are points at growing intervals from
    the end. It then recomputes at most a few times as many tokens as were replaced.
    """
    prompt, points, distance = request.prompt, ResumePoints(), _TEMPLATE_TAIL
    while (distance := distance * _INTERVAL_GROWTH) < len(prompt):
        points[(len(prompt) - distance) // block_size] = False
    end = max(0, len(prompt) - _TEMPLATE_TAIL) // block_size or (len(prompt) - 1) // block_size
    first_message = min((prompt.index(each) for each in request.sampling.end_token_ids if each in prompt), default=0)
    return points | dict.fromkeys((end, first_message // block_size, diverged_at), True)


class CacheGroup(ABC):
    """One sequence's part of a group. `length` counts tokens, and `prefix` counts blocks, from its start."""

    def __init__(self, pool: BlockPool, hashes: BlockHashes, limits: Limits) -> None:
        self.pool, self._hashes, self._limits = pool, hashes, limits

    @abstractmethod
    def longest_hit(self, prefix: int) -> int:
        """The longest prefix, up to this one, after which the prefix cache lets this group resume."""

    @abstractmethod
    def blocks_to_start(self, prefix: int, length: int) -> int:
        """How many of the pool's free blocks it takes to resume after a hit, and to run up to `length`."""

    @abstractmethod
    def start(self, prefix: int, points: ResumePoints) -> None:
        """Shares the blocks of a hit."""

    @abstractmethod
    def blocks_needed(self, length: int) -> int:
        """How many more blocks it takes to run up to `length`."""

    @abstractmethod
    def update(self, num_computed: int, num_scheduled: int) -> None:
        """After a step, caches what is complete, and gives back what no token will read again."""

    @abstractmethod
    def free(self) -> None: ...

    def _cached(self, index: int) -> int | None:
        return self.pool.get_cached(self._hashes[index])

    def _is_shared(self, index: int) -> bool:
        """Whether a cached block is in use anyway, so that sharing it costs the pool nothing."""
        return (block := self._cached(index)) is not None and self.pool.is_used(block)

    def _share(self, index: int) -> int:
        block = self._cached(index)
        assert block is not None
        self.pool.share(block)
        return block


class BlockTable(CacheGroup):
    """The blocks of PagedAttention (Kwon et al., 2023), for full or latent attention. They may lie anywhere.

    A full block is cached under a hash of its tokens and all before them, so sequences share a common prefix. It is
    never written again, so there is no copy-on-write.
    """

    def __init__(self, pool: BlockPool, hashes: BlockHashes, limits: Limits) -> None:
        super().__init__(pool, hashes, limits)
        self._blocks: list[int] = []
        self._first = 0  # The index of the first of those blocks.
        self._num_computed = 0
        self.num_cached = 0  # The blocks before this index have been found or put in the prefix cache.

    def longest_hit(self, prefix: int) -> int:
        return next((index for index in range(prefix) if self._cached(index) is None), prefix)

    def blocks_to_start(self, prefix: int, length: int) -> int:
        first = self._first_read_after(prefix)
        most = self._most_held(self._blocks_for(length) - first, prefix * self._limits.block_size)
        return most - sum(map(self._is_shared, range(first, prefix)))

    def start(self, prefix: int, points: ResumePoints) -> None:
        self._first, self.num_cached = self._first_read_after(prefix), prefix
        self._blocks = list(map(self._share, range(self._first, prefix)))
        self._num_computed = prefix * self._limits.block_size

    def blocks_needed(self, length: int) -> int:
        return max(0, self._most_held(self._blocks_for(length) - self._first, self._num_computed) - len(self._blocks))

    def longest_length(self, spare_blocks: int = 0) -> int:
        """How far it could allocate now, and leave the pool so many blocks."""
        blocks = self._first + len(self._blocks) + max(0, self.pool.num_free - spare_blocks)
        return blocks * self._limits.block_size

    def allocate_slots(self, length: int) -> bool:
        """Allocates for `length` tokens in all. If the pool has too few blocks, it only returns False."""
        needed = self._blocks_for(length) - self._first - len(self._blocks)
        if needed > 0:
            if needed > self.pool.num_free:
                return False
            self._blocks += [self.pool.allocate() for _ in range(needed)]
        return True

    def up_to(self, length: int) -> list[int]:
        """The table for the first `length` tokens.

        A kernel may read just behind a window, and multiply what it finds by zero. So the entries there repeat the
        first block that is held, which is full, and has no NaN unless this sequence has failed.
        """
        return self._blocks[:1] * self._first + self._blocks[: self._blocks_for(length) - self._first]

    def update(self, num_computed: int, num_scheduled: int) -> None:
        self._num_computed = num_computed
        while self._limits.prefix_caching and self.num_cached < num_computed // self._limits.block_size:
            self.pool.cache(self._blocks[self.num_cached - self._first], self._hashes[self.num_cached])
            self.num_cached += 1

    def free(self) -> None:
        """Frees the blocks, last first. So the tail is evicted first, since it cannot be found without the head."""
        while self._blocks:
            self.pool.free(self._blocks.pop())

    def _first_read_after(self, prefix: int) -> int:
        """The first block that the tokens after a prefix read."""
        return 0

    def _most_held(self, blocks: int, num_computed: int) -> int:
        """How many of a run of blocks it must hold at once, to compute the tokens from `num_computed` on."""
        return blocks

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._limits.block_size)


class SlidingWindowTable(BlockTable):
    """A block table that gives back the blocks which fall behind a sliding window. They stay in the prefix cache."""

    def __init__(
        self, pool: BlockPool, hashes: BlockHashes, limits: Limits, window: int, uncut: Sequence[MultiModalItem] = ()
    ) -> None:
        """Each of the `uncut` images is computed in one chunk."""
        super().__init__(pool, hashes, limits)
        self._reach, self._uncut = limits.blocks_behind(window), uncut
        self._likely: list[int] = []

    def longest_hit(self, prefix: int) -> int:
        for index in reversed(range(prefix)):
            if index < prefix - self._reach:
                break
            if self._cached(index) is None:
                prefix = index
        return prefix

    def start(self, prefix: int, points: ResumePoints) -> None:
        super().start(prefix, points)
        self._likely = [prefix, *(point for point, is_likely in points.items() if is_likely)]

    def update(self, num_computed: int, num_scheduled: int) -> None:
        super().update(num_computed, num_scheduled)
        behind = range(self._first, self._first_read_after(num_computed // self._limits.block_size))
        for index, block in zip(behind, self._blocks, strict=False):
            self.pool.free(block, on_probation=not any(0 < point - index <= self._reach for point in self._likely))
        del self._blocks[: len(behind)]
        self._first += len(behind)

    def _first_read_after(self, prefix: int) -> int:
        return max(0, prefix - self._reach)

    def _most_held(self, blocks: int, num_computed: int) -> int:
        """The window and a chunk that cannot be cut. A longer chunk takes more, but only as many as are free."""
        size = self._limits.block_size
        spans = (self._blocks_for(item.stop) - item.start // size for item in self._uncut if item.stop > num_computed)
        return min(blocks, self._reach + max(spans, default=1)) if self._limits.chunked_prefill else blocks


class StateSlots(CacheGroup):
    """The slots of a sequence's recurrent state, as in Marconi (Pan et al., 2025).

    A state cannot be wound back. So a step stores it after each token that the sequence may have to go on from:

    - The last token of a chunk, in the sequence's own slot, which the next chunk reads and overwrites.
    - A resume point, or the end of a block of the reply, in a new slot. That snapshot is cached under the block's
      hash. Each of the reply's replaces the one before, so the last is left for the next turn.
    - Each draft token, in a new slot. The next chunk reads that of the last accepted token, which is the rollback.

    Only the own slot is certain. The others are taken as far as the pool has them.
    """

    def __init__(self, pool: BlockPool, hashes: BlockHashes, limits: Limits) -> None:
        super().__init__(pool, hashes, limits)
        self._own = NO_SLOT
        self._borrowed: dict[int, int] = {}  # The other slots, by the number of tokens that their states follow.
        self._points = ResumePoints()
        self._num_computed = 0
        self._newest: bytes | None = None  # The hash of the reply's snapshot.

    def longest_hit(self, prefix: int) -> int:
        return next((each for each in range(prefix, 0, -1) if self._cached(each - 1) is not None), 0)

    def blocks_to_start(self, prefix: int, length: int) -> int:
        return 1 + (prefix > 0 and not self._is_shared(prefix - 1))

    def start(self, prefix: int, points: ResumePoints) -> None:
        self._num_computed, self._points, self._newest = prefix * self._limits.block_size, points | {prefix: True}, None
        self._borrowed = {self._num_computed: self._share(prefix - 1)} if prefix else {}
        self._own = self.pool.allocate()

    def blocks_needed(self, length: int) -> int:
        return 0

    def read(self, start: int) -> int:
        """The slot with the state that a chunk starts from."""
        return self._borrowed.get(start, self._own) if start else NO_SLOT

    def allocate_writes(self, start: int, stop: int, length: int) -> dict[int, int]:
        """The slots for the states of a chunk, of a sequence that has `length` tokens so far."""
        size, writes = self._limits.block_size, {stop: self._own}
        if self._limits.prefix_caching:
            ends = range(start // size + 1, stop // size + 1)
            wanted = [end for end in ends if end in self._points or end >= length // size]
            wanted.sort(key=lambda end: not self._points.get(end))
            writes |= self._borrow([end * size for end in wanted])
        return writes

    def allocate_drafts(self, length: int, count: int) -> dict[int, int]:
        """The slots for as many of the draft tokens after `length` as there are slots for."""
        return self._borrow(list(range(length + 1, length + count + 1)))

    def update(self, num_computed: int, num_scheduled: int) -> None:
        for length, slot in sorted(self._borrowed.items()):
            end, rest = divmod(length, self._limits.block_size)
            if self._limits.prefix_caching and not rest and self._num_computed < length <= num_computed:
                self._cache_snapshot(slot, end)
            is_rejected = length > num_computed == num_scheduled
            if length < num_computed or is_rejected:
                self.pool.free(self._borrowed.pop(length), on_probation=self._points.get(end) is False)
        self._num_computed = num_computed

    def free(self) -> None:
        for slot in self._own, *self._borrowed.values():
            self.pool.free(slot)
        self._own, self._borrowed = NO_SLOT, {}

    def _borrow(self, lengths: list[int]) -> dict[int, int]:
        slots = {length: self.pool.allocate() for length in lengths[: self.pool.num_free]}
        self._borrowed |= slots
        return slots

    def _cache_snapshot(self, slot: int, end: int) -> None:
        if end not in self._points:
            if self._newest:
                self.pool.uncache(self._newest)
            self._newest = self._hashes[end - 1]
        self.pool.cache(slot, self._hashes[end - 1])
