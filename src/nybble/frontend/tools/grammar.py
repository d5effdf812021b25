"""The grammar of a reply that has tool calls, or may have."""

import re
from collections.abc import Sequence

from nybble.frontend.grammar.lark import ANY_TEXT, Lark
from nybble.frontend.grammar.schemas import standing_alone
from nybble.frontend.options import StructuredOutputsParams
from nybble.frontend.tools.cursor import SPACE
from nybble.frontend.tools.json_syntaxes import ARGUMENT_KEYS
from nybble.frontend.tools.json_values import to_json
from nybble.frontend.tools.syntax import Opening, Syntax
from nybble.frontend.tools.toolbox import Toolbox


def held_openings(syntax: Syntax, toolbox: Toolbox, answer: StructuredOutputsParams | None) -> list[Opening]:
    """Those that count in a reply under `calls_rule`. Any other would let a call slip past its schema."""
    usual = syntax.openings[0]
    marked = [each for each in syntax.openings if not each.only_first and not each.is_slip]
    if answer is not None and not toolbox.must_call:
        marked = [each._replace(only_first=True) for each in marked]
        if not _is_unlike_a_call(answer, toolbox):
            return marked
    return [usual, *marked] if usual.only_first else marked


def calls_rule(lark: Lark, syntax: Syntax, toolbox: Toolbox, openings: Sequence[Opening], answer: str | None) -> str:
    """Unless a call is required, the reply may instead match the rule `answer`, or with none, be any text."""
    bodies = {name: syntax.body_rule(lark, tool, held=toolbox.holds(tool)) for name, tool in toolbox.tools.items()}

    def call(before: str, already_written: str = "") -> str:
        heads = ((before + syntax.head_for(name)).removeprefix(already_written) for name in bodies)
        return lark.rule(
            " | ".join(f"{lark.spelled(h)} {body}" for h, body in zip(heads, bodies.values(), strict=True))
        )

    rest = f"{'' if toolbox.calls_once else call(syntax.separator) + '*'} {lark.spelled(syntax.closing)}"
    if toolbox.must_call:
        return lark.rule(f"{call(openings[0].text)} {rest}")
    if answer:
        firsts = [call(each.text) if each.mark != "{" else _bare_call(lark, toolbox) for each in openings]
        return lark.rule(f"({' | '.join(firsts)}) {rest} | {answer}")
    first_marks = "".join(re.escape(each.mark[0]) for each in openings if each.only_first)
    space = SPACE.encode("unicode_escape").decode()
    text = rf"/[{space}]*([^{space}{first_marks}](?s:.*))?/" if first_marks else ANY_TEXT
    firsts = [
        call(each.text) if each.only_first else f"{lark.up_to(each.mark, text)} {call(each.text, each.mark)}"
        for each in openings
    ]
    return lark.rule(f"({' | '.join(firsts)}) {rest} | {lark.terminal(text)}")


def _is_unlike_a_call(answer: StructuredOutputsParams, toolbox: Toolbox) -> bool:
    """Whether Llama 3 may call without a mark: the format asks for no such object, nor lets a strict tool's pass."""
    schema = {} if answer.json_object else answer.json
    if not isinstance(schema, dict):
        return False
    written, is_closed = to_json(schema), schema.get("additionalProperties") is False
    is_unlike = not any(f'"{key}"' in written for key in ARGUMENT_KEYS)
    return is_unlike and (is_closed or not any(map(toolbox.holds, toolbox.tools.values())))


def _bare_call(lark: Lark, toolbox: Toolbox) -> str:
    """Llama 3's, as JSON. The lexer cannot go back from a literal `{"name": ` to the first tokens of a JSON answer."""
    rules = []
    for name, tool in toolbox.tools.items():
        schema = tool.schema if toolbox.holds(tool) else {"type": "object"}
        arguments = standing_alone(schema, schema)
        definitions, properties = arguments.pop("$defs"), {"name": {"const": name}, "parameters": arguments}
        call = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        rules.append(lark.json(call | {"$defs": definitions}))
    return lark.rule(" | ".join(rules))
