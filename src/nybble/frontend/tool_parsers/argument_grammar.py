"""The grammar of one tool call's arguments, in each way of writing them."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from nybble.core.errors import RequestError
from nybble.frontend.structured_output.lark import ANY_TEXT, LarkBuilder
from nybble.frontend.structured_output.schemas import Schema, alternatives, constraints
from nybble.frontend.tool_parsers.formats import QWEN3_CODER, ToolCallFormat
from nybble.frontend.tool_parsers.gemma_calls import gemma_literal
from nybble.frontend.tool_parsers.json_repair import key_or_quoted
from nybble.frontend.tool_parsers.tagged_calls import ArgumentTags
from nybble.frontend.tool_parsers.tags import CALL_CLOSE, FUNCTION_CLOSE, GEMMA_QUOTE, PARAMETER, PARAMETER_CLOSE
from nybble.frontend.tool_parsers.tools import MAX_NAME_LENGTH, EnforcedSchema, Tool

_BARE_KEY = f"[A-Za-z0-9_$.-]{{1,{MAX_NAME_LENGTH}}}"
_GEMMA_DEPTH = 4  # Deeper values are written as JSON, which also ends a schema that refers to itself.


def arguments_rule(lark: LarkBuilder, call_format: ToolCallFormat, tool: Tool, *, enforced: bool) -> str:
    """Returns the rule for what follows a call's head. Unless its schema is `enforced`, any arguments match."""
    tail, style = lark.with_tokens(call_format.tail), call_format.arguments
    if style == "json":
        number = call_format.after_number and f"/[0-9]{{1,6}}/ {lark.with_tokens(call_format.after_number)}"
        arguments = lark.json(tool.schema if enforced else {"type": "object"}, whitespace=" ")
        return lark.rule(f"{number} {arguments} {tail}")
    if style == "gemma":
        return lark.rule(f"{_GemmaRules(lark, tool.schema if enforced else None).arguments()} {tail}")
    parameters = _plain_parameters(tool) if enforced else None
    if call_format is QWEN3_CODER:
        return _xml_arguments_rule(lark, tail, parameters)
    if isinstance(style, ArgumentTags):
        return _tagged_arguments_rule(lark, style, tail, parameters)
    return _python_arguments_rule(lark, tail, parameters)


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
        argument = lark.rule(f"/{_BARE_KEY}=/ {value}")
        return lark.rule(f'({argument} (", " {argument})*)? {tail}')

    def ways(name: str) -> tuple[str, str]:
        argument = f"{lark.quoted(key_or_quoted(name) + '=')} {_value_rule(lark, parameters, name)}"
        return f'{argument} ", "', f"{argument} {tail}"

    return _parameters_rule(lark, parameters, "", ways, tail)


def _tagged_arguments_rule(lark: LarkBuilder, tags: ArgumentTags, tail: str, parameters: EnforcedSchema | None) -> str:
    """Returns the rule for arguments in tags. Without `parameters`, any match."""
    opening, gap, closed_text = lark.with_tokens(tags.opening), lark.with_tokens(tags.gap), lark.up_to(tags.closing)
    if parameters is None:
        middles = " | ".join(lark.with_tokens(each) for each in (tags.middle, tags.json_middle) if each)
        name = f"/[^{re.escape(tags.middle[0])}\\n]{{1,{MAX_NAME_LENGTH}}}/"
        return lark.rule(f"({opening} {name} ({middles}) {closed_text} {gap})* {tail}")

    def ways(name: str) -> tuple[str, str]:
        middle, closing = tags.middle, lark.with_tokens(tags.closing)
        if parameters.is_free_text(name):
            value = closed_text
        elif words := parameters.enum_strings(name):
            value = f"({' | '.join(lark.with_tokens(tags.closing, after=word) for word in words)})"
        else:
            middle, value = tags.json_middle or middle, f"{_value_rule(lark, parameters, name)} {closing}"
        argument = lark.rule(f"{lark.with_tokens(middle, after=name)} {value} {gap}")
        return f"{argument} {opening}", f"{argument} {tail}"

    return _parameters_rule(lark, parameters, opening, ways, tail)


