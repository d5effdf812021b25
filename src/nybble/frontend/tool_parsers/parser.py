"""Splits a model's output, as it streams, into thinking, text and tool calls."""

import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from nybble.core.messages import Grammar
from nybble.core.reasoning import ReasoningFormat, ReasoningParser
from nybble.frontend.tool_parsers.cursor import SPACE, Cursor, NotACallError, Parsing
from nybble.frontend.tool_parsers.formats import HARMONY, ToolCallFormat
from nybble.frontend.tool_parsers.json_calls import CallOpening, read_calls
from nybble.frontend.tool_parsers.json_repair import decode
from nybble.frontend.tool_parsers.tags import FENCE, LEFTOVERS
from nybble.frontend.tool_parsers.tools import Tool, ToolSet

if TYPE_CHECKING:
    from nybble.frontend.tool_parsers.response_template import ResponseTemplate

_MAX_RESCAN = 256  # Characters of a failed call that are searched for another. The limit keeps the time linear.
_MAX_THINKING_AFTER_CALL = 512  # Characters. With more, the call was only part of the thinking.


class ParsedCall(Struct, frozen=True):
    """Identifies a tool call in the output."""

    index: int  # Among the output's calls.
    id: str
    name: str


class ContentDelta(Struct, frozen=True):
    """A non-empty run of thinking, of text, or of one tool call's arguments.

    A call's deltas are adjacent, and their texts join into a JSON object, unless the model broke off or went astray.
    """

    kind: Literal["thinking", "text", "call"]
    text: str
    call: ParsedCall | None = None


def merge_content(deltas: Iterable[ContentDelta]) -> list[ContentDelta]:
    """Joins adjacent deltas of the same thinking, text or call."""
    runs = groupby(deltas, lambda delta: (delta.kind, delta.call))
    return [ContentDelta(kind, "".join(delta.text for delta in run), call) for (kind, call), run in runs]


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """What the output of one prompt may contain beside plain text, and the grammar that constrains it."""

    # Set from the prompt:
    reasoning: ReasoningFormat | None = None
    enable_thinking: bool | None = None  # What the template was told, if anything.
    tool_set: ToolSet | None = None
    call_format: ToolCallFormat | None = None
    begins_text: bool = False  # The output is a message of its own, and continues no text.
    response_template: "ResponseTemplate | None" = None  # It reads the output, unless a grammar decides the syntax.
    begun: str = ""  # For that template: the part of the reply that is in the prompt.
    markers: str = ""  # The special tokens in this text stay in the output, even if it is not parsed.

    # Added by the `StructuredOutputManager`:
    grammar: Grammar | None = None
    openings: Sequence[CallOpening] = ()  # The ways in which calls may begin.
    marker_token_ids: frozenset[int] = frozenset()  # Special tokens that the parsers must see.

    @property
    def is_harmony(self) -> bool:
        return self.call_format is HARMONY or bool(self.reasoning and self.reasoning.answer_header)


PLAIN_TEXT = OutputFormat()


class OutputParser:
    """Runs the reasoning parser and then the tool parser over one choice's text."""

    def __init__(self, output: OutputFormat) -> None:
        self._reasoning = output.reasoning and ReasoningParser(output.reasoning)
        self._calls: ToolParser | None = None
        self._calls_in_thinking: ThinkingToolParser | None = None
        if output.call_format and output.tool_set:
            self._calls = ToolParser(output.call_format, output.tool_set, output.openings)
            # Under a grammar the output cannot end inside the thinking, so no call is looked for there.
            if self._reasoning and not (output.grammar and output.grammar.source):
                self._calls_in_thinking = ThinkingToolParser(output.call_format, output.tool_set, output.openings)

    @property
    def is_thinking(self) -> bool:
        return self._reasoning is not None and self._reasoning.state == "open"

    @property
    def is_done(self) -> bool:
        return self._calls is not None and self._calls.is_done

    def add(self, text: str, *, is_last: bool = False, is_truncated: bool = False) -> list[ContentDelta]:
        """Parses more text. The output `is_truncated` if a limit or a stop string ended it, and not the model."""
        deltas = []
        if self._reasoning:
            thinking, text = self._reasoning.add(text, is_last=is_last)
            if parser := self._calls_in_thinking:
                deltas = parser.add(thinking)
                if self._reasoning.state == "over":
                    deltas, self._calls_in_thinking = deltas + parser.close(), None
                elif is_last:
                    deltas += parser.break_off(is_truncated=is_truncated)
            elif thinking:
                deltas.append(ContentDelta("thinking", thinking))
        if self._calls:
            deltas += self._calls.add(text, is_last=is_last, is_truncated=is_truncated)
        elif text:
            deltas.append(ContentDelta("text", text))
        return deltas


class _LastCallEnded(Exception):
    """Stops the parser after the first call, under `parallel_tool_calls: false`."""


