"""The tools of one request, its `tool_choice`, and what their schemas say about the type of each argument."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nybble.core.errors import RequestError
from nybble.frontend.params import checked
from nybble.frontend.structured_output.schemas import Schema, alternatives, constraints, inline_refs
from nybble.frontend.tool_parsers.cursor import NotACallError

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256
NAME_CHARACTER = r"[\w.:/-]"
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# Schemas that no grammar enforces often have Python's names for types.
_TYPE_NAMES = {kind.__name__: name for kind, name in _TYPES.items()} | {n: n for n in (*_TYPES.values(), "null")}


class Tool(Struct):
    """A function that the model may call."""

    name: Annotated[str, Meta(pattern=rf"\A{NAME_CHARACTER}+\Z", max_length=MAX_NAME_LENGTH)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of its arguments. Unless it says otherwise, it takes none but those that it lists."""
        schema = self.parameters or {"properties": {}}
        listed, required = schema.get("properties"), schema.get("required", [])
        is_plain = isinstance(listed, dict) and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        if is_plain and isinstance(required, list) and all(str(name) in schema["properties"] for name in required):
            schema = {"additionalProperties": False} | schema
        if schema.get("type", "object") != "object":
            raise RequestError(f"In `tools`, the parameters of {self.name!r} must have the type 'object'.", "tools")
        return schema | {"type": "object"}

    @property
    def argument_type(self) -> "ArgumentType":
        return ArgumentType([self.parameters], self.parameters or {})


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class _ToolDefinition(Struct):
    function: Tool
    type: Literal["function"] = "function"


class _ToolDefinitions(Struct):
    tools: Annotated[list[_ToolDefinition], Meta(max_length=MAX_TOOLS)]


@dataclass(frozen=True)
class ToolSet:
    """The tools that the model may call, with `tool_choice` and `parallel_tool_calls` applied."""

    tools: Mapping[str, Tool]
    call_required: bool = False
    single_call: bool = False

    def enforces(self, tool: Tool) -> bool:
        """Whether a grammar enforces this tool's schema."""
        return self.call_required or bool(tool.strict)

    def find(self, name: str) -> Tool:
        """Returns the tool of this name. One that was not offered is still called, so the client can tell the model."""
        name = name.strip()
        if tool := self.tools.get(name) or self.tools.get(name.removeprefix("functions.")):
            return tool
        if not re.fullmatch(f"{NAME_CHARACTER}{{1,{MAX_NAME_LENGTH}}}", name):
            raise NotACallError
        return Tool(name)

    def argument_type(self, tool: Tool) -> "ArgumentType":
        """Returns the type to convert its arguments to, unless a grammar has already enforced that."""
        return ANYTHING if self.enforces(tool) else tool.argument_type


def make_tool_set(offered: Sequence[Mapping[str, Any]], choice: ToolChoice, *, parallel: bool) -> ToolSet | None:
    """Validates a request's tools. Returns None if none may be called."""
    tools: dict[str, Tool] = {}
    for definition in checked({"tools": offered}, _ToolDefinitions).tools:
        if tools.setdefault(definition.function.name, definition.function) is not definition.function:
            raise RequestError(f"Two `tools` are named {definition.function.name!r}. Rename one.", "tools")
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in tools:
            raise RequestError(f"`tool_choice` names {name!r:.300}, which is not among the `tools`.", "tool_choice")
        return ToolSet({name: tools[name]}, call_required=True, single_call=True)
    if choice == "required" and not tools:
        raise RequestError("`tool_choice` requires a call, but there are no `tools`.", "tool_choice")
    return ToolSet(tools, choice == "required", not parallel) if tools and choice != "none" else None


