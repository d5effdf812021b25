"""`/tokenize` and `/detokenize`."""

from typing import Annotated

from msgspec import Meta, Struct

from nybble.frontend.admission import Frontend
from nybble.frontend.chat import Conversation
from nybble.frontend.checks import checked
from nybble.frontend.prompts import Prompt
from nybble.server.wire import Json


class TokenizeText(Struct, kw_only=True):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation, kw_only=True):
    return_token_strs: bool = False


class DetokenizeBody(Struct):
    tokens: Annotated[list[int], Meta(max_length=2**21)]


def tokenize(frontend: Frontend, values: Json) -> Json:
    body: TokenizeText | TokenizeChat
    if values.get("messages") is None:
        body = checked(values, TokenizeText)
        prompt = Prompt(body.prompt, body.add_special_tokens)
    else:
        body = checked(values, TokenizeChat)
        prompt = frontend.prompts.of_conversation(body)
    tokens = frontend.prompts.tokenize(prompt).token_ids
    entries = list(map(frontend.tokenizer.vocabulary_entry, tokens)) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": frontend.context_length, "tokens": tokens, "token_strs": entries}


def detokenize(frontend: Frontend, values: Json) -> Json:
    tokens = frontend.in_vocabulary(checked(values, DetokenizeBody).tokens, "tokens")
    frontend.tokenizer.require("tokens")
    return {"prompt": frontend.tokenizer.decode(tokens)}
