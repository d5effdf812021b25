"""Where a reply's thinking ends. The frontend and the sampler both go by this, on the same text."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

State = Literal["possible", "open", "over"]


class Thinking(Struct, frozen=True, kw_only=True):
    """How a model marks its thinking, and where its prompt leaves it. Thinking only ever comes first in a reply."""

    opening: str
    closing: str
    state: State = "possible"


class ThoughtReader:
    """Parts a reply, as it arrives, into its thought and its answer. The marks and the newlines around them go."""

    def __init__(self, thinking: Thinking) -> None:
        self.state = thinking.state
        self._opening, self.closing = thinking.opening, thinking.closing
        self._held = ""
        self._follows_a_mark = False
        # A mark that is dropped if it comes next. Models repeat the one that their prompt ends with, or their own.
        self._surplus = thinking.opening if thinking.state == "open" else thinking.closing

    @property
    def missing(self) -> str:
        """What an open thought still lacks of its closing mark."""
        return self.closing[len(self._held) - unfinished_at(self._held, [self.closing]) :]

    def add(self, text: str) -> tuple[str, str]:
        self._held += text
        if self.state == "possible":
            start = self._held.lstrip()
            if start.startswith(self._opening):
                self._pass(start.removeprefix(self._opening), "open")
            elif self._opening.startswith(start):
                return "", ""
            else:
                self.state = "over"
        thought = ""
        if self.state == "open":
            if self._awaits_a_surplus_mark():
                return "", ""
            thought, closed, rest = self._held.partition(self.closing)
            if not closed:
                return self._release(len(thought[: unfinished_at(thought, [self.closing])].rstrip("\n"))), ""
            thought = self._release(len(thought.rstrip("\n")))
            self._pass(rest, "over")
        return thought, "" if self._awaits_a_surplus_mark() else self._release(len(self._held))

    def flush(self) -> tuple[str, str]:
        rest = self._release(len(self._held))
        return (rest, "") if self.state == "open" else ("", rest)

    def _pass(self, rest: str, state: State) -> None:
        self._held, self.state, self._follows_a_mark = rest, state, True
        self._surplus = self.closing if state == "over" else ""

    def _awaits_a_surplus_mark(self) -> bool:
        while self._surplus:
            start = self._held.lstrip("\n")
            if start.startswith(self._surplus):
                self._pass(start.removeprefix(self._surplus), self.state)
            elif self._surplus.startswith(start):
                return True
            else:
                self._surplus = ""
        return False

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        if self._follows_a_mark:
            text = text.lstrip("\n")
            self._follows_a_mark = not text
        return text


def unfinished_at(text: str, marks: Iterable[str]) -> int:
    """Where the longest end of `text` starts that could still grow into one of `marks`."""
    sizes = (size for mark in marks for size in range(1, len(mark)) if text.endswith(mark[:size]))
    return len(text) - max(sizes, default=0)
