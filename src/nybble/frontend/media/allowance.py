"""How much one request may read from URLs and files, and for how long."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nybble.core.errors import MediaError
from nybble.frontend.media.waiting import current_scope


class Allowance:
    """Shared by all the parts of a request, so that many parts cost no more than one large one."""

    def __init__(self, *, most_bytes: int = 64 * 2**20, most_seconds: float = 30.0) -> None:
        self._most_bytes, self._most_seconds = most_bytes, most_seconds
        self._bytes_left, self._seconds_left = most_bytes, most_seconds
        self._scope = current_scope()

    def check_room(self, size: int) -> None:
        if size > self._bytes_left:
            raise MediaError(
                f"takes the request past {self._most_bytes / 2**20:g} MiB, the limit on what it may read from URLs "
                "and files. Send fewer or smaller files."
            )

    def spend(self, size: int) -> None:
        self.check_room(size)
        self._scope.on_read(size)
        self._bytes_left -= size

    @contextmanager
    def fetching(self) -> Iterator[float]:
        """Runs the clock, and gives the seconds that are left. A TimeoutError becomes a refusal."""
        start = time.monotonic()
        try:
            yield self._seconds_left
        except TimeoutError:
            raise MediaError(
                f"was not fetched within the {self._most_seconds:g} s that a request has for all its URLs. "
                "Use a faster host, or send the file as a data: URL."
            ) from None
        finally:
            self._seconds_left -= time.monotonic() - start
