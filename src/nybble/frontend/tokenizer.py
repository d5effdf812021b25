"""The model's tokenizer: text to token ids, and each id to the bytes that it stands for."""

import re
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, TypeVar

from nybble.checkpoint.bpe import BYTE_LETTERS
from nybble.checkpoint.config import read_json
from nybble.checkpoint.gguf.origin import read_origin
from nybble.core.errors import RequestError, StartupError, first_line
from nybble.core.multimodal import MultiModalItem
from nybble.frontend.tokenizer_files import TOKENIZER_FILES, import_transformers_without_pytorch, read_pretrained

MAX_TEXT_CHARACTERS = 2**22
MAX_TEXT_BYTES = 6 * 2**20  # Of UTF-8. Tokenizing takes over a hundred bytes of memory for each.
LONG_TEXT_CHARACTERS = 2**16
LONG_TEXTS_AT_ONCE = 2  # Each takes a core from the engine, and up to a gigabyte.
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# A noncharacter. After an added token's opening bracket or bar, it makes `encode` take that token as text.
TOKEN_BREAK, BREAKS_AFTER = "\ufdd0", "<[]\uff5c"
_BREAKS = re.compile(f"(?<=[{re.escape(BREAKS_AFTER)}]){TOKEN_BREAK}")
_CHARACTERS_PER_TOKEN = 6  # More than in most text.
_TOKENS_PER_CUT = 64  # Far more tokens than cutting a text in two adds or changes.

