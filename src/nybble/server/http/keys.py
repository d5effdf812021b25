"""`--api-key`. A path is closed unless it is listed as open, so a new one cannot be left open by mistake."""

import hashlib
import hmac
import os
from collections.abc import Set

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from nybble.core.command_settings import ServerSettings
from nybble.core.errors import StartupError
from nybble.server.http.errors import error_response
from nybble.server.http.proxy import route_path


def api_keys(server: ServerSettings) -> list[str]:
    if not all(key.strip() for key in server.api_key):
        raise StartupError("--api-key is empty. Give a key, or leave the flag out to serve without one.")
    return server.keys


def tenant_of(scope: Scope) -> int | None:
    """The number of the key that a request came with. None on a server without keys."""
    tenant: int | None = scope.get("tenant")
    return tenant


class RequireKey:
    def __init__(self, app: ASGIApp, keys: list[str], open_paths: Set[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if route_path(scope) in self._open_paths:
            await self._app(scope, receive, send)
        elif offered := self._offered_keys(scope):
            scope["tenant"] = offered[0]
            await self._app(scope, receive, send)
        else:
            message = "Unauthorized. Send one of this server's keys as `Authorization: Bearer <key>` or `x-api-key`."
            refusal = HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            await error_response(refusal, scope)(scope, receive, send)

    def _offered_keys(self, scope: Scope) -> list[int]:
        """The numbers of the valid keys in a request. Anthropic's clients may send both headers, with one stale."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offers = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        return [
            number
            for offer in map(_digest, offers)
            for number, known in enumerate(self._digests)
            if hmac.compare_digest(offer, known)
        ]


def _digest(key: bytes) -> bytes:
    """Digests all have one length, so the time that a comparison takes does not even give a key's length away."""
    return hashlib.sha256(key).digest()
