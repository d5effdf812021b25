"""Qwen3-Coder's calls, in which each argument is plain text between tags."""

from dataclasses import dataclass
from typing import Any

from nybble.core.errors import RequestError
from nybble.frontend.grammar.lark import ANY_TEXT, Lark
from nybble.frontend.tools.json_syntaxes import Objects
from nybble.frontend.tools.json_values import to_json
from nybble.frontend.tools.marks import CALL_CLOSE, FUNCTION_CLOSE, PARAMETER, PARAMETER_CLOSE
from nybble.frontend.tools.parameters import Parameters
from nybble.frontend.tools.toolbox import NAME_LENGTH, Tool


@dataclass(frozen=True, kw_only=True)
class Tagged(Objects):
    def write_arguments(self, arguments: dict[str, Any]) -> str:
        written = {name: value if isinstance(value, str) else to_json(value) for name, value in arguments.items()}
        return "".join(f"{PARAMETER}{name}>\n{value}\n{PARAMETER_CLOSE}\n" for name, value in written.items())

    def body_rule(self, lark: Lark, tool: Tool, *, held: bool) -> str:
        """Free text may lack its closing tag. Otherwise the tags that the model went on with would be part of it."""
        opening, tail = lark.quoted(PARAMETER), lark.spelled(self.tail)
        closed_text = lark.lazy(f"{ANY_TEXT} {lark.quoted(PARAMETER_CLOSE)}")
        text_and_tail = lark.up_to(CALL_CLOSE, ANY_TEXT + " " + lark.quoted(f"\n{FUNCTION_CLOSE}\n"))
        if not held:
            name = f"{opening} /[^>\\n]{{1,{NAME_LENGTH}}}>/"
            return lark.rule(f'({name} {closed_text} "\\n")* ({tail} | {name} {text_and_tail})')
        parameters = Parameters(tool.schema)
        if not parameters.are_plain:
            raise RequestError(
                f"This model writes arguments one by one, so in `tools`, the parameters of {tool.name!r} must be plain "
                "`properties`, with all that are `required` among them.",
                "tools",
            )
        text_and_opening = lark.lazy(ANY_TEXT + " " + lark.quoted(f"\n{PARAMETER}"))
        closing = lark.quoted(f"\n{PARAMETER_CLOSE}")
        # From the last parameter to the first. `later` is any that may come next, from its name to the call's end.
        later, may_end, rest = "", True, tail
        for name in reversed(parameters.listed):
            if parameters.is_free_text(name):
                ways = [
                    f'{closed_text} "\\n" {rest}',
                    later and f"{text_and_opening} {later}",
                    may_end and text_and_tail,
                ]
                value = f"({' | '.join(way for way in ways if way)})"
            elif words := parameters.words(name):
                value = f'({" | ".join(map(lark.quoted, words))}) {closing} "\\n" {rest}'
            else:
                value = f'{lark.json(parameters.schema_of(name), one_line=True)} {closing} "\\n" {rest}'
            is_required, start = name in parameters.required, lark.quoted(f"{name}>\n")
            later = lark.rule(f"{start} {value}" + (f" | {later}" if later and not is_required else ""))
            may_end = may_end and not is_required
            rest = lark.rule(f"{opening} {later}" + (f" | {tail}" if may_end else ""))
        return lark.rule(rest)