Side = Literal["left", "right"]  # The end that truncation cuts off.
Text = TypeVar("Text", str, list[int])


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt as the engine will get it. Its size is known before any of its pixels are decoded."""

    token_ids: list[int]
    text: str | None  # With one placeholder for each image or video. None if the prompt came as ids.
    positions: bytes = b""  # As `Request.positions` holds them.
    render: Callable[[], list[MultiModalItem]] = list  # Decodes the pixels.
    pixel_bytes: int = 0  # The size of what `render` returns.


class SpecialTokens:
    """The special tokens that a tokenizer puts around one text or a pair, such as `[CLS] A [SEP] B [SEP]`.

    The tokenizer's own truncation is a setting that all threads share, and it keeps all that it cuts off. So texts are
    tokenized bare, and truncated here.
    """

    def __init__(self, text_indices: list[int | None], token_ids: list[int], token_types: list[int] | None) -> None:
        """Learns them from an example. Each of its tokens has the index of its text, or None if it is special."""
        self.size = text_indices.count(None)
        self.prefix = token_ids[: text_indices.index(0)] if 0 in text_indices else token_ids
        example = zip(text_indices, token_types or [0] * len(token_ids), token_ids, strict=True)
        runs = groupby(example, key=itemgetter(0, 1))
        self._runs = [(text_index, token_type, [id for *_, id in run]) for (text_index, token_type), run in runs]

    def add_to(self, texts: list[list[int]], keep: int | None, side: Side) -> tuple[list[int], list[int]]:
        """Returns the token ids and the token type ids, with the texts cut so that there are at most `keep`."""
        if keep:
            lengths = _longest_first([len(text) for text in texts], keep - self.size)
            texts = [truncate(text, length, side) for text, length in zip(texts, lengths, strict=True)]
        token_ids: list[int] = []
        types: list[int] = []
        for text_index, token_type, special in self._runs:
            part = special if text_index is None else texts[text_index]
            token_ids += part
            types += [token_type] * len(part)
        return token_ids, types


NO_SPECIAL_TOKENS = SpecialTokens([0], [0], None)


class Tokenizer:
    """Wraps a transformers tokenizer. Made from None, for a model that has none, it knows no token and refuses text."""

    def __init__(self, pretrained: Any | None) -> None:
        self._pretrained = pretrained
        self._bytes: dict[int, bytes] = {}
        self._long_texts = threading.Semaphore(LONG_TEXTS_AT_ONCE)
        self.exists = pretrained is not None
        self.special_ids: set[int] = set()
        self.end_token_ids: set[int] = set()
        if pretrained is not None:
            self.special_ids = {id for id, token in pretrained.added_tokens_decoder.items() if token.special}
            self.end_token_ids = {pretrained.eos_token_id} - {None}
            self._anchor = self.encode("a", add_special_tokens=False, field="prompt")
            self._anchor_text = self.decode(self._anchor)

    def require(self, field: str) -> Any:
        """Returns the transformers tokenizer, or refuses the `field` that needs one."""
        if self._pretrained is None:
            raise RequestError(
                f"`{field}` needs a tokenizer, and this model has none. Send token ids, or start with --tokenizer.",
                field,
            )
        return self._pretrained

    def encode(self, text: str, *, add_special_tokens: bool, field: str) -> list[int]:
        check_characters(len(text), field)
        if (size := len(text.encode())) > MAX_TEXT_BYTES:
            raise RequestError(f"`{field}` has {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}. Shorten it.", field)
        with self._long_texts if len(text) > LONG_TEXT_CHARACTERS else nullcontext():
            if TOKEN_BREAK in text and self.end_token_ids:
                token_ids = self._encode_apart(_BREAKS.split(text), field)
                return self.single.add_to([token_ids], None, "right")[0] if add_special_tokens else token_ids
            return list(self.require(field).encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _encode_apart(self, pieces: list[str], field: str) -> list[int]:
        """Tokenizes pieces so that no token spans two: in one call, with an EOS between them that is then dropped."""
        pretrained = self.require(field)
        eos, eos_id = pretrained.eos_token, pretrained.eos_token_id
        is_own = iter([kept for piece in pieces for kept in (*[True] * piece.count(eos), False)][:-1])
        token_ids = pretrained.encode(eos.join(pieces), add_special_tokens=False, verbose=False)
        return [token for token in token_ids if token != eos_id or next(is_own, True)]

    def encode_at_least(self, text: str, count: int, *, field: str, side: Side = "right") -> list[int]:
        """Tokenizes only enough of a long text that `count` tokens are right, since the whole could take seconds."""
        enough = count + 4 * _TOKENS_PER_CUT
        size = enough * _CHARACTERS_PER_TOKEN
        while True:
            token_ids = self.encode(truncate(text, size, side), add_special_tokens=False, field=field)
            if len(token_ids) >= enough or size >= len(text):
                return token_ids
            size *= 2

    def surely_exceeds(self, texts: Sequence[str], tokens: int, field: str) -> bool:
        """Whether the texts come to more than so many tokens. It tokenizes no more of them than it takes to know."""
        if (size := sum(map(len, texts))) <= tokens * _CHARACTERS_PER_TOKEN:  # They may fit, and be tokenized anyway.
            return False
        if size > tokens * self.longest_token:
            return True
        step = LONG_TEXT_CHARACTERS
        slices = (text[start : start + step] for text in texts for start in range(0, len(text), step))
        counts = (len(self.encode(each, add_special_tokens=False, field=field)) - _TOKENS_PER_CUT for each in slices)
        return any(count > tokens for count in accumulate(counts))

    def decode(self, token_ids: list[int]) -> str:
        """Returns a whole text, with its special tokens."""
        if self._pretrained is None:
            return ""
        # Unlike `decode`, this releases the GIL.
        return str(self._pretrained.backend_tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    @cached_property
    def longest_token(self) -> int:
        """The most characters that one token stands for."""
        return max(map(len, self.require("prompt").get_vocab()))

    @cached_property
    def single(self) -> SpecialTokens:
        """The special tokens around one text."""
        return self._special_tokens("input", "a")

    @cached_property
    def pair(self) -> SpecialTokens:
        """The special tokens around a pair of texts."""
        return self._special_tokens("documents", "a", "a")

    @cached_property
    def bos_token_ids(self) -> list[int]:
        return self.single.prefix

    def vocabulary_entry(self, token_id: int) -> str:
        return str(self.require("tokens").convert_ids_to_tokens(token_id))

    def token_bytes(self, token_id: int) -> bytes:
        """Returns what a token adds in the middle of a text: perhaps part of a character, and nothing if unknown."""
        if token_id not in self._bytes:
            self._bytes[token_id] = b"" if self._pretrained is None else self._find_bytes(token_id)
        return self._bytes[token_id]

    def first_bytes(self, token_id: int) -> bytes:
        """Returns what a token adds at the start of a text, where SentencePiece drops the space that marks a word."""
        spelled = self.token_bytes(token_id)
        loses_space = spelled.startswith(b" ") and len(self.decode([token_id]).encode()) < len(spelled)
        return spelled[1:] if loses_space else spelled

    def token_text(self, token_id: int) -> str:
        """Names a token in logprobs. Bytes that are no whole character are escaped, so names stay distinct."""
        return self.token_bytes(token_id).decode(errors="backslashreplace") or f"token_id:{token_id}"

    def _special_tokens(self, field: str, *texts: str) -> SpecialTokens:
        example = self.require(field)(*texts)
        return SpecialTokens(example.sequence_ids(), example["input_ids"], example.get("token_type_ids"))

    def _find_bytes(self, token_id: int) -> bytes:
        # SentencePiece drops the space before a text's first word, so the token is decoded after another.
        both = self.require("tokens").backend_tokenizer.decode([*self._anchor, token_id], skip_special_tokens=False)
        text: str = both.removeprefix(self._anchor_text)
        if REPLACEMENT not in text or REPLACEMENT in (entry := self.vocabulary_entry(token_id)):
            return text.encode()
        # Decoding lost part of a character, but the vocabulary has its bytes: as byte fallback, or as byte-level BPE.
        if re.fullmatch("<0x[0-9A-F]{2}>", entry):
            return bytes.fromhex(entry[3:5])
        return bytes(map(BYTE_LETTERS.index, entry))


def _longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """Returns how many tokens of each text to keep, by transformers' truncation strategy of the same name."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def truncate(whole: Text, length: int, side: Side) -> Text:
    return whole[:length] if side == "right" else whole[max(0, len(whole) - length) :]


