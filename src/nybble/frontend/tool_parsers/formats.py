"""Each model family's format for tool calls, chosen by --tool-call-parser or detected from the chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from nybble.frontend.tool_parsers import tags
from nybble.frontend.tool_parsers.json_calls import CallOpening, NamedCallParser, read_deepseek_call, read_mistral_call
from nybble.frontend.tool_parsers.json_repair import to_json
from nybble.frontend.tool_parsers.python_calls import keyword, python_literal, read_python_calls
from nybble.frontend.tool_parsers.tags import CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, SEPARATOR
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
    arguments: Literal["json", "xml", "python"] = "json"  # One object, a tag for each, or keyword arguments.
    optional_end: str = ""  # What some of the family's models write after `closing`.
    other_markers: str = ""  # Special tokens that the parser must see, beside those above.
    id_length: int | None = None  # Of a call's id, if the family's templates insist on one.

    @property
    def all_markers(self) -> str:
        """One text that contains every marker, so that those which are special tokens can be kept in the output."""
        openings = (each.text for each in self.openings)
        return "".join((*openings, self.head, self.tail, self.separator, self.closing, self.other_markers))

    def head_for(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Writes calls as the model would, for a template that cannot."""
        written = (self.head_for(name) + self._write_arguments(arguments) + self.tail for name, arguments in calls)
        return self.openings[0].text + self.separator.join(written) + self.closing

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if self.arguments == "json":
            return to_json(arguments)
        if self.arguments == "python":
            return ", ".join(keyword(name) + python_literal(value) for name, value in arguments.items())
        written = {name: value if isinstance(value, str) else to_json(value) for name, value in arguments.items()}
        return "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in written.items())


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
    arguments="xml",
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

# A template has the first format whose markers are all in its source. Rendering a call would not do, since some
# templates name their format only in an instruction, and drop the calls themselves.
_DETECTION: tuple[tuple[ToolCallFormat | None, *tuple[str, ...]], ...] = (
    (QWEN3_CODER, "<function=", "<parameter="),
    (None, "<arg_key>"),  # GLM's, which begins like Hermes'.
    (DEEPSEEK_V3, CALLS_BEGIN, "```"),
    (DEEPSEEK_V31, CALLS_BEGIN),
    (MISTRAL, "[TOOL_CALLS]", "[ARGS]"),
    (MISTRAL_LIST, "[TOOL_CALLS]"),
    (GRANITE, "<|tool_call|>"),
    (HERMES, "<tool_call>"),
    (NEMOTRON, tags.TOOLCALL),
    (NEMOTRON, "<SPECIAL_10>System"),  # Nemotron-H's, if it has no place for tools.
    (LFM2, tags.PYTHON_START),
    (LFM2, "List of tools: "),  # Most of its templates have nothing else that gives them away.
    (LLAMA3, "<|start_header_id|>", "parameters"),
    (LLAMA3, "<|python_tag|>"),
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
}


def find_call_format(template: str, parser: str | None) -> ToolCallFormat | None:
    """Returns the format that the template uses, unless the `parser` from --tool-call-parser names another."""
    detected = next((each for each, *markers in _DETECTION if all(marker in template for marker in markers)), None)
    return detected if parser is None or detected in TOOL_PARSERS[parser] else TOOL_PARSERS[parser][0]
