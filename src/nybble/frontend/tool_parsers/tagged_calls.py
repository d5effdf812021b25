"""Parses tool calls with a pair of tags around each argument: GLM's, MiniMax-M2's, DeepSeek's DSML and Seed-OSS's.

A value is bare text with no escapes, so only its schema tells its type, and a tag may be part of it or end it.
"""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from nybble.frontend.tool_parsers.cursor import SPACE, Cursor, NotACallError, Parsing
from nybble.frontend.tool_parsers.json_calls import ToolCallListener, read_name, stream_arguments
from nybble.frontend.tool_parsers.json_repair import BRACKETS, JsonRepairer, guess_json, to_json
from nybble.frontend.tool_parsers.tags import CLOSING
from nybble.frontend.tool_parsers.tools import ANYTHING, MAX_NAME_LENGTH, EnforcedSchema, Tool

SHORT = 128  # A value whose type is in doubt is kept back for so many characters.


class ArgumentTags(NamedTuple):
    """How one argument is written: `opening name middle value closing gap`."""

    opening: str
    middle: str
    closing: str
    gap: str = "\n"
    json_middle: str = ""  # In place of `middle` before a value that is no string, if the syntax says which is which.

    def write(self, name: str, value: Any) -> str:
        middle = self.middle if isinstance(value, str) else self.json_middle or self.middle
        return (
            f"{self.opening}{name}{middle}{value if isinstance(value, str) else to_json(value)}{self.closing}{self.gap}"
        )


class BareValues(ABC):
    """Turns one call's bare values into a JSON object. A subclass finds where each begins and ends."""

    def __init__(self, cursor: Cursor, listener: ToolCallListener, tool: Tool) -> None:
        self._cursor, self._listener, self._tool = cursor, listener, tool
        self._expected = tool.argument_type
        self._enforced = EnforcedSchema(tool.schema) if listener.tool_set.enforces(tool) else None
        self._seen: set[str] = set()

    @abstractmethod
    def _advance(self) -> Parsing[bool]:
        """Reads some more of a value's text. If the value ends here, it reads any closing tag, and returns True."""

    def _read_text(self, most: float = math.inf, *, streams: bool = False) -> Parsing[str | None]:
        """Reads the rest of a value and its closing tag, and returns the text, or None if there is too much of it."""
        cursor = self._cursor
        start = shown = cursor.at
        while (end := cursor.at) - start <= most:
            if streams:
                self._listener.arguments(to_json(cursor.between(shown, end))[1:-1])
                shown = end
            if (yield from self._advance()):
                return cursor.between(start, end)
        return None

    def _write_name(self, name: str) -> None:
        self._listener.arguments(f"{', ' if self._seen else ''}{to_json(name)}: ")
        self._seen.add(name)

    def _read_value(self, name: str, *, is_said_to_be_text: bool = False) -> Parsing[None]:
        """Reads a value, which streams as soon as its type is settled: by the schema, or by its being long."""
        cursor, write, expected = self._cursor, self._listener.arguments, self._expected.member(name)
        start = cursor.at
        if (schema := self._enforced) and not (schema.is_free_text(name) or schema.enum_strings(name)):
            yield from cursor.space()
            yield from JsonRepairer(cursor, write).value(ANYTHING)
            yield from self._read_text()
            return
        may_be_text = expected.allows("string")
        if expected.enum_strings or not (expected.types == {"string"} or (is_said_to_be_text and may_be_text)):
            first = yield from cursor.after_space()
            cursor.at = start
            may_be_nested = first in BRACKETS and (expected.allows("array") or expected.allows("object"))
            text = yield from self._read_text(SHORT if may_be_text != may_be_nested else math.inf)
            if text is not None:
                write(guess_json(text, expected))
                return
        cursor.at = start
        if may_be_text:
            write('"')
            yield from self._read_text(streams=True)
            write('"')
            return
        yield from cursor.space()
        yield from JsonRepairer(cursor, write).value(expected)
        end = cursor.at
        if (rest := (yield from self._read_text()) or "").strip("]}" + SPACE):
            # It was text after all. Of a key that comes twice, the last value counts.
            write(f", {to_json(name)}: {to_json(cursor.between(start, end) + rest)}")


