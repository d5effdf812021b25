"""The families whose arguments are JSON."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from nybble.frontend.tools import marks
from nybble.frontend.tools.cursor import Cursor, NotACallError, Reading
from nybble.frontend.tools.json_values import QUOTES, decode, gap, name_of, read_key, read_member
from nybble.frontend.tools.marks import FENCE, LEFT_OVER
from nybble.frontend.tools.syntax import Listener, Syntax, give_arguments, read_arguments, stream_arguments
from nybble.frontend.tools.tags import read_function
from nybble.frontend.tools.toolbox import NAME_CHARACTER, NAME_LENGTH, Tool, Toolbox

CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = map(
    marks.deepseeks, ("calls begin", "call begin", "sep", "call end", "calls end")
)
_NAME_KEYS = "name", "function", "tool", "tool_name"
ARGUMENT_KEYS = "arguments", "parameters", "args", "params"
_OTHER_KEYS = "id", "type", "index"


class _Start(Enum):
    """How an object was introduced. The less that says, the more the object must look like a call."""

    MARKED = auto()
    BARE = auto()  # With no mark, as is the family's way. It may be an answer in JSON.
    STRAY = auto()  # With no mark, though the family has one.


@dataclass(frozen=True, kw_only=True)
class Objects(Syntax):
    """After a mark, if any: `{"name": ..., "arguments": ...}`, or several, perhaps in a list."""

    def read(self, cursor: Cursor, listener: Listener) -> Reading[None]:
        own = [each for each in self.openings if not each.is_slip]
        is_bare = yield from cursor.sees(*(each.mark for each in own if each.only_first))
        start = _Start.BARE if is_bare else _Start.STRAY
        is_fenced = yield from _take_fence(cursor)
        yield from cursor.take(*marks.INVENTED)
        for _ in range(3):  # DeepSeek has two marks, and any model may double one.
            if (yield from cursor.take(*(e.mark for e in own if not e.only_first and e.mark != marks.FUNCTION))):
                start = _Start.MARKED
        is_fenced |= yield from _take_fence(cursor)
        if (yield from cursor.sees("{", "[")):
            yield from _read_objects(cursor, listener, start)
        else:
            yield from self.read_named(cursor, listener, is_marked=start is _Start.MARKED)
        while is_fenced and (left := (yield from cursor.take(FENCE, *LEFT_OVER))):
            cursor.commit()
            is_fenced = left != FENCE

    def read_named(self, cursor: Cursor, listener: Listener, *, is_marked: bool) -> Reading[None]:
        """Reads a call whose name stands before its arguments, and not in an object with them."""
        yield from read_function(cursor, listener, is_marked=is_marked)


@dataclass(frozen=True, kw_only=True)
class Mistral(Objects):
    """A list of objects in the older models. In the newer: a name, perhaps an id, and the arguments."""

    @property
    def spellings(self) -> str:
        return "[TOOL_CALLS][CALL_ID][ARGS]"

    def read_named(self, cursor: Cursor, listener: Listener, *, is_marked: bool) -> Reading[None]:
        tool = listener.toolbox.find((yield from _read_name(cursor)))
        if (yield from cursor.take("[CALL_ID]")):
            yield from _read_name(cursor)
        has_arguments = (yield from cursor.take("[ARGS]")) or (yield from cursor.sees("{"))
        if not is_marked or not (has_arguments or tool.name in listener.toolbox.tools):
            raise NotACallError
        yield from _read_fenced_arguments(cursor, listener, tool)


@dataclass(frozen=True, kw_only=True)
class Deepseek(Objects):
    """V3 and R1 write the type, the name and fenced arguments. V3.1 writes the name and the arguments."""

    def read_named(self, cursor: Cursor, listener: Listener, *, is_marked: bool) -> Reading[None]:
        name = yield from _read_name(cursor)
        if (has_separator := (yield from cursor.take(SEPARATOR))) and name == "function":
            name = (yield from _read_name(cursor)) or name
            yield from cursor.take(SEPARATOR)
        if not is_marked or not (has_separator or name in listener.toolbox.tools):
            raise NotACallError
        yield from _read_fenced_arguments(cursor, listener, listener.toolbox.find(name))


def _read_name(cursor: Cursor) -> Reading[str]:
    yield from cursor.space()
    return (yield from cursor.run(NAME_CHARACTER, NAME_LENGTH))


def _take_fence(cursor: Cursor) -> Reading[bool]:
    if is_fenced := bool((yield from cursor.take(FENCE))):
        yield from cursor.run(r"\w", 16)
    return is_fenced


def _read_fenced_arguments(cursor: Cursor, listener: Listener, tool: Tool) -> Reading[None]:
    is_fenced = yield from _take_fence(cursor)
    yield from read_arguments(cursor, listener, tool)
    if is_fenced and (yield from cursor.take(FENCE)):
        cursor.commit()


def _read_objects(cursor: Cursor, listener: Listener, start: _Start) -> Reading[None]:
    yield from cursor.take("[")
    yield from _read_object(cursor, listener, start)
    while (yield from cursor.take(",", ";")) and (yield from cursor.sees("{")):
        yield from _read_object(cursor, listener, _Start.MARKED)
    cursor.at = cursor.committed


def _read_object(cursor: Cursor, listener: Listener, start: _Start) -> Reading[None]:
    """The arguments stream if the name came first, as it nearly always does, and leaves no doubt."""
    toolbox, is_marked = listener.toolbox, start is _Start.MARKED
    tool, arguments, others, is_sure = None, None, {}, False
    yield from cursor.expect("{")
    yield from cursor.take("{")  # Qwen2.5's first template doubled the braces of its example.
    while not ((yield from cursor.sees("}", *marks.AFTER_ARGUMENTS)) or (yield from cursor.is_finished())):
        yield from gap(cursor)
        if not (key := (yield from read_key(cursor))):
            raise NotACallError
        name = name_of(key)
        if name == "function" and (yield from cursor.take("{")):  # As OpenAI's API nests it.
            continue
        if name in _NAME_KEYS and not tool:
            if not isinstance(called := decode((yield from read_member(cursor))), str):
                raise NotACallError
            tool = toolbox.find(called)
            is_sure = is_marked or (start is _Start.BARE and tool.name in toolbox.tools)
            if not (is_sure or tool.name in toolbox.tools or (start is _Start.BARE and _is_like_a_tool(tool, toolbox))):
                raise NotACallError
        elif name in ARGUMENT_KEYS and tool and is_sure and (yield from cursor.sees("{")):
            yield from stream_arguments(cursor, listener, tool)
            yield from _finish_object(cursor, toolbox.expected(tool).names)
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
    listed = toolbox.expected(tool).names
    give_arguments(listener, tool, arguments or _arguments_among(others, listed))
    yield from _finish_object(cursor, listed)


def _arguments_among(members: dict[str, str], listed: set[str]) -> str:
    """They stand beside the name, or in one object under a key that is no parameter, such as `input`."""
    members = {
        key: value for key, value in members.items() if name_of(key) in listed or name_of(key) not in _OTHER_KEYS
    }
    match list(members.items()):
        case [(key, value)] if listed and name_of(key) not in listed and value.startswith("{"):
            return value
    return f"{{{', '.join(f'{key} {value}' for key, value in members.items())}}}"


def _is_like_a_tool(tool: Tool, toolbox: Toolbox) -> bool:
    """A name with a capital is a person's or a product's, unless the tools have such names."""
    return not tool.name[0].isupper() or any(name[0].isupper() for name in toolbox.tools)


def _stands_alone(cursor: Cursor, listener: Listener) -> Reading[bool]:
    """Whether an object has a call's closing tag, or no words around it. Otherwise it is only being talked about."""
    start, left = cursor.at, ""
    for _ in range(8):
        if (left := (yield from cursor.take(f"{FENCE}json", FENCE, *LEFT_OVER))) in ("", marks.CALL_CLOSE):
            break
    is_alone = listener.is_first and ((yield from cursor.sees("{", marks.CALL)) or (yield from cursor.is_finished()))
    cursor.at = start
    return left == marks.CALL_CLOSE or bool(is_alone)


def _finish_object(cursor: Cursor, parameters: set[str]) -> Reading[None]:
    """Drops the keys after the arguments, up to one that holds an argument or begins another call."""
    with suppress(NotACallError):
        while True:
            while (yield from cursor.take("}")):
                cursor.commit()
            if not ((yield from cursor.take(",")) and (yield from cursor.sees(*QUOTES))):
                break
            key = yield from read_key(cursor)
            if not key or name_of(key) in (parameters | {"name"}) - set(_OTHER_KEYS):
                break
            yield from read_member(cursor)
            cursor.commit()
    cursor.at = cursor.committed
