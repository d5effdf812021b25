"""Each family's syntax for tool calls, by its parser's name or by what its chat template shows."""

from collections.abc import Mapping

from nybble.core.errors import StartupError
from nybble.frontend.tools import json_syntaxes as marks
from nybble.frontend.tools.json_syntaxes import Deepseek, Mistral, Objects
from nybble.frontend.tools.marks import FENCE, FUNCTION, INVENTED
from nybble.frontend.tools.syntax import Opening, Syntax
from nybble.frontend.tools.tagged_syntax import Tagged

_OBJECT = '{"name": "NAME", "arguments": '
# Every family's models sometimes leave their mark out, or put a fence or a tag of their own in its place.
_SLIPS = tuple(Opening(mark, "", only_first=True, is_slip=True) for mark in ("{", "[", FENCE, *INVENTED))
_FUNCTION_TAG = Opening(FUNCTION, "", is_slip=True)

HERMES = Objects(
    openings=(Opening("<tool_call>", "<tool_call>\n"), Opening('{"name"', "", is_slip=True), _FUNCTION_TAG, *_SLIPS),
    head=_OBJECT,
    tail="}\n</tool_call>",
    separator="\n<tool_call>\n",
)
QWEN3_CODER = Tagged(
    openings=(Opening("<tool_call>", "<tool_call>\n"), Opening("<function=", ""), *_SLIPS),
    head="<function=NAME>\n",
    tail="</function>\n</tool_call>",
    separator="\n<tool_call>\n",
)
LLAMA3 = Objects(
    openings=(Opening("{", "", only_first=True), Opening("<|python_tag|>", "<|python_tag|>"), _FUNCTION_TAG, *_SLIPS),
    head='{"name": "NAME", "parameters": ',
    tail="}",
    separator="; ",
)
GRANITE = Objects(
    openings=(
        Opening("<|tool_call|>", "<|tool_call|>["),
        Opening("<tool_call>", "<tool_call>["),
        Opening("[", "[", only_first=True),
        *_SLIPS,
    ),
    head=_OBJECT,
    tail="}",
    separator=", ",
    closing="]",
)
MISTRAL_LIST = Mistral(
    openings=(Opening("[TOOL_CALLS]", "[TOOL_CALLS]["), *_SLIPS),
    head=_OBJECT,
    tail="}",
    separator=", ",
    closing="]",
    id_length=9,
)
MISTRAL = Mistral(
    openings=(Opening("[TOOL_CALLS]", "[TOOL_CALLS]"), *_SLIPS),
    head="NAME[ARGS]",
    tail="",
    separator="[TOOL_CALLS]",
    id_length=9,
)
DEEPSEEK_V3 = Deepseek(
    openings=(Opening(marks.CALLS_BEGIN, marks.CALLS_BEGIN), Opening(marks.CALL_BEGIN, ""), *_SLIPS),
    head=f"{marks.CALL_BEGIN}function{marks.SEPARATOR}NAME\n```json\n",
    tail=f"\n```{marks.CALL_END}",
    separator="\n",
    closing=marks.CALLS_END,
)
DEEPSEEK_V31 = Deepseek(
    openings=DEEPSEEK_V3.openings,
    head=f"{marks.CALL_BEGIN}NAME{marks.SEPARATOR}",
    tail=marks.CALL_END,
    separator="",
    closing=marks.CALLS_END,
)

# A template is of the first family whose signs it has all of.
_SIGNS: tuple[tuple[Syntax | None, *tuple[str, ...]], ...] = (
    (QWEN3_CODER, "<function=", "<parameter="),
    (None, "<arg_key>"),  # GLM's, which begins like Hermes'.
    (DEEPSEEK_V3, marks.CALLS_BEGIN, "```"),
    (DEEPSEEK_V31, marks.CALLS_BEGIN),
    (MISTRAL, "[TOOL_CALLS]", "[ARGS]"),
    (MISTRAL_LIST, "[TOOL_CALLS]"),
    (GRANITE, "<|tool_call|>"),
    (HERMES, "<tool_call>"),
    (LLAMA3, "<|start_header_id|>", "parameters"),
    (LLAMA3, "<|python_tag|>"),
)

# By vLLM's names and LMDeploy's. Where a name covers several, the template chooses among them.
PARSERS: Mapping[str, tuple[Syntax, ...]] = {
    **dict.fromkeys(("hermes", "qwen", "qwen2d5", "qwen3", "granite4"), (HERMES,)),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "qwen3coder"), (QWEN3_CODER,)),
    **dict.fromkeys(("llama3_json", "llama4_json", "llama3"), (LLAMA3,)),
    "mistral": (MISTRAL_LIST, MISTRAL),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "granite": (GRANITE,),
}


def check_parser(name: str | None) -> None:
    if name is not None and name not in PARSERS:
        raise StartupError(f"There is no --tool-call-parser {name!r}. Leave it out, or choose: {', '.join(PARSERS)}.")


def find_syntax(template: str, parser: str | None) -> Syntax | None:
    shown = next((syntax for syntax, *signs in _SIGNS if all(sign in template for sign in signs)), None)
    return shown if parser is None or shown in PARSERS[parser] else PARSERS[parser][0]
