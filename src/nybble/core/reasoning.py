"""The reasoning parser, which splits a reasoning model's output into its thinking and its answer.

The output processor runs it to fill `reasoning_content`. The sampler runs it on the same text to know where a grammar
begins to apply, so the two always agree.
"""

from collections.abc import Mapping
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

ReasoningState = Literal["possible", "open", "over"]


class ReasoningFormat(Struct, frozen=True, kw_only=True):
    """The tags around a model's thinking, and the state that the prompt leaves it in. Thinking always comes first."""

    opening: str
    closing: str
    state: ReasoningState = "possible"
    answer_tags: tuple[str, str] = "", ""  # Around an answer that follows a thought. They are dropped.
    answer_header: str = ""  # Harmony's, in which an answer is a message of its own.
    reopens: bool = False  # The model may think though its prompt has closed the thought, and again after its answer.

    def after_text(self, prompt: str) -> Self:
        """Returns this format with the state at the end of a plain prompt."""
        if prompt.rfind(self.opening) > prompt.rfind(self.closing):
            return replace(self, state="open")
        if self.answer_header:
            is_over = prompt.rfind(self.answer_header) > prompt.rfind(self.closing)
        else:
            is_over = prompt.rstrip().endswith(self.closing) and not self.reopens
        return replace(self, state="over" if is_over else "possible")

    def after_chat(self, prompt: str, prefill: str) -> Self:
        """Returns this format with the state at the end of a rendered chat, whose reply may begin with `prefill`.

        Only the prefill and the template's last words count, since a user may write the tags too.
        """
        prefill = prefill.strip()
        before = prompt.rstrip().removesuffix(prefill).rstrip()
        last_tag = next(filter(before.endswith, (self.opening, self.closing, self.answer_header)), "")
        found = self.after_text(last_tag + prefill)
        return replace(found, state="over") if prefill and found.state == "possible" else found


REASONING_PARSERS: Mapping[str, ReasoningFormat | None] = {
    "think": ReasoningFormat(opening="<think>", closing="</think>"),
    "mistral": ReasoningFormat(opening="[THINK]", closing="[/THINK]"),
    "seed_oss": ReasoningFormat(opening="<seed:think>", closing="</seed:think>"),
    "gemma4": ReasoningFormat(opening="<|channel>thought", closing="<channel|>", reopens=True),
    "openai_gptoss": ReasoningFormat(
        opening="<|channel|>analysis<|message|>", closing="<|end|>", answer_header="<|channel|>final<|message|>"
    ),
    "granite": ReasoningFormat(opening="Here is my thought process:", closing="Here is my response:"),
    "none": None,
}
# Granite 3.3's, which has no name of its own.
_THINK_AND_RESPONSE = ReasoningFormat(opening="<think>", closing="</think>", answer_tags=("<response>", "</response>"))


def detect_reasoning_format(template: str) -> ReasoningFormat | None:
    """Returns the format whose tags a chat template mentions."""
    if "<think></think>" in template and "<response></response>" in template:
        return _THINK_AND_RESPONSE
    for each in filter(None, REASONING_PARSERS.values()):
        signs = [each.answer_header] if each.answer_header else [each.opening, each.closing]
        if any(sign in template for sign in signs):
            return each
    return None


class ReasoningParser:
    """Splits streamed text into thinking and answer. It drops the tags, and the newlines around them."""

    def __init__(self, tags: ReasoningFormat) -> None:
        self.state = tags.state
        self._opening, self.closing = tags.opening, tags.closing
        self._answer_tags = tags.answer_tags
        self._buffer = ""
        self._follows_a_tag = False
        # Tags that are dropped if they come next. Models repeat the one that their prompt ends with, or their own.
        self._dropped = [tags.opening if tags.state == "open" else tags.closing]
        # Tags that are dropped if they end the answer.
        empty = f"{tags.opening}\n{tags.closing}"
        self._last_tags = [empty + tags.closing, empty, tags.closing] if tags.reopens else []

    @property
    def missing(self) -> str:
        """The part of the closing tag that has yet to come."""
        return self.closing.removeprefix(self._partial(self.closing))

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Returns the new thinking and the new answer, less any text that may still turn out to be a tag."""
        self._buffer += text
        if self.state == "possible":
            start = self._buffer.lstrip()
            if start.startswith(self._opening):
                self._pass_tag(start.removeprefix(self._opening), "open")
            elif self._opening.startswith(start) and not is_last:
                return "", ""
            else:
                self.state = "over"
        if self._may_repeat_tag() and not is_last:
            return "", ""
        if self.state == "over":
            ends = filter(self._buffer.endswith, self._last_tags) if is_last else map(self._partial, self._last_tags)
            held = max(ends, key=len, default="")
            return "", self._release(len(self._buffer.removesuffix(held)))
        thinking, closed, rest = self._buffer.partition(self.closing)
        if not closed:
            settled = thinking if is_last else thinking.removesuffix(self._partial(self.closing)).rstrip("\n")
            return self._release(len(settled)), ""
        thinking = self._release(len(thinking.rstrip("\n")))
        self._pass_tag(rest, "over")
        return thinking, self.add("", is_last=is_last)[1]

    def _partial(self, tag: str) -> str:
        """Returns the longest end of the buffer that is the tag, or could still grow into it."""
        return next(filter(self._buffer.endswith, (tag[:size] for size in range(len(tag), -1, -1))))

    def _pass_tag(self, rest: str, state: ReasoningState) -> None:
        self._buffer, self.state, self._follows_a_tag = rest, state, True
        self._dropped = list(filter(None, (self.closing, self._answer_tags[0]))) if state == "over" else []

    def _may_repeat_tag(self) -> bool:
        """Drops repeated tags and the answer's own, and returns whether the buffer may be the start of another."""
        while self._dropped:
            start = self._buffer.lstrip("\n")
            if tag := next(filter(start.startswith, self._dropped), None):
                self._pass_tag(start.removeprefix(tag), self.state)
                if tag == self._answer_tags[0]:
                    self._last_tags = [self._answer_tags[1]]
            elif any(tag.startswith(start) for tag in self._dropped):
                return True
            else:
                self._dropped = []
        return False

    def _release(self, length: int) -> str:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        if self._follows_a_tag:
            text = text.lstrip("\n")
            self._follows_a_tag = not text
        return text
