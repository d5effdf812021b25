"""The body of a Responses request, and the chat request that it means."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from nybble.frontend.checks import checked
from nybble.frontend.options import INT32_MAX
from nybble.server.apis.dialects import CACHE_MARKS
from nybble.server.apis.fields import fault, one_of
from nybble.server.apis.responses import history
from nybble.server.apis.responses.tools import (
    TOOL_CHOICE_FIELDS,
    TOOL_FIELDS,
    CustomCall,
    as_function_items,
    read_tools,
)
from nybble.server.apis.tables import Only, no_effect, table
from nybble.server.apis.translation import TRANSLATED, Translation
from nybble.server.http.wire import Json


class PlainFormat(Struct, tag="text"):
    pass


class ObjectFormat(Struct, tag="json_object"):
    pass


class SchemaFormat(Struct, tag="json_schema"):
    name: str
    schema: Json


class TextSettings(Struct):
    format: Json | None = None


class ReasoningSettings(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class ResponsesBody(Struct, kw_only=True):
    """The same JSON object may also hold the sampling fields of a chat completion."""

    model: str = ""
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = field(default_factory=TextSettings)
    reasoning: ReasoningSettings = field(default_factory=ReasoningSettings)
    max_output_tokens: Annotated[int, Meta(ge=1, le=INT32_MAX)] | None = None
    include: list[str] = []
    metadata: dict[str, str] = {}
    stream: bool = False


_STATELESS = "This server stores nothing, so send the whole history in `input`, and wait."
_THOUGHT = table(history.Thought, {"type": frozenset(["reasoning_text", "summary_text"])})
_PART = table(
    *(history.InputText, history.OutputText, history.Refusal, history.InputImage, _THOUGHT),
    CACHE_MARKS,
    no_effect("annotations logprobs parsed file_id"),  # An image needs its URL, with or without a `file_id`.
)
_ITEM = table(
    *(history.Message, history.Reasoning, history.FunctionCall, history.FunctionCallOutput, CustomCall),
    {"type": frozenset(["custom_tool_call_output"])},
    no_effect("id status phase async caller encrypted_content parsed_arguments"),
    {"content": _PART, "output": _PART, "summary": _THOUGHT},
)
_FORMAT = table(PlainFormat, ObjectFormat, SchemaFormat, no_effect("description strict"))
RESPONSES_FIELDS = table(
    TRANSLATED,
    ResponsesBody,
    # `max_tool_calls` counts only built-in tools.
    no_effect("max_tool_calls access_programs background_options storage_routing client_metadata personality"),
    {
        "input": _ITEM,
        "tools": TOOL_FIELDS,
        "tool_choice": TOOL_CHOICE_FIELDS,
        "text": {"format": _FORMAT, "verbosity": "no effect"},
        "reasoning": table(no_effect("summary generate_summary"), {"mode": Only("standard"), "experimental": Only({})}),
        "image": {"context_compression": Only("auto", "disabled")},
        "truncation": Only("disabled", remedy="Shorten `input`, or set `truncate_prompt_tokens`."),
        "context_management": Only([], remedy="Shorten `input` yourself."),
        "enable_response_messages": Only(False),
        "previous_input_messages": Only([], remedy=_STATELESS),
        "previous_response_id": Only("", remedy=_STATELESS),
        "background": Only(False, remedy=_STATELESS),
        "conversation": Only(remedy=_STATELESS),
        "prompt": Only(remedy=_STATELESS),
    },
)


class ResponsesRequest:
    def __init__(self, values: Json) -> None:
        self.body = body = checked(values, ResponsesBody)
        if "message.output_text.logprobs" in body.include:
            raise fault("include", "cannot have message.output_text.logprobs. For those, use /v1/chat/completions.")
        tools, tool_choice, self.spellings = read_tools(body.tools, body.tool_choice)

        items = body.input if isinstance(body.input, str) else as_function_items(body.input)
        transcript = history.read_history(body.instructions, items)
        if body.reasoning.context == "current_turn":
            transcript.forget_earlier_thoughts()

        self.translation = chat = Translation(values)
        chat.set_messages(transcript, origin="input")
        chat.set_tools(tools, tool_choice)
        chat.set("structured_outputs", _constraint(body.text.format), origin="text.format")
        chat.set("max_tokens", body.max_output_tokens, origin="max_output_tokens")
        if body.reasoning.effort == "none":
            chat.forbid_thinking(origin="reasoning.effort")
        else:
            chat.set("reasoning_effort", body.reasoning.effort, origin="reasoning.effort")

    @property
    def settings(self) -> Json:
        """What a response repeats of its request."""
        body = self.body
        repeated = ("instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "metadata")
        return {name: getattr(body, name) for name in repeated} | {
            "text": {"format": body.text.format or {"type": "text"}},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "previous_response_id": None,
            "store": False,
            "background": False,
            "truncation": "disabled",
        }


def _constraint(text_format: Json | None) -> Json | None:
    match text_format and one_of(text_format, "text.format", [PlainFormat, ObjectFormat, SchemaFormat]):
        case ObjectFormat():
            return {"json_object": True}
        case SchemaFormat(schema=schema):
            return {"json": schema}
    return None
