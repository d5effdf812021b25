"""The tools of one request, and what it allows the model to do with them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nybble.core.errors import RequestError
from nybble.frontend.checks import checked
from nybble.frontend.tools.cursor import NotACallError
from nybble.frontend.tools.parameters import ANYTHING, Parameter

MAX_TOOLS = 1024
NAME_LENGTH = 256
NAME_CHARACTER = r"[\w.:/-]"


class Tool(Struct):
    name: Annotated[str, Meta(pattern=rf"\A{NAME_CHARACTER}+\Z", max_length=NAME_LENGTH)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        """Of the arguments. Unless it says otherwise, a function takes none but those that it lists."""
        schema = self.parameters or {"properties": {}}
        listed, required = schema.get("properties"), schema.get("required", [])
        is_plain = isinstance(listed, dict) and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        if is_plain and isinstance(required, list) and all(str(name) in schema["properties"] for name in required):
            schema = {"additionalProperties": False} | schema
        if schema.get("type", "object") != "object":
            raise RequestError(f"In `tools`, the parameters of {self.name!r} must have the type 'object'.", "tools")
        return schema | {"type": "object"}


class Named(Struct):
    name: str


class NamedTool(Struct):
    function: Named
    type: Literal["function"] = "function"


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class _Offer(Struct):
    function: Tool
    type: Literal["function"] = "function"


class _Offers(Struct):
    tools: Annotated[list[_Offer], Meta(max_length=MAX_TOOLS)]


@dataclass(frozen=True)
class Toolbox:
    tools: Mapping[str, Tool]  # Those that the model is asked to choose from.
    must_call: bool = False
    calls_once: bool = False

    def holds(self, tool: Tool) -> bool:
        """Whether a grammar holds its arguments to their schema."""
        return self.must_call or bool(tool.strict)

    def find(self, name: str) -> Tool:
        """A tool that was not offered is called all the same, so that the client can tell the model of its mistake."""
        name = name.strip()
        if tool := self.tools.get(name) or self.tools.get(name.removeprefix("functions.")):
            return tool
        if not re.fullmatch(f"{NAME_CHARACTER}{{1,{NAME_LENGTH}}}", name):
            raise NotACallError
        return Tool(name)

    def expected(self, tool: Tool) -> Parameter:
        """The types to give its arguments, unless a grammar has seen to that."""
        return ANYTHING if self.holds(tool) else Parameter([tool.parameters], tool.parameters or {})


def make_toolbox(offered: Sequence[Mapping[str, Any]], choice: ToolChoice, *, parallel: bool) -> Toolbox | None:
    """None if nothing may be called."""
    tools: dict[str, Tool] = {}
    for offer in checked({"tools": offered}, _Offers).tools:
        if tools.setdefault(offer.function.name, offer.function) is not offer.function:
            raise RequestError(f"Two `tools` are named {offer.function.name!r}. Rename one.", "tools")
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in tools:
            raise RequestError(f"`tool_choice` names {name!r:.300}, which is not among the `tools`.", "tool_choice")
        return Toolbox({name: tools[name]}, must_call=True, calls_once=True)
    if choice == "required" and not tools:
        raise RequestError("`tool_choice` requires a call, but there are no `tools`.", "tool_choice")
    return Toolbox(tools, choice == "required", not parallel) if tools and choice != "none" else None
