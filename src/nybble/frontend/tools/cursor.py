"""Lets a parser read text that is still being written as if it were all there.

Whatever reads is a generator, which yields when it needs more. So how the text is cut into tokens cannot matter.
"""

import io
import re
import sys
from collections.abc import Generator
from functools import cache
from typing import TypeVar

SPACE = " \t\r\n"
_STEP = 256  # Characters looked at in one go. No mark is longer.

Result = TypeVar("Result")
Reading = Generator[None, None, Result]


class NotACallError(Exception):
    """What was read since the last commit makes no sense as a call."""


class Cursor:
    """A place in a growing text. A parser looks ahead by reading on, and then setting `at` back."""

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")  # A `str` would be copied whole for each token.
        self.committed = self.at = self.end = 0
        self.has_ended = False
        self.is_cut = False  # A limit or a stop string ended the text, and not the model.

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> None:
        self._text.seek(self.end)
        self.end += self._text.write(text)
        self.has_ended, self.is_cut = is_last, is_cut

    def between(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(end - start)

    def commit(self, but_for: int = 0) -> str:
        """Gives up what has been read, but for some last characters, and returns it."""
        start, self.committed = self.committed, self.at - but_for
        return self.between(start, self.committed)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == self.end and not self.has_ended:
            yield
        return self.between(self.at, self.at + 1)

    def some(self, character: str, most: int = _STEP) -> Reading[str]:
        """Reads characters of a class, and waits only for the first. So a long run can be passed on as it arrives."""
        yield from self.peek()
        found = _run_of(character).match(self.between(self.at, self.at + min(most, _STEP)))
        assert found
        self.at += found.end()
        return found[0]

    def run(self, character: str, most: int = sys.maxsize) -> Reading[str]:
        """Reads as many as there are of a class of characters."""
        start = self.at
        while (yield from self.some(character, most - (self.at - start))):
            pass
        return self.between(start, self.at)

    def space(self) -> Reading[str]:
        return (yield from self.run(f"[{SPACE}]"))

    def after_space(self) -> Reading[str]:
        """Reads any whitespace, and peeks."""
        yield from self.space()
        return (yield from self.peek())

    def take(self, *words: str) -> Reading[str]:
        """Reads whitespace and the first of `words` that follows it, which it returns. Or else it reads nothing."""
        start = self.at
        first = yield from self.after_space()
        for word in (word for word in words if word[0] == first):
            while (ahead := self.between(self.at, self.at + len(word))) != word and word.startswith(ahead):
                if self.has_ended:
                    break
                yield
            if ahead == word:
                self.at += len(word)
                return word
        self.at = start
        return ""

    def sees(self, *words: str) -> Reading[str]:
        """What `take` would return. It reads nothing."""
        start = self.at
        word = yield from self.take(*words)
        self.at = start
        return word

    def expect(self, *words: str) -> Reading[str]:
        if not (word := (yield from self.take(*words))):
            raise NotACallError
        return word

    def take_last(self, *words: str) -> Reading[bool]:
        """Reads to the end if only whitespace is left, with perhaps one of `words` or a beginning of it."""
        start = self.at
        yield from self.space()
        while self.end - self.at < _STEP:
            rest = self.between(self.at, self.end).rstrip(SPACE)
            if rest and not any(word.startswith(rest) for word in words):
                break
            if self.has_ended:
                self.at = self.end
                return True
            yield
        self.at = start
        return False

    def is_finished(self) -> Reading[bool]:
        """Whether the model has ended its reply here, of its own accord."""
        return (yield from self.take_last()) and not self.is_cut


@cache
def _run_of(character: str) -> re.Pattern[str]:
    return re.compile(f"{character}*")
