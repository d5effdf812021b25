"""The items of `input`: a client's messages and results, and the output items that it sends back."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from nybble.server.apis.fields import each_of, fault
from nybble.server.apis.responses.tools import flat_name
from nybble.server.apis.translation import Image, Transcript
from nybble.server.http.wire import Json


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(Struct, tag="output_text"):
    text: str


class Refusal(Struct, tag="refusal"):
    refusal: str


class InputImage(Struct, tag="input_image"):
    image_url: str | None = None
    detail: str | None = None


class Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]
    tool_calls: list[Json] = []  # Chat's, which would be lost if they were not refused.


class Thought(Struct):
    text: str


class Reasoning(Struct, tag="reasoning"):
    """A thought. Its `encrypted_content` is passed over, since only the server that wrote it can read it."""

    content: list[Thought] = []
    summary: list[Thought] = []


class FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str = ""


class FunctionCallOutput(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Json]


def read_history(instructions: str | None, items: str | list[Json]) -> Transcript:
    if isinstance(items, str):
        items = [{"role": "user", "content": items}] if items else []
    transcript = Transcript()
    transcript.say("system", [instructions or ""])
    for place, item in each_of(items, "input", [Message, Reasoning, FunctionCall, FunctionCallOutput], usual="message"):
        match item:
            case Message(tool_calls=[_, *_]):
                raise fault(place, "has `tool_calls`, as in a chat. Send each as an item of the type function_call.")
            case Message(role, content):
                # As one role, so that instructions and a developer's message become a template's one system prompt.
                transcript.say("system" if role == "developer" else role, _parts(content, f"{place}.content"))
            case Reasoning(content, summary):
                for thought in content or summary:
                    transcript.think(thought.text)
            case FunctionCall(call_id, name, arguments, namespace):
                transcript.call(call_id, flat_name(namespace, name), arguments)
            case FunctionCallOutput(call_id, output):
                transcript.answer_call(call_id, _parts(output, f"{place}.output"), place)
    if not items or not transcript.messages:
        raise fault("input", "is empty. Send text, or at least one item with some content.")
    return transcript


def _parts(content: str | list[Json], content_place: str) -> Iterator[str | Image]:
    if not content or isinstance(content, str):
        content = [{"type": "input_text", "text": content or ""}]
    for place, part in each_of(content, content_place, [InputText, OutputText, Refusal, InputImage]):
        match part:
            case InputText(text) | OutputText(text) | Refusal(text):
                yield text
            case InputImage(url, detail):
                if url is None:
                    raise fault(place, "needs an `image_url`. This server stores no files for a `file_id` to name.")
                yield Image(place, url, detail)
