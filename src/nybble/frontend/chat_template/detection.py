"""Finds out in which format a template's model writes tool calls.

Formats share markers, and the parsers forgive much, so a marker proves nothing. Where a template renders calls, a
format counts only if the template wrote a probe's call in it.
"""

import re
from dataclasses import replace

from nybble.core.reasoning import REASONING_PARSERS
from nybble.frontend.tool_parsers import formats, tags
from nybble.frontend.tool_parsers.formats import TOOL_PARSERS, ToolCallFormat
from nybble.frontend.tool_parsers.harmony import HarmonyParser
from nybble.frontend.tool_parsers.json_repair import to_json
from nybble.frontend.tool_parsers.parser import ContentDelta, OutputFormat, ToolParser
from nybble.frontend.tool_parsers.tools import Tool, ToolSet

PROBE_NAME, PROBE_ARGUMENTS = "a_call", {"key": "value", "number": 7}
_PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}, "number": {"type": "integer"}}}
PROBE_TOOL_SET = ToolSet({PROBE_NAME: Tool(PROBE_NAME, parameters=_PROBE_SCHEMA)})

_FORMATS = list(dict.fromkeys(each for named in TOOL_PARSERS.values() for each in named))
_TAG_OR_WORD = re.compile(r"<[^<>\s=]+|[^\W\d]\w*")
_THINKING_TAGS = [tag for each in REASONING_PARSERS.values() if each for tag in (each.opening, each.closing)]
_SPACE_OR_THINKING_TAG = re.compile("|".join([r"\s", *map(re.escape, _THINKING_TAGS)]))

# Some templates name their format only in an instruction, and drop the calls themselves. Such a one has the first
# format whose signs are all in its source.
_SIGNS: tuple[tuple[ToolCallFormat | None, *tuple[str, ...]], ...] = (
    (formats.SEED_OSS, "<seed:tool_call>", tags.FUNCTION, tags.PARAMETER),
    (formats.QWEN3_CODER, tags.CALL, tags.FUNCTION, tags.PARAMETER),
    (formats.GLM45, tags.CALL, "<arg_key>", "<arg_value>"),
    (None, tags.FUNCTION),
    (formats.DEEPSEEK_V3, tags.CALLS_BEGIN, tags.FENCE),
    (formats.DEEPSEEK_V31, tags.CALLS_BEGIN),
    (formats.MISTRAL, "[TOOL_CALLS]", "[ARGS]"),
    (formats.MISTRAL_LIST, "[TOOL_CALLS]"),
    (formats.GRANITE, "<|tool_call|>"),
    (formats.HERMES, tags.CALL, "name", "arguments"),
    (formats.NEMOTRON, tags.TOOLCALL),
    (formats.NEMOTRON, "<SPECIAL_10>System"),  # Nemotron-H's, if it has no place for tools.
    (formats.LFM2, tags.PYTHON_START),
    (formats.LFM2, "List of tools: "),  # Most of its templates have nothing else that gives them away.
    (formats.LLAMA3, "<|start_header_id|>", '"parameters"'),
)


def format_named_in(source: str) -> ToolCallFormat | None:
    return next((each for each, *signs in _SIGNS if all(sign in source for sign in signs)), None)


def format_written_in(with_call: str, before_answer: str) -> ToolCallFormat | None:
    """Returns the format of the probe's call in a rendered conversation.

    `before_answer` is the same conversation, up to where the assistant would answer in place of the call.
    """
    fitting = [each for each in _FORMATS if _is_written_in(each, with_call, before_answer)]
    exact = (each for each in fitting if probe_call(each) in with_call)  # GLM's two differ only in whitespace.
    return next(exact, fitting[0] if fitting else None)


def probe_call(call_format: ToolCallFormat) -> str:
    return call_format.write([(PROBE_NAME, PROBE_ARGUMENTS)])


def is_probe_call(delta: ContentDelta) -> bool:
    return bool(delta.call and delta.call.name == PROBE_NAME) and _bare(delta.text) == _bare(to_json(PROBE_ARGUMENTS))


def _is_written_in(call_format: ToolCallFormat, text: str, before_answer: str) -> bool:
    """Whether the reply begins with the format's marker, has all its tags and words, and is read back exactly."""
    opening, name_at = call_format.openings[0], text.index(PROBE_NAME)
    start = text.rfind(opening.marker, 0, name_at)
    if start < 0 or not _bare(before_answer).startswith(_bare(text[:start])):
        return False
    reply = text[start:]
    unclosed = probe_call(replace(call_format, closing=""))  # DeepSeek R1's template closes only a list of several.
    if not set(_TAG_OR_WORD.findall(unclosed)) <= set(_TAG_OR_WORD.findall(reply)):
        return False
    is_harmony = call_format is formats.HARMONY
    output = OutputFormat(tool_set=PROBE_TOOL_SET)
    parser = HarmonyParser(output) if is_harmony else ToolParser(call_format, PROBE_TOOL_SET, [opening])
    return any(map(is_probe_call, parser.add(reply, is_last=True)[:1]))


def _bare(text: str) -> str:
    """Returns a text without whitespace, and without the empty thoughts that templates add to some turns."""
    return _SPACE_OR_THINKING_TAG.sub("", text)
