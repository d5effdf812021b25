"""Writes a GGUF's vocabulary, chat template and end tokens as the files that a Hugging Face checkpoint has."""

from typing import Any

from gguf.constants import TokenType

from nybble.checkpoint.gguf.header import Header
from nybble.core.errors import StartupError

_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_files(model: Header) -> dict[str, Any]:
    """The content of each file, by its name. A string is written as it is, and anything else as JSON."""
    kind = model.get("tokenizer.ggml.model", str), model.get("tokenizer.ggml.pre", str, None)
    if kind != ("gpt2", "qwen2"):
        raise StartupError(f"{model.name} has a tokenizer that is not supported: {kind}.")
    tokens, types = model.get("tokenizer.ggml.tokens", list[str]), model.get("tokenizer.ggml.token_type", list[int])
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _QWEN2}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": kind == TokenType.CONTROL} | plain
            for index, (token, kind) in enumerate(zip(tokens, types, strict=False))
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": model.get("tokenizer.ggml.merges", list[str]),
        },
    }
    end = model.get("tokenizer.ggml.eos_token_id", int)
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tokens[end]},
        "generation_config.json": {"eos_token_id": [end]},
    }
    if template := model.get("tokenizer.chat_template", str, None):
        return files | {"chat_template.jinja": template}
    return files