@dataclass(frozen=True)
class TaggedCalls:
    """Reads the calls that follow a marker. Its fields are those of the family's `ToolCallFormat`."""

    head: str
    tags: ArgumentTags
    tail: str

    def __call__(self, cursor: Cursor, listener: ToolCallListener, is_marked: bool) -> Parsing[None]:
        before_name, _, after_name = self.head.partition("NAME")
        if not (yield from _take_spaced(cursor, before_name)) or not (is_marked or before_name):
            raise NotACallError
        while True:
            tool = listener.tool_set.find((yield from read_name(cursor)))
            if not (yield from _take_spaced(cursor, after_name)):
                raise NotACallError
            is_sure = before_name or tool.name in listener.tool_set.tools  # GLM's marker may precede any word.
            if is_sure and (yield from cursor.sees("{")):
                yield from stream_arguments(cursor, listener, tool)
            elif (yield from cursor.sees(self.tags.opening)) or (
                is_sure and ((yield from cursor.sees(*CLOSING)) or (yield from cursor.is_finished()))
            ):
                yield from _ArgumentsParser(cursor, listener, tool, self).read()
            else:
                raise NotACallError
            yield from _take_spaced(cursor, self.tail)
            if not (before_name and (yield from _take_spaced(cursor, before_name))):
                return


class _ArgumentsParser(BareValues):
    """Reads one call's arguments. A value is all that stands between its tags, whitespace included."""

    def __init__(self, cursor: Cursor, listener: ToolCallListener, tool: Tool, syntax: TaggedCalls) -> None:
        super().__init__(cursor, listener, tool)
        self._tags, self._last_tag = syntax.tags, syntax.tail.split()[0]

    def read(self) -> Parsing[None]:
        cursor, tags = self._cursor, self._tags
        self._listener.begin(self._tool)
        self._listener.arguments("{")
        while (yield from cursor.take(tags.opening)):
            name = yield from cursor.run(f"[^{re.escape(tags.middle[0])}\n]", MAX_NAME_LENGTH)
            is_json = bool(tags.json_middle) and (yield from _take_spaced(cursor, tags.json_middle))
            if not (is_json or (yield from _take_spaced(cursor, tags.middle))):
                yield from cursor.run("(?s:.)", len(tags.json_middle or tags.middle))  # Half a tag is no text.
                raise NotACallError
            self._write_name(name := name if name in self._expected.names else name.strip())
            yield from self._read_value(name, is_said_to_be_text=bool(tags.json_middle) and not is_json)
        if not (yield from cursor.sees(self._last_tag)):
            yield from self._fail_if_cut_off()
        self._listener.arguments("}")
        self._listener.end()

    def _advance(self) -> Parsing[bool]:
        cursor = self._cursor
        if (yield from cursor.some("[^<]")):
            return False
        if (yield from self._take_end()):
            return True
        yield from self._fail_if_cut_off()
        if not (yield from cursor.peek()):
            return True
        cursor.at += 1
        return False

    def _take_end(self) -> Parsing[bool]:
        """Takes the value's closing tag, if the rest of the call follows. A grammar ends a value at the first."""
        cursor, start, tags = self._cursor, self._cursor.at, self._tags
        if (yield from cursor.take(tags.closing)):
            end, following = cursor.at, (tags.opening, self._last_tag)
            if self._enforced or (yield from cursor.sees(*following)) or (yield from cursor.take_last(*following)):
                cursor.at = end
                return True
        elif not self._enforced and (yield from cursor.take(self._last_tag)):  # The last value may lack its own tag.
            yield from cursor.take(*CLOSING)
            if (yield from cursor.is_finished()):
                cursor.at = start
                return True
        cursor.at = start
        return False

    def _fail_if_cut_off(self) -> Parsing[None]:
        """Leaves the arguments unclosed if a limit or a stop string ended the output here, or in the next tag."""
        tags, cursor = self._tags, self._cursor
        if (yield from cursor.take_last(tags.opening, tags.closing, self._last_tag)) and cursor.is_truncated:
            raise NotACallError


def _take_spaced(cursor: Cursor, text: str) -> Parsing[bool]:
    """Reads a text with any whitespace, or none, in place of its own. Or else reads nothing."""
    start = cursor.at
    for word in text.split():
        if not (yield from cursor.take(word)):
            cursor.at = start
            return False
    return True
