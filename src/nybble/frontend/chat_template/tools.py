"""Puts tools, earlier calls and their results into a prompt: through the template, or else as plain messages.

Templates differ in what they support, and none declares it. Granite's drops calls, and DeepSeek's has no tools.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, groupby, product
from typing import Any, Self

import msgspec

from nybble.frontend.chat_template import probes
from nybble.frontend.chat_template.detection import PROBE_ARGUMENTS, PROBE_NAME, format_named_in, format_written_in
from nybble.frontend.chat_template.probes import PROBE_TOOLS, Tools, Turn, in_tag, join_content, with_instruction
from nybble.frontend.json_limits import TooMuchJsonError, decode_json
from nybble.frontend.tool_parsers.formats import HERMES, TOOL_PARSERS, ToolCallFormat
from nybble.frontend.tool_parsers.json_repair import to_json

_PROBE_IDS = "probe1234", f"functions.{PROBE_NAME}:0"  # Kimi's templates show a call's name only in its id.
_KEYWORDS = {"description", "type", "properties", "required", "nullable"}
_QUESTION: Turn = {"role": "user", "content": "Hello"}
_COMBINERS = ("anyOf", "oneOf", "allOf")

_Simplify = Callable[[dict[str, Any]], dict[str, Any]]  # Of one tool. `dict` leaves it as it is.


@dataclass(frozen=True, kw_only=True)
class ToolSupport:
    """One template's capabilities for tool calling, and the fallbacks for those that it lacks."""

    call_format: ToolCallFormat | None  # None if the template takes tools, but their calls cannot be parsed.
    tools: bool = True  # It renders the list of tools.
    whole_schemas: bool = True  # It renders all of a tool's schema, and not only its `properties`.
    keyword_names: bool = True  # It renders a parameter that is named like a keyword of schemas. Gemma 4's may not.
    calls: bool = True  # It renders the assistant's earlier calls.
    arguments_as_text: bool = False  # It wants their arguments as JSON text, and not as an object.
    results: bool = True  # It renders messages with the role `tool`.

    @classmethod
    def probe(cls, render: Callable[..., str], source: str, parser: str | None) -> Self:
        """Renders probes with tools, and looks for their words in the result. `parser` is from --tool-call-parser."""

        def chosen(detected: ToolCallFormat | None) -> ToolCallFormat | None:
            return detected if parser is None or detected in TOOL_PARSERS[parser] else TOOL_PARSERS[parser][0]

        def shows(parameters: dict[str, Any]) -> bool:
            function = probes.PROBE_TOOL | {"parameters": {"type": "object"} | parameters}
            return "a_choice" in render([_QUESTION], [{"type": "function", "function": function}])

        named = chosen(format_named_in(source))
        if not render([_QUESTION]):  # It needs input that a probe lacks, so assume that it supports all.
            return cls(call_format=named)
        shows_tools = "a_tool" in render([_QUESTION], PROBE_TOOLS)
        knows_tools = shows_tools or named is not None
        choice = {"type": "string", "description": "a_choice"}
        found = cls(
            call_format=named if knows_tools else HERMES,
            tools=shows_tools,
            whole_schemas=shows({"anyOf": [{"required": ["a_choice"]}]}),
            keyword_names=shows({"properties": {"type": choice}}) or not shows({"properties": {"key": choice}}),
        )
        answer = {"role": "assistant", "content": "an_answer"}
        for call_id, arguments in product(_PROBE_IDS, (PROBE_ARGUMENTS, to_json(PROBE_ARGUMENTS))):
            call = {"id": call_id, "type": "function", "function": {"name": PROBE_NAME, "arguments": arguments}}
            result = {"role": "tool", "tool_call_id": call_id, "content": "a result"}
            text = render([_QUESTION, answer | {"content": "", "tool_calls": [call]}, result], PROBE_TOOLS)
            if PROBE_NAME in text and "number" in text.partition(PROBE_NAME)[2] and repr(PROBE_ARGUMENTS) not in text:
                before_answer = render([_QUESTION, answer], PROBE_TOOLS).partition(answer["content"])[0]
                found = replace(found, call_format=chosen(format_written_in(text, before_answer)))
                return replace(found, arguments_as_text=isinstance(arguments, str), results="a result" in text)
        text = render([_QUESTION, answer, result | {"tool_call_id": _PROBE_IDS[0]}], PROBE_TOOLS)
        return replace(found, calls=False, results=knows_tools and "a result" in text)

    def complete(self, tools: Tools) -> Tools:
        """Fills in the fields without which a template would silently drop a tool or its parameters."""
        typed: Tools = [tool if "type" in tool else {"type": "function"} | tool for tool in tools]
        return [_schema_in_description(tool) if self._drops_parameters(tool) else tool for tool in typed]

    def _drops_parameters(self, tool: dict[str, Any]) -> bool:
        """Whether the parameters are only behind a reference or a union, or one has a name that is not rendered."""
        parameters = tool["function"].get("parameters") or {}
        if not parameters.get("properties"):
            return not self.whole_schemas and not parameters.keys().isdisjoint(("$ref", *_COMBINERS))
        return not self.keyword_names and _has_keyword_name(parameters)

    def adapt(self, turns: list[Turn], offered: Sequence[dict[str, Any]]) -> list[Turn]:
        """Rewrites calls and results as the template needs them, and lists the `offered` tools if it would not."""
        adapted: list[Turn] = []
        numbers = count()
        renamed: dict[str | None, str | None] = {}  # The calls' ids, as the template gets them.
        for are_results, run in groupby(_in_order_of_calls(turns), lambda turn: turn["role"] == "tool"):
            if not are_results:
                adapted += (
                    self._with_calls(turn, numbers, renamed) if turn.get("tool_calls") else turn for turn in run
                )
            elif self.results:
                for turn in run:
                    given = turn.get("tool_call_id")
                    adapted.append(turn | {"tool_call_id": renamed.get(given) or self._id(given)})
            else:
                wrapped = (in_tag("tool_response", turn["content"]) for turn in run)
                adapted.append({"role": "user", "content": join_content("\n", wrapped)})
        return with_instruction(adapted, self._describe(offered)) if offered and not self.tools else adapted

    def _with_calls(self, turn: Turn, numbers: Iterator[int], renamed: dict[str | None, str | None]) -> Turn:
        """Gives a turn's calls the form that the template reads, or writes them into its text."""
        calls, call_format = turn["tool_calls"], self.call_format or HERMES
        functions = [(call["function"]["name"], decoded_arguments(call["function"]["arguments"])) for call in calls]
        own_numbers, adapted = [next(numbers) for _ in calls], []
        for call, (name, arguments), number in zip(calls, functions, own_numbers, strict=True):
            # Kimi goes on in the style of the ids that it sees, so they must be its own.
            renamed[call["id"]] = f"functions.{name}:{number}" if call_format.after_number else self._id(call["id"])
            function = {"name": name, "arguments": to_json(arguments) if self.arguments_as_text else arguments}
            adapted.append(call | {"id": renamed[call["id"]], "function": function})
        if self.calls:
            return turn | {"tool_calls": adapted}
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": join_content("", [turn["content"], call_format.write(functions, own_numbers[0])])}

    def _id(self, given: str | None) -> str | None:
        """Hashes a call's id to the length on which Mistral's templates insist."""
        length = self.call_format and self.call_format.id_length
        if not length or (given and len(given) == length):
            return given
        return hashlib.sha256(str(given).encode()).hexdigest()[:length]

    def _describe(self, offered: Sequence[dict[str, Any]]) -> str:
        listed = "\n".join(to_json(tool["function"]) for tool in offered)
        example = (self.call_format or HERMES).write([("tool_name", {"parameter_name": "value"})])
        return f"You can call these tools:\n{listed}\n\nTo call one, write exactly this form:\n{example}"


