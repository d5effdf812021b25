"""The chat page. Its files are the same for every server, and need no key. All that it shows comes from `/status`."""

import html
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import Request, Response

from nybble import __version__
from nybble.server.http.keys import tenant_of
from nybble.server.http.wire import JsonResponse
from nybble.server.routes import Routes

_FOLDER = Path(__file__).parent
_TYPES = {".css": "text/css", ".js": "text/javascript", ".txt": "text/plain"}
_FILES = {f"/{file.relative_to(_FOLDER).as_posix()}": file for kind in _TYPES for file in _FOLDER.rglob(f"*{kind}")}
PATHS = "/", *_FILES

# Only our own scripts run, they reach only this server, and none of them can have a string parsed as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'self'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # Or a browser may look up the host of each link that a model writes.
    "Cache-Control": "no-cache",  # Scripts of two releases must not meet.
}


def add_routes(routes: Routes) -> None:
    app, service = routes.app, routes.service
    page = (_FOLDER / "static/index.html").read_text(encoding="utf-8")
    for path, file in _FILES.items():
        app.get(path, include_in_schema=False)(_sending(file))

    @app.get("/", include_in_schema=False)
    async def index(request: Request) -> Response:
        """Its addresses start from the proxy's path, since the page's own may lack the last slash."""
        base = html.escape(request.scope.get("root_path") or ".")
        content = page.replace('<base href="./">', f'<base href="{base}/">')
        return Response(content, headers=_HEADERS, media_type="text/html")

    @app.get("/status", include_in_schema=False)
    async def status(request: Request) -> Response:
        metrics = service.dispatcher.metrics
        load = {
            "running": metrics.load.running,
            "waiting": metrics.load.waiting,
            "cache_usage": metrics.load.cache_usage,
            "output_tokens": metrics.output_tokens,
            "seconds": time.time() - service.started,
        }
        about = {"version": __version__, "model": service.profile, "adapters": list(service.adapters.listed)}
        has_keys = tenant_of(request.scope) is not None
        return JsonResponse(about | {"has_keys": has_keys, "trouble": service.dispatcher.trouble, "load": load})


def _sending(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[file.suffix])

    return send
