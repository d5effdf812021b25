"""A request's life: its body is read, worked on off the event loop, run by the engine, and answered.

Each thing that it takes is held by a `with` block, so however it ends, it gives everything back.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial

from msgspec import Struct
from starlette.requests import Request
from starlette.types import Receive, Send

from nybble.frontend.admission import Reserve
from nybble.frontend.checks import checked
from nybble.server.http.keys import tenant_of
from nybble.server.http.wire import Json, JsonResponse
from nybble.server.limits.intake import Body, Intake
from nybble.server.limits.parsing import parse_body
from nybble.server.limits.room import PixelRoom, affordable_bytes
from nybble.server.limits.workers import Result
from nybble.server.reply import Exchange, send_reply
from nybble.server.service import Service

Admit = Callable[[Service, Reserve, Json], Exchange]  # What an API makes of a body that needs the engine,
Answer = Callable[[Service, Json], object]  # and of one that does not.


class _Addressed(Struct):
    model: str = ""


class Handler:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._intake, self._workers, self._room = Intake(), service.workers, PixelRoom(affordable_bytes())

    async def by_engine(self, admit: Admit, request: Request, send: Send) -> None:
        arrival = time.monotonic()

        async def generate(service: Service, body: Body) -> None:
            service.dispatcher.check_room()  # Before the work of admitting it.
            with self._room.visit() as reserve:
                exchange = await self._work_on(body, partial(admit, service, reserve))
                with service.dispatcher.generating(exchange.choices, arrival, service.tenant) as deltas:
                    await send_reply(exchange, deltas, request, send)

        with self._intake.visit() as body:
            service = await self._read(request, body)
            await _while_connected(generate(service, body), request.receive)

    async def by_function(self, answer: Answer, request: Request, send: Send) -> None:
        async def respond(service: Service, body: Body) -> None:
            response = await self._work_on(body, lambda values: JsonResponse(answer(service, values)))
            await response(request.scope, request.receive, send)

        with self._intake.visit() as body:
            service = await self._read(request, body)
            await _while_connected(respond(service, body), request.receive)

    async def _read(self, request: Request, body: Body) -> Service:
        """Returns the service that the body names, for the caller's API key."""
        data = await self._intake.receive(request, body)

        def parse() -> Service:
            body.values = parse_body(data)
            service = self._service.for_model(checked(body.values, _Addressed).model)
            return replace(service, tenant=tenant_of(request.scope))

        return await self._workers.look_through(parse, body.size)

    async def _work_on(self, body: Body, work: Callable[[Json], Result]) -> Result:
        """The body is then let go, since a reply may take minutes."""
        try:
            return await self._workers.run(partial(work, body.values), body.size, partial(self._intake.add, body))
        finally:
            self._intake.release(body)


async def _while_connected(work: Coroutine[None, None, None], receive: Receive) -> None:
    """Cancels `work` if the client leaves."""
    working, leaving = asyncio.create_task(work), asyncio.create_task(_client_leaves(receive))
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()  # An error goes on to the application's handlers.
    finally:
        working.cancel()
        leaving.cancel()


async def _client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
