"""The body of a Messages request, and the chat request that it means."""

from typing import Literal

import msgspec
from msgspec import Struct, field

from nybble.frontend.options import TokenCount
from nybble.server.apis.dialects import CACHE_MARKS, DIRECT_CALLS, built_in_is_forced, is_built_in
from nybble.server.apis.fields import fault, one_of
from nybble.server.apis.messages.history import BLOCKS, Base64Source, Turn, UrlSource, read_history
from nybble.server.apis.tables import Only, no_effect, table
from nybble.server.apis.translation import TRANSLATED, Transcript, Translation, function_tool, named_tool
from nybble.server.http.wire import Json

KEEP_ALL_THINKING = [[{"type": "clear_thinking_20251015", "keep": keep}] for keep in ("all", {"type": "all"})]


class CustomTool(Struct, tag="custom"):
    name: str
    input_schema: Json
    description: str = ""
    input_examples: list[Json] = []
    strict: bool = False


class ToolUseSettings(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingSettings(Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: TokenCount | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputSettings(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensBody(Struct, kw_only=True):
    model: str = ""
    messages: list[Turn]
    system: str | list[Json] = ""
    tools: list[Json] = []
    tool_choice: ToolUseSettings = field(default_factory=lambda: ToolUseSettings("auto"))
    thinking: ThinkingSettings | None = None
    output_config: OutputSettings = field(default_factory=OutputSettings)
    output_format: OutputFormat | None = None  # The older place of output_config.format.


class MessagesBody(CountTokensBody, kw_only=True):
    """The same JSON object may also hold the sampling fields of a chat completion."""

    max_tokens: TokenCount
    stop_sequences: list[str] = []
    stream: bool = False


_BLOCK = table(
    *(kind for kinds in BLOCKS.values() for kind in kinds),
    CACHE_MARKS,
    no_effect("citations signature data caller toolset_name"),
    {
        "source": table(Base64Source, UrlSource),
        "status": Only("completed", "failed"),
        "transformations": {"oversized_image": Only("downsize")},
    },
)
_TURN = table(
    Turn,
    {
        "content": table(_BLOCK, {"content": _BLOCK}),
        "output_config": Only({}, remedy="Set it at the top of the body."),
    },
)
MESSAGES_FIELDS = table(
    TRANSLATED,
    MessagesBody,
    # `fallbacks` are for a refusal by Anthropic's classifiers.
    no_effect(
        """billing_policy diagnostics fallbacks fallback_credit_token inference_geo server_timeout_minutes speed
        anthropic_version anthropic_beta"""
    ),
    {
        "system": _BLOCK,
        "messages": _TURN,
        "tools": table(CustomTool, CACHE_MARKS, DIRECT_CALLS, no_effect("defer_loading eager_input_streaming")),
        "thinking": no_effect("block_binding"),
        "output_config": {"task_budget": Only()},
        "context_management": {"edits": Only([], *KEEP_ALL_THINKING, remedy="Shorten the history yourself.")},
        "mcp_servers": Only([], remedy="Offer their tools in `tools`, and run them yourself."),
        "resumption": Only({"type": "disabled"}),
        **dict.fromkeys(("container", "compaction", "thread"), Only()),
    },
)


def translate(body: CountTokensBody, values: Json) -> Translation:
    transcript = read_history(body.system, body.messages)
    chat = Translation(values)
    chat.set_messages(transcript)
    chat.set("continue_final_message", _has_prefill(transcript) or None)
    chat.set_tools(_tools(body.tools, body.tool_choice), _tool_choice(body.tool_choice))
    if body.tool_choice.disable_parallel_tool_use:
        chat.set("parallel_tool_calls", False, origin="tool_choice.disable_parallel_tool_use")
    if output_format := body.output_config.format or body.output_format:
        origin = "output_config.format" if body.output_config.format else "output_format"
        chat.set("structured_outputs", {"json": output_format.schema}, origin=origin)
    chat.set("reasoning_effort", body.output_config.effort, origin="output_config.effort")
    match body.thinking:
        case None if values.get("enable_thinking") is None:
            chat.set("enable_thinking", False)  # A client that did not ask for it takes the first block for the answer.
        case ThinkingSettings("disabled"):
            chat.forbid_thinking(origin="thinking")
        case ThinkingSettings("enabled", None):
            raise fault("thinking", 'of type "enabled" needs `budget_tokens`. For no budget, use "adaptive".')
        case ThinkingSettings(_, budget):
            chat.set("enable_thinking", True, origin="thinking")
            chat.set("thinking_token_budget", budget, origin="thinking.budget_tokens")
    return chat


def _has_prefill(transcript: Transcript) -> bool:
    last = transcript.messages[-1]
    if last["role"] == "assistant" and ("tool_calls" in last or not last["content"]):
        raise fault(
            "messages",
            "ends with an assistant's turn, which can be continued only if it has text and no `tool_use`. "
            "Follow it with a user's turn that has a `tool_result` for each call.",
        )
    return bool(last["role"] == "assistant")


def _tools(given: list[Json], choice: ToolUseSettings) -> dict[str, Json]:
    """By their places in the body."""
    own = {f"tools[{index}]": tool for index, tool in enumerate(given) if not is_built_in(tool)}
    names_built_in = choice.type == "tool" and any(is_built_in(x) and x.get("name") == choice.name for x in given)
    if names_built_in or (choice.type == "any" and given and not own):
        raise built_in_is_forced()
    return {place: _tool(one_of(tool, place, [CustomTool], usual="custom")) for place, tool in own.items()}


def _tool(tool: CustomTool) -> Json:
    examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in tool.input_examples]
    description = "\n".join([tool.description, *examples]).strip()
    return function_tool(tool.name, description, tool.input_schema, strict=tool.strict)


def _tool_choice(choice: ToolUseSettings) -> str | Json:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise fault("tool_choice", 'of type "tool" needs the `name` of one.')
    return named_tool(choice.name)
