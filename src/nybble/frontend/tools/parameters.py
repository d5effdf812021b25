"""What a tool's schema says of each argument: its type, where the model has not written that or has it wrong."""

from functools import cached_property
from typing import Any

from nybble.frontend.grammar.schemas import Schema, alternatives, constraints, standing_alone

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# Schemas that no grammar enforces often have Python's names for types.
_TYPE_NAMES = {kind.__name__: name for kind, name in _TYPES.items()} | {n: n for n in (*_TYPES.values(), "null")}


class Parameter:
    """What a value may be, given that it matches one of some schemas. With none, it may be anything."""

    def __init__(self, schemas: list[Any], root: Schema) -> None:
        self._root = root
        self._cases, types = _cases(schemas, root)
        self.types = set() if None in types else set(filter(None, types))  # Empty if the schema does not say.
        self.words = [word for case in self._cases for word in _listed(case) if isinstance(word, str)]
        self._members: dict[str | None, Parameter] = {}  # None stands for every name that is not listed.

    def allows(self, kind: str) -> bool:
        return not self.types or kind in self.types or (kind == "integer" and "number" in self.types)

    @cached_property
    def names(self) -> set[str]:
        """Of an object's properties."""
        return {name for case in self._cases for name in _properties(case)}

    def member(self, name: str) -> "Parameter":
        """A case that lists no properties, as `dict` in a union, takes the name too."""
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
    def item(self) -> "Parameter":
        arrays = (case for case in self._cases if "array" in _types_of(case) or _takes_any(case, "array"))
        return self._matching([{} if "prefixItems" in case else case.get("items") for case in arrays])

    def _matching(self, schemas: list[Any]) -> "Parameter":
        return Parameter(schemas, self._root) if any(schemas) else ANYTHING


class Parameters:
    """A schema as a grammar enforces it for a syntax that writes arguments one by one."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        cases = alternatives({"$ref": schema["$ref"]} if "$ref" in schema else schema, schema)
        own: Schema = cases[0] if len(cases) == 1 else {"anyOf": cases}
        self.listed, required = _properties(own), own.get("required", [])
        self.required = set(map(str, required)) if isinstance(required, list) else set()
        has_no_more = constraints(own) <= {"type", "properties", "required", "additionalProperties"}
        self.are_plain = has_no_more and self.required <= self.listed.keys()

    def is_free_text(self, name: str) -> bool:
        cases = alternatives(self.listed.get(name), self._root)
        asked = {keyword for case in cases for keyword in constraints(case)}
        return asked == {"type"} and {kind for case in cases for kind in _types_of(case)} - {"null"} == {"string"}

    def words(self, name: str) -> list[str]:
        """The strings that it may be, if its schema is only a list of them."""
        match alternatives(self.listed.get(name), self._root):
            case [case] if set(_types_of(case)) == {"string"} and constraints(case) <= {"type", "enum", "const"}:
                return [word for word in _listed(case) if isinstance(word, str)]
        return []

    def after(self, name: str) -> list[str]:
        """The names that come later in the schema."""
        names = list(self.listed)
        return names[names.index(name) + 1 :] if name in self.listed else []

    def schema_of(self, name: str) -> Schema:
        return standing_alone(self.listed[name], self._root)


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _cases(schemas: list[Any], root: Schema) -> tuple[list[Schema], set[str | None]]:
    """The schemas and all that they are combined from, and the types of those. None stands for any type."""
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


ANYTHING = Parameter([], {})