class ToolParser:
    """Splits an answer into text and tool calls. Whatever turns out to be no call is text.

    It scans for an opening's marker, and runs the format's parser from there, with itself as the `ToolCallListener`.
    """

    def __init__(self, call_format: ToolCallFormat, tool_set: ToolSet, openings: Sequence[CallOpening]) -> None:
        self._format, self.tool_set = call_format, tool_set
        self._first_markers = [each.marker for each in openings]
        self._markers = [each.marker for each in openings if not each.only_at_start]
        initials = re.escape("".join(marker[0] for marker in self._markers))
        self._begins_no_marker = f"[^{initials}]" if initials else "(?s:.)"
        self._cursor, self._parsing = Cursor(), self._read()
        self._deltas: list[ContentDelta] = []
        self._calls: list[ParsedCall] = []
        self.is_first = True
        self.is_done = False  # The only call that was allowed is whole.

    def add(self, text: str, *, is_last: bool = False, is_truncated: bool = False) -> list[ContentDelta]:
        self._cursor.add(text, is_last=is_last, is_truncated=is_truncated)
        try:
            next(self._parsing, None)
        except _LastCallEnded:
            self.is_done = True
        deltas, self._deltas = self._deltas, []
        return merge_content(deltas) if len(deltas) > 1 else deltas

    def begin(self, tool: Tool) -> None:
        length = self._format.id_length
        call_id = secrets.token_hex(length)[:length] if length else f"call_{secrets.token_hex(12)}"
        self._calls.append(ParsedCall(len(self._calls), call_id, tool.name))

    def arguments(self, text: str) -> None:
        self._cursor.commit()
        if text:
            self._emit(ContentDelta("call", text, self._calls[-1]))

    def end(self) -> None:
        if self.tool_set.single_call:
            raise _LastCallEnded

    def _emit(self, delta: ContentDelta) -> None:
        self._deltas.append(delta)

    def _read(self) -> Parsing[None]:
        cursor = self._cursor
        while True:
            self.is_first = self.is_first and bool((yield from cursor.take(*self._first_markers)))
            if not (self.is_first or (yield from self._text_up_to_a_marker())):
                return
            calls, marker_end, cursor.at = len(self._calls), cursor.at, cursor.committed
            with suppress(NotACallError):
                yield from read_calls(cursor, self, self._format.openings, self._format.read_named)
            self.is_first = len(self._calls) > calls
            if self.is_first:
                yield from self._drop_leftovers()
            else:
                cursor.at = max(marker_end, cursor.at - _MAX_RESCAN)
                self._commit_text()

    def _drop_leftovers(self) -> Parsing[None]:
        """Drops the closing markers after a call, which models forget, double, or replace with an opening one."""
        cursor = self._cursor
        if (yield from cursor.peek()) or not cursor.is_truncated:
            cursor.at = cursor.committed
        while (yield from cursor.take(*LEFTOVERS)):
            pass
        yield from cursor.take_last(FENCE, *LEFTOVERS, *self._markers)
        cursor.commit()

    def _text_up_to_a_marker(self) -> Parsing[bool]:
        """Emits text up to a marker, and stops after that marker without committing it. Returns False at the end."""
        cursor = self._cursor
        while True:
            if text := (yield from cursor.some(self._begins_no_marker)):
                if words := text.rstrip(SPACE):
                    self._commit_text(but_for=len(text) - len(words))
            elif (yield from cursor.take(*self._markers)):
                return True
            else:
                character = yield from cursor.peek()
                cursor.at += len(character)
                self._commit_text()
                if not character:
                    return False

    def _commit_text(self, but_for: int = 0) -> None:
        """Emits what was read as text, unless a call is required: then it can only be the start of a truncated one."""
        if (text := self._cursor.commit(but_for)) and not self.tool_set.call_required:
            self._emit(ContentDelta("text", text))


class ThinkingToolParser(ToolParser):
    """Finds the calls of a model that forgets to close its thinking. If it does close it, they were only thinking.

    So a call is kept back until that is known, or until the model has thought on for a while.
    """

    def __init__(self, call_format: ToolCallFormat, tool_set: ToolSet, openings: Sequence[CallOpening]) -> None:
        super().__init__(call_format, tool_set, openings)
        self._shown = 0  # Characters that have gone out as thinking.
        self._pending: list[ContentDelta] = []  # The latest calls, and the text after them that is not shown.
        self._since_a_call = _MAX_THINKING_AFTER_CALL

    def end(self) -> None:
        """Goes on even if only one call is allowed, since this one may prove to be thinking."""

    def close(self) -> list[ContentDelta]:
        """Returns all that is left as thinking, since the closing tag has come."""
        self._show(self._cursor.end)
        return self._deltas

    def break_off(self, *, is_truncated: bool) -> list[ContentDelta]:
        """Ends an output whose thinking is still open. If it was truncated, only a call at its very end counts."""
        deltas = self.add("", is_last=True, is_truncated=True)  # So that no call is completed by guessing.
        pending = merge_content(self._pending)
        calls = [delta for delta in pending if delta.call]
        begins_a_call = pending and pending[-1].text.lstrip().startswith(tuple(self._markers))
        kept_thinking = self._since_a_call and not begins_a_call
        if not any(map(_is_whole, calls)) or (is_truncated and kept_thinking):
            return deltas + self.close()
        if self.tool_set.single_call:
            pending = calls[:1]
        elif self._since_a_call >= _MAX_THINKING_AFTER_CALL:
            pending = calls
        numbered = {each.call: ParsedCall(n, each.call.id, each.call.name) for n, each in enumerate(calls) if each.call}
        return deltas + [ContentDelta(each.kind, each.text, each.call and numbered[each.call]) for each in pending]

    def _emit(self, delta: ContentDelta) -> None:
        if delta.call and self._since_a_call >= _MAX_THINKING_AFTER_CALL:
            self._pending = []
        self._since_a_call = 0 if delta.call else self._since_a_call + len(delta.text)
        if self._since_a_call < _MAX_THINKING_AFTER_CALL:
            self._pending.append(delta)
        else:
            self._show(self._cursor.committed)

    def _show(self, end: int) -> None:
        if thinking := self._cursor.between(self._shown, end):
            self._deltas.append(ContentDelta("thinking", thinking))
        self._shown = end


def _is_whole(call: ContentDelta) -> bool:
    with suppress(NotACallError):
        return isinstance(decode(call.text), dict)
    return False
