"""`nybble chat`. It always talks to a server: the one at a URL, or a private one that it starts for a model."""

import io
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Annotated

from msgspec import Meta, Struct

from nybble.cli.flags import flags_of
from nybble.cli.invocation import ENGINE_FLAGS, OTHER_FORMS, PLAN_FLAGS, SERVER_FLAGS, Invocation, read_invocation
from nybble.cli.parser import FlagParser
from nybble.core.errors import NybbleError, UsageError
from nybble.core.settings import Count

_URL = re.compile(r"\w+://.*|([\w.-]+|\[[\da-fA-F:]+\]):\d+(/.*)?")  # A hub name has a slash before any colon.
_SAMPLING = "temperature", "top_p", "top_k", "max_tokens"


class ChatArguments(Struct, frozen=True, kw_only=True):
    """What `nybble chat` takes beside the engine's flags."""

    system_prompt: str | None = None
    """The system message"""
    image: list[str] = []
    """Images for the first message, as files or URLs"""
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    """0 takes the likeliest token (default: the model's)"""
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    """Sample from the likeliest tokens that add up to this (default: the model's)"""
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    """Sample from so many of the likeliest tokens; 0 or -1: from all (default: the model's)"""
    max_tokens: Count | None = None
    """The most tokens in a reply (default: what the context leaves)"""
    model_name: str | None = None
    """The model or adapter to ask for (default: the server's first)"""
    api_key: str | None = None
    """The key of the server at a URL"""


def parse(parser: FlagParser, words: Sequence[str]) -> Invocation:
    parser.add_flags(flags_of(ChatArguments), "Chat")
    parser.add_flags(ENGINE_FLAGS + OTHER_FORMS)
    parser.refuse_flags_of("serve", SERVER_FLAGS)
    parser.refuse_flags_of("plan", PLAN_FLAGS)
    parser.epilog = "A MODEL also takes the engine's flags, which `nybble serve --help` lists."
    invocation = read_invocation(parser, words)
    if _URL.fullmatch(invocation.settings.model):
        for each in invocation.given:
            if each.field not in ("model", "config", *ChatArguments.__struct_fields__):
                raise UsageError(f"{each.name} sets how a model is loaded, which the server at a URL has done already")
    elif invocation.options.get("api_key"):
        raise UsageError("--api-key is for the server at a URL, and a model needs none")
    return invocation


def run(invocation: Invocation) -> None:
    """Chats until the input ends. Whatever can be refused is refused before a model loads."""
    from nybble.chat.session import ChatSession, Screen, image_url
    from nybble.cli.private_server import private_server
    from nybble.client import Endpoint, connect

    own, model, screen = invocation.as_struct(ChatArguments), invocation.settings.model, Screen()
    images = [image_url(name) for name in own.image]
    question = None if sys.stdin.isatty() else _read_question()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model writes in any script, whatever the locale.
    with ExitStack() as stack:
        if _URL.fullmatch(model):
            http = stack.enter_context(connect(own.api_key, through_proxy=True))
            endpoint = Endpoint(http, model, own.model_name, {404: "Check the URL and --model-name."})
        else:
            if question is None:
                screen.note(f"Loading {model}...")
            url, key = stack.enter_context(private_server(invocation))
            endpoint = Endpoint(stack.enter_context(connect(key)), url, own.model_name, {}, title=model)
        sampling = {name: value for name, value in invocation.options.items() if name in _SAMPLING}
        chat = ChatSession(endpoint, screen, sampling, own.system_prompt, images)
        if question is None:
            from nybble.chat.repl import converse

            converse(chat)
        else:
            chat.say(question)


def _read_question() -> str:
    try:
        question = sys.stdin.buffer.read().decode("utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise NybbleError("The input is not text in UTF-8. Convert it, or if it is an image, use --image.") from None
    if not question:
        raise NybbleError("The input is empty. Pipe a message in, or run this in a terminal.")
    return question
