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

_FUNCTIONS = "functions."  # The namespace of a request's tools.
_HEADER_STARTS = START, CHANNEL, CONSTRAIN, MESSAGE, "to=", f"assistant{CHANNEL}"
_AFTER_THOUGHT = f"{START}assistant{CHANNEL}", f"{START}assistant to=", f"{CHANNEL}final{MESSAGE}"
_ENDS = END, *HARMONY.end_tokens
_LONGEST_HEADER = 2 * MAX_NAME_LENGTH
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(rf"(?:to=\s*|(?<=\|>)(?=functions\.))({NAME_CHARACTER}{{1,{MAX_NAME_LENGTH}}})")


class HarmonyParser(ToolParser):
    """Splits one choice's text into thinking, text and calls, in place of the `OutputParser`."""

    def __init__(self, output: OutputFormat) -> None:
        super().__init__(HARMONY, output.tool_set or ToolSet({}), ())
        self._reasoning = output.reasoning
        self._has_grammar = bool(output.grammar and output.grammar.source)
        self.is_thinking = False
        self._last_kind = ""  # Of the last message that had any text.

    def _read(self) -> Parsing[None]:
        cursor, reasoning = self._cursor, self._reasoning
        if reasoning and reasoning.state != "possible":  # The prompt ends inside a message.
            yield from self._read_body("thinking" if reasoning.state == "open" else "text")
        while (yield from cursor.peek()):
            channel, recipient = _channel_and_recipient((yield from self._read_header()))
            if recipient and self.tool_set.tools:
                yield from self._read_call(recipient)
                continue
            is_thought = reasoning and channel == "analysis" and not recipient.startswith(_FUNCTIONS)
            # Under a grammar the answer is the last message, whatever it spells out.
            is_last = channel == "final" and self._has_grammar
            yield from self._read_body("thinking" if is_thought else "text", is_last=is_last)

    def _read_header(self) -> Parsing[str]:
        """Reads a header and returns it. If there is none, or it never ends, what is left is the message's text."""
        cursor = self._cursor
        if not (yield from cursor.sees(*_HEADER_STARTS)):
            yield from cursor.take_last(*_HEADER_STARTS)
            cursor.commit()
            return ""
        while cursor.at - cursor.committed < _LONGEST_HEADER:
            yield from cursor.run("[^<{]", _LONGEST_HEADER)
            if (yield from cursor.take(MESSAGE)):
                return cursor.commit()
            following = yield from cursor.peek()
            if not following and cursor.is_truncated:
                cursor.commit()
                return ""
            if following in ("", "{"):  # Models sometimes go from a header straight to its JSON, or to the end.
                header = cursor.between(cursor.committed, cursor.at)
                if CONSTRAIN in header or _RECIPIENT.search(header):
                    return cursor.commit()
                break
            cursor.at += 1
        cursor.at = cursor.committed
        for words in [START], ["assistant"], [CHANNEL], ["analysis", "commentary", "final"]:
            yield from cursor.take(*words)
        return cursor.commit()

    def _read_call(self, recipient: str) -> Parsing[None]:
        """Reads a message to a tool. One that is not JSON, such as code or a patch, goes out as it was written."""
        cursor, calls = self._cursor, len(self._calls)
        tool = self.tool_set.find(recipient.removeprefix(_FUNCTIONS) or recipient)
        with suppress(NotACallError):
            yield from read_arguments(cursor, self, tool)
        cursor.at, self._last_kind = cursor.committed, "call"
        if is_raw := len(self._calls) == calls and bool((yield from cursor.peek())):
            self.begin(tool)
        while not (yield from self._take_end()):
            cursor.at += 1
            yield from cursor.some("[^<]")
            if is_raw:
                self.arguments(cursor.between(cursor.committed, cursor.at))
        cursor.commit()
        if is_raw:
            self.end()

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
        # A model may forget to end its thought. Under a grammar it cannot, since the sampler waits for that end.
        if self.is_thinking and not self._has_grammar and (yield from cursor.sees(*_AFTER_THOUGHT)):
            return True
        if (yield from cursor.take(*_ENDS)) and (
            (yield from cursor.sees(*_HEADER_STARTS)) or (yield from cursor.take_last(*_HEADER_STARTS))
        ):
            return True
        cursor.at = start
        return False


def _channel_and_recipient(header: str) -> tuple[str, str]:
    """Either may be empty. Models sometimes begin a header anew, and then the last channel counts."""
    tools = (name for name in _RECIPIENT.findall(header) if name not in ("assistant", "user"))
    return next(reversed(_CHANNEL.findall(header)), ""), next(tools, "")
