"""Runs the work on a request's text and media off the event loop."""

import asyncio
import os
import resource
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect

from nybble.core.errors import BusyError
from nybble.frontend.media.waiting import CURRENT_SCOPE, CancelScope
from nybble.frontend.tokenizer import LONG_TEXT_CHARACTERS

TINY_BYTES = 2**15  # The event loop reads so much in a few milliseconds at worst.
TEXT_THREADS = min(32, (os.cpu_count() or 1) + 4)
LONG_TEXT_THREADS = 4
MOST_WAITING = 4096
_ADDRESS_SPACE_A_THREAD = 32 * 2**20  # Under `ulimit -v`, stacks of the usual 8 MiB may take a quarter of it.

Result = TypeVar("Result")


class Workers:
    """The threads that admit requests. Short and long bodies take turns apart, so that neither waits for the other.

    A request that has to wait for its media gives up its turn and keeps its thread, so it holds up nobody.
    """

    def __init__(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        affordable = MOST_WAITING if limit == resource.RLIM_INFINITY else limit // _ADDRESS_SPACE_A_THREAD
        self._most_waiting = min(MOST_WAITING, affordable)
        self._for_json = ThreadPoolExecutor(1, "json")  # It holds the GIL, so more would only crowd the event loop out.
        self._threads = ThreadPoolExecutor(TEXT_THREADS + LONG_TEXT_THREADS + self._most_waiting, "admission")
        self._short_turns, self._long_turns = asyncio.Semaphore(TEXT_THREADS), asyncio.Semaphore(LONG_TEXT_THREADS)
        self._running: set[CancelScope] = set()
        self._waiting: set[CancelScope] = set()
        self._why_stopped: Exception | None = None

    async def look_through(self, work: Callable[[], Result], size: int) -> Result:
        """For work that goes once over a body of `size` bytes, and waits for nothing."""
        return work() if size <= TINY_BYTES else await _result(self._for_json.submit(work))

    async def run(
        self, work: Callable[[], Result], size: int = 0, on_read: Callable[[int], None] = lambda size: None
    ) -> Result:
        """For work on a body of `size` bytes. Cancelling it ends its downloads and decoding, and waits out the rest."""
        loop = asyncio.get_running_loop()
        turns = self._long_turns if size > LONG_TEXT_CHARACTERS else self._short_turns

        def give_up_turn() -> None:
            if scope in self._running and scope not in self._waiting:
                if len(self._waiting) >= self._most_waiting:
                    full = f"{self._most_waiting:,} requests are waiting for images and video. Try again shortly."
                    scope.cancel(BusyError(full))
                else:
                    self._waiting.add(scope)
                    turns.release()

        def on_wait() -> None:
            if scope not in self._waiting:
                loop.call_soon_threadsafe(give_up_turn)

        def in_scope() -> Result:
            scope.check()
            token = CURRENT_SCOPE.set(scope)
            try:
                return work()
            finally:
                CURRENT_SCOPE.reset(token)

        scope = CancelScope(on_wait, on_read)
        await turns.acquire()
        self._running.add(scope)
        try:
            if self._why_stopped:
                raise self._why_stopped
            return await _result(self._submit(in_scope, scope), scope)
        finally:
            if scope not in self._waiting:
                turns.release()
            self._running.discard(scope)
            self._waiting.discard(scope)

    def stop(self, reason: Exception) -> None:
        """Makes all work that waits for media, or has yet to begin, raise `reason`."""
        self._why_stopped = reason
        for scope in self._running:
            scope.cancel(reason)

    def _submit(self, work: Callable[[], Result], scope: CancelScope) -> Future[Result]:
        try:
            return self._threads.submit(work)
        except RuntimeError:
            scope.cancel(refusal := BusyError("The system allows the server no more threads. Try again shortly."))
            raise refusal from None  # The work stays queued, and finds its scope cancelled.


async def _result(job: Future[Result], scope: CancelScope | None = None) -> Result:
    """If cancelled, it drops work that has not begun and waits for work that has, so that none outlives it."""
    result = asyncio.wrap_future(job)
    try:
        await asyncio.wait([result])
    except asyncio.CancelledError:
        job.cancel()
        if scope:
            scope.cancel(ClientDisconnect())
        await asyncio.gather(result, return_exceptions=True)
        raise
    return result.result()
