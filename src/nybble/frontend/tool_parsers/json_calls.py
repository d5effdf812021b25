"""Parses tool calls whose arguments are JSON: `{"name": ..., "arguments": ...}`, or a name and then the arguments."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple, Protocol

from nybble.frontend.tool_parsers import json_repair, tags
from nybble.frontend.tool_parsers.cursor import Cursor, NotACallError, Parsing
from nybble.frontend.tool_parsers.json_repair import QUOTES, JsonRepairer, name_of, read_key, read_member, skip_gap
from nybble.frontend.tool_parsers.tags import AFTER_ARGUMENTS, FENCE, LEFTOVERS
from nybble.frontend.tool_parsers.tools import MAX_NAME_LENGTH, NAME_CHARACTER, ArgumentType, Tool, ToolSet

_NAME_KEYS = "name", "function", "tool", "tool_name"
ARGUMENT_KEYS = "arguments", "parameters", "args", "params"
_OTHER_KEYS = {"id", "type", "index"}


class CallOpening(NamedTuple):
    """One way in which a model begins its tool calls."""

    marker: str  # What gives the calls away. `text` followed by the first call's head begins with it.
    text: str = ""  # What comes before that head.
    only_at_start: bool = False  # The marker is so common that it counts only at the start, or after a call.
    is_mistake: bool = False  # The family's models write it only by mistake. It does not count under a grammar.


class ToolCallListener(Protocol):
    """Receives tool calls as they are parsed. What it has received cannot be taken back."""

    tool_set: ToolSet
    is_first: bool  # Whether the text being parsed begins the answer, or comes straight after a call.

    def begin(self, tool: Tool) -> None: ...

    def arguments(self, text: str) -> None:
        """Takes more JSON of the arguments, and commits the text that it came from."""

    def end(self) -> None: ...


# Parses a call that begins with its name. The flag says whether a marker came before.
NamedCallParser = Callable[[Cursor, ToolCallListener, bool], Parsing[None]]


class _Start(Enum):
    """How an object was introduced. The weaker that evidence, the more the object must look like a call."""

    MARKED = auto()
    BARE = auto()  # With no marker, as is the family's way. It may be an answer in JSON.
    STRAY = auto()  # With no marker, though the family has one.


def read_calls(
    cursor: Cursor, listener: ToolCallListener, openings: Sequence[CallOpening], read_named: NamedCallParser
) -> Parsing[None]:
    """Reads one call or several, from an opening's marker on: JSON objects, or else whatever `read_named` reads."""
    own = [each for each in openings if not each.is_mistake]
    is_bare = yield from cursor.sees(*(each.marker for each in own if each.only_at_start))
    start = _Start.BARE if is_bare else _Start.STRAY
    is_fenced = yield from _take_fence(cursor)
    yield from cursor.take(*tags.INVENTED)
    markers = [each.marker for each in own if not each.only_at_start and each.marker != tags.FUNCTION]
    for _ in range(3):  # DeepSeek has two markers, and any model may double one.
        if (yield from cursor.take(*markers)):
            start = _Start.MARKED
    is_fenced |= yield from _take_fence(cursor)
    with cursor.lookahead():
        yield from cursor.take("[")
        has_objects = yield from cursor.sees("{")
    if has_objects:
        yield from cursor.take("[")
        yield from _read_object(cursor, listener, start)
        while (yield from cursor.take(",", ";")) and (yield from cursor.sees("{")):
            yield from _read_object(cursor, listener, _Start.MARKED)
        cursor.at = cursor.committed
    else:
        yield from read_named(cursor, listener, start is _Start.MARKED)
    while is_fenced and (left := (yield from cursor.take(FENCE, *LEFTOVERS))):
        cursor.commit()
        is_fenced = left != FENCE


def read_mistral_call(cursor: Cursor, listener: ToolCallListener, is_marked: bool) -> Parsing[None]:
    """Reads a call of Mistral's newer models: a name, perhaps an id, and the arguments."""
    tool = listener.tool_set.find((yield from read_name(cursor)))
    if (yield from cursor.take("[CALL_ID]")):
        yield from read_name(cursor)
    has_arguments = (yield from cursor.take("[ARGS]")) or (yield from cursor.sees("{"))
    if not is_marked or not (has_arguments or tool.name in listener.tool_set.tools):
        raise NotACallError
    yield from read_arguments(cursor, listener, tool)


