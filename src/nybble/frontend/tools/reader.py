"""Parts an answer, as it arrives, into text and tool calls."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from nybble.frontend.pieces import Call, Piece, merge
from nybble.frontend.tools.cursor import SPACE, Cursor, NotACallError, Reading
from nybble.frontend.tools.json_values import decode
from nybble.frontend.tools.marks import FENCE, LEFT_OVER
from nybble.frontend.tools.syntax import Opening, Syntax
from nybble.frontend.tools.toolbox import Tool, Toolbox

_REREAD = 256  # Of what proved to be no call, only so much is searched for another. That keeps the time linear.
_MUSING = 512  # Characters of thought after a call, from which on it streams as thinking.


class _LastCallEnded(Exception):
    pass


class CallReader:
    """Whatever turns out to be no call is text. Only the whitespace and the marks that set calls off are dropped.

    It looks for an opening's mark, and lets the syntax read from there, with itself as the `Listener`.
    """

    def __init__(self, syntax: Syntax, toolbox: Toolbox, openings: Sequence[Opening]) -> None:
        self._syntax, self.toolbox = syntax, toolbox
        self._first_marks = [each.mark for each in openings]
        self._marks = [each.mark for each in openings if not each.only_first]
        initials = re.escape("".join(mark[0] for mark in self._marks))
        self._begins_no_mark = f"[^{initials}]" if initials else "(?s:.)"
        self._cursor, self._reading = Cursor(), self._read()
        self._pieces: list[Piece] = []
        self._calls: list[Call] = []
        self.is_first = True
        self.is_done = False  # The only call that was allowed is whole.

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Piece]:
        """A reply `is_cut` if something other than the model ended it."""
        self._cursor.add(text, is_last=is_last, is_cut=is_cut)
        try:
            next(self._reading, None)
        except _LastCallEnded:
            self.is_done = True
        pieces, self._pieces = self._pieces, []
        return merge(pieces) if len(pieces) > 1 else pieces

    def begin(self, tool: Tool) -> None:
        length = self._syntax.id_length
        call_id = secrets.token_hex(length)[:length] if length else f"call_{secrets.token_hex(12)}"
        self._calls.append(Call(len(self._calls), call_id, tool.name))

    def arguments(self, text: str) -> None:
        self._cursor.commit()
        if text:
            self._give(Piece("call", text, self._calls[-1]))

    def end(self) -> None:
        if self.toolbox.calls_once:
            raise _LastCallEnded

    def _give(self, piece: Piece) -> None:
        self._pieces.append(piece)

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        while True:
            self.is_first = self.is_first and bool((yield from cursor.take(*self._first_marks)))
            if not (self.is_first or (yield from self._text_up_to_a_mark())):
                return
            calls, mark_end, cursor.at = len(self._calls), cursor.at, cursor.committed
            with suppress(NotACallError):
                yield from self._syntax.read(cursor, self)
            self.is_first = len(self._calls) > calls
            if self.is_first:
                yield from self._drop_what_is_left_over()
            else:
                cursor.at = max(mark_end, cursor.at - _REREAD)
                self._commit_text()

    def _drop_what_is_left_over(self) -> Reading[None]:
        """Models forget closing marks, double them, and put an opening one in their place. The call is no worse."""
        cursor = self._cursor
        if (yield from cursor.peek()) or not cursor.is_cut:
            cursor.at = cursor.committed
        while (yield from cursor.take(*LEFT_OVER)):
            pass
        yield from cursor.take_last(FENCE, *LEFT_OVER, *self._marks)
        cursor.commit()

    def _text_up_to_a_mark(self) -> Reading[bool]:
        """Leaves the cursor after the mark, which is uncommitted, as is the whitespace before it. False at the end."""
        cursor = self._cursor
        while True:
            if text := (yield from cursor.some(self._begins_no_mark)):
                if words := text.rstrip(SPACE):
                    self._commit_text(but_for=len(text) - len(words))
            elif (yield from cursor.take(*self._marks)):
                return True
            else:
                character = yield from cursor.peek()
                cursor.at += len(character)
                self._commit_text()
                if not character:
                    return False

    def _commit_text(self, but_for: int = 0) -> None:
        """Where a call is required, there is no text but the start of one that was cut short."""
        if (text := self._cursor.commit(but_for)) and not self.toolbox.must_call:
            self._give(Piece("text", text))


class ThoughtCallReader(CallReader):
    """Finds the calls of a model that forgets to close its thought. In a thought that ends, they are only thinking.

    Which it is shows only later, so a call is held back until then, or until the model has thought on for a while.
    """

    def __init__(self, syntax: Syntax, toolbox: Toolbox, openings: Sequence[Opening]) -> None:
        super().__init__(syntax, replace(toolbox, calls_once=False), openings)
        self._calls_once = toolbox.calls_once
        self._shown = 0  # Characters that have gone out as thinking.
        self._held: list[Piece] = []  # The latest calls, and the text after them that is not shown.
        self._since_a_call = _MUSING

    def close(self) -> list[Piece]:
        """The thought has ended."""
        self._show(self._cursor.end)
        return self._pieces

    def break_off(self, *, is_cut: bool) -> list[Piece]:
        """The reply has ended within the thought. If that was not the model's doing, only a last call was meant."""
        pieces = self.add("", is_last=True, is_cut=True)  # So that no call is completed by guessing.
        held = merge(self._held)
        calls = [piece for piece in held if piece.call]
        thought_on = self._since_a_call and not (held and held[-1].text.lstrip().startswith(tuple(self._marks)))
        if not any(map(_is_whole, calls)) or (is_cut and thought_on):
            return pieces + self.close()
        if self._calls_once or self._since_a_call >= _MUSING:
            held = calls[:1] if self._calls_once else calls
        indices = {piece.call: index for index, piece in enumerate(calls)}
        return pieces + [
            Piece("call", piece.text, Call(indices[call], call.id, call.name)) if (call := piece.call) else piece
            for piece in held
        ]

    def _give(self, piece: Piece) -> None:
        if piece.call and self._since_a_call >= _MUSING:
            self._held = []
        self._since_a_call = 0 if piece.call else self._since_a_call + len(piece.text)
        if self._since_a_call < _MUSING:
            self._held.append(piece)
        else:
            self._show(self._cursor.committed)

    def _show(self, end: int) -> None:
        if thought := self._cursor.between(self._shown, end):
            self._pieces.append(Piece("thinking", thought))
        self._shown = end


def _is_whole(call: Piece) -> bool:
    with suppress(NotACallError):
        return isinstance(decode(call.text), dict)
    return False
