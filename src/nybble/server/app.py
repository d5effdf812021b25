"""The application: every API's routes and the chat page's, behind the key."""

from collections.abc import Sequence

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from nybble import __version__
from nybble.core.command_settings import ServerSettings
from nybble.core.errors import NybbleError
from nybble.server import page
from nybble.server.apis import (
    adapters,
    completions,
    invocations,
    lmdeploy,
    messages,
    models,
    pooling,
    probes,
    responses,
    tokens,
)
from nybble.server.http.errors import handle_error
from nybble.server.http.hosts import RequireHost
from nybble.server.http.keys import RequireKey
from nybble.server.http.proxy import behind_proxy
from nybble.server.routes import Routes
from nybble.server.service import Service

APIS = completions, responses, messages, pooling, invocations, lmdeploy, tokens, adapters, models, probes, page
OPEN_PATHS = frozenset({*probes.PATHS, *page.PATHS, "/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"})


def build_app(service: Service, settings: ServerSettings, api_keys: list[str], hosts: Sequence[str] = ()) -> ASGIApp:
    app = FastAPI(
        title="Nybble",
        version=__version__,
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
    )
    for kind in (NybbleError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle_error)
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys, open_paths=OPEN_PATHS)
    if hosts:
        app.add_middleware(RequireHost, patterns=hosts)
    routes = Routes(app, service)
    for api in APIS:
        api.add_routes(routes)
    if not settings.disable_metrics:
        probes.add_metrics_route(routes)
    return _for_other_origins(behind_proxy(app, settings), settings)


def _for_other_origins(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Outermost, since a browser's preflight carries no key, and a page must be able to read a refusal."""
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
        allow_methods=settings.allowed_methods,
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
    )
