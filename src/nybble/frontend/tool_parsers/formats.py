"""Each model family's format for tool calls. One record gives the parser, the grammar and the prompt's calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from nybble.frontend.tool_parsers import tags
from nybble.frontend.tool_parsers.gemma_calls import gemma_literal, read_gemma_call
from nybble.frontend.tool_parsers.json_calls import (
    CallOpening,
    NamedCallParser,
    read_deepseek_call,
    read_kimi_call,
    read_mistral_call,
)
from nybble.frontend.tool_parsers.json_repair import key_or_quoted, to_json
from nybble.frontend.tool_parsers.python_calls import python_literal, read_python_calls
from nybble.frontend.tool_parsers.tagged_calls import ArgumentTags, TaggedCalls
from nybble.frontend.tool_parsers.tags import CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, DSML, SEPARATOR
from nybble.frontend.tool_parsers.xml_calls import read_xml_call


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """How a family writes calls: `opening head arguments tail`, `separator head arguments tail` for more, `closing`.

    Grammars and prompts keep to exactly that, with the first of the openings. Parsing is more forgiving.
    """

    openings: tuple[CallOpening, ...]
    head: str  # With NAME for the tool's.
    tail: str
    separator: str
    closing: str = ""
    read_named: NamedCallParser = read_xml_call  # Parses a call that begins with its name, and not with an object.
    # One object, Python's keyword arguments, Gemma's object, or tags for each.
    arguments: Literal["json", "python", "gemma"] | ArgumentTags = "json"
    after_number: str = ""  # If set, the head goes on with the call's number in the conversation, and then this.
    optional_end: str = ""  # What some of the family's models write after `closing`.
    other_markers: str = ""  # Special tokens that the parser must see, beside those above.
    end_tokens: tuple[str, ...] = ()  # They end a reply, though not every checkpoint's config says so.
    text_before: str = "TEXT"  # How text is written before calls.
    id_length: int | None = None  # Of a call's id, if the family's templates insist on one.

    @property
    def all_markers(self) -> str:
        """One text that contains every marker, so that those which are special tokens can be kept in the output."""
        openings = (each.text for each in self.openings)
        return "".join((*openings, self.write([("a", {"a": "a", "b": 1})] * 2), self.other_markers))

    @property
    def needs_markers(self) -> bool:
        """Whether a call cannot be read without its markers. One that is a JSON object can."""
        return not self.head.startswith("{")

    def head_for(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]], first_number: int = 0) -> str:
        """Writes calls as the model would, for a template that cannot."""
        written = []
        for number, (name, arguments) in enumerate(calls, first_number):
            head = self.head_for(name) + (self.after_number and f"{number}{self.after_number}")
            written.append(head + self._write_arguments(arguments) + self.tail)
        return self.openings[0].text + self.separator.join(written) + self.closing

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if isinstance(self.arguments, ArgumentTags):
            return "".join(map(self.arguments.write, arguments, arguments.values()))
        if self.arguments == "python":
            return ", ".join(f"{key_or_quoted(name)}={python_literal(value)}" for name, value in arguments.items())
        return gemma_literal(arguments) if self.arguments == "gemma" else to_json(arguments)


_OBJECT = '{"name": "NAME", "arguments": '
# Every family's models sometimes leave their marker out, or put a fence or a tag of their own in its place.
_STRAY_MARKERS = "{", "[", tags.FENCE, *tags.INVENTED
_MISTAKES = [CallOpening(marker, only_at_start=True, is_mistake=True) for marker in _STRAY_MARKERS]
_FUNCTION_TAG = CallOpening("<function=", is_mistake=True)
_TOOL_CALL_TAG = CallOpening("<tool_call>", "<tool_call>\n")

HERMES = ToolCallFormat(
    openings=(_TOOL_CALL_TAG, CallOpening('{"name"', is_mistake=True), _FUNCTION_TAG, *_MISTAKES),
    head=_OBJECT,
    tail="}\n</tool_call>",
    separator="\n<tool_call>\n",
)
QWEN3_CODER = ToolCallFormat(
    openings=(_TOOL_CALL_TAG, CallOpening("<function="), *_MISTAKES),
    head="<function=NAME>\n",
    tail="</function>\n</tool_call>",
    arguments=ArgumentTags(tags.PARAMETER, ">\n", f"\n{tags.PARAMETER_CLOSE}"),
    separator="\n<tool_call>\n",
    optional_end="\n",  # Nemotron 3 ends every call so. If only another call could follow, it would never stop.
)
LLAMA3 = ToolCallFormat(
    openings=(
        CallOpening("{", only_at_start=True),
        CallOpening("<|python_tag|>", "<|python_tag|>"),
        _FUNCTION_TAG,
        *_MISTAKES,
    ),
    head='{"name": "NAME", "parameters": ',
    tail="}",
    separator="; ",
)
GRANITE = ToolCallFormat(
    openings=(
        CallOpening("<|tool_call|>", "<|tool_call|>["),
        CallOpening("<tool_call>", "<tool_call>["),
        CallOpening("[", "[", only_at_start=True),
        *_MISTAKES,
    ),
    head=_OBJECT,
    tail="}",
    separator=", ",
    closing="]",
)
MISTRAL_LIST = ToolCallFormat(
    openings=(CallOpening("[TOOL_CALLS]", "[TOOL_CALLS]["), *_MISTAKES),
    head=_OBJECT,
    tail="}",
    separator=", ",
    closing="]",
    read_named=read_mistral_call,
    other_markers="[CALL_ID][ARGS]",
    id_length=9,
)
_NAME_FIRST = CallOpening("[TOOL_CALLS]", "[TOOL_CALLS]"), *_MISTAKES
MISTRAL = replace(MISTRAL_LIST, openings=_NAME_FIRST, head="NAME[ARGS]", tail="", separator="[TOOL_CALLS]", closing="")
DEEPSEEK_V3 = ToolCallFormat(
    openings=(CallOpening(CALLS_BEGIN, CALLS_BEGIN), CallOpening(CALL_BEGIN), *_MISTAKES),
    head=f"{CALL_BEGIN}function{SEPARATOR}NAME\n```json\n",
    tail=f"\n```{CALL_END}",
    separator="\n",
    closing=CALLS_END,
    read_named=read_deepseek_call,
)
DEEPSEEK_V31 = replace(DEEPSEEK_V3, head=f"{CALL_BEGIN}NAME{SEPARATOR}", tail=CALL_END, separator="")
NEMOTRON = replace(
    GRANITE, openings=(CallOpening(tags.TOOLCALL, f"{tags.TOOLCALL}["), *_MISTAKES), closing=f"]{tags.TOOLCALL_CLOSE}"
)
LFM2 = ToolCallFormat(
    openings=(CallOpening(tags.PYTHON_START, f"{tags.PYTHON_START}["), *_MISTAKES),
    head="NAME(",
    tail=")",
    separator=", ",
    closing=f"]{tags.PYTHON_END}",
    read_named=read_python_calls,
    arguments="python",
)
FUNCTIONARY = ToolCallFormat(
    openings=(CallOpening(tags.FUNCTION), *_MISTAKES),
    head=f"{tags.FUNCTION}NAME>",
    tail=tags.FUNCTION_CLOSE,
    separator="",
    end_tokens=("<|eom_id|>",),
)
KIMI_K2 = ToolCallFormat(
    openings=(CallOpening(tags.KIMI_CALLS, tags.KIMI_CALLS), CallOpening(tags.KIMI_CALL), *_MISTAKES),
    head=f"{tags.KIMI_CALL}functions.NAME:",
    after_number=tags.KIMI_ARGUMENTS,
    tail=tags.KIMI_CALL_END,
    separator="",
    closing=tags.KIMI_CALLS_END,
    read_named=read_kimi_call,
)
GEMMA4 = ToolCallFormat(
    openings=(CallOpening(tags.GEMMA_CALL, tags.GEMMA_CALL), *_MISTAKES),
    head="call:NAME",
    tail=tags.GEMMA_CALL_CLOSE,
    separator=tags.GEMMA_CALL,
    read_named=read_gemma_call,
    arguments="gemma",
    end_tokens=("<|tool_response>", "<turn|>"),
)
# A reply has one call at most, since <|call|> ends it. Harmony has a parser and a grammar for its whole reply.
HARMONY = ToolCallFormat(
    openings=(CallOpening(" to=functions.", " to=functions."),),
    head=f"NAME{tags.CHANNEL}commentary json{tags.MESSAGE}",
    tail="",
    separator=f"<|call|>{tags.START}assistant to=functions.",
    other_markers=tags.CONSTRAIN + tags.END,
    end_tokens=("<|call|>", "<|return|>"),
    text_before=f"{tags.CHANNEL}commentary{tags.MESSAGE}TEXT{tags.END}{tags.START}assistant",
)


def _tagged(opening: str, head: str, arguments: ArgumentTags, tail: str, **others: Any) -> ToolCallFormat:
    """Returns a format that `TaggedCalls` reads. If its head has a tag, a model may leave out the opening."""
    own, heads_tag = CallOpening(opening.strip(), opening), head.partition("NAME")[0]
    openings = own, *([CallOpening(heads_tag, is_mistake=True)] if heads_tag else []), *_MISTAKES
    read = TaggedCalls(head, arguments, tail)
    return ToolCallFormat(openings=openings, head=head, arguments=arguments, tail=tail, read_named=read, **others)


def _glm(gap: str) -> ToolCallFormat:
    arguments = ArgumentTags("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", gap)
    ends = "<|observation|>", "<|user|>"
    return _tagged(tags.CALL, f"NAME{gap}", arguments, tags.CALL_CLOSE, separator=gap + tags.CALL, end_tokens=ends)


def _invoke(block: str, prefix: str, middle: str, json_middle: str = "") -> ToolCallFormat:
    """Returns a format with an `invoke` element for each call, all in one `block`."""
    arguments = ArgumentTags(f'<{prefix}parameter name="', middle, f"</{prefix}parameter>", json_middle=json_middle)
    head, tail = f'<{prefix}invoke name="NAME">\n', f"</{prefix}invoke>\n"
    return _tagged(f"<{prefix}{block}>\n", head, arguments, tail, separator="", closing=f"</{prefix}{block}>")


GLM45, GLM47 = _glm("\n"), _glm("")
MINIMAX_M2 = _invoke("minimax:tool_call", "", '">')
DEEPSEEK_V32, DEEPSEEK_V4 = (
    _invoke(block, DSML, '" string="true">', '" string="false">') for block in ("function_calls", "tool_calls")
)
SEED_OSS = _tagged(
    "<seed:tool_call>\n",
    f"{tags.FUNCTION}NAME>\n",
    ArgumentTags(tags.PARAMETER, ">", tags.PARAMETER_CLOSE),
    f"{tags.FUNCTION_CLOSE}\n</seed:tool_call>",
    separator="\n<seed:tool_call>\n",
)

# Where a parser covers several formats, the template chooses among them.
TOOL_PARSERS: Mapping[str, tuple[ToolCallFormat, ...]] = {
    "hermes": (HERMES,),
    "qwen3_coder": (QWEN3_CODER,),
    "llama3_json": (LLAMA3,),
    "mistral": (MISTRAL_LIST, MISTRAL),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "granite": (GRANITE,),
    "nemotron_json": (NEMOTRON,),
    "lfm2": (LFM2,),
    "functionary": (FUNCTIONARY,),
    "kimi_k2": (KIMI_K2,),
    "gemma4": (GEMMA4,),
    "openai": (HARMONY,),
    "glm45": (GLM45, GLM47),
    "glm47": (GLM47, GLM45),
    "minimax_m2": (MINIMAX_M2,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "deepseek_v4": (DEEPSEEK_V4,),
    "seed_oss": (SEED_OSS,),
}
