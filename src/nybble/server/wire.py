"""JSON in and out of HTTP."""

import json
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from nybble.core.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20

Json = dict[str, Any]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def event(content: Json) -> bytes:
    """One server-sent event."""
    return b"data: %b\n\n" % msgspec.json.encode(content)


async def read_json(request: Request) -> Json:
    # A web page can post any other type to a loopback server without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("Send the body as JSON, with the header `Content-Type: application/json`.")
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB.")
    try:
        # Unlike msgspec, json lets NaN and lone surrogates through, to checks that can name their field.
        values = json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        where = f" at character {error.pos}: {error.msg}" if isinstance(error, json.JSONDecodeError) else ""
        raise RequestError(f"The body cannot be read as UTF-8 JSON{where}.") from None
    if not isinstance(values, dict):
        raise RequestError("The body must be a JSON object.")
    return values
