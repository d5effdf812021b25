"""`/tokenize` and `/detokenize`."""

from msgspec import Struct

from nybble.frontend.checks import checked
from nybble.frontend.conversation import Conversation
from nybble.frontend.prompts import Prompt
from nybble.server.apis.completions.chat import CHAT_FIELDS
from nybble.server.apis.dialects import BOOKKEEPING, read_conversation
from nybble.server.apis.tables import Alias, Only, reading, table
from nybble.server.http.wire import Json
from nybble.server.routes import Routes
from nybble.server.service import Service


def add_routes(routes: Routes) -> None:
    routes.to_function("/tokenize", tokenize, [[TokenizeText], [Conversation, TokenizeChat]])
    routes.to_function("/detokenize", detokenize, [[DetokenizeBody]])


class TokenizeText(Struct, kw_only=True):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Struct):
    """The same JSON object also holds the fields of a Conversation."""

    return_token_strs: bool = False


class DetokenizeBody(Struct):
    tokens: list[int]


TOKENIZE_FIELDS = table(
    CHAT_FIELDS,  # A chat's whole body may be sent, to be counted.
    TokenizeText,
    {
        "content": Only(remedy="Send it as `prompt`."),  # This and the next three are llama.cpp's.
        "add_special": Alias("add_special_tokens"),
        "parse_special": Only(True),
        "with_pieces": Only(False, remedy="Use `return_token_strs`."),
    },
)
DETOKENIZE_FIELDS = table(DetokenizeBody, BOOKKEEPING)


def tokenize(service: Service, given: Json) -> Json:
    frontend = service.frontend
    body: TokenizeText | TokenizeChat
    with reading(given, TOKENIZE_FIELDS) as values:
        if values.get("messages") is None:
            body = checked(values, TokenizeText)
            prompt = Prompt(body.prompt, body.add_special_tokens)
        else:
            body = checked(values, TokenizeChat)
            prompt = frontend.prompts.of_conversation(read_conversation(values))
    tokens = frontend.prompts.tokenize(prompt).token_ids
    entries = list(map(frontend.tokenizer.vocabulary_entry, tokens)) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": frontend.context_length, "tokens": tokens, "token_strs": entries}


def detokenize(service: Service, given: Json) -> Json:
    frontend = service.frontend
    with reading(given, DETOKENIZE_FIELDS) as values:
        tokens = frontend.in_vocabulary(checked(values, DetokenizeBody).tokens, "tokens")
    frontend.tokenizer.require("tokens")
    return {"prompt": frontend.tokenizer.decode(tokens)}
