"""Errors in OpenAI's shape, and in Anthropic's."""

import traceback
from collections.abc import Mapping
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from nybble.core.errors import BusyError, EngineError, RequestError
from nybble.server.http.proxy import route_path
from nybble.server.http.wire import Json, JsonResponse

LONGEST_MESSAGE = 2000
OPENAI_TYPES: Mapping[int, str] = {
    401: "AuthenticationError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
ANTHROPIC_TYPES: Mapping[int, str] = {
    401: "authentication_error",
    404: "not_found_error",
    500: "api_error",
    503: "overloaded_error",
}


class Failure(NamedTuple):
    status: int
    message: str
    field: str | None = None


def describe(error: Exception) -> Failure:
    match error:
        case RequestError():
            return Failure(400, _abridged(str(error)), error.field)
        case HTTPException():
            return Failure(error.status_code, error.detail)
        case ClientDisconnect():
            return Failure(400, "The body was cut short.")
        case BusyError():
            return Failure(503, str(error))
        case EngineError():
            return Failure(500, str(error))
    return Failure(500, "Internal error. The server's log has the details.")


def _abridged(message: str) -> str:
    """A message may quote a value of any length. Its ends have the field and the remedy."""
    half = LONGEST_MESSAGE // 2
    return message if len(message) <= LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"


def _headers(error: Exception) -> Mapping[str, str] | None:
    match error:
        case HTTPException():
            return error.headers
        case BusyError():
            return {"Retry-After": "1"}
        case EngineError():  # OpenAI's and Anthropic's clients would send a request that crashes the engine again.
            return {"x-should-retry": "false"}
    return None


def error_body(error: Exception) -> Json:
    status, message, field = describe(error)
    details = {"message": message, "type": OPENAI_TYPES.get(status, "BadRequestError"), "param": field, "code": status}
    # Clients of older vLLM and of LMDeploy look for the same keys at the top level.
    return {"error": details, "object": "error", **details}


def anthropic_error_body(error: Exception) -> Json:
    status, message, _ = describe(error)
    if "maximum context length" in message:
        message = f"prompt is too long: {message}"  # The words by which Anthropic's clients know to shorten it.
    kind = ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(error: Exception, scope: Scope) -> Response:
    is_anthropic = route_path(scope).startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
    body = anthropic_error_body(error) if is_anthropic else error_body(error)
    return JsonResponse(body, describe(error).status, _headers(error))


async def handle_error(request: Request, error: Exception) -> Response:
    traceback.clear_frames(error.__traceback__)  # They form a cycle, which would keep the request's files and pixels.
    if "route" not in request.scope and isinstance(error, HTTPException) and error.status_code == 404:
        advice = " OpenAI's clients need a base URL that ends in /v1, and Anthropic's one that does not."
        path = route_path(request.scope)
        has_right_base = path.startswith("/v1/") and not path.startswith(("/v1/v1/", "/v1//"))
        error = HTTPException(404, f"There is no such route.{'' if has_right_base else advice} /docs lists them all.")
    return error_response(error, request.scope)
