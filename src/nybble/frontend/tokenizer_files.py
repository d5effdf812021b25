"""Reads a tokenizer's files into a transformers tokenizer that the tokenizers library backs.

The file of the vocabulary says how text is split. transformers goes by the name of a class, which is often wrong, and
its conversions of `tokenizer.model` and `tekken.json` give other ids than the libraries that own those formats.
"""

import base64
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from nybble.checkpoint.bpe import BYTE_LETTERS, SPACE, merges_by_cost, sentencepiece_decoder, set_byte_level
from nybble.checkpoint.config import read_json, refuse_lfs_pointer

_CONVERTED_FILES = "tekken.json", "tokenizer.model", "tiktoken.model"
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", *_CONVERTED_FILES)  # The best first.
_SETTINGS_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates"),
)
_PLAIN_CLASSES = "PreTrainedTokenizerFast", "TokenizersBackend"  # They add nothing to tokenizer.json.
# A tiktoken.model has only the ranks. Kimi's code holds its pattern: GPT-4o's, with Chinese characters apart.
_KIMI_UPPER, _KIMI_LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_KIMI_PATTERN = (
    r"\p{Han}+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_KIMI_UPPER}*{_KIMI_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_KIMI_UPPER}+{_KIMI_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_SPECIAL_TOKENS = 256
# The first special tokens of a tekken.json that lists none, as those up to version 7 need not.
_TEKKEN_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


class _Pipeline(Struct):
    """The one part of tokenizer.json that is read here."""

    decoder: msgspec.Raw = msgspec.Raw(b"null")


def import_transformers_without_pytorch() -> None:
    """Imports transformers as if PyTorch were not installed, which saves seconds and 200 MB that no tokenizer needs.

    transformers 5 has no switch for this. It looks for PyTorch once, on import, and None in `sys.modules` is Python's
    documented way to block an import. Should that stop working, the start is only slower. PyTorch stays importable.
    """
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # It gets one text at a time, so its threads would spin.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Silences "PyTorch was not found".
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import transformers  # noqa: F401
        finally:
            del sys.modules["torch"]


def read_pretrained(path: Path) -> Any:
    """Loads the transformers tokenizer whose vocabulary is in `path`, one of `TOKENIZER_FILES`."""
    refuse_lfs_pointer(path)
    settings_file = path.with_name("tokenizer_config.json")
    settings = read_json(settings_file) if settings_file.exists() else {}
    if path.name in _CONVERTED_FILES:
        return _read_converted(path, settings)
    if path.name != "tokenizer.json":
        return _read_by_class(path.parent)
    pretrained = _read_tokenizer_json(path, has_class=settings.get("tokenizer_class") not in _PLAIN_CLASSES)
    # transformers 5 drops this setting beside a tokenizer.json, though DeepSeek's models get their BOS from it alone.
    if settings.get("add_bos_token") and not pretrained.num_special_tokens_to_add():
        _add_bos_and_eos(pretrained, bos=True, eos=False)
    return pretrained


def _read_by_class(folder: Path) -> Any:
    from transformers import AutoTokenizer  # Takes seconds, so only when it is needed.

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _read_tokenizer_json(path: Path, *, has_class: bool) -> Any:
    """Loads a tokenizer.json: byte-level BPE exactly as the file has it, and other kinds through their class.

    A class keeps only the file's vocabulary and splits text in its own way, but only it knows options such as BERT's
    do_lower_case and Llama's legacy.
    """
    from transformers import PreTrainedTokenizerFast

    if has_class and b'"ByteLevel"' not in bytes(msgspec.json.decode(path.read_bytes(), type=_Pipeline).decoder):
        by_class = _read_by_class(path.parent)
        is_backed = isinstance(by_class, PreTrainedTokenizerFast)  # Not if an installed mistral-common took over.
        if is_backed and not isinstance(by_class.backend_tokenizer.decoder, decoders.ByteLevel):
            return by_class
    pretrained = PreTrainedTokenizerFast.from_pretrained(path.parent, local_files_only=True)
    if has_class and pretrained.eos_token is None:  # RoBERTa's and GPT-2's files leave the class to name it.
        with suppress(ValueError):  # No class is known.
            _name_special_tokens(pretrained, _read_by_class(path.parent).special_tokens_map)
    return pretrained


def _read_converted(path: Path, settings: Mapping[str, Any]) -> Any:
    """Converts one of `_CONVERTED_FILES`, and loads the result with the settings and templates beside it."""
    from transformers import PreTrainedTokenizerFast

    if is_tiktoken := path.name == "tiktoken.model":
        tokenizer, roles = _from_tiktoken(path, settings)
    else:
        tokenizer, roles = _from_tekken(path) if path.name == "tekken.json" else _from_sentencepiece(path, settings)
    with tempfile.TemporaryDirectory() as temporary:
        tokenizer.save(f"{temporary}/tokenizer.json", pretty=False)
        for name in _SETTINGS_FILES:
            if (source := path.with_name(name)).exists():
                Path(temporary, name).symlink_to(source.absolute())
        pretrained = PreTrainedTokenizerFast.from_pretrained(temporary, local_files_only=True)
    _name_special_tokens(pretrained, roles)
    bos, eos = settings.get("add_bos_token", not is_tiktoken), settings.get("add_eos_token", False)
    _add_bos_and_eos(pretrained, bos=bos, eos=eos)
    return pretrained


def _name_special_tokens(pretrained: Any, roles: Mapping[str, str]) -> None:
    """Fills the roles, such as `eos_token`, that the settings leave empty, with tokens that the vocabulary has."""
    for role, token in roles.items():
        if getattr(pretrained, role, None) is None and pretrained.backend_tokenizer.token_to_id(token) is not None:
            setattr(pretrained, role, token)


def _add_bos_and_eos(pretrained: Any, *, bos: bool, eos: bool) -> None:
    """Makes the tokenizer put its BOS before each text and its EOS after it, if it has them."""
    before = [pretrained.bos_token] if bos and pretrained.bos_token else []
    after = [pretrained.eos_token] if eos and pretrained.eos_token else []
    pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[(token, pretrained.convert_tokens_to_ids(token)) for token in {*before, *after}],
    )


