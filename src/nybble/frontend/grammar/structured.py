"""The rule for an answer, from `structured_outputs`."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from nybble.frontend.grammar.gbnf import gbnf_to_lark, is_gbnf
from nybble.frontend.grammar.lark import ANY_TEXT, Lark, check_length
from nybble.frontend.grammar.schemas import BadGrammarError, Schema, closed
from nybble.frontend.json_limits import TooMuchJsonError, decode_json, json_length
from nybble.frontend.options import StructuredOutputsParams

KINDS = "json", "json_object", "regex", "choice", "grammar", "structural_tag"


class _Structure(Struct):
    begin: str
    end: str
    schema: Schema = {}


class _StructuralTag(Struct):
    """Free text, in which each trigger begins one of the structures."""

    structures: Annotated[list[_Structure], Meta(min_length=1, max_length=1024)]
    triggers: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1, max_length=64)]


def answer_rule(lark: Lark, asked: StructuredOutputsParams) -> str:
    def json_rule(schema: Schema) -> str:
        whitespace = "" if asked.disable_any_whitespace else asked.whitespace_pattern
        return lark.json(closed(schema) if asked.disable_additional_properties else schema, whitespace=whitespace)

    from llguidance import regex_to_lark

    given = [value for kind in KINDS if (value := getattr(asked, kind)) not in (None, False)]
    if len(given) != 1:
        raise BadGrammarError(f"must have exactly one of {', '.join(KINDS)}.")
    check_length(json_length(given[0]))  # Before any work goes into it.
    if asked.json is not None:
        return json_rule(_read_object(asked.json))
    if asked.regex is not None:
        return lark.terminal(f"/{regex_to_lark(asked.regex, 'dw')}/" if asked.regex else '""')
    if asked.choice is not None:
        if not asked.choice:
            raise BadGrammarError("has nothing to choose from.")
        return lark.terminal(" | ".join(map(lark.quoted, asked.choice)))
    if asked.grammar is not None:
        grammar = asked.grammar.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").replace("\r\n", "\n")
        return lark.nested(gbnf_to_lark(grammar, lark.added_tokens) if is_gbnf(grammar) else grammar)
    if asked.structural_tag is None:
        return json_rule({"type": "object"})
    tag = _read_structural_tag(asked.structural_tag)
    ways = []
    for each in tag.structures:
        if not (trigger := next((text for text in tag.triggers if each.begin.startswith(text)), None)):
            raise BadGrammarError(f"has a structure that begins with {each.begin!r:.100}, and no trigger for it.")
        begin, end = lark.spelled(each.begin.removeprefix(trigger)), lark.spelled(each.end)
        ways.append(f"{lark.up_to(trigger)} {begin} {json_rule(each.schema)} {end}")
    return lark.rule(f"({' | '.join(ways)})* {lark.terminal(ANY_TEXT)}")


def _read_object(given: dict[str, Any] | str) -> dict[str, Any]:
    try:
        value = decode_json(given) if isinstance(given, str) else given
    except TooMuchJsonError as error:
        raise BadGrammarError(str(error)) from None
    except msgspec.DecodeError as error:
        raise BadGrammarError(f"is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise BadGrammarError("must be a JSON object.")
    return value


def _read_structural_tag(given: dict[str, Any] | str) -> _StructuralTag:
    try:
        return msgspec.convert(_read_object(given), _StructuralTag)
    except msgspec.ValidationError as error:
        raise BadGrammarError(f"must be a structural tag with `structures` and `triggers`: {error}.") from None
