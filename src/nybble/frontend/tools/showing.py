"""Shows a model its tools, its earlier calls and their results: through its template, or else as plain messages.

Templates differ in what they can show, and none says so. Granite's drops calls, and DeepSeek's has no place for tools.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

import msgspec

from nybble.frontend.json_limits import TooMuchJsonError, decode_json
from nybble.frontend.tools.families import HERMES
from nybble.frontend.tools.json_values import to_json
from nybble.frontend.tools.syntax import Syntax
from nybble.frontend.trials import TRIAL_TOOL, TRIAL_TOOLS, Tools, Trials, Turn, joined, with_instruction

_TRIAL_ID = "trial1234"
_QUESTION: Turn = {"role": "user", "content": "Hello"}
_COMBINERS = ("anyOf", "oneOf", "allOf")


@dataclass(frozen=True, kw_only=True)
class Showing:
    """What one template can show, and how it wants a call."""

    syntax: Syntax | None  # None if it shows tools, and its model's calls cannot be read.
    tools: bool = True
    whole_schemas: bool = True  # And not only their `properties`.
    calls: bool = True
    arguments_as_text: bool = False
    results: bool = True

    @classmethod
    def find_out(cls, trials: Trials, syntax: Syntax | None) -> Self:
        """Renders trial conversations, and looks for their words in the result."""
        render, question = trials.render, _QUESTION
        if not render([question]):  # It wants more than a trial can guess, so it is left to itself.
            return cls(syntax=syntax)
        shows_tools = "a_tool" in render([question], TRIAL_TOOLS)
        knows_tools = shows_tools or syntax is not None
        either = TRIAL_TOOL | {"parameters": {"type": "object", "anyOf": [{"required": ["a_choice"]}]}}
        found = cls(
            syntax=syntax if knows_tools else HERMES,
            tools=shows_tools,
            whole_schemas="a_choice" in render([question], [{"type": "function", "function": either}]),
        )
        result = {"role": "tool", "tool_call_id": _TRIAL_ID, "content": "a result"}
        for arguments in {"key": "value"}, '{"key": "value"}':
            call = {"id": _TRIAL_ID, "type": "function", "function": {"name": "a_call", "arguments": arguments}}
            text = render([question, {"role": "assistant", "content": "", "tool_calls": [call]}, result], TRIAL_TOOLS)
            if "a_call" in text and "{'key'" not in text:
                return replace(found, arguments_as_text=isinstance(arguments, str), results="a result" in text)
        text = render([question, {"role": "assistant", "content": "Hello"}, result], TRIAL_TOOLS)
        return replace(found, calls=False, results=knows_tools and "a result" in text)

    def complete(self, tools: Tools) -> Tools:
        """Adds what a template would silently leave a tool or its parameters out for lack of."""
        typed: Tools = [tool if "type" in tool else {"type": "function"} | tool for tool in tools]
        if self.whole_schemas:
            return typed
        return [
            tool | {"function": _described(tool["function"])} if _is_indirect(tool["function"]) else tool
            for tool in typed
        ]

    def adapt(self, turns: list[Turn], offered: Sequence[dict[str, Any]]) -> list[Turn]:
        """`offered` are the tools that the model must hear of, even if the template will not tell it."""
        adapted: list[Turn] = []
        for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
            if not are_results:
                adapted += (self._with_calls(turn) if turn.get("tool_calls") else turn for turn in run)
            elif self.results:
                adapted += (turn | {"tool_call_id": self._id(turn.get("tool_call_id"))} for turn in run)
            else:
                wrapped = (joined("", ["<tool_response>\n", turn["content"], "\n</tool_response>"]) for turn in run)
                adapted.append({"role": "user", "content": joined("\n", wrapped)})
        return with_instruction(adapted, self._describe(offered)) if offered and not self.tools else adapted

    def _with_calls(self, turn: Turn) -> Turn:
        functions = [call["function"] for call in turn["tool_calls"]]
        if not self.calls:
            written = (self.syntax or HERMES).write([(each["name"], _decoded(each["arguments"])) for each in functions])
            rest = {key: value for key, value in turn.items() if key != "tool_calls"}
            return rest | {"content": joined("", [turn["content"], written])}
        for call, function in zip(turn["tool_calls"], functions, strict=True):
            arguments = _decoded(function["arguments"])
            call["id"] = self._id(call["id"])
            function["arguments"] = to_json(arguments) if self.arguments_as_text else arguments
        return turn

    def _id(self, given: str | None) -> str | None:
        length = self.syntax and self.syntax.id_length
        if not length or (given and len(given) == length):
            return given
        return hashlib.sha256(str(given).encode()).hexdigest()[:length]

    def _describe(self, offered: Sequence[dict[str, Any]]) -> str:
        listed = "\n".join(to_json(tool["function"]) for tool in offered)
        example = (self.syntax or HERMES).write([("tool_name", {"parameter_name": "value"})])
        return f"You can call these tools:\n{listed}\n\nTo call one, write exactly this form:\n{example}"


def _decoded(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, but templates expect an object, even for a call that was cut short."""
    if not isinstance(arguments, str):
        return arguments or {}
    with suppress(msgspec.DecodeError, TooMuchJsonError):
        if isinstance(decoded := decode_json(arguments or "{}"), dict):
            return decoded
    return {"invalid_json": arguments}


