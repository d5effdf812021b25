"""`/v1/models`."""

from fastapi import Response

from nybble.server.http.wire import Json, JsonResponse
from nybble.server.routes import REFUSAL, Routes
from nybble.server.service import Service


def add_routes(routes: Routes) -> None:
    service = routes.service

    @routes.app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": list(_model_cards(service).values())})

    @routes.app.get("/v1/models/{id:path}", responses=REFUSAL)  # A hub name has a slash.
    async def model(id: str) -> Response:
        if not id:
            return await models()
        service.for_model(id)
        return JsonResponse(_model_cards(service)[id])


def _model_cards(service: Service) -> dict[str, Json]:
    cards = {name: _model_card(service, name, service.root, None) for name in service.names}
    for module, _ in service.adapters.listed.values():
        cards[module.name] = _model_card(service, module.name, module.path, module.base_model_name or service.name)
    return cards


def _model_card(service: Service, name: str, root: str, parent: str | None) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "nybble",
        "root": root,
        "parent": parent,
        "max_model_len": service.frontend.context_length,
        "permission": [],
    }
