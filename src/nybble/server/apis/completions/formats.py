"""`response_format`, as OpenAI, vLLM, LMDeploy and llama.cpp have it."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from nybble.core.errors import RequestError
from nybble.frontend.options import Options
from nybble.frontend.options import StructuredOutputsParams as Format
from nybble.server.apis.tables import Only, Table, no_effect, table


class _NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "regex_schema", "structural_tag"]
    json_schema: _NamedSchema | None = None
    schema: dict[str, Any] | None = None  # Where llama.cpp takes it.
    regex_schema: str | None = None
    structures: Any = None
    triggers: Any = None

    def as_format(self) -> Format | None:
        match self.type:
            case "text":
                return None
            case "structural_tag":
                return Format(structural_tag={"structures": self.structures, "triggers": self.triggers})
            case "json_schema" if self.json_schema and self.json_schema.schema is not None:
                return Format(json=self.json_schema.schema)
            case "json_object" | "json_schema" if self.schema:
                return Format(json=self.schema)
            case "json_object":
                return Format(json_object=True)
            case "regex_schema" if self.regex_schema is not None:
                return Format(regex=self.regex_schema)
        needed = "json_schema.schema" if self.type == "json_schema" else self.type
        raise RequestError(f"A `response_format` of type {self.type} needs `{needed}`.", "response_format")


class FormatFields(Options, kw_only=True):
    response_format: ResponseFormat | None = None
    guided_whitespace_pattern: str | None = None

    def one_format(self) -> tuple[str, Format | None]:
        """With the name of the field that gave it."""
        name, asked = "response_format", self.response_format.as_format() if self.response_format else None
        if (own := self.structured_outputs) and own != Format():
            if asked and not (asked.json_object and own.json is not None):  # A schema may say which object.
                raise RequestError("Give `response_format` or `structured_outputs`, not both.", "structured_outputs")
            name, asked = "structured_outputs", own
        spaces = self.guided_whitespace_pattern
        return name, asked if asked is None or spaces is None else replace(asked, whitespace_pattern=spaces)


# An answer is always held to its schema, and the model is not shown it.
FORMAT_FIELDS: Table = {
    "response_format": table(
        {"json_schema": no_effect("name description strict")},
        {"format": Only(remedy="Give a structural tag as `structures` and `triggers`.")},
    )
}
