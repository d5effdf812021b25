"""A Responses request's tools. Chat templates know no namespaces, so a function in one is shown under a joined name."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from nybble.frontend.tokenizer import check_characters
from nybble.server.apis.dialects import (
    DIRECT_CALLS,
    built_in_is_forced,
    check_allowed,
    is_built_in,
)
from nybble.server.apis.fields import each_of, one_of
from nybble.server.apis.tables import no_effect, table
from nybble.server.apis.translation import function_tool, named_tool
from nybble.server.http.wire import Json


class Function(Struct, tag="function"):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class Namespace(Struct, tag="namespace"):
    name: str
    tools: list[Json]
    description: str = ""


class ChosenFunction(Struct, tag="function"):
    name: str
    namespace: str = ""


class AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[Json]


_FUNCTION = table(Function, DIRECT_CALLS, no_effect("async defer_loading output_schema"))
TOOL_FIELDS = table(_FUNCTION, Namespace, {"tools": _FUNCTION})
TOOL_CHOICE_FIELDS = table(ChosenFunction, AllowedTools)


class Tools(NamedTuple):
    by_place: dict[str, Json]
    choice: str | Json
    namespaced: dict[str, Json]  # For each joined name, the `namespace` and `name` that a call must carry.


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tools(given: list[Json], choice: str | Json) -> Tools:
    tools: dict[str, Json] = {}
    namespaced: dict[str, Json] = {}
    characters = 0  # Each function repeats its namespace's text, so a small body can multiply into any size.
    for place, namespace, function in _functions(given):
        name = flat_name(namespace.name, function.name)
        description = "\n\n".join(filter(None, (namespace.description, function.description)))
        check_characters(characters := characters + len(name) + len(description), "tools")
        tools[place] = function_tool(name, description, function.parameters, strict=function.strict)
        if namespace.name:
            namespaced[name] = {"namespace": namespace.name, "name": function.name}

    if is_built_in(choice):
        raise built_in_is_forced()
    match isinstance(choice, dict) and one_of(choice, "tool_choice", [ChosenFunction, AllowedTools]):
        case ChosenFunction(name, within):
            choice = named_tool(flat_name(within, name))
        case AllowedTools(mode, allowed):
            tools, choice = _only(allowed, tools), mode
    if choice == "required" and not tools and any(map(is_built_in, given)):
        raise built_in_is_forced()
    return Tools(tools, choice, namespaced)


def _functions(given: list[Json]) -> Iterator[tuple[str, Namespace, Function]]:
    for place, tool in _own(given, "tools", [Function, Namespace]):
        if isinstance(tool, Function):
            yield place, Namespace("", []), tool
        else:
            yield from ((inner, tool, member) for inner, member in each_of(tool.tools, f"{place}.tools", [Function]))


def _own(given: list[Json], place: str, kinds: list[type[Struct]]) -> Iterator[tuple[str, Any]]:
    """As `each_of`, but for the built-in tools."""
    for index, tool in enumerate(given):
        if not is_built_in(tool):
            yield f"{place}[{index}]", one_of(tool, f"{place}[{index}]", kinds)


def _only(allowed: list[Json], tools: dict[str, Json]) -> dict[str, Json]:
    names = {flat_name(each.namespace, each.name) for _, each in _own(allowed, "tool_choice.tools", [ChosenFunction])}
    check_allowed(names, (tool["function"]["name"] for tool in tools.values()))
    return {place: tool for place, tool in tools.items() if tool["function"]["name"] in names}
