"""`--api-key`. A route is closed unless it is listed here, so a new one cannot be left open by mistake."""

import hashlib
import hmac
import os

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from nybble.server.errors import error_response

OPEN_PATHS = ("/health", "/ping", "/metrics", "/version", "/openapi.json", "/docs", "/redoc")


class RequireKey:
    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            message = "Unauthorized. Send the header `Authorization: Bearer <key>` with one of this server's keys."
            await error_response(HTTPException(401, message, {"WWW-Authenticate": "Bearer"}))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = _digest(key)
        return scheme.lower() == b"bearer" and sum(hmac.compare_digest(offered, known) for known in self._digests) > 0


def _digest(key: bytes) -> bytes:
    """Digests all have one length, so the time that a comparison takes does not even give a key's length away."""
    return hashlib.sha256(key).digest()