def _in_order_of_calls(turns: list[Turn]) -> Iterator[Turn]:
    """Sorts the results of parallel calls, which clients send as they finish, and most templates show without ids.

    Images must keep their order, so results with any are left as they are.
    """
    calls: list[dict[str, Any]] = []
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run, places = list(group), {call["id"]: place for place, call in enumerate(calls)}
        has_known_ids = len(places) == len(calls) and all(turn.get("tool_call_id") in places for turn in run)
        if are_results and has_known_ids and all(isinstance(turn["content"], str) for turn in run):
            run.sort(key=lambda turn: places[turn.get("tool_call_id")])
        calls = run[-1].get("tool_calls", [])
        yield from run


def _has_keyword_name(schema: Any) -> bool:
    """Whether a property, at any depth, is named like a keyword of schemas."""
    if not isinstance(schema, dict):
        return False
    listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return not _KEYWORDS.isdisjoint(listed) or any(map(_has_keyword_name, (*listed.values(), schema.get("items"))))


def decoded_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Decodes a call's arguments from JSON text, since templates expect an object even for a truncated call."""
    if not isinstance(arguments, str):
        return arguments or {}
    with suppress(msgspec.DecodeError, TooMuchJsonError):
        if isinstance(decoded := decode_json(arguments or "{}"), dict):
            return decoded
    return {"invalid_json": arguments}


class SchemaSimplifier:
    """Simplifies the schemas that a template fails on. A failure can take 50 ms, so it risks few and caches them."""

    def __init__(self, render: Callable[..., str]) -> None:
        self._render = render
        self._chosen: dict[int, list[_Simplify]] = {}  # One for each tool, by the hash of the list of tools.

    def cached(self, tools: Tools) -> Tools:
        """Simplifies the tools as `search` last did, if it has seen them."""
        if self._chosen and (chosen := self._chosen.get(hash(repr(tools)))):
            return [simplify(tool) for simplify, tool in zip(chosen, tools, strict=True)]
        return tools

    def search(self, tools: Tools) -> Tools:
        """Gives each tool the least simplification that renders. One that has failed three times is not tried again."""
        if not tools or not self._render([_QUESTION], PROBE_TOOLS):
            return tools
        failures = Counter[_Simplify]()

        def choose(tool: dict[str, Any]) -> _Simplify:
            for simplify in dict, _plain_schema:
                if failures[simplify] < 3 and self._render([_QUESTION], [simplify(tool)]):
                    return simplify
                failures[simplify] += 1
            return _schema_in_description

        chosen = list(map(choose, tools))
        if failures:
            self._chosen = (self._chosen if len(self._chosen) < 256 else {}) | {hash(repr(tools)): chosen}
        return [simplify(tool) for simplify, tool in zip(chosen, tools, strict=True)]


def _plain_schema(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    parameters = _plain({"type": "object", "properties": {}} | (function.get("parameters") or {}), is_parameter=False)
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}


def _plain(schema: Any, *, is_parameter: bool = True) -> Any:
    """Returns a schema as transformers writes one for a Python function, which is what templates are made for."""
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


def _schema_in_description(tool: dict[str, Any]) -> dict[str, Any]:
    """Moves a tool's schema into its description, where any template renders it."""
    function, empty = tool["function"], {"type": "object", "properties": {}, "required": []}
    schema = f"Its arguments follow this JSON Schema: {to_json(function.get('parameters') or {})}"
    description = f"{function.get('description') or ''}\n{schema}".lstrip()
    return tool | {"function": function | {"description": description, "parameters": empty}}
