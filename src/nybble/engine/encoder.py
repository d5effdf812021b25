"""Which pictures each step encodes, and whose features the runner keeps."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from nybble.core.pictures import Picture, overlapping
from nybble.core.plan import Limits


class EncoderLedger:
    """A mirror of the runner's features. Steps run in order, so it can run ahead of those in flight.

    Nobody holds a picture from one step to the next. Each step begins by protecting those that running requests are
    about to read, so there is no count to get wrong when a request is cancelled or preempted.
    """

    def __init__(self, limits: Limits) -> None:
        self.pictures_encoded = 0
        self._step_tokens = limits.encoder_step_tokens
        self._free_tokens = limits.encoder_cache_tokens
        self._kept: OrderedDict[bytes, int] = OrderedDict()  # Tokens by key, least recently used first.
        self._protected: set[bytes] = set()
        self._encoded: list[Picture] = []
        self._evicted: list[bytes] = []

    def begin_step(self, in_use: Iterable[Picture]) -> None:
        self._protected = {picture.key for picture in in_use}

    def reach(self, pictures: Sequence[Picture], start: int, stop: int) -> int:
        """How far a chunk from `start` towards `stop` can go: up to the first picture that this step cannot have."""
        for picture in overlapping(pictures, start, stop):
            if picture.key not in self._kept and not self._encode(picture):
                return max(start, picture.start)
            self._kept.move_to_end(picture.key)
            self._protected.add(picture.key)
        return stop

    def end_step(self) -> tuple[list[Picture], list[bytes]]:
        """The pictures to encode, and the keys to evict first."""
        orders, self._encoded, self._evicted = (self._encoded, self._evicted), [], []
        return orders

    def forget(self, pictures: Iterable[Picture]) -> None:
        """For pictures whose encoding may have failed, so that the next request tries again."""
        for picture in pictures:
            if picture.key in self._kept:
                self._evict(picture.key)

    def _encode(self, picture: Picture) -> bool:
        if self._encoded and sum(each.tokens for each in self._encoded) + picture.tokens > self._step_tokens:
            return False
        victims, room = [], self._free_tokens
        for key, tokens in self._kept.items():
            if room >= picture.tokens:
                break
            if key not in self._protected:
                victims.append(key)
                room += tokens
        if room < picture.tokens:
            return False
        for key in victims:
            self._evict(key)
        self._kept[picture.key] = picture.tokens
        self._free_tokens -= picture.tokens
        self._encoded.append(picture)
        self.pictures_encoded += 1
        return True

    def _evict(self, key: bytes) -> None:
        self._free_tokens += self._kept.pop(key)
        self._evicted.append(key)
