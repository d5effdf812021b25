"""Qwen3-Coder's calls, in which each argument is plain text between tags."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from nybble.core.errors import RequestError
from nybble.frontend.grammar.lark import ANY_TEXT, Lark
from nybble.frontend.tools.json_syntaxes import Objects
from nybble.frontend.tools.json_values import to_json
from nybble.frontend.tools.marks import CALL_CLOSE, FUNCTION_CLOSE, PARAMETER, PARAMETER_CLOSE
from nybble.frontend.tools.parameters import Parameters
from nybble.frontend.tools.toolbox import NAME_LENGTH, Tool


class _Run(NamedTuple):
    """The grammar of some parameters in a row, from the first one's name on."""

    goes_on: str  # Up to the name of a later one.
    ends: str  # Up to the call's end.
    is_required: bool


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

        def one(name: str) -> _Run:
            start, is_required = lark.quoted(f"{name}>\n"), name in parameters.required
            if is_free_text := parameters.is_free_text(name):
                value = closed_text
            elif words := parameters.words(name):
                value = lark.rule(f"({' | '.join(map(lark.quoted, words))}) {closing}")
            else:
                value = f"{lark.json(parameters.schema_of(name), one_line=True)} {closing}"
            goes_on, ends = f'{value} "\\n" {opening}', f'{value} "\\n" {tail}'
            if is_free_text:
                goes_on, ends = f"({goes_on} | {text_and_opening})", f"({ends} | {text_and_tail})"
            return _Run(f"({start} {goes_on}){'' if is_required else '?'}", f"{start} {ends}", is_required)

        def run(names: list[str]) -> _Run:
            """By halves, since a chain of hundreds of rules would overflow the compiler's stack."""
            if len(names) == 1:
                return one(names[0])
            first, second = run(names[: len(names) // 2]), run(names[len(names) // 2 :])
            ends = f"{first.goes_on} {second.ends}" + ("" if second.is_required else f" | {first.ends}")
            goes_on = f"{first.goes_on} {second.goes_on}"
            return _Run(lark.rule(goes_on), lark.rule(ends), first.is_required or second.is_required)

        ways = [f"{opening} {run(list(parameters.listed)).ends}"] if parameters.listed else []
        return lark.rule(" | ".join(ways if parameters.required else [*ways, tail]))
