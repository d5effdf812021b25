"""How an API adds its routes. FastAPI only routes and publishes the schema: bodies are read with msgspec."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from nybble.server.handler import Admit, Answer, Handler
from nybble.server.http.wire import Json
from nybble.server.service import Service

Shapes = Sequence[Sequence[type]]  # A body has one of these shapes, each of which is the fields of some records.

_ERROR_SCHEMA = {"required": ["error"], "properties": {"error": {"required": ["type", "message"]}}}  # In any API.
_ERROR = {"application/json": {"schema": _ERROR_SCHEMA}}
REFUSAL: dict[int | str, Json] = {"4XX": {"description": "The request is at fault", "content": _ERROR}}
_RESPONSES: dict[int | str, Json] = {
    200: {"content": {"application/json": {}, "text/event-stream": {}}},
    **REFUSAL,
    "5XX": {"description": "The server is busy, or has failed", "content": _ERROR},
}


class Routes:
    def __init__(self, app: FastAPI, service: Service) -> None:
        self.app, self.service = app, service
        self._handler = Handler(service)
        self._schemas: Json = {}
        app.router.default_response_class = Response  # Or the schema says that even the probes answer in JSON.
        describe = app.openapi
        app.openapi = lambda: describe() | {"components": {"schemas": self._schemas}}  # type: ignore[method-assign]

    def to_engine(self, path: str, admit: Admit, shapes: Shapes) -> None:
        """A POST route that admits choices, and spells their deltas."""
        self._post(path, partial(self._handler.by_engine, admit), shapes)

    def to_function(self, path: str, answer: Answer, shapes: Shapes) -> None:
        """A POST route that needs no step of the engine."""
        self._post(path, partial(self._handler.by_function, answer), shapes)

    def _post(self, path: str, serve: Callable[[Request, Send], Awaitable[None]], shapes: Shapes) -> None:
        async def handle(request: Request) -> Response:
            return _Later(partial(serve, request))

        content = {"application/json": {"schema": {"anyOf": list(map(self._schema, shapes))}}}
        body = {"requestBody": {"required": True, "content": content}}
        self.app.post(path, name=path, responses=_RESPONSES, openapi_extra=body)(handle)

    def _schema(self, records: Sequence[type]) -> Json:
        parts, named = msgspec.json.schema_components(records, ref_template="#/components/schemas/{name}")
        self._schemas.update(named)
        return {"allOf": parts}


class _Later(Response):
    """Lets one block span a request's whole life, from its body to the end of its reply."""

    def __init__(self, serve: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(send)
