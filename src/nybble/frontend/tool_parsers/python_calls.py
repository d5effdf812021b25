"""LFM2's tool calls, which are a list of Python calls with keyword arguments: `[weather(city="Oslo"), now()]`."""

from typing import Any

from nybble.frontend.tool_parsers.cursor import Cursor, NotACallError, Parsing
from nybble.frontend.tool_parsers.json_calls import ToolCallListener, read_name, stream_arguments, stream_call
from nybble.frontend.tool_parsers.json_repair import JsonRepairer, to_json
from nybble.frontend.tool_parsers.tags import PYTHON_END


def read_python_calls(cursor: Cursor, listener: ToolCallListener, is_marked: bool) -> Parsing[None]:
    """Reads the calls after the opening marker."""
    if not is_marked:
        raise NotACallError
    yield from cursor.space()
    start = cursor.at
    yield from cursor.take("[")
    yield from _read_call(cursor, listener)
    while (yield from cursor.take(",")):
        yield from _read_call(cursor, listener)
    if (yield from cursor.take("]")):
        calls = cursor.between(start, cursor.at)
        # These models sometimes write the list once more after the closing marker.
        if (yield from cursor.take(PYTHON_END)) and (yield from cursor.take(calls)):
            cursor.commit()


def _read_call(cursor: Cursor, listener: ToolCallListener) -> Parsing[None]:
    tool = listener.tool_set.find((yield from read_name(cursor)))
    if (yield from cursor.peek()) != "(":
        raise NotACallError
    cursor.at += 1
    if (yield from cursor.sees("{")):  # All the arguments, as one object.
        yield from stream_arguments(cursor, listener, tool)
        yield from cursor.take(")")
        cursor.commit()
    else:
        yield from stream_call(cursor, listener, tool, JsonRepairer(cursor, listener.arguments).keyword_arguments)


def python_literal(value: Any) -> str:
    """Writes a JSON value as Python, with the double quotes that these models use."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{to_json(key)}: {python_literal(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(python_literal, value))}]"
    return to_json(value) if isinstance(value, str) else repr(value)
