"""Who holds each block of the paged cache, and which prefixes can be found in it."""

from collections import OrderedDict


class BlockPool:
    """Hands out block numbers. A block is in one of four states:

    held    One request or more refers to it. If it is published, others may share it.
    idle    Published, but held by nobody: it can be found until its space is needed.
    freed   Its contents are of no use.
    fresh   Never used, so the system has not yet had to back it with memory.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._freed: list[int] = []
        self._fresh = iter(range(capacity))
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def find(self, key: bytes) -> int | None:
        return self._block_by_key.get(key)

    def take(self) -> int:
        """A block to write to. One must be `available`."""
        block = self._freed.pop() if self._freed else next(self._fresh, None)
        if block is None:
            block, _ = self._idle.popitem(last=False)
            self._unpublish(block)
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Holds a block that `find` returned."""
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block in self._key_by_block:
            self._idle[block] = None
        else:
            self._freed.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full, held block findable. It replaces an older copy, which could be evicted before what follows."""
        older = self.find(key)
        if older is not None:
            self._unpublish(older)
            if older in self._idle:
                del self._idle[older]
                self._freed.append(older)
        self._block_by_key[key] = block
        self._key_by_block[block] = key

    def _unpublish(self, block: int) -> None:
        del self._block_by_key[self._key_by_block.pop(block)]
