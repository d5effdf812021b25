"""`--allowed-hosts`, the defence against DNS rebinding.

A web page's own name can be made to resolve to 127.0.0.1, and the browser then lets the page read the server's replies.
Such requests still carry that name in their Host header.
"""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from nybble.core.command_settings import ServerSettings
from nybble.core.errors import StartupError
from nybble.server.http.errors import error_response

_LOCAL_NAMES = "localhost", "*.localhost"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w*.-]+?)\.?)(?::\d*)?", re.ASCII)


def allowed_hosts(server: ServerSettings, *, is_private: bool) -> list[str]:
    """The patterns to check, or none. A server `is_private` if only its being on loopback keeps others out."""
    names = [_name(host) or _name(f"[{host}]") for host in server.allowed_hosts]
    if "" in names:
        raise StartupError(
            f"--allowed-hosts has {server.allowed_hosts[names.index('')]!r}. Give names with no scheme or path, and "
            "spaces between them, as in llm.example *.example."
        )
    return [*names, *_LOCAL_NAMES, server.host.lower()] if (names or is_private) and "*" not in names else []


class RequireHost:
    """Starlette's own middleware knows neither IPv6 addresses nor the APIs' shapes of errors."""

    def __init__(self, app: ASGIApp, patterns: Sequence[str]) -> None:
        self._app, self._patterns = app, patterns

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hosts = [value.decode("latin-1") for name, value in scope["headers"] if name == b"host"]
        if foreign := [host for host in hosts if not self._allows(_name(host))]:
            message = (
                f"This server does not answer to the host {foreign[0]!r:.100}. Call it as localhost, or, if a proxy "
                "or a tunnel gives it that name, start it with that name in --allowed-hosts."
            )
            await error_response(HTTPException(403, message), scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _allows(self, name: str) -> bool:
        if any(fnmatchcase(name, pattern) for pattern in self._patterns):
            return True
        with suppress(ValueError):
            address = ipaddress.ip_address(name)
            return address.is_loopback or address.is_unspecified
        return False


def _name(host: str) -> str:
    """A Host header without its port, its brackets or a last dot. Empty if it is malformed."""
    found = _HOST.fullmatch(host.lower())
    return found[1] or found[2] if found else ""
