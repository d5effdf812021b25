"""Bounds the decoded pixels of requests that are waiting or running. A file of kilobytes can make 100 MB of them."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from starlette.exceptions import HTTPException

from nybble.backends.host import free_bytes
from nybble.core.sizes import size_text
from nybble.frontend.admission import Reserve
from nybble.frontend.media.waiting import FairSemaphore

SMALLEST_BYTES = 256 * 2**20
SMALL_REQUEST_BYTES = 16 * 2**20  # One image of the largest default size fits in this.
MEMORY_SHARE = 1 / 32  # Small, since memory that the cache has yet to touch counts as free.
PATIENCE_SECONDS = 10.0
RETRY_SECONDS = 5


def affordable_bytes() -> int:
    return max(SMALLEST_BYTES, int(free_bytes() * MEMORY_SHARE))


class PixelRoom:
    """The memory for pixels. Small and large requests each have `capacity`, so an image never waits for videos."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._for_small, self._for_large = FairSemaphore(capacity), FairSemaphore(capacity)

    @contextmanager
    def visit(self) -> Iterator[Reserve]:
        """For one request. It reserves once, from a thread that may wait, and holds that until the block ends."""
        deadline = time.monotonic() + PATIENCE_SECONDS

        def reserve(size: int) -> None:
            room = self._for_small if size <= SMALL_REQUEST_BYTES else self._for_large
            if not room.acquire(size, deadline - time.monotonic()):
                raise HTTPException(
                    503,
                    f"Other requests' images and video fill the {size_text(self._capacity)} that the server keeps for "
                    "them. Try again shortly, or send fewer requests at once.",
                    {"Retry-After": str(RETRY_SECONDS)},
                )
            held.callback(room.release, size)

        with ExitStack() as held:
            yield reserve