class ArgumentType:
    """The type of a value that matches one of some schemas, used where a model writes it unquoted or wrongly."""

    def __init__(self, schemas: list[Any], root: Schema) -> None:
        self._root = root
        self._cases, types = _cases(schemas, root)
        self.types = set() if None in types else set(filter(None, types))  # Empty if the schema does not say.
        self.enum_strings = [word for case in self._cases for word in _listed(case) if isinstance(word, str)]
        self._members: dict[str | None, ArgumentType] = {}  # None stands for every name that is not listed.

    def allows(self, kind: str) -> bool:
        return not self.types or kind in self.types or (kind == "integer" and "number" in self.types)

    @cached_property
    def names(self) -> set[str]:
        """The names of an object's properties."""
        return {name for case in self._cases for name in _properties(case)}

    def member(self, name: str) -> "ArgumentType":
        """Returns the type of a property. A case that lists none, as `dict` in a union, takes any name."""
        if (key := name if name in self.names else None) not in self._members:
            schemas = []
            for case in self._cases:
                if name in _properties(case):
                    schemas.append(_properties(case)[name])
                elif "patternProperties" in case:
                    schemas.append({})
                elif isinstance(others := case.get("additionalProperties"), dict) or _takes_any(case, "object"):
                    schemas.append(others)
            self._members[key] = self._matching(schemas)
        return self._members[key]

    @cached_property
    def item(self) -> "ArgumentType":
        arrays = (case for case in self._cases if "array" in _types_of(case) or _takes_any(case, "array"))
        return self._matching([{} if "prefixItems" in case else case.get("items") for case in arrays])

    def _matching(self, schemas: list[Any]) -> "ArgumentType":
        return ArgumentType(schemas, self._root) if any(schemas) else ANYTHING


class EnforcedSchema:
    """A tool's schema as the grammar enforces it in a format that writes arguments one by one."""

    def __init__(self, schema: Schema, root: Schema | None = None) -> None:
        """`root` is the tool's whole schema, if this is that of an object within it."""
        self._root = root or schema
        cases = alternatives({"$ref": schema["$ref"]} if "$ref" in schema else schema, self._root)
        own: Schema = cases[0] if len(cases) == 1 else {"anyOf": cases}
        self.listed, required = _properties(own), own.get("required", [])
        self.required = set(map(str, required)) if isinstance(required, list) else set()
        has_no_more = constraints(own) <= {"type", "properties", "required", "additionalProperties"}
        self.are_plain = has_no_more and self.required <= self.listed.keys()

    def is_free_text(self, name: str) -> bool:
        cases = alternatives(self.listed.get(name), self._root)
        asked = {keyword for case in cases for keyword in constraints(case)}
        return asked == {"type"} and {kind for case in cases for kind in _types_of(case)} - {"null"} == {"string"}

    def enum_strings(self, name: str) -> list[str]:
        """Returns a parameter's possible values, if its schema is only a list of strings."""
        match alternatives(self.listed.get(name), self._root):
            case [case] if set(_types_of(case)) == {"string"} and constraints(case) <= {"type", "enum", "const"}:
                return [word for word in _listed(case) if isinstance(word, str)]
        return []

    def python_constants(self, name: str) -> list[str]:
        """Returns those of True, False and None that a parameter's type is enough to allow."""
        cases = alternatives(self.listed.get(name), self._root)
        types = {kind for case in cases if constraints(case) == {"type"} for kind in _types_of(case)}
        return [repr(value) for value in (True, False, None) if type_of(value) in types]

    def after(self, name: str) -> list[str]:
        """Returns the names that come later in the schema."""
        names = list(self.listed)
        return names[names.index(name) + 1 :] if name in self.listed else []

    def schema_of(self, name: str) -> Schema:
        return inline_refs(self.listed[name], self._root)


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _cases(schemas: list[Any], root: Schema) -> tuple[list[Schema], set[str | None]]:
    """Returns the schemas with all that they are combined from, and their types. None stands for any type."""
    cases: dict[int, Schema] = {}
    types: set[str | None] = set()
    unread, references = [(schema, False) for schema in schemas], set()
    while unread:
        schema, is_typed = unread.pop()  # A part need not repeat the type of the whole.
        for case in alternatives(schema, root):
            if id(case) in cases:
                continue
            cases[id(case)], own = case, _types_of(case)
            lists = (case.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
            parts = [part for each in lists if isinstance(each, list) for part in each]
            if isinstance(reference := case.get("$ref"), str) and reference not in references:
                references.add(reference)
                parts.append({"$ref": reference})
            if not is_typed:
                types.update(own or ([] if parts else [None]), ["null"] if own and case.get("nullable") else [])
            unread += ((part, is_typed or bool(own)) for part in parts)
    return list(cases.values()), types


def _takes_any(schema: Schema, kind: str) -> bool:
    """Whether a schema asks nothing of the contents of an object or an array."""
    return constraints(schema) <= {"type", "additionalProperties"} and kind in (_types_of(schema) or [kind])


def _types_of(schema: Schema) -> list[str | None]:
    named = schema.get("type") or list(map(type_of, _listed(schema)))
    return [_TYPE_NAMES.get(str(kind).lower()) for kind in (named if isinstance(named, list) else [named])]


def _listed(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def _properties(schema: Schema) -> dict[str, Any]:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}


ANYTHING = ArgumentType([], {})
