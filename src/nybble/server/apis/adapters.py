"""Loading and unloading adapters while serving. Any client could name any folder, so the routes are opt-in."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from nybble.core.adapters import LoraModule
from nybble.core.settings import is_switched_on
from nybble.frontend.checks import checked
from nybble.server.apis.dialects import BOOKKEEPING
from nybble.server.apis.tables import no_effect, reading, table
from nybble.server.http.wire import Json
from nybble.server.routes import Routes
from nybble.server.service import Service

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

Text = Annotated[str, Meta(min_length=1, max_length=4096)]


class LoadBody(Struct):
    lora_name: Text
    lora_path: Text
    load_inplace: bool = False
    trained_on: Text | None = None


class UnloadBody(Struct):
    lora_name: Text


LOAD_FIELDS = table(LoadBody, BOOKKEEPING, no_effect("is_3d_lora_weight"))  # Updates of experts are refused anyway.
UNLOAD_FIELDS = table(UnloadBody, BOOKKEEPING, no_effect("lora_int_id"))


def add_routes(routes: Routes) -> None:
    if is_switched_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        routes.to_function(LOAD, load, [[LoadBody]])
        routes.to_function(UNLOAD, unload, [[UnloadBody]])
    else:
        for path in LOAD, UNLOAD:
            routes.app.post(path, include_in_schema=False)(_turned_off)


async def _turned_off() -> None:
    raise HTTPException(404, "This route is turned off. Start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.")


def load(service: Service, given: Json) -> str:
    with reading(given, LOAD_FIELDS) as values:
        body = checked(values, LoadBody)
    module = LoraModule(body.lora_name, body.lora_path, trained_on=body.trained_on)
    service.adapters.add(module, replacing=body.load_inplace)
    return f"Success: LoRA adapter {body.lora_name!r} added successfully."


def unload(service: Service, given: Json) -> str:
    with reading(given, UNLOAD_FIELDS) as values:
        name = checked(values, UnloadBody).lora_name
    if not service.adapters.remove(name):
        raise HTTPException(404, f"There is no adapter named {name!r:.200}. /v1/models lists them.")
    return f"Success: LoRA adapter {name!r} removed successfully."