def without_breaks(text: str) -> str:
    return _BREAKS.sub("", text) if TOKEN_BREAK in text else text


def check_characters(count: int, field: str) -> None:
    if count > MAX_TEXT_CHARACTERS:
        limit = f"the limit is {MAX_TEXT_CHARACTERS:,}"
        raise RequestError(f"`{field}` has {count:,} characters; {limit}. Send less at once.", field)


def check_token_ids(token_ids: Collection[int], vocabulary_size: int, field: str) -> list[int]:
    """Returns the ids as a list, or refuses one that is outside the model's vocabulary."""
    for token in token_ids:
        if not 0 <= token < vocabulary_size:
            last = vocabulary_size - 1
            raise RequestError(f"`{field}` has the token id {token}; this model's are 0 to {last}.", field)
    return list(token_ids)


def load_tokenizer(folder: Path, *, required: bool, without_pytorch: bool = False) -> Tokenizer:
    """Loads a folder's tokenizer. `without_pytorch` is quicker, but transformers can then run no model here."""
    remedy = "Name a folder or hub model that has a tokenizer.json with --tokenizer."
    path = next((folder / name for name in TOKENIZER_FILES if (folder / name).exists()), None)
    origin = read_origin(folder)
    if path is None:
        if required:
            cause = origin.tokenizer_refusal if origin else f"{folder} has no tokenizer."
            raise StartupError(f"{cause} {remedy}")
        return Tokenizer(None)

    if without_pytorch:
        import_transformers_without_pytorch()
    try:
        pretrained = read_pretrained(path)
        if not pretrained.is_fast:
            raise ValueError(f"{type(pretrained).__name__} is not backed by the tokenizers library")
        return Tokenizer(pretrained)
    except StartupError:
        raise
    except Exception as error:  # For a damaged file, the tokenizers library raises nothing narrower.
        for file in folder.glob("tokenizer*.json"):
            read_json(file)  # Names the file, if that is where the fault is.
        place = origin.name if origin else path
        raise StartupError(f"Cannot read the tokenizer in {place} ({first_line(error)}). {remedy}") from error
