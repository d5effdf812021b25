"""The grammar of an output whose tool calls are required (`tool_choice`), strict, or beside a structured answer."""

import re
from collections.abc import Sequence

from nybble.frontend.params import StructuredOutputsParams
from nybble.frontend.structured_output.lark import ANY_TEXT, LarkBuilder
from nybble.frontend.structured_output.schemas import inline_refs
from nybble.frontend.tool_parsers.argument_grammar import arguments_rule
from nybble.frontend.tool_parsers.cursor import SPACE
from nybble.frontend.tool_parsers.formats import HARMONY, ToolCallFormat
from nybble.frontend.tool_parsers.json_calls import ARGUMENT_KEYS, CallOpening
from nybble.frontend.tool_parsers.json_repair import to_json
from nybble.frontend.tool_parsers.parser import OutputFormat
from nybble.frontend.tool_parsers.tags import CHANNEL, CONSTRAIN, END, MESSAGE, START
from nybble.frontend.tool_parsers.tools import ToolSet


def constrained_openings(
    call_format: ToolCallFormat, tool_set: ToolSet, answer: StructuredOutputsParams | None
) -> list[CallOpening]:
    """Returns the openings that count under `calls_rule`. Any other would let a call slip past its schema."""
    usual = call_format.openings[0]
    marked = [each for each in call_format.openings if not each.only_at_start and not each.is_mistake]
    if answer is not None and not tool_set.call_required:
        marked = [each._replace(only_at_start=True) for each in marked]
        if not _is_unlike_a_call(answer, tool_set):
            return marked
    return [usual, *marked] if usual.only_at_start else marked


def calls_rule(
    lark: LarkBuilder, call_format: ToolCallFormat, tool_set: ToolSet, openings: Sequence[CallOpening], answer: str
) -> str:
    """Returns the rule for the calls. Unless one is required, it also matches the rule `answer`, or else any text."""
    bodies = {
        call_format.head_for(name): arguments_rule(lark, call_format, tool, enforced=tool_set.enforces(tool))
        for name, tool in tool_set.tools.items()
    }

    def call(before: str, written: str = "") -> str:
        """Defines a rule for a call of any tool, with the text `before` it, less the start that is `written`."""
        calls = (f"{lark.with_tokens((before + head).removeprefix(written))} {body}" for head, body in bodies.items())
        return lark.rule(" | ".join(calls))

    more = "" if tool_set.single_call else f"{call(call_format.separator)}*"
    rest = f"{more} {lark.with_tokens(call_format.closing)}"
    if call_format.optional_end:
        rest += f" {lark.quoted(call_format.optional_end)}?"
    if tool_set.call_required:
        return lark.rule(f"{call(openings[0].text)} {rest}")
    if answer:
        firsts = [call(each.text) if each.marker != "{" else _bare_call(lark, tool_set) for each in openings]
        return lark.rule(f"({' | '.join(firsts)}) {rest} | {answer}")
    first_markers = "".join(re.escape(each.marker[0]) for each in openings if each.only_at_start)
    space = SPACE.encode("unicode_escape").decode()
    text = rf"/[{space}]*([^{space}{first_markers}](?s:.*))?/" if first_markers else ANY_TEXT
    firsts = [
        call(each.text) if each.only_at_start else f"{lark.up_to(each.marker, text)} {call(each.text, each.marker)}"
        for each in openings
    ]
    return lark.rule(f"({' | '.join(firsts)}) {rest} | {lark.terminal(text)}")


def harmony_rule(lark: LarkBuilder, output: OutputFormat, answer: str) -> str:
    """Returns the rule for Harmony's messages after the thinking: a call, perhaps with a preamble, or an answer."""
    tokens, tool_set = lark.with_tokens, output.tool_set
    start, commentary, message = tokens(f"{START}assistant"), tokens(f"{CHANNEL}commentary"), tokens(MESSAGE)
    as_json = f'({tokens(f" {CONSTRAIN}json")} | {tokens(CONSTRAIN + "json")} | " json")? {message}'
    is_begun = output.reasoning and output.reasoning.state == "over"  # The prompt ends inside the answer.
    replies = []
    if not (tool_set and tool_set.call_required):
        text = answer or lark.terminal(ANY_TEXT)
        replies.append(text if is_begun else f"{tokens(CHANNEL + 'final')} {as_json} {text}")
    if tool_set:
        calls = []
        for name, tool in tool_set.tools.items():
            to = lark.quoted(f" to=functions.{name}")
            arguments = arguments_rule(lark, HARMONY, tool, enforced=tool_set.enforces(tool))
            calls.append(f"({commentary} {to} | {to} {commentary}) {as_json} {arguments}")
        call = lark.rule(" | ".join(calls))
        if not is_begun:
            replies.append(call)
        if not (answer or tool_set.call_required):
            replies.append(f"{'' if is_begun else f'{commentary} {message}'} {lark.up_to(END)} {start} {call}")
        elif is_begun:
            replies.append(f"{tokens(END)} {start} {call}")
    return lark.rule(f"{'' if is_begun else f'({start})?'} ({' | '.join(replies)})")


def _is_unlike_a_call(answer: StructuredOutputsParams, tool_set: ToolSet) -> bool:
    """Whether Llama 3's unmarked calls can be told from an answer of this format, and cannot evade a strict schema."""
    schema = {} if answer.json_object else answer.json
    if not isinstance(schema, dict):
        return False
    written, is_closed = to_json(schema), schema.get("additionalProperties") is False
    is_unlike = not any(f'"{key}"' in written for key in ARGUMENT_KEYS)
    return is_unlike and (is_closed or not any(map(tool_set.enforces, tool_set.tools.values())))


def _bare_call(lark: LarkBuilder, tool_set: ToolSet) -> str:
    """Returns Llama 3's unmarked call as a JSON rule: the lexer cannot go back from a literal to a JSON answer."""
    rules = []
    for name, tool in tool_set.tools.items():
        schema = tool.schema if tool_set.enforces(tool) else {"type": "object"}
        arguments = inline_refs(schema, schema)
        definitions, properties = arguments.pop("$defs"), {"name": {"const": name}, "parameters": arguments}
        call = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        rules.append(lark.json(call | {"$defs": definitions}))
    return lark.rule(" | ".join(rules))
