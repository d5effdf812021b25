"""The grammar of an output whose tool calls are required (`tool_choice`), strict, or beside a structured answer."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nybble.core.errors import RequestError
from nybble.frontend.params import StructuredOutputsParams
from nybble.frontend.structured_output.lark import ANY_TEXT, LarkBuilder
from nybble.frontend.structured_output.schemas import inline_refs
from nybble.frontend.tool_parsers.cursor import SPACE
from nybble.frontend.tool_parsers.formats import ToolCallFormat
from nybble.frontend.tool_parsers.json_calls import ARGUMENT_KEYS, CallOpening
from nybble.frontend.tool_parsers.json_repair import to_json
from nybble.frontend.tool_parsers.python_calls import keyword
from nybble.frontend.tool_parsers.tags import CALL_CLOSE, FUNCTION_CLOSE, PARAMETER, PARAMETER_CLOSE
from nybble.frontend.tool_parsers.tools import MAX_NAME_LENGTH, EnforcedSchema, Tool, ToolSet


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


def arguments_rule(lark: LarkBuilder, call_format: ToolCallFormat, tool: Tool, *, enforced: bool) -> str:
    """Returns the rule for a call's arguments and tail. Unless its schema is `enforced`, any arguments match."""
    tail = lark.with_tokens(call_format.tail)
    if call_format.arguments != "json":
        one_by_one = _xml_arguments_rule if call_format.arguments == "xml" else _python_arguments_rule
        return one_by_one(lark, tail, _plain_parameters(tool) if enforced else None)
    arguments = lark.json(tool.schema if enforced else {"type": "object"}, whitespace=" ")
    return lark.rule(f"{arguments} {tail}")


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


class _Run(NamedTuple):
    """The grammar of some parameters in a row, from the first one's name on."""

    goes_on: str  # Up to the name of a later one.
    ends: str  # Up to the call's end.
    is_required: bool


def _plain_parameters(tool: Tool) -> EnforcedSchema:
    parameters = EnforcedSchema(tool.schema)
    if not parameters.are_plain:
        raise RequestError(
            f"This model writes arguments one by one, so in `tools`, the parameters of {tool.name!r} must be plain "
            "`properties`, with all that are `required` among them.",
            "tools",
        )
    return parameters


def _python_arguments_rule(lark: LarkBuilder, tail: str, parameters: EnforcedSchema | None) -> str:
    """Returns the rule for keyword arguments. Without `parameters`, any match."""
    if parameters is None:
        value = f'({lark.json({}, whitespace=" ")} | "True" | "False" | "None")'
        argument = lark.rule(f"/[A-Za-z0-9_$.-]{{1,{MAX_NAME_LENGTH}}}=/ {value}")
        return lark.rule(f'({argument} (", " {argument})*)? {tail}')

    def ways(name: str) -> tuple[str, str]:
        argument = f"{lark.quoted(keyword(name))} {_value_rule(lark, parameters, name)}"
        return f'{argument} ", "', f"{argument} {tail}"

    return _parameters_rule(lark, parameters, "", ways, tail)


def _xml_arguments_rule(lark: LarkBuilder, tail: str, parameters: EnforcedSchema | None) -> str:
    """Returns the rule for tagged arguments. Without `parameters`, any match.

    Free text may lack its closing tag, or later tags would be part of it.
    """
    opening = lark.quoted(PARAMETER)
    closed_text = lark.lazy(f"{ANY_TEXT} {lark.quoted(PARAMETER_CLOSE)}")
    text_and_tail = lark.up_to(CALL_CLOSE, ANY_TEXT + " " + lark.quoted(f"\n{FUNCTION_CLOSE}\n"))
    if parameters is None:
        name = f"{opening} /[^>\\n]{{1,{MAX_NAME_LENGTH}}}>/"
        return lark.rule(f'({name} {closed_text} "\\n")* ({tail} | {name} {text_and_tail})')
    text_and_opening = lark.lazy(ANY_TEXT + " " + lark.quoted(f"\n{PARAMETER}"))
    closing = lark.quoted(f"\n{PARAMETER_CLOSE}")

    def ways(name: str) -> tuple[str, str]:
        start = lark.quoted(f"{name}>\n")
        if is_free_text := parameters.is_free_text(name):
            value = closed_text
        elif words := parameters.enum_strings(name):
            value = lark.rule(f"({' | '.join(map(lark.quoted, words))}) {closing}")
        else:
            value = f"{_value_rule(lark, parameters, name)} {closing}"
        goes_on, ends = f'{value} "\\n" {opening}', f'{value} "\\n" {tail}'
        if is_free_text:
            goes_on, ends = f"({goes_on} | {text_and_opening})", f"({ends} | {text_and_tail})"
        return f"{start} {goes_on}", f"{start} {ends}"

    return _parameters_rule(lark, parameters, opening, ways, tail)


def _value_rule(lark: LarkBuilder, parameters: EnforcedSchema, name: str) -> str:
    """Matches a parameter's value as JSON, or as a constant of Python's, which is how the templates write those."""
    constants = map(lark.quoted, parameters.python_constants(name))
    return f"({' | '.join([lark.json(parameters.schema_of(name), whitespace=' '), *constants])})"


def _parameters_rule(
    lark: LarkBuilder, parameters: EnforcedSchema, opening: str, ways: Callable[[str], tuple[str, str]], tail: str
) -> str:
    """Returns the rule for parameters in the schema's order. `ways` gives one's `goes_on` and `ends`."""

    def run(names: list[str]) -> _Run:
        """Joins the parameters by halves, since a chain of hundreds of rules would overflow the stack."""
        if len(names) == 1:
            (goes_on, ends), is_required = ways(names[0]), names[0] in parameters.required
            return _Run(f"({goes_on}){'' if is_required else '?'}", ends, is_required)
        first, second = run(names[: len(names) // 2]), run(names[len(names) // 2 :])
        ends = f"{first.goes_on} {second.ends}" + ("" if second.is_required else f" | {first.ends}")
        goes_on = f"{first.goes_on} {second.goes_on}"
        return _Run(lark.rule(goes_on), lark.rule(ends), first.is_required or second.is_required)

    some = [f"{opening} {run(list(parameters.listed)).ends}"] if parameters.listed else []
    return lark.rule(" | ".join(some if parameters.required else [*some, tail]))