def read_deepseek_call(cursor: Cursor, listener: ToolCallListener, is_marked: bool) -> Parsing[None]:
    """Reads a call of DeepSeek V3 and R1 (type, name, fenced arguments) or of V3.1 (name, arguments)."""
    name = yield from read_name(cursor)
    if (has_separator := (yield from cursor.take(tags.SEPARATOR))) and name == "function":
        name = (yield from read_name(cursor)) or name
        yield from cursor.take(tags.SEPARATOR)
    if not is_marked or not (has_separator or name in listener.tool_set.tools):
        raise NotACallError
    yield from read_arguments(cursor, listener, listener.tool_set.find(name))


def read_kimi_call(cursor: Cursor, listener: ToolCallListener, is_marked: bool) -> Parsing[None]:
    """Reads a call of Kimi K2, which begins with its id: `functions.NAME:NUMBER`."""
    yield from cursor.space()
    call_id = yield from cursor.run(NAME_CHARACTER, 2 * MAX_NAME_LENGTH)
    tool = listener.tool_set.find(re.sub(r":[0-9]+\Z", "", call_id).removeprefix("functions."))
    has_arguments = yield from cursor.take(tags.KIMI_ARGUMENTS)
    if not is_marked or not (has_arguments or tool.name in listener.tool_set.tools):
        raise NotACallError
    yield from read_arguments(cursor, listener, tool)


def stream_arguments(cursor: Cursor, listener: ToolCallListener, tool: Tool) -> Parsing[None]:
    """Streams a call whose arguments are an object. The call counts from the moment that they begin like one."""
    yield from cursor.space()
    with cursor.lookahead():
        yield from cursor.expect("{")
        yield from skip_gap(cursor)
        is_object = (yield from cursor.sees(*QUOTES, "}")) or (yield from read_key(cursor))
        if not (is_object or (yield from cursor.take_last())):
            raise NotACallError
    yield from stream_call(cursor, listener, tool, JsonRepairer(cursor, listener.arguments).value)


def stream_call(
    cursor: Cursor, listener: ToolCallListener, tool: Tool, read: Callable[[ArgumentType], Parsing[None]]
) -> Parsing[None]:
    """Streams a call, whose arguments `read` turns into JSON.

    If they break off or stop making sense, the rest goes out as it was written. Closing them would let a client run
    half a command.
    """
    listener.begin(tool)
    try:
        yield from read(listener.tool_set.argument_type(tool))
    except NotACallError:
        cursor.at = cursor.committed
        while (character := (yield from cursor.peek())) and (
            character not in "<[" or not (yield from cursor.sees(*AFTER_ARGUMENTS))
        ):
            cursor.at += 1
            listener.arguments(character)
    listener.end()


def emit_arguments(listener: ToolCallListener, tool: Tool, arguments: str) -> None:
    """Emits a call that had to be read whole. Its JSON may be inside a string, as OpenAI's API has it."""
    while arguments.startswith('"'):
        arguments = json_repair.decode(arguments).strip()
    if arguments in ("", "null", "None", "[]"):
        arguments = "{}"
    arguments = json_repair.repair_json(arguments, listener.tool_set.argument_type(tool))
    if not arguments.startswith("{"):
        raise NotACallError
    listener.begin(tool)
    listener.arguments(arguments)
    listener.end()


def read_name(cursor: Cursor) -> Parsing[str]:
    yield from cursor.space()
    return (yield from cursor.run(NAME_CHARACTER, MAX_NAME_LENGTH))


def _take_fence(cursor: Cursor) -> Parsing[bool]:
    if is_fenced := bool((yield from cursor.take(FENCE))):
        yield from cursor.run(r"\w", 16)
    return is_fenced


def read_arguments(cursor: Cursor, listener: ToolCallListener, tool: Tool) -> Parsing[None]:
    """Reads the arguments after a tool's name: an object, an object in a string, or none, perhaps in a code fence."""
    is_fenced = yield from _take_fence(cursor)
    if (yield from cursor.sees("{")):
        yield from stream_arguments(cursor, listener, tool)
    elif (yield from cursor.sees(FENCE, *AFTER_ARGUMENTS)) or (yield from cursor.is_finished()):
        emit_arguments(listener, tool, "{}")
    else:
        emit_arguments(listener, tool, (yield from read_member(cursor)))
    if is_fenced and (yield from cursor.take(FENCE)):
        cursor.commit()


