"""Anthropic's Messages API."""

from nybble.frontend.admission import Reserve
from nybble.frontend.checks import checked
from nybble.server.apis.blocks import BlockExchange
from nybble.server.apis.messages.request import MESSAGES_FIELDS, CountTokensBody, MessagesBody, translate
from nybble.server.apis.messages.speller import MessageSpeller
from nybble.server.apis.tables import reading
from nybble.server.http.wire import Json
from nybble.server.routes import Routes
from nybble.server.service import Service


def add_routes(routes: Routes) -> None:
    routes.to_engine("/v1/messages", respond, [[MessagesBody]])
    routes.to_function("/v1/messages/count_tokens", count_tokens, [[CountTokensBody]])


def respond(service: Service, reserve: Reserve, given: Json) -> BlockExchange:
    with reading(given, MESSAGES_FIELDS) as values:
        body, context = checked(values, MessagesBody), service.frontend.context_length
        chat = translate(body, values)
        chat.set("stop", body.stop_sequences or None, origin="stop_sequences")
        chat.set("max_tokens", min(body.max_tokens, context))  # Clients send the limit of the model that they expect.
        choice = chat.admit(service, reserve)
    prompt_tokens = len(choice.request.prompt)
    room = context - prompt_tokens
    speller = MessageSpeller(
        prompt_tokens,
        service.name,
        is_bound_by_context=choice.request.sampling.max_tokens == room < body.max_tokens,
        shows_thinking=not body.thinking or body.thinking.display != "omitted",
    )
    return BlockExchange([choice], body.stream, speller)


def count_tokens(service: Service, given: Json) -> Json:
    with reading(given, MESSAGES_FIELDS) as values:
        return {"input_tokens": translate(checked(values, CountTokensBody), values).count_tokens(service)}
