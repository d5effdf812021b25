"""OpenAI's Responses API, without state: each request carries its whole history."""

from starlette.exceptions import HTTPException

from nybble.frontend.admission import Reserve
from nybble.server.apis.blocks import BlockExchange
from nybble.server.apis.responses.request import RESPONSES_FIELDS, ResponsesBody, ResponsesRequest
from nybble.server.apis.responses.speller import ResponseSpeller
from nybble.server.apis.tables import reading
from nybble.server.http.wire import Json
from nybble.server.routes import Routes
from nybble.server.service import Service


def add_routes(routes: Routes) -> None:
    routes.to_engine("/v1/responses", respond, [[ResponsesBody]])
    routes.to_function("/v1/responses/input_tokens", count_tokens, [[ResponsesBody]])
    always_missing: dict[int | str, Json] = {"4XX": {"description": "No response is stored"}}

    @routes.app.get("/v1/responses/{response_id}", responses=always_missing)
    @routes.app.post("/v1/responses/{response_id}/cancel", responses=always_missing)
    @routes.app.delete("/v1/responses/{response_id}", responses=always_missing)
    @routes.app.get("/v1/responses/{response_id}/input_items", responses=always_missing)
    async def stored_response(response_id: str) -> None:
        raise HTTPException(
            404,
            f"There is no response {response_id!r:.100}, since this server stores none. Keep each reply yourself; "
            "to cancel one, close its connection.",
        )


def respond(service: Service, reserve: Reserve, given: Json) -> BlockExchange:
    with reading(given, RESPONSES_FIELDS) as values:
        request = ResponsesRequest(values)
        choice = request.translation.admit(service, reserve)
    sampling = choice.request.sampling
    settings = request.settings | {"model": service.name, "temperature": sampling.temperature, "top_p": sampling.top_p}
    speller = ResponseSpeller(len(choice.request.prompt), settings, request.spellings)
    return BlockExchange([choice], request.body.stream, speller)


def count_tokens(service: Service, given: Json) -> Json:
    with reading(given, RESPONSES_FIELDS) as values:
        count = ResponsesRequest(values).translation.count_tokens(service)
    return {"object": "response.input_tokens", "input_tokens": count}
