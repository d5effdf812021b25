"""Builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from nybble.frontend.structured_output.schemas import InvalidGrammarError, prepare_schema
from nybble.runner.grammar_compiler import CALLERS_GRAMMAR, NO_FORCING

ANY_TEXT = "/(?s:.*)/"
# Room to indent, but not to pad for ever, which is what a model does when it cannot say what it wanted to.
WHITESPACE = r" |\r?\n[ \t]{0,24}"
MAX_CHARACTERS = 2**20


class LarkBuilder:
    """Collects the rules of one grammar. Each method returns a name or an expression to use in another rule."""

    def __init__(self, added_tokens: Mapping[str, int], *, compact: bool) -> None:
        self.added_tokens, self._compact = added_tokens, compact
        self._characters = 0
        self._lines: list[str] = []
        self._others: list[dict[str, str]] = []

    def source(self, start: str) -> str:
        """Returns the whole grammar, as llguidance takes it."""
        own = {"name": "reply", "lark_grammar": "\n".join([NO_FORCING, f"start: {start}", *self._lines])}
        return json.dumps({"grammars": [own, *self._others]}, ensure_ascii=False)

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def recursive(self, body: Callable[[str], str]) -> str:
        """Defines a rule whose body is made from its own name."""
        place, name = len(self._lines), self.rule("")
        self._lines[place] += self._counted(body(name))
        return name

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", "", body)

    def lazy(self, body: str) -> str:
        """Defines a rule that ends at the first place where it can."""
        return self._define("rule", "[lazy]", body)

    def nested(self, lark: str) -> str:
        """Embeds a caller's grammar, which keeps its own names."""
        self._others.append({"name": f"{CALLERS_GRAMMAR}{len(self._others)}", "lark_grammar": self._counted(lark)})
        return f"@{self._others[-1]['name']}"

    def json(self, schema: Mapping[str, Any], *, whitespace: str | None = None) -> str:
        """Defines a rule for a JSON Schema. `whitespace` is a pattern for what may stand between JSON's tokens."""
        if whitespace is None:
            whitespace = "" if self._compact else WHITESPACE
        spacing = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
        return self.rule("%json " + json.dumps(prepare_schema(schema) | {"x-guidance": spacing}))

    @staticmethod
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def with_tokens(self, text: str, after: str = "") -> str:
        """Matches a text as the model writes it: a marker that has a token of its own is that token.

        `after` is plain text that comes first.
        """
        parts = self._split(text)
        parts[0] = after + parts[0]
        return " ".join(f"<[{self.added_tokens[p]}]>" if n % 2 else self.quoted(p) for n, p in enumerate(parts) if p)

    def up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches `text` and the first `marker` in it, whether that has tokens of its own or is spelled out."""
        spelled_out = self.lazy(f"{text} {self.quoted(marker)}")
        plain, *with_token = self._split(marker)
        if not with_token:
            return spelled_out
        before = self.terminal(f"{text} {self.quoted(plain)}" if plain else text)
        return self.rule(f"{spelled_out} | {before} {self.with_tokens(''.join(with_token))}")

    def _split(self, text: str) -> list[str]:
        """Returns plain text and added tokens in turn."""
        markers = sorted((marker for marker in self.added_tokens if marker in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]

    def _define(self, kind: str, options: str, body: str) -> str:
        name = f"{kind}_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {self._counted(body)}")
        return name

    def _counted(self, text: str) -> str:
        self._characters += len(text)
        check_length(self._characters)
        return text


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InvalidGrammarError(f"is too long: the limit is {MAX_CHARACTERS} characters of grammar. Shorten it.")