def _read_object(cursor: Cursor, listener: ToolCallListener, start: _Start) -> Parsing[None]:
    """Reads one call object. Its arguments stream if the name came first and leaves no doubt, as it usually does."""
    tool_set, is_marked, is_bare = listener.tool_set, start is _Start.MARKED, start is _Start.BARE
    tool, arguments, others, is_sure = None, None, {}, False
    yield from cursor.expect("{")
    yield from cursor.take("{")  # Qwen2.5's first template doubled the braces of its example.
    while not ((yield from cursor.sees("}", *AFTER_ARGUMENTS)) or (yield from cursor.is_finished())):
        yield from skip_gap(cursor)
        if not (key := (yield from read_key(cursor))):
            raise NotACallError
        name = name_of(key)
        if name == "function" and (yield from cursor.take("{")):  # As OpenAI's API nests it.
            continue
        if name in _NAME_KEYS and not tool:
            if not isinstance(called := json_repair.decode((yield from read_member(cursor))), str):
                raise NotACallError
            tool = tool_set.find(called)
            is_offered = tool.name in tool_set.tools
            is_sure = is_marked or (is_bare and is_offered)
            if not (is_sure or is_offered or (is_bare and _is_like_a_tool(tool, tool_set))):
                raise NotACallError
        elif name in ARGUMENT_KEYS and tool and is_sure and (yield from cursor.sees("{")):
            yield from stream_arguments(cursor, listener, tool)
            yield from _finish_object(cursor, tool_set.argument_type(tool).names)
            return
        elif name in ARGUMENT_KEYS:
            arguments = yield from read_member(cursor)
        elif is_marked or name in _OTHER_KEYS:
            others[key] = yield from read_member(cursor)
        else:
            raise NotACallError
        yield from cursor.take(",")
    if not tool or (arguments is None and not is_marked):
        raise NotACallError
    if not (is_sure or (yield from _stands_alone(cursor, listener))):
        raise NotACallError
    listed = tool_set.argument_type(tool).names
    emit_arguments(listener, tool, arguments or _arguments_among(others, listed))
    yield from _finish_object(cursor, listed)


def _arguments_among(members: dict[str, str], listed: set[str]) -> str:
    """Finds the arguments beside the name, or in one object under a key that is no parameter, such as `input`."""
    ignored = _OTHER_KEYS - listed
    match kept := [(key, value) for key, value in members.items() if name_of(key) not in ignored]:
        case [(key, value)] if listed and name_of(key) not in listed and value.startswith("{"):
            return value
    return f"{{{', '.join(f'{key} {value}' for key, value in kept)}}}"


def _is_like_a_tool(tool: Tool, tool_set: ToolSet) -> bool:
    """Whether an unknown name may be a tool's. One with a capital is a person's, unless the tools have such names."""
    return not tool.name[0].isupper() or any(name[0].isupper() for name in tool_set.tools)


def _stands_alone(cursor: Cursor, listener: ToolCallListener) -> Parsing[bool]:
    """Whether an object has a call's closing tag, or no words around it. Otherwise it is only being talked about."""
    with cursor.lookahead():
        for _ in range(8):
            if (left := (yield from cursor.take(f"{FENCE}json", FENCE, *LEFTOVERS))) in ("", tags.CALL_CLOSE):
                break
        is_alone = listener.is_first and ((yield from cursor.sees("{", tags.CALL)) or (yield from cursor.is_finished()))
        return left == tags.CALL_CLOSE or bool(is_alone)


def _finish_object(cursor: Cursor, parameters: set[str]) -> Parsing[None]:
    """Drops the keys after the arguments, up to one that holds an argument or begins another call."""
    with suppress(NotACallError):
        while True:
            while (yield from cursor.take("}")):
                cursor.commit()
            if not ((yield from cursor.take(",")) and (yield from cursor.sees(*QUOTES))):
                break
            key = yield from read_key(cursor)
            if not key or name_of(key) in (parameters | {"name"}) - _OTHER_KEYS:
                break
            yield from read_member(cursor)
            cursor.commit()
    cursor.at = cursor.committed
