"""Connects the server's many requests to the one engine, and turns away those that it has no room for."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from nybble.cluster.group import RankGroup
from nybble.core.command_settings import ServerSettings
from nybble.core.errors import BusyError, EngineError
from nybble.frontend.choice import Choice, Delta
from nybble.frontend.live import LiveChoices
from nybble.server.mailbox import Mailbox
from nybble.server.metrics import ChoiceMeter, Metrics


class Dispatcher:
    def __init__(self, engine: RankGroup, metrics: Metrics, settings: ServerSettings) -> None:
        self.metrics = metrics
        self.open_requests = 0
        self._engine, self._settings = engine, settings
        self._live = LiveChoices(engine.send)
        self._failure: EngineError | None = None  # Why no request can be served any more.
        metrics.serving_replicas.set_function(lambda: engine.working_replicas)

    @property
    def trouble(self) -> str | None:
        """Why a new request would not be begun now."""
        if self._failure:
            return str(self._failure)
        return None if self._engine.working_replicas else "The engine is recovering from a failure. Requests wait."

    async def relay_reports(self) -> None:
        """Runs until the engine is in a crash loop, and raises EngineError then."""
        loop = asyncio.get_running_loop()
        failed: asyncio.Future[None] = loop.create_future()

        def relay() -> None:  # A callback, since waking a task would cost each step another turn of the loop.
            try:
                for report in self._engine.poll():
                    self.metrics.record_load(report.load)
                    self._live.deliver(report.outputs)
            except Exception as error:
                if not failed.done():
                    failed.set_exception(error)

        loop.add_reader(self._engine.fileno(), relay)
        try:
            await failed
        finally:
            loop.remove_reader(self._engine.fileno())
            self.stop(BusyError("The engine has stopped. The server's log says why."))

    def stop(self, failure: EngineError) -> None:
        self._failure = self._failure or failure
        self._live.fail(self._failure)

    def check_room(self, choices: int = 1) -> None:
        """Any one request fits while it is alone."""
        most_choices, most_tokens = self._settings.max_num_queued_reqs, self._settings.max_num_queued_tokens
        if self._failure:
            raise self._failure
        if self._live and len(self._live) + choices > most_choices:
            limit = f"{most_choices:,} choices (--max-num-queued-reqs)"
        elif self._live.unread_tokens >= most_tokens:
            limit = f"{most_tokens:,} prompt tokens (--max-num-queued-tokens)"
        else:
            return
        raise BusyError(f"The queue is full: it takes {limit}. Try again shortly.")

    @contextmanager
    def generating(
        self, choices: Sequence[Choice], arrival: float, tenant: int | None
    ) -> Iterator[AsyncIterator[Delta]]:
        """Yields the choices' deltas as they come. Leaving the block, for any reason, cancels what is unfinished."""
        self.check_room(len(choices))
        mailbox = Mailbox(len(choices), partial(self._engine.set_paused, [choice.request.id for choice in choices]))

        def listener(delta: Delta) -> None:
            meters[delta.index].record(delta)
            mailbox.put(delta)

        self._live.start(choices, listener, tenant)
        meters = [ChoiceMeter(self.metrics, choice, arrival) for choice in choices]
        self.open_requests += 1
        try:
            yield mailbox.read()
        finally:
            self.open_requests -= 1
            self._live.cancel(choices)
            mailbox.close()
            self.metrics.record_call(meters)
