"""Admits a request, runs its choices and sends their deltas: as they come, or joined at the end."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nybble.core.errors import NybbleError
from nybble.frontend.admission import Reserve
from nybble.frontend.choice import Choice, Delta, join
from nybble.server.dispatcher import Dispatcher
from nybble.server.errors import error_body
from nybble.server.room import PixelRoom
from nybble.server.wire import Json, JsonResponse, event

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
)


class Exchange(Protocol):
    """One admitted request, and how its API spells the answer."""

    @property
    def choices(self) -> list[Choice]: ...

    @property
    def is_streamed(self) -> bool: ...

    def chunk(self, delta: Delta) -> Json: ...

    def closing_chunks(self) -> list[Json]: ...

    def whole(self, results: list[Delta]) -> Json: ...


class Reply(Response):
    """Holds a request's whole life, so that however it ends, it gives back what it took."""

    def __init__(
        self, admit: Callable[[Reserve], Awaitable[Exchange]], room: PixelRoom, dispatcher: Dispatcher, arrival: float
    ) -> None:
        super().__init__()
        self._admit = admit
        self._room = room
        self._dispatcher = dispatcher
        self._arrival = arrival

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(_client_leaves(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()  # An error goes on to the application's handlers.
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._room.visit() as reserve:
            exchange = await self._admit(reserve)
            with self._dispatcher.generating(exchange.choices, self._arrival) as deltas:
                if exchange.is_streamed:
                    await _stream(exchange, deltas, send)
                else:
                    await (await _gather(exchange, deltas))(scope, receive, send)


async def _stream(exchange: Exchange, deltas: AsyncIterator[Delta], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    try:
        async for delta in deltas:
            await send({"type": "http.response.body", "body": event(exchange.chunk(delta)), "more_body": True})
        closing = exchange.closing_chunks()
    except NybbleError as error:
        closing = [error_body(error)]
    await send({"type": "http.response.body", "body": b"".join(map(event, closing)) + b"data: [DONE]\n\n"})


async def _gather(exchange: Exchange, deltas: AsyncIterator[Delta]) -> Response:
    by_choice: list[list[Delta]] = [[] for _ in exchange.choices]
    async for delta in deltas:
        by_choice[delta.index].append(delta)
    return JsonResponse(exchange.whole([join(parts) for parts in by_choice]))


async def _client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
