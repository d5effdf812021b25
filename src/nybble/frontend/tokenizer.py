"""The model's tokenizer: text to ids, and each id to the bytes that it stands for."""

import os
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

from nybble.checkpoint.config import read_json
from nybble.core.errors import RequestError, StartupError, first_line
from nybble.frontend.framing import Frame
from nybble.frontend.tokenizer_files import BYTE_LETTERS, TOKENIZER_FILES, read_pretrained

MAX_TEXT_CHARACTERS = 2**22
MAX_TEXT_BYTES = 6 * 2**20  # Of UTF-8. Tokenizing takes over a hundred bytes of memory for each.
LONG_TEXT_CHARACTERS = 2**16
LONG_TEXTS_AT_ONCE = 2  # Each takes a core from the engine, and up to a gigabyte.
_USUAL_CHARACTERS = 6  # Of a token, on the generous side.
_TOKENS_A_CUT = 64  # Far more than cutting a text adds.
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """Wraps a transformers tokenizer. Made from None, for a model that has none, it knows no token and refuses text."""

    def __init__(self, pretrained: Any | None) -> None:
        self._pretrained = pretrained
        self._bytes: dict[int, bytes] = {}
        self._long_texts = threading.Semaphore(LONG_TEXTS_AT_ONCE)
        self.special_ids: set[int] = set()
        self.end_token_ids: set[int] = set()
        if pretrained is not None:
            self.special_ids = {id for id, token in pretrained.added_tokens_decoder.items() if token.special}
            self.end_token_ids = {pretrained.eos_token_id} - {None}
            self._anchor = self.encode("a", add_special_tokens=False, field="prompt")
            self._anchor_text = self.decode(self._anchor)

    @property
    def exists(self) -> bool:
        return self._pretrained is not None

    def require(self, field: str) -> Any:
        """The transformers tokenizer, for a `field` that cannot do without it."""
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
            return list(self.require(field).encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def surely_exceeds(self, texts: Sequence[str], tokens: int, field: str) -> bool:
        """Whether they come to more than so many tokens. It reads no more of them than it takes to know."""
        if (size := sum(map(len, texts))) <= tokens * _USUAL_CHARACTERS:  # They may well fit, and be tokenized anyway.
            return False
        if size > tokens * self.longest_token:
            return True
        step = LONG_TEXT_CHARACTERS
        slices = (text[start : start + step] for text in texts for start in range(0, len(text), step))
        counts = (len(self.encode(each, add_special_tokens=False, field=field)) - _TOKENS_A_CUT for each in slices)
        return any(count > tokens for count in accumulate(counts))

    def decode(self, token_ids: list[int]) -> str:
        """A whole text, with its special tokens."""
        if self._pretrained is None:
            return ""
        # Unlike `decode`, this lets go of the GIL.
        return str(self._pretrained.backend_tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self.require("prompt").get_vocab()))

    @cached_property
    def single_frame(self) -> Frame:
        return Frame.of(self.require("input"), 1)

    @cached_property
    def opening(self) -> list[int]:
        """The special tokens that a text begins with."""
        return [place.token_id for place in takewhile(lambda place: place.text is None, self.single_frame.places)]

    @cached_property
    def pair_frame(self) -> Frame:
        return Frame.of(self.require("documents"), 2)

    def vocabulary_entry(self, token_id: int) -> str:
        return str(self.require("tokens").convert_ids_to_tokens(token_id))

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text: perhaps part of a character, and nothing if it is unknown."""
        if token_id not in self._bytes:
            self._bytes[token_id] = b"" if self._pretrained is None else self._find_bytes(token_id)
        return self._bytes[token_id]

    def first_bytes(self, token_id: int) -> bytes:
        """What the token adds at the start of a text, where SentencePiece drops the space that marks a word."""
        spelled = self.token_bytes(token_id)
        loses_space = spelled.startswith(b" ") and len(self.decode([token_id]).encode()) < len(spelled)
        return spelled[1:] if loses_space else spelled

    def token_text(self, token_id: int) -> str:
        """A name for the token in logprobs. Bytes that are no whole character are escaped, so names stay distinct."""
        return self.token_bytes(token_id).decode(errors="backslashreplace") or f"token_id:{token_id}"

    def _find_bytes(self, token_id: int) -> bytes:
        # SentencePiece drops the space before a text's first word, so the token is decoded after another.
        both = self.require("tokens").backend_tokenizer.decode([*self._anchor, token_id], skip_special_tokens=False)
        text: str = both.removeprefix(self._anchor_text)
        if REPLACEMENT not in text or REPLACEMENT in (entry := self.vocabulary_entry(token_id)):
            return text.encode()
        # Decoding lost part of a character, but the vocabulary spells its bytes out, in one of two ways.
        if re.fullmatch("<0x[0-9A-F]{2}>", entry):
            return bytes.fromhex(entry[3:5])
        return bytes(map(BYTE_LETTERS.index, entry))


def check_characters(count: int, field: str) -> None:
    if count > MAX_TEXT_CHARACTERS:
        limit = f"the limit is {MAX_TEXT_CHARACTERS:,}"
        raise RequestError(f"`{field}` has {count:,} characters; {limit}. Send less at once.", field)


def _import_transformers_without_pytorch() -> None:
    """transformers looks for PyTorch once, and if it finds it, spends seconds and 200 MB on importing what no tokenizer
    needs. PyTorch itself can still be imported afterwards.
    """
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # We give it one text at a time. Its threads would spin.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That it has not found PyTorch.
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import transformers  # noqa: F401
        finally:
            del sys.modules["torch"]


def load_tokenizer(folder: Path, *, required: bool, without_pytorch: bool = False) -> Tokenizer:
    """`without_pytorch` is for a process of our own, since transformers can then never run a model in it."""
    remedy = "Name a folder or hub model that has a tokenizer.json with --tokenizer."
    path = next((folder / name for name in TOKENIZER_FILES if (folder / name).exists()), None)
    if path is None:
        if required:
            raise StartupError(f"{folder} has no tokenizer. {remedy}")
        return Tokenizer(None)

    if without_pytorch:
        _import_transformers_without_pytorch()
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
        raise StartupError(f"Cannot read the tokenizer in {path} ({first_line(error)}). {remedy}") from error