class Speller:
    """Respells the tools that a template fails on. A failure can take 50 ms, so it risks few, and remembers them."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._chosen: dict[int, list[int]] = {}  # By the hash of a list of tools, the spelling of each.

    def remembered(self, tools: Tools) -> Tools:
        if self._chosen and (chosen := self._chosen.get(hash(repr(tools)))):
            return [_spelled(tool, spelling) for tool, spelling in zip(tools, chosen, strict=True)]
        return tools

    def found(self, tools: Tools) -> Tools:
        """Each tool gets the first spelling that renders. After three failures, a spelling is not tried again."""
        if not tools or not self._trials.render([_QUESTION], TRIAL_TOOLS):
            return tools
        chosen, failures = [], [0] * (last := len(_SPELLINGS) - 1)
        for tool in tools:
            for spelling in range(last):
                if failures[spelling] < 3 and self._trials.render([_QUESTION], [_spelled(tool, spelling)]):
                    break
                failures[spelling] += 1
            else:
                spelling = last
            chosen.append(spelling)
        if any(chosen):
            self._chosen = (self._chosen if len(self._chosen) < 256 else {}) | {hash(repr(tools)): chosen}
        return [_spelled(tool, spelling) for tool, spelling in zip(tools, chosen, strict=True)]


def _spelled(tool: dict[str, Any], spelling: int) -> dict[str, Any]:
    return tool | {"function": _SPELLINGS[spelling](tool["function"])}


def _filled(function: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    plain = _plain(parameters, is_parameter=False)
    return function | {"description": function.get("description") or "", "parameters": plain}


def _plain(schema: Any, *, is_parameter: bool = True) -> Any:
    """A schema as transformers writes one for a Python function, which is what templates are made for."""
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    plain = dict(schema)
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "null" in types or len(types) == 1:
        others = [each for each in types if each not in ("null", None)]
        plain.pop("type", None)
        plain = ({"type": others if len(others) > 1 else others[0]} if others else {}) | plain
        if "null" in types:
            plain |= {"nullable": True} if others else {"enum": [None]}
    if isinstance(properties := schema.get("properties"), dict):
        plain["properties"] = {name: _plain({} if each is True else each) for name, each in properties.items()}
        plain.setdefault("required", [])
    for key in schema.keys() & {"items", "additionalProperties"}:
        plain[key] = _plain(schema[key], is_parameter=False)
    for key in schema.keys() & _COMBINERS:
        if isinstance(schema[key], list):
            plain[key] = [_plain(each, is_parameter=False) for each in schema[key]]
    if is_parameter:
        plain.setdefault("description", "")
    return plain


def _is_indirect(function: dict[str, Any]) -> bool:
    parameters = function.get("parameters") or {}
    return not parameters.get("properties") and not parameters.keys().isdisjoint(("$ref", *_COMBINERS))


def _described(function: dict[str, Any]) -> dict[str, Any]:
    """With its schema in its description, where any template shows it."""
    schema = f"Its arguments follow this JSON Schema: {to_json(function.get('parameters') or {})}"
    description = f"{function.get('description') or ''}\n{schema}".lstrip()
    return function | {"description": description, "parameters": {"type": "object", "properties": {}, "required": []}}


_SPELLINGS: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = (dict, _filled, _described)
