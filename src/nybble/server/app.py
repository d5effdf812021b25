"""The routes. Bodies are read with msgspec, not by FastAPI, and work on text and media happens off the event loop."""

import time
from collections.abc import Callable
from functools import partial

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from nybble import __version__
from nybble.core.errors import NybbleError
from nybble.core.settings import ServerSettings
from nybble.frontend.admission import Reserve
from nybble.frontend.chat import Conversation
from nybble.server import tokens
from nybble.server.access import for_other_origins
from nybble.server.auth import RequireKey
from nybble.server.bodies import refuse_unsupported
from nybble.server.chat import ChatBody, ChatCompletion
from nybble.server.completions import Completion, CompletionBody
from nybble.server.errors import handle_error
from nybble.server.reply import Exchange, Reply
from nybble.server.room import PixelRoom, affordable_bytes
from nybble.server.service import Service
from nybble.server.wire import Json, JsonResponse, read_json
from nybble.server.workers import Workers


def build_app(service: Service, settings: ServerSettings, api_keys: list[str]) -> ASGIApp:
    app = FastAPI(
        title="Nybble",
        version=__version__,
        root_path=f"/{settings.root_path.strip('/')}".rstrip("/"),
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        swagger_ui_oauth2_redirect_url=None,
    )
    for kind in (NybbleError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle_error)
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys)
    _add_model_routes(app, service)
    _add_status_routes(app, service)
    if not settings.disable_metrics:
        _add_metrics_route(app, service)
    return for_other_origins(app, settings)


def _add_model_routes(app: FastAPI, service: Service) -> None:
    schemas: Json = {}
    workers, room = Workers(), PixelRoom(affordable_bytes())

    def body_schema(combination: str, *kinds: type) -> Json:
        parts, named = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
        schemas.update(named)
        return {"requestBody": {"required": True, "content": {"application/json": {"schema": {combination: parts}}}}}

    async def read(request: Request) -> Json:
        values = await read_json(request)
        service.check_model(values.get("model"))
        refuse_unsupported(values)
        return values

    async def generate(request: Request, api: Callable[[Service, Reserve, Json], Exchange]) -> Response:
        arrival = time.monotonic()
        values = await read(request)

        async def admit(reserve: Reserve) -> Exchange:
            return await workers.run(partial(api, service, reserve), values)

        return Reply(admit, room, service.dispatcher, arrival)

    @app.post("/v1/chat/completions", openapi_extra=body_schema("allOf", Conversation, ChatBody))
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatCompletion)

    @app.post("/v1/completions", openapi_extra=body_schema("allOf", CompletionBody))
    async def completions(request: Request) -> Response:
        return await generate(request, Completion)

    @app.post("/tokenize", openapi_extra=body_schema("anyOf", tokens.TokenizeText, tokens.TokenizeChat))
    async def tokenize(request: Request) -> Response:
        return JsonResponse(await workers.run(partial(tokens.tokenize, service.frontend), await read(request)))

    @app.post("/detokenize", openapi_extra=body_schema("allOf", tokens.DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        return JsonResponse(await workers.run(partial(tokens.detokenize, service.frontend), await read(request)))

    describe_routes = app.openapi
    app.openapi = lambda: describe_routes() | {"components": {"schemas": schemas}}  # type: ignore[method-assign]


def _add_status_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [_model_card(service, name) for name in service.names]})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        if failure := service.dispatcher.failure:
            raise HTTPException(503, str(failure))
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})


def _add_metrics_route(app: FastAPI, service: Service) -> None:
    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "nybble",
        "root": service.root,
        "parent": None,
        "max_model_len": service.frontend.context_length,
        "permission": [],
    }
