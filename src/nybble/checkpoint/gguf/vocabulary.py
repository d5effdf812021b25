"""A GGUF's list of tokens, and the roles that some of them have."""

from typing import Annotated, Any

from gguf.constants import TokenType
from msgspec import Meta

from nybble.checkpoint.bpe import SPACE
from nybble.checkpoint.gguf.header import Header

# A file has room for only three end tokens and often names fewer, so llama.cpp also knows them by their text.
_END_TOKENS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "[EOT]", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|observation|>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_END_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102, "mask": 103},  # The format spells it so.
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}


class Vocabulary:
    def __init__(self, model: Header) -> None:
        self.model, self.kind = model, model.get("tokenizer.ggml.model", str)
        self.tokens: list[str] = model.get("tokenizer.ggml.tokens", Annotated[list[str], Meta(min_length=1)])
        types: list[int] = self.per_token("token_type", list[int], TokenType.NORMAL)
        while len(types) > 1 and types[-1] == TokenType.UNUSED:  # They only pad the list to the embedding's rows.
            types.pop()
        self.tokens = self.tokens[: len(types)]
        if self.kind == "bert":
            self.tokens = list(map(_as_word_piece, self.tokens, types))
        self.ids = self._distinct_ids()
        # The tokens that are found in a text before it is split into words, and whether each is a control token.
        is_control = {TokenType.CONTROL.value: True, TokenType.UNKNOWN.value: True, TokenType.USER_DEFINED.value: False}
        self.added = {id: is_control[kind] for id, kind in enumerate(types) if kind in is_control}
        by_text = self._ends_by_text()
        self.added |= dict.fromkeys(by_text, True)
        self.end_ids = list(dict.fromkeys(id for id in (*map(self.id_of, _END_ROLES), *by_text) if id is not None))

    def per_token(self, key: str, kind: Any, default: float) -> list[Any]:
        """A list of the metadata that has a value for each token."""
        count = len(self.tokens)
        values = self.model.get(f"tokenizer.ggml.{key}", kind, [default] * count)
        if len(values) < count:
            raise self.model.invalid(f"it has {count:,} tokens, but {len(values):,} in tokenizer.ggml.{key}")
        return list(values[:count])

    def flag(self, key: str, default: bool) -> bool:
        return self.model.get(f"tokenizer.ggml.{key}", bool, default)

    def id_of(self, role: str) -> int | None:
        """The token with a role, such as `bos`. Some converters write an id out of range to say that there is none."""
        ids = self.model.get(f"tokenizer.ggml.{role}_token_id", int, -1), _USUAL_IDS.get(self.kind, {}).get(role, -1)
        return next((id for id in ids if 0 <= id < len(self.tokens)), None)

    def require(self, role: str) -> int:
        if (id := self.id_of(role)) is None:
            raise self.model.invalid(f"its tokenizer needs a token that tokenizer.ggml.{role}_token_id does not name")
        return id

    def _distinct_ids(self) -> dict[str, int]:
        """Each token's id. One that is empty or repeated gets a placeholder, since the ids must have no gaps."""
        ids: dict[str, int] = {}
        for id, token in enumerate(self.tokens):
            if not token or ids.setdefault(token, id) != id:
                self.tokens[id] = f"[EMPTY_{id}]"
                if ids.setdefault(self.tokens[id], id) != id:
                    raise self.model.invalid(f"token {id} is empty or repeated")
        return ids

    def _ends_by_text(self) -> list[int]:
        ends = {token: self.ids[token] for token in _END_TOKENS if token in self.ids}
        if ends.keys() & {"<|call|>", "<|calls|>"}:  # In gpt-oss's format, <|end|> ends only one message of a reply.
            ends.pop("<|end|>", None)
        if "<eos>" in ends:  # For Gemma, </s> is a tag of HTML.
            ends.pop("</s>", None)
        if "<|observation|>" in ends and "<|user|>" in self.ids:  # GLM ends its turn by beginning the next.
            ends["<|user|>"] = self.ids["<|user|>"]
        return list(ends.values())


def _as_word_piece(token: str, kind: int) -> str:
    """GGUF marks the start of a word, where WordPiece marks a continuation."""
    if token.startswith(SPACE):
        return token[1:]
    return f"##{token}" if kind == TokenType.NORMAL else token
