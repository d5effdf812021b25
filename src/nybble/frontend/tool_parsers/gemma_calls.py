"""Gemma 4's tool calls: `call:weather{city:<|"|>Oslo<|"|>,days:2}`. A string has no escapes."""

from typing import Any

from nybble.frontend.tool_parsers.cursor import Cursor, NotACallError, Parsing
from nybble.frontend.tool_parsers.json_calls import ToolCallListener, read_name, stream_call
from nybble.frontend.tool_parsers.json_repair import QUOTES, JsonRepairer, Write, key_or_quoted, to_json
from nybble.frontend.tool_parsers.tags import GEMMA_QUOTE
from nybble.frontend.tool_parsers.tools import MAX_NAME_LENGTH


def read_gemma_call(cursor: Cursor, listener: ToolCallListener, is_marked: bool) -> Parsing[None]:
    """Reads a call from after its opening marker."""
    has_prefix = yield from cursor.take("call:")
    tool = listener.tool_set.find((yield from read_name(cursor)))
    if not (is_marked and (has_prefix or tool.name in listener.tool_set.tools) and (yield from cursor.sees("{"))):
        raise NotACallError
    yield from cursor.space()
    yield from stream_call(cursor, listener, tool, _GemmaRepairer(cursor, listener.arguments).value)


class _GemmaRepairer(JsonRepairer):
    """Reads Gemma's strings and keys, beside all that its base class does."""

    def _sees_a_string(self) -> Parsing[bool]:
        return bool((yield from self._cursor.sees(GEMMA_QUOTE)) or (yield from super()._sees_a_string()))

    def _string(self, write: Write) -> Parsing[None]:
        cursor = self._cursor
        if not (yield from cursor.take(GEMMA_QUOTE)):
            yield from super()._string(write)
            return
        write('"')
        while True:
            if not (text := (yield from cursor.some("[^<]"))):
                if (yield from cursor.take(GEMMA_QUOTE)):
                    break
                if (yield from cursor.take_last(GEMMA_QUOTE)):
                    raise NotACallError
                cursor.at, text = cursor.at + 1, "<"
            write(to_json(text)[1:-1])
        write('"')

    def _key(self) -> Parsing[str]:
        cursor = self._cursor
        if (yield from cursor.peek()) in QUOTES:
            return (yield from super()._key())
        if (yield from cursor.sees(GEMMA_QUOTE)):
            parts: list[str] = []
            yield from self._string(parts.append)
            key = "".join(parts)
        else:  # The template writes any key bare.
            key = to_json((yield from cursor.run(r"[^][{}:=,<\n]", MAX_NAME_LENGTH)).strip())
        return f"{key}:" if (yield from cursor.take(":", "=")) else ""


def gemma_literal(value: Any) -> str:
    """Writes a JSON value as Gemma's template does, with its keys sorted."""
    if isinstance(value, dict):
        members = (f"{key_or_quoted(key)}:{gemma_literal(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_literal, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) and GEMMA_QUOTE not in value else to_json(value)
