"""A Responses request's tools, as the plain functions that chat templates know.

A function in a namespace is shown under a joined name. A custom tool, which takes text, is shown with one parameter.
"""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from nybble.frontend.tokenizer import check_characters
from nybble.server.apis.dialects import DIRECT_CALLS, built_in_is_forced, check_allowed, is_built_in
from nybble.server.apis.fields import each_of, fault, one_of
from nybble.server.apis.tables import no_effect, table
from nybble.server.apis.translation import function_tool, named_tool
from nybble.server.http.wire import Json


class Function(Struct, tag="function"):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class TextFormat(Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Custom(Struct, tag="custom"):
    name: str
    description: str = ""
    format: TextFormat = field(default_factory=TextFormat)

    @property
    def has_lark(self) -> bool:
        """Such a grammar cannot be enforced inside a JSON string. The model is shown it, as it is a loose schema."""
        return bool(self.format.definition) and self.format.syntax == "lark"

    def as_function(self) -> Function:
        text, description, definition = {"type": "string"}, self.description, self.format.definition
        if self.has_lark:
            description += f"\n\nThe input must follow this Lark grammar:\n{definition}"
        elif definition:
            text["pattern"] = f"^(?:{definition})$"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Function(self.name, description.strip(), parameters, strict="pattern" in text)


class CustomCall(Struct, tag="custom_tool_call"):
    input: str


class Namespace(Struct, tag="namespace"):
    name: str
    tools: list[Json]
    description: str = ""


class ChosenFunction(Struct, tag="function"):
    name: str
    namespace: str = ""


class ChosenCustom(ChosenFunction, tag="custom"):
    pass


class AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[Json]


_FUNCTION = table(Function, Custom, DIRECT_CALLS, no_effect("async defer_loading output_schema"))
TOOL_FIELDS = table(_FUNCTION, Namespace, {"tools": _FUNCTION})
TOOL_CHOICE_FIELDS = table(ChosenFunction, ChosenCustom, AllowedTools)


class Tools(NamedTuple):
    by_place: dict[str, Json]
    choice: str | Json
    spellings: dict[str, Json]  # By the name that the model sees: a call's `type`, `name` and any `namespace`.


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tools(given: list[Json], choice: str | Json) -> Tools:
    tools: dict[str, Json] = {}
    spellings: dict[str, Json] = {}
    custom: dict[str, Custom] = {}
    characters = 0  # Each function repeats its namespace's text, so a small body can multiply into any size.
    for place, namespace, tool in _functions(given):
        name = flat_name(namespace.name, tool.name)
        if isinstance(tool, Custom):
            custom[name] = tool
        function = tool.as_function() if isinstance(tool, Custom) else tool
        description = "\n\n".join(filter(None, (namespace.description, function.description)))
        check_characters(characters := characters + len(name) + len(description), "tools")
        tools[place] = function_tool(name, description, function.parameters, strict=function.strict)
        spellings[name] = {"type": "custom_tool_call" if name in custom else "function_call", "name": tool.name}
        if namespace.name:
            spellings[name]["namespace"] = namespace.name

    if is_built_in(choice):
        raise built_in_is_forced()
    match isinstance(choice, dict) and one_of(choice, "tool_choice", [ChosenFunction, ChosenCustom, AllowedTools]):
        case ChosenFunction(name, within):
            _check_enforceable([flat_name(within, name)], custom)
            choice = named_tool(flat_name(within, name))
        case AllowedTools(mode, allowed):
            tools, choice = _only(allowed, tools), mode
    if choice == "required":
        if not tools and any(map(is_built_in, given)):
            raise built_in_is_forced()
        _check_enforceable([tool["function"]["name"] for tool in tools.values()], custom)
    return Tools(tools, choice, spellings)


def as_function_items(items: list[Json]) -> list[Json]:
    """The items of `input`, with the calls of custom tools and their results spelled as those of functions."""

    def respelled(index: int, item: Json) -> Json:
        if item.get("type") == "custom_tool_call":
            text = one_of(item, f"input[{index}]", [CustomCall]).input
            return item | {"type": "function_call", "arguments": json.dumps({"input": text}, ensure_ascii=False)}
        return item | {"type": "function_call_output"} if item.get("type") == "custom_tool_call_output" else item

    return [respelled(index, item) for index, item in enumerate(items)]


def _check_enforceable(forced: list[str], custom: dict[str, Custom]) -> None:
    for name in forced:
        if name in custom and custom[name].has_lark:
            problem = f"forces {name!r:.100}, whose input cannot be held to its Lark grammar."
            raise fault("tool_choice", f'{problem} Use "auto", or give the tool a regex.')


def _functions(given: list[Json]) -> Iterator[tuple[str, Namespace, Function | Custom]]:
    for place, tool in _own(given, "tools", [Function, Custom, Namespace]):
        if not isinstance(tool, Namespace):
            yield place, Namespace("", []), tool
        else:
            members = each_of(tool.tools, f"{place}.tools", [Function, Custom])
            yield from ((inner, tool, member) for inner, member in members)


def _own(given: list[Json], place: str, kinds: list[type[Struct]]) -> Iterator[tuple[str, Any]]:
    """As `each_of`, but for the built-in tools."""
    for index, tool in enumerate(given):
        if not is_built_in(tool):
            yield f"{place}[{index}]", one_of(tool, f"{place}[{index}]", kinds)


def _only(allowed: list[Json], tools: dict[str, Json]) -> dict[str, Json]:
    names = {
        flat_name(each.namespace, each.name)
        for _, each in _own(allowed, "tool_choice.tools", [ChosenFunction, ChosenCustom])
    }
    check_allowed(names, (tool["function"]["name"] for tool in tools.values()))
    return {place: tool for place, tool in tools.items() if tool["function"]["name"] in names}
