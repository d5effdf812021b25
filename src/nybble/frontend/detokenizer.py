"""Tokens to text, one at a time."""

import codecs

from nybble.frontend.tokenizer import Tokenizer


class Detokenizer:
    """A token is some bytes, and a character split over tokens waits in the UTF-8 decoder until it is whole."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool,
        kept: frozenset[int] = frozenset(),
        begins_text: bool = False,
    ) -> None:
        """`begins_text` is for tokens that continue no other text, such as a chat's reply."""
        self._tokenizer, self._begins_text = tokenizer, begins_text
        self._skipped = tokenizer.special_ids - kept if skip_special_tokens else set()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        if self._begins_text:
            self._begins_text = False
            return self._decoder.decode(self._tokenizer.first_bytes(token_id))
        return self._decoder.decode(self._tokenizer.token_bytes(token_id))

    def flush(self) -> str:
        """Ends the text. An unfinished character becomes U+FFFD."""
        return self._decoder.decode(b"", final=True)
