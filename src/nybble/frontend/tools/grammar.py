"""The grammar of a reply that has tool calls, or may have."""

import re
from collections.abc import Sequence

from nybble.frontend.grammar.lark import ANY_TEXT, Lark
from nybble.frontend.tools.cursor import SPACE
from nybble.frontend.tools.syntax import Opening, Syntax
from nybble.frontend.tools.toolbox import Toolbox


def held_openings(syntax: Syntax, toolbox: Toolbox, *, has_format: bool) -> list[Opening]:
    """Those that count in a reply under `calls_rule`. Any other would let a call slip past its schema."""
    usual = syntax.openings[0]
    marked = [each for each in syntax.openings if not each.only_first and not each.is_slip]
    if has_format and not toolbox.must_call:  # An answer in JSON may well begin as an unmarked call does.
        return [each._replace(only_first=True) for each in marked]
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
        return lark.rule(f"({' | '.join(call(each.text) for each in openings)}) {rest} | {answer}")
    first_marks = "".join(re.escape(each.mark[0]) for each in openings if each.only_first)
    space = SPACE.encode("unicode_escape").decode()
    text = rf"/[{space}]*([^{space}{first_marks}](?s:.*))?/" if first_marks else ANY_TEXT
    firsts = [
        call(each.text) if each.only_first else f"{lark.up_to(each.mark, text)} {call(each.text, each.mark)}"
        for each in openings
    ]
    return lark.rule(f"({' | '.join(firsts)}) {rest} | {lark.terminal(text)}")
