"""How the thread that admits a request waits for a download, a worker or memory, so that it can be cancelled."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class CancelScope:
    """One request's waits, which another thread may interrupt.

    `on_wait` is called before each wait. `on_read` is told of bytes read from URLs and files, and may raise.
    """

    def __init__(
        self, on_wait: Callable[[], None] = lambda: None, on_read: Callable[[int], None] = lambda size: None
    ) -> None:
        self._on_wait, self.on_read = on_wait, on_read
        self._reason: Exception | None = None
        self._interrupt: Callable[[], object] | None = None
        self._lock = threading.Lock()

    def cancel(self, reason: Exception) -> None:
        """Makes the present wait, and any later one, raise `reason`."""
        with self._lock:
            self._reason = self._reason or reason
            if self._interrupt:
                self._interrupt()

    def check(self) -> None:
        if self._reason:
            raise copy.copy(self._reason)  # Its own traceback would form a cycle that keeps the request's files.

    @contextmanager
    def waiting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """A block that waits until it has its result, or until `interrupt` is called from another thread."""
        self._on_wait()
        with self._lock:
            self.check()
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None
            self.check()


CURRENT_SCOPE: ContextVar[CancelScope] = ContextVar("scope")


def current_scope() -> CancelScope:
    """The scope that the server has set for this thread's request. In `LLM`, only Ctrl-C ends a wait."""
    return CURRENT_SCOPE.get(None) or CancelScope()


class FairSemaphore:
    """A weighted semaphore that is taken in order of arrival. Any weight fits while it is alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, 0
        self._queue: deque[tuple[int, threading.Event]] = deque()
        self._lock = threading.Lock()

    def acquire(self, weight: int = 1, timeout: float | None = None) -> bool:
        """False if the time ran out."""
        woken = threading.Event()
        waiter, is_wanted = (weight, woken), False
        try:
            with self._lock:
                self._queue.append(waiter)
                self._admit()
            with current_scope().waiting(woken.set):
                woken.wait(timeout)
            is_wanted = True
        finally:
            with self._lock:
                if not (is_admitted := waiter not in self._queue):
                    self._queue.remove(waiter)
                elif not is_wanted:
                    self._held -= weight
                self._admit()
        return is_admitted

    def try_acquire(self) -> bool:
        """Takes a weight of one if that needs no wait."""
        with self._lock:
            is_free = not self._queue and self._held < self._capacity
            self._held += is_free
        return is_free

    def release(self, weight: int = 1) -> None:
        with self._lock:
            self._held -= weight
            self._admit()

    def _admit(self) -> None:
        while self._queue and (not self._held or self._held + self._queue[0][0] <= self._capacity):
            weight, woken = self._queue.popleft()
            self._held += weight
            woken.set()