def _from_tekken(path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Converts Mistral's format: tiktoken's ranked byte strings, numbered on from a block of special tokens."""
    content = read_json(path)
    config = content["config"]
    size, reserved = config["default_vocab_size"], config["default_num_special_tokens"]
    special = [each["token_str"] for each in content.get("special_tokens") or ()] or [*_TEKKEN_SPECIAL_TOKENS]
    special += [f"<SPECIAL_{id}>" for id in range(len(special), reserved)]
    ranked = (each["token_bytes"] for each in content["vocab"][: size - reserved])
    tokenizer = _from_ranks(enumerate(ranked, reserved), config["pattern"], dict(enumerate(special)))
    tokenizer.add_special_tokens(special)
    return tokenizer, {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def _from_tiktoken(path: Path, settings: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, str]]:
    """Converts Kimi's format: a line for each ranked byte string, and then special tokens that the settings name."""
    if "tokenization_kimi." not in str(settings.get("auto_map")):
        raise ValueError("only the model's own code says how it splits text, and only Kimi's way is known")
    ranked = [(int(rank), token) for token, rank in map(str.split, filter(None, path.read_text().splitlines()))]
    if [rank for rank, _ in ranked] != list(range(max(len(ranked), 256))):
        raise ValueError("some of its tokens are missing")
    named, ids = settings.get("added_tokens_decoder") or {}, range(len(ranked), len(ranked) + _KIMI_SPECIAL_TOKENS)
    added = {id: named.get(str(id)) or {"content": f"<|reserved_token_{id}|>", "special": True} for id in ids}
    if any(int(id) not in ids for id in named):
        raise ValueError("the special tokens of tokenizer_config.json do not follow its last token")
    tokenizer = _from_ranks(ranked, _KIMI_PATTERN, {id: token["content"] for id, token in added.items()})
    tokenizer.add_tokens(
        [AddedToken(each["content"], special=each.get("special", False), normalized=False) for each in added.values()]
    )
    return tokenizer, {}


def _from_ranks(ranked: Iterable[tuple[int, str]], pattern: str, special: Mapping[int, str]) -> Tokenizer:
    """Makes a tokenizer that encodes as tiktoken does, from each token's id and its bytes in Base64."""
    ids = {base64.b64decode(token).decode("latin-1").translate(BYTE_LETTERS): id for id, token in ranked}
    vocabulary = ids | {token: id for id, token in special.items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges_by_cost(ids), ignore_merges=True))
    set_byte_level(tokenizer, [pattern])
    return tokenizer


def _from_sentencepiece(path: Path, settings: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, str]]:
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto.FromString(path.read_bytes())  # type: ignore[no-untyped-call]
    trainer, pieces, kinds = model.trainer_spec, model.pieces, model.SentencePiece
    names = [piece.piece for piece in pieces]
    for id, token in (settings.get("added_tokens_decoder") or {}).items():
        if int(id) < len(names):  # Fine-tuning may give a reserved piece another name.
            names[int(id)] = token["content"]
    if trainer.model_type == trainer.BPE:
        costs = {name: -piece.score for name, piece in zip(names, pieces, strict=True) if piece.type == kinds.NORMAL}
        ids, unknown = {name: id for id, name in enumerate(names)}, names[trainer.unk_id]
        merges = merges_by_cost(costs)
        bpe = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
        tokenizer = Tokenizer(bpe)
    elif trainer.model_type == trainer.UNIGRAM:
        scores = [(name, piece.score) for name, piece in zip(names, pieces, strict=True)]
        tokenizer = Tokenizer(models.Unigram(scores, trainer.unk_id, trainer.byte_fallback))
    else:
        raise ValueError("its SentencePiece model is neither BPE nor unigram")
    _set_space_handling(tokenizer, model.normalizer_spec, settings)
    for name, piece in zip(names, pieces, strict=True):
        if piece.type in (kinds.UNKNOWN, kinds.CONTROL):
            tokenizer.add_special_tokens([name])
        elif piece.type == kinds.USER_DEFINED:
            tokenizer.add_tokens([AddedToken(name, normalized=SPACE in name)])
    roles = {"unk_token": trainer.unk_id, "bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    return tokenizer, {role: names[id] for role, id in roles.items() if id >= 0}


def _set_space_handling(tokenizer: Tokenizer, rules: Any, settings: Mapping[str, Any]) -> None:
    """Gives the tokenizer SentencePiece's normalization, with its space before a text's first word."""
    has_prefix = rules.add_dummy_prefix and settings.get("add_prefix_space") is not False
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:  # One space at the start may stay, to serve as the prefix.
        steps.append(normalizers.Replace(Regex(r" +\z|(?<= ) " + ("" if has_prefix else r"|\A ")), ""))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    if has_prefix:
        # Metaspace adds no prefix to a text that begins with one, and SentencePiece does. So it is added as a plain
        # space, of which normalizing has left none, and then marked.
        prefix = SPACE if rules.remove_extra_whitespaces else " "
        where = "always" if settings.get("legacy") else "first"  # The former is after each special token too.
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(prefix, where, split=False),
                pre_tokenizers.Metaspace(SPACE, "never", split=False),
            ]
        )
    tokenizer.decoder = sentencepiece_decoder(has_prefix=has_prefix)