def _xml_arguments_rule(lark: LarkBuilder, tail: str, parameters: EnforcedSchema | None) -> str:
    """Returns the rule for Qwen3-Coder's arguments. Without `parameters`, any match.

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


class _GemmaRules:
    """Writes a schema in Gemma's notation as far as it has strings, arrays and plain objects, and the rest in JSON."""

    def __init__(self, lark: LarkBuilder, schema: Schema | None) -> None:
        self._lark, self._root = lark, schema or {}
        self._string = f"{lark.with_tokens(GEMMA_QUOTE)} {lark.up_to(GEMMA_QUOTE)}"
        self._known: dict[tuple[int, int], str] = {}  # By a schema's identity and depth, since `$ref`s share them.

    def arguments(self) -> str:
        if not self._root:
            return self._object_of(self._lark.recursive(self._anything))
        parameters = EnforcedSchema(self._root)
        if parameters.are_plain and (parameters.listed or self._root.get("additionalProperties") is False):
            return self._object(parameters, 0)
        return self._lark.json(self._root, whitespace=" ")

    def _anything(self, value: str) -> str:
        scalar = self._lark.json({"type": ["number", "boolean", "null"]}, whitespace="")
        return f'{self._string} | {scalar} | "[" ({value} ("," {value})*)? "]" | {self._object_of(value)}'

    def _object_of(self, value: str) -> str:
        member = f"/{_BARE_KEY}:/ {value}"
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _object(self, members: EnforcedSchema, depth: int) -> str:
        def ways(name: str) -> tuple[str, str]:
            member = f"{self._lark.quoted(key_or_quoted(name) + ':')} {self._value(members.listed[name], depth + 1)}"
            return f'{member} ","', f'{member} "}}"'

        # The template sorts keys, and a model that has passed an optional one cannot come back to it.
        in_order = partial(sorted, key=str.lower)
        return f'"{{" {_parameters_rule(self._lark, members, "", ways, self._lark.quoted("}"), in_order)}'

    def _value(self, schema: Any, depth: int) -> str:
        if (key := (id(schema), depth)) not in self._known:
            alone = EnforcedSchema({"properties": {"": schema}}, self._root)
            if own := depth <= _GEMMA_DEPTH and self._own_notation(alone, depth):
                self._known[key] = self._lark.rule(own + (' | "null"' if "None" in alone.python_constants("") else ""))
            else:
                self._known[key] = _value_rule(self._lark, alone, "")
        return self._known[key]

    def _own_notation(self, alone: EnforcedSchema, depth: int) -> str:
        """Returns the rule for the one property of `alone`, or nothing if only JSON can hold it to its schema."""
        if alone.is_free_text(""):
            return self._string
        if words := alone.enum_strings(""):
            return " | ".join(self._lark.with_tokens(gemma_literal(word)) for word in words)
        match [case for case in alternatives(alone.listed[""], self._root) if case != {"type": "null"}]:
            case [{"type": "array", "items": dict(items)} as case] if constraints(case) == {"type", "items"}:
                item = self._value(items, depth + 1)
                return f'"[" ({item} ("," {item})*)? "]"'
            case [{"type": "object"} as case]:
                members = EnforcedSchema(case, self._root)
                if members.are_plain and members.listed and False not in members.listed.values():
                    return self._object(members, depth)
        return ""


def _value_rule(lark: LarkBuilder, parameters: EnforcedSchema, name: str) -> str:
    """Matches a parameter's value as JSON, or as a constant of Python's, which is how the templates write those."""
    constants = map(lark.quoted, parameters.python_constants(name))
    return f"({' | '.join([lark.json(parameters.schema_of(name), whitespace=' '), *constants])})"


def _parameters_rule(
    lark: LarkBuilder,
    parameters: EnforcedSchema,
    opening: str,
    ways: Callable[[str], tuple[str, str]],
    tail: str,
    in_order: Callable[[Iterable[str]], list[str]] = list,
) -> str:
    """Returns the rule for parameters, by default in the schema's order. `ways` gives one's `goes_on` and `ends`."""

    def run(names: list[str]) -> _Run:
        """Joins the parameters by halves, since a chain of hundreds of rules would overflow the stack."""
        if len(names) == 1:
            (goes_on, ends), is_required = ways(names[0]), names[0] in parameters.required
            return _Run(f"({goes_on}){'' if is_required else '?'}", ends, is_required)
        first, second = run(names[: len(names) // 2]), run(names[len(names) // 2 :])
        ends = f"{first.goes_on} {second.ends}" + ("" if second.is_required else f" | {first.ends}")
        goes_on = f"{first.goes_on} {second.goes_on}"
        return _Run(lark.rule(goes_on), lark.rule(ends), first.is_required or second.is_required)

    some = [f"{opening} {run(in_order(parameters.listed)).ends}"] if parameters.listed else []
    return lark.rule(" | ".join(some if parameters.required else [*some, tail]))
