"""The blocks of one cache group, with automatic prefix caching. A recurrent state's slot is such a block too."""

from array import array
from collections import OrderedDict
from hashlib import sha256

from nybble.core.messages import POSITION_BYTES, Request
from nybble.core.multimodal import overlapping

_PROBATION_SHARE = 0.25


class BlockPool:
    """A cache group's blocks, with their reference counts and the prefix cache. Each is in one of four states:

    used       One sequence or more refers to it. If it is cached, others may share it.
    evictable  Cached, but unused. It can be hit until its space is needed, least recently used (LRU) first.
    freed      Its contents are of no use.
    fresh      Never used, so the system has not yet had to back it with memory.

    As in 2Q (Johnson and Shasha, 1994), blocks that are unlikely to be hit wait in a queue of their own, on probation.
    It gets a quarter of a full pool, so one long prompt cannot flush the rest.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._on_probation: OrderedDict[int, None] = OrderedDict()  # Evictable too.
        self._freed: list[int] = []
        self._fresh = iter(range(capacity))
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def usage(self) -> float:
        return len(self._ref_counts) / self.capacity

    @property
    def num_free(self) -> int:
        return self.capacity - len(self._ref_counts)

    def is_used(self, block: int) -> bool:
        return block in self._ref_counts

    def get_cached(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def allocate(self) -> int:
        """Returns a block to write to, and evicts only as a last resort. There must be a free one."""
        block = self._freed.pop() if self._freed else next(self._fresh, None)
        if block is None:
            is_over = len(self._on_probation) > _PROBATION_SHARE * self.capacity or not self._evictable
            block, _ = (self._on_probation if is_over else self._evictable).popitem(last=False)
            self._evict(block)
        self._ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        """Adds a reference to a cached block."""
        self._dequeue(block)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def free(self, block: int, *, on_probation: bool = False) -> None:
        """Drops a reference to a block."""
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        del self._ref_counts[block]
        if block in self._hash_by_block:
            (self._on_probation if on_probation else self._evictable)[block] = None
        else:
            self._freed.append(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        """Puts a full block in the prefix cache.

        It replaces any older copy, which could be evicted before the blocks that follow this one, and so hide them.
        """
        self.uncache(block_hash)
        self._block_by_hash[block_hash] = block
        self._hash_by_block[block] = block_hash

    def uncache(self, block_hash: bytes) -> None:
        """Takes what has that hash out of the prefix cache, if anything has."""
        if (block := self.get_cached(block_hash)) is not None:
            self._evict(block)
            if not self.is_used(block):
                self._dequeue(block)
                self._freed.append(block)

    def _dequeue(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._on_probation.pop(block, None)

    def _evict(self, block: int) -> None:
        del self._block_by_hash[self._hash_by_block.pop(block)]


class BlockHashes:
    """The hashes of a sequence's full blocks, each computed when it is first needed.

    Keys and values depend on all the tokens before them, so each hash covers the one before. The chain begins with the
    cache salt, which keeps tenants apart, and the LoRA adapter. Each kind of link has a tag, so none passes as another.
    """

    def __init__(self, request: Request, tokens: list[int], block_size: int) -> None:
        self._request, self._tokens, self._block_size = request, tokens, block_size
        self._hashes: list[bytes] = []
        self._last = sha256(b"salt" + request.cache_salt.encode(errors="surrogatepass")).digest()
        if request.adapter:
            self._last = sha256(b"adapter" + self._last + request.adapter.key).digest()

    def __getitem__(self, index: int) -> bytes:
        while len(self._hashes) <= index:
            self._last = sha256(b"block" + self._last + self._contents(len(self._hashes))).digest()
            self._hashes.append(self._last)
        return self._hashes[index]

    def _contents(self, index: int) -> bytes:
        """A block's tokens. All images have the same tokens, so their keys and positions are added."""
        start, stop = index * self._block_size, (index + 1) * self._block_size
        contents = array("q", self._tokens[start:stop]).tobytes()
        if mm_items := overlapping(self._request.mm_items, start, stop):
            contents += repr([(mm_item.key, mm_item.start) for mm_item in mm_items]).encode()
            contents += self._request.positions[start * POSITION_BYTES : stop * POSITION_BYTES]
        return contents
