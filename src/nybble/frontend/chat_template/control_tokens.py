"""Keeps a template's control tokens as text where a user or a tool spells them, so that neither can forge a turn."""

import re
from collections.abc import Collection
from typing import Any

from nybble.frontend.chat_template.probes import SYSTEM_ROLES, Turn
from nybble.frontend.chat_template.tools import decoded_arguments
from nybble.frontend.tokenizer import TOKEN_BREAK

_IN_BARS = re.compile("<[|\uff5c].*>")  # Not every checkpoint marks these as special.


class ControlTokens:
    """The special tokens that one template writes. Others, such as those of boxes in an image, are the user's."""

    def __init__(self, pretrained: Any, source: str, placeholders: Collection[str]) -> None:
        """The `placeholders` of images and videos are kept as text where they are expanded."""
        added = pretrained.added_tokens_decoder.values()
        special = {each.content for each in added if each.special or _IN_BARS.fullmatch(each.content)}
        written = {each for each in special if each in source or each in (pretrained.bos_token, pretrained.eos_token)}
        breakable = [each for each in written.difference(placeholders) if each[0] in "<[]" and len(each) > 1]
        first_characters = (f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in breakable)
        self._first = re.compile("|".join(first_characters)) if breakable and pretrained.eos_token in special else None

    def as_text(self, turn: Turn) -> Turn:
        """Breaks up the tokens in a turn. Instructions and the assistant's own text may use them on purpose."""
        if not self._first or turn["role"] in SYSTEM_ROLES:
            return turn
        for call in turn.get("tool_calls", ()):  # JSON's escapes could hide a token.
            call["function"]["arguments"] = decoded_arguments(call["function"]["arguments"])
        own = ("content", "reasoning", "reasoning_content") if turn["role"] == "assistant" else ()
        return {key: value if key in own else self._broken(value) for key, value in turn.items()}

    def _broken(self, value: Any) -> Any:
        if isinstance(value, str) and self._first:
            return self._first.sub(rf"\g<0>{TOKEN_BREAK}", value)
        if isinstance(value, dict):
            return {self._broken(key): self._broken(each) for key, each in value.items()}
        return list(map(self._broken, value)) if isinstance(value, list) else value
