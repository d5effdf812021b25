"""Keeps a template's control tokens as text where a user or a tool spells them, so that neither can forge a turn."""

import re
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from nybble.frontend.chat_template.probes import SYSTEM_ROLES, Turn
from nybble.frontend.chat_template.tools import decoded_arguments
from nybble.frontend.tokenizer import BREAKS_AFTER, TOKEN_BREAK
from nybble.frontend.tool_parsers.tags import CALL

_RESULT, _RESULT_CLOSE = "<tool_response>", "</tool_response>"


class ControlTokens:
    """The added tokens that frame one model's conversations. Others, such as those of boxes in an image, are free."""

    def __init__(self, pretrained: Any, framing: str, placeholders: Collection[str]) -> None:
        """`framing` is a text that has them all. The `placeholders` of images are kept as text where they expand."""
        added, ends = set(pretrained.get_added_vocab()), (pretrained.bos_token, pretrained.eos_token)
        written = (each for each in added.difference(placeholders) if each in framing or each in ends)
        can_break = pretrained.eos_token in added  # The tokenizer keeps the pieces apart with it.
        tokens = [each for each in written if can_break and len(each) > 1 and each[0] in BREAKS_AFTER]
        self._first_character = re.compile("|".join(map(_first_character, tokens)) or "(?!)")
        self._starts = {each[:length] for each in tokens for length in range(1, len(each))}

    def turns_as_text(self, turns: list[Turn]) -> list[Turn]:
        """Breaks up the tokens in a conversation, except those around results that a client has written out itself."""
        broken = list(map(self._turn_as_text, turns))
        for before, turn, result in zip(turns, turns[1:], broken[1:], strict=False):
            if _holds_results(turn, before):
                for tag in _RESULT, _RESULT_CLOSE:
                    result["content"] = result["content"].replace(self.as_text(tag), tag)
        return broken

    def _turn_as_text(self, turn: Turn) -> Turn:
        """Breaks up the tokens in a turn. Instructions and the assistant's own text may use them on purpose."""
        if turn["role"] in SYSTEM_ROLES:
            return turn
        for call in turn.get("tool_calls", ()):  # JSON's escapes could hide a token.
            call["function"]["arguments"] = decoded_arguments(call["function"]["arguments"])
        own = ("content", "reasoning", "reasoning_content") if turn["role"] == "assistant" else ()
        turn = {key: value if key in own else self.as_text(value) for key, value in turn.items()}
        if not own and isinstance(parts := turn["content"], list):
            for part, following in pairwise(parts):
                if part["type"] == following["type"] == "text":
                    part["text"] = self._with_broken_end(part["text"])
        return turn

    def as_text(self, value: Any) -> Any:
        """Breaks up the tokens in each string of a JSON value."""
        if isinstance(value, str):
            return self._first_character.sub(rf"\g<0>{TOKEN_BREAK}", value)
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(each) for key, each in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list) else value

    def _with_broken_end(self, text: str) -> str:
        """Breaks up a token that a text only begins, since templates trim parts and join them with nothing between."""
        trimmed = text.rstrip()
        for start in sorted(filter(trimmed.endswith, self._starts), key=len):
            place = len(trimmed) - len(start) + 1
            text = text[:place] + TOKEN_BREAK + text[place:]
        return text


def _holds_results(turn: Turn, before: Turn) -> bool:
    """Whether a user's turn answers calls in the assistant's text, as from clients that parse calls: Qwen-Agent."""
    text = turn["content"].strip() if turn["role"] == "user" and isinstance(turn["content"], str) else ""
    follows_calls = before["role"] == "assistant" and CALL in before["content"]
    return follows_calls and text.startswith(_RESULT) and text.endswith(_RESULT_CLOSE)


def _first_character(token: str) -> str:
    return f"{re.escape(token[0])}(?={re.escape(token[1:])})"
