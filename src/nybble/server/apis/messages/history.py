"""The blocks of `system` and `messages`."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from nybble.server.apis.fields import each_of, fault, one_of
from nybble.server.apis.messages.speller import thought_in
from nybble.server.apis.translation import Image, Transcript
from nybble.server.http.wire import Json

# Claude Code opens its system prompt with this, and a checksum that changes with each request and would defeat the
# prefix cache. It is meant for Anthropic's gateway, not for the model.
BILLING_HEADER = "x-anthropic-billing-header:"

Content = str | list[Json]


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: Content
    clear_at: Literal["next_user_message", "never"] | None = None


class Text(Struct, tag="text"):
    text: str


class ImageBlock(Struct, tag="image"):
    source: Json


class Base64Source(Struct, tag="base64"):
    media_type: str
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class Thinking(Struct, tag="thinking"):
    thinking: str
    signature: str = ""


class RedactedThinking(Struct, tag="redacted_thinking"):
    """A thought that only Anthropic's servers can read. It has no text for the model."""


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False
    status: str = ""


BLOCKS: Mapping[str, tuple[type[Struct], ...]] = {
    "system": (Text,),
    "user": (Text, ImageBlock, ToolResult),
    "assistant": (Text, Thinking, RedactedThinking, ToolUse),
}


def read_history(system: Content, turns: list[Turn]) -> Transcript:
    transcript = Transcript()
    texts = [block.text for _, block in each_of(_blocks(system), "system", [Text])]
    transcript.say("system", [text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts])
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        if turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user:
            continue
        for place, block in each_of(_blocks(turn.content), f"messages[{index}].content", BLOCKS[turn.role]):
            match block:
                case Text() | ImageBlock():
                    transcript.say(turn.role, [_part(block, place)])
                case Thinking(thinking, signature):
                    transcript.think(thinking or thought_in(signature))
                case ToolUse(call_id, name, arguments):
                    transcript.call(call_id, name, arguments)
                case ToolResult():
                    transcript.answer_call(block.tool_use_id, _result(block, place), place)
    if all(message["role"] == "system" for message in transcript.messages):
        raise fault("messages", "is empty. Send at least a user's turn with some content.")
    return transcript


def _blocks(content: Content) -> list[Json]:
    return content if content and isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _result(result: ToolResult, result_place: str) -> Iterator[str | Image]:
    if result.is_error or result.status == "failed":
        yield "Error:"  # Chat templates have no other way to show it.
    for place, block in each_of(_blocks(result.content), f"{result_place}.content", [Text, ImageBlock]):
        yield _part(block, place)


def _part(block: Text | ImageBlock, place: str) -> str | Image:
    if isinstance(block, Text):
        return block.text
    source = one_of(block.source, f"{place}.source", [Base64Source, UrlSource])
    return Image(
        place, source.url if isinstance(source, UrlSource) else f"data:{source.media_type};base64,{source.data}"
    )
