"""Parses Harmony, the format of gpt-oss, in which thinking, text and calls are each a message with a header:

    <|channel|>analysis<|message|>THINKING<|end|>
    <|start|>assistant<|channel|>commentary<|message|>TEXT BEFORE A CALL<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>

An answer has the channel `final`, and ends with <|return|>. The recipient, `to=`, may also come before the channel.
The prompt holds the first message's `<|start|>assistant`.
"""

import re
from contextlib import suppress
from typing import Literal

from nybble.frontend.tool_parsers.cursor import NotACallError, Parsing
from nybble.frontend.tool_parsers.formats import HARMONY
from nybble.frontend.tool_parsers.json_calls import read_arguments
from nybble.frontend.tool_parsers.parser import ContentDelta, OutputFormat, ToolParser
from nybble.frontend.tool_parsers.tags import CHANNEL, CONSTRAIN, END, MESSAGE, START
from nybble.frontend.tool_parsers.tools import MAX_NAME_LENGTH, NAME_CHARACTER, ToolSet

_HEADER_STARTS = START, CHANNEL, CONSTRAIN, MESSAGE, "to="
_ENDS = END, *HARMONY.end_tokens
_LONGEST_HEADER = 2 * MAX_NAME_LENGTH
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(rf"to=({NAME_CHARACTER}+)")


class HarmonyParser(ToolParser):
    """Splits one choice's text into thinking, text and calls, in place of the `OutputParser`."""

    def __init__(self, output: OutputFormat) -> None:
        super().__init__(HARMONY, output.tool_set or ToolSet({}), ())
        self._output = output
        self.is_thinking = False
        self._last_kind = ""  # Of the last message that had any text.

    def _read(self) -> Parsing[None]:
        cursor, reasoning = self._cursor, self._output.reasoning
        if reasoning and reasoning.state != "possible":  # The prompt ends inside a message.
            yield from self._read_body("thinking" if reasoning.state == "open" else "text")
        while (yield from cursor.peek()):
            header = yield from self._read_header()
            recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
            kind: Literal["thinking", "text"] = "thinking" if channel and channel[1] == "analysis" else "text"
            if recipient and recipient[1] != "assistant":
                if self.tool_set.tools and (yield from self._read_call(recipient[1])):
                    continue
                kind = "text" if recipient[1].startswith("functions.") else kind
            # Under a grammar the answer is the last message, whatever it spells out.
            is_last = bool(channel and channel[1] == "final" and (grammar := self._output.grammar) and grammar.source)
            yield from self._read_body(kind if reasoning else "text", is_last=is_last)

    def _read_header(self) -> Parsing[str]:
        """Reads a header and returns it. If there is none, or it never ends, what is left is the message's text."""
        cursor = self._cursor
        if not (yield from cursor.sees(*_HEADER_STARTS)):
            yield from cursor.take_last(*_HEADER_STARTS)
            cursor.commit()
            return ""
        while cursor.at - cursor.committed < _LONGEST_HEADER:
            yield from cursor.run("[^<{]", _LONGEST_HEADER)
            # Models sometimes go from a call's header straight to its arguments.
            if (yield from cursor.take(MESSAGE)) or (yield from cursor.peek()) == "{":
                return cursor.commit()
            if not (yield from cursor.peek()):
                if not cursor.is_truncated:
                    break
                cursor.commit()
                return ""
            cursor.at += 1
        cursor.at = cursor.committed
        for word in START, "assistant", CHANNEL, "final":
            yield from cursor.take(word)
        cursor.commit()
        return ""

    def _read_call(self, recipient: str) -> Parsing[bool]:
        """Reads a message that has a recipient. Returns False, having read nothing, if it holds no arguments."""
        cursor, calls = self._cursor, len(self._calls)
        with suppress(NotACallError):
            yield from read_arguments(cursor, self, self.tool_set.find(recipient.removeprefix("functions.")))
        cursor.at = cursor.committed
        if is_call := len(self._calls) > calls:
            self._last_kind = "call"
            while not (yield from self._take_end()):
                cursor.at += 1
                yield from cursor.run("[^<]")
            cursor.commit()
        return is_call

    def _read_body(self, kind: Literal["thinking", "text"], *, is_last: bool = False) -> Parsing[None]:
        """Streams a message's text. A blank line sets it apart from an earlier one of its kind."""
        cursor, gap = self._cursor, "\n\n" if self._last_kind == kind else ""
        self.is_thinking = kind == "thinking"
        while True:
            if not (yield from cursor.some("(?s:.)" if is_last else "[^<]")):
                if (yield from self._take_end()):
                    break
                cursor.at += 1
            text = cursor.commit()
            if self.is_thinking or not self.tool_set.call_required:
                self._emit(ContentDelta(kind, gap + text))
                self._last_kind, gap = kind, ""
        cursor.commit()
        self.is_thinking = False

    def _take_end(self) -> Parsing[bool]:
        """Takes a message's end, if a header or nothing follows. Otherwise the model is only writing about it."""
        cursor, start = self._cursor, self._cursor.at
        if not (yield from cursor.peek()):
            return True
        if (yield from cursor.take(*_ENDS)) and (
            (yield from cursor.sees(*_HEADER_STARTS)) or (yield from cursor.take_last(*_HEADER_STARTS))
        ):
            return True
        cursor.at = start
        return False
