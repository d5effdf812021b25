"""Errors in OpenAI's shape."""

import traceback
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from nybble.core.errors import NybbleError, RequestError
from nybble.server.wire import JsonResponse

TYPES: Mapping[int, str] = {
    401: "AuthenticationError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def error_body(error: Exception) -> dict[str, Any]:
    match error:
        case RequestError():
            status, message, field = 400, str(error), error.field
        case HTTPException():
            status, message, field = error.status_code, error.detail, None
        case ClientDisconnect():
            status, message, field = 400, "The body was cut short.", None
        case NybbleError():
            status, message, field = 500, str(error), None
        case _:
            status, message, field = 500, "Internal error. The server's log has the details.", None
    details = {"message": message, "type": TYPES.get(status, "BadRequestError"), "param": field, "code": status}
    # Clients of older vLLM and of LMDeploy look for the same keys at the top level.
    return {"error": details, "object": "error", **details}


def error_response(error: Exception) -> Response:
    body = error_body(error)
    return JsonResponse(body, body["code"], error.headers if isinstance(error, HTTPException) else None)


async def handle_error(request: Request, error: Exception) -> Response:
    traceback.clear_frames(error.__traceback__)  # They form a cycle, which would keep the request's files and pixels.
    if "route" not in request.scope and isinstance(error, HTTPException) and error.status_code == 404:
        error = HTTPException(404, "There is no such route. OpenAI's begin with /v1, and /docs lists them all.")
    return error_response(error)
