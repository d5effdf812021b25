"""Connects the server's many requests to the one engine."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager

from nybble.cluster.group import LOOK_SECONDS, RankGroup
from nybble.core.errors import EngineError
from nybble.frontend.choice import Choice, Delta
from nybble.frontend.live import LiveChoices
from nybble.server.metrics import ChoiceMeter, Metrics


class Dispatcher:
    def __init__(self, engine: RankGroup, metrics: Metrics) -> None:
        self.metrics = metrics
        self.failure: EngineError | None = None  # Why no request can be served any more.
        self._engine = engine
        self._live = LiveChoices(engine.send)

    async def relay_reports(self) -> None:
        """Runs until a rank is gone, and raises EngineError then."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._engine.fileno(), readable.set)
        ticks = asyncio.create_task(_tick(readable))
        try:
            while await readable.wait():
                readable.clear()
                for report in self._engine.poll():
                    self.metrics.record_load(report.load)
                    self._live.deliver(report.outputs)
        finally:
            ticks.cancel()
            loop.remove_reader(self._engine.fileno())
            self.stop(EngineError("The engine has stopped. The server's log says why."))

    def stop(self, failure: EngineError) -> None:
        self.failure = self.failure or failure
        self._live.fail(self.failure)

    @contextmanager
    def generating(self, choices: Sequence[Choice], arrival: float) -> Iterator[AsyncIterator[Delta]]:
        """Yields the choices' deltas as they come. Leaving the block, for any reason, cancels what is unfinished."""
        if self.failure:
            raise self.failure
        queue: asyncio.Queue[Delta] = asyncio.Queue()
        meters = [ChoiceMeter(self.metrics, choice, arrival) for choice in choices]

        def listener(delta: Delta) -> None:
            meters[delta.index].record(delta)
            queue.put_nowait(delta)

        self._live.start(choices, listener)
        try:
            yield _until_all_finish(queue, len(choices))
        finally:
            self._live.cancel(choices)
            self.metrics.record_call(meters)


async def _tick(event: asyncio.Event) -> None:
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        event.set()


async def _until_all_finish(queue: asyncio.Queue[Delta], unfinished: int) -> AsyncIterator[Delta]:
    while unfinished:
        delta = await queue.get()
        if delta.error:
            raise delta.error
        unfinished -= delta.finish_reason is not None
        yield delta
