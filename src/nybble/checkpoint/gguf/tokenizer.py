"""Writes a GGUF's vocabulary, chat templates and end tokens as the files that a Hugging Face checkpoint has.

The tokenizers library describes the steps around the vocabulary. The vocabulary itself goes straight into the JSON,
since building it here too would double the time that it takes to load.
"""

import logging
import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nybble.checkpoint.bpe import SPACE, merges_by_cost, sentencepiece_decoder, set_byte_level
from nybble.checkpoint.gguf.header import Header
from nybble.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from nybble.checkpoint.gguf.vocabulary import Vocabulary
from nybble.core.errors import StartupError

log = logging.getLogger(__name__)

Json = dict[str, Any]

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tokenizer_files(model: Header) -> dict[str, Any]:
    """The content of each file, by its name. A string is written as it is, and anything else as JSON."""
    if (kind := model.get("tokenizer.ggml.model", str)) not in _KINDS:
        raise StartupError(f"{model.name} has a tokenizer of the kind {kind!r:.60}, which Nybble does not read.")
    vocabulary, steps = Vocabulary(model), Tokenizer(models.BPE())
    parts = _KINDS[kind](vocabulary, steps)
    roles = {f"{name}_token": vocabulary.id_of(role) for name, role in _ROLES.items()}
    # transformers makes a control token of whatever is named here, so an ordinary token is not.
    settings: Json = {name: vocabulary.tokens[id] for name, id in roles.items() if id in vocabulary.added}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "token_type_ids"]}
    return {
        "tokenizer.json": msgspec.json.decode(steps.to_str()) | parts | {"added_tokens": _added_tokens(vocabulary)},
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": vocabulary.end_ids} | _sampling_defaults(model),
        **_chat_templates(model),
    }


def _sampling_defaults(model: Header) -> Json:
    given = {name: model.get(f"general.sampling.{key}", int | float, None) for key, name in _SAMPLING.items()}
    given["suppress_tokens"] = model.get("tokenizer.ggml.suppress_tokens", list[int], None)
    return {name: value for name, value in given.items() if value is not None}


def _byte_level_bpe(vocabulary: Vocabulary, steps: Tokenizer) -> Json:
    model = vocabulary.model
    name = model.get("tokenizer.ggml.pre", str, "") or "default"
    if (pre := PRE_TOKENIZERS.get(name)) is None:
        raise StartupError(f"{model.name} has the pre-tokenizer {name!r:.60}, which Nybble does not know.")
    if name == "default":
        log.warning("%s does not say how text is split, which may worsen answers. Use --tokenizer.", model.name)
    set_byte_level(steps, pre.patterns)
    return {
        "model": _bpe(vocabulary, _listed_merges(vocabulary)) | {"ignore_merges": pre.ignore_merges},
        "post_processor": _around_texts(vocabulary, bos=pre.adds_bos, eos=False),
    }


def _sentencepiece_bpe(vocabulary: Vocabulary, steps: Tokenizer) -> Json:
    _mark_spaces(steps, [], has_prefix=vocabulary.flag("add_space_prefix", True))
    costs = {token: -score for token, score in zip(vocabulary.tokens, _scores(vocabulary), strict=True)}
    unknown = vocabulary.tokens[vocabulary.require("unknown")]
    return {
        "model": _bpe(vocabulary, merges_by_cost(costs)) | {"byte_fallback": True, "unk_token": unknown},
        "post_processor": _around_texts(vocabulary, bos=True, eos=False),
    }


def _gemma4_bpe(vocabulary: Vocabulary, steps: Tokenizer) -> Json:
    """SentencePiece's marks and byte fallback, with listed merges."""
    _mark_spaces(steps, [], has_prefix=False)
    steps.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    bos = [vocabulary.require("bos")]  # The model needs it, though its first files say otherwise.
    return {
        "model": _bpe(vocabulary, _listed_merges(vocabulary)) | {"byte_fallback": True},
        "post_processor": _template(vocabulary, bos, bos, []),
    }


def _unigram(vocabulary: Vocabulary, steps: Tokenizer) -> Json:
    first: list[normalizers.Normalizer] = [normalizers.NFC()] if vocabulary.flag("normalizer.nfc", False) else []
    byte = Annotated[int, Meta(ge=-128, le=255)]
    if table := vocabulary.model.get("tokenizer.ggml.precompiled_charsmap", list[byte], None):
        first.append(_precompiled(vocabulary.model, bytes(each & 255 for each in table)))
    if joins_spaces := vocabulary.flag("remove_extra_whitespaces", False):
        first += (normalizers.Replace(Regex(spaces), "") for spaces in ("(?<![^ ]) ", r" \z"))
    _mark_spaces(steps, first, has_prefix=joins_spaces or vocabulary.flag("add_space_prefix", False))
    scored = list(zip(vocabulary.tokens, _scores(vocabulary), strict=True))
    return {
        "model": {"type": "Unigram", "vocab": scored, "unk_id": vocabulary.require("unknown")},
        "post_processor": _around_texts(vocabulary, bos=False, eos=True),
    }


def _word_piece(vocabulary: Vocabulary, steps: Tokenizer) -> Json:
    lowercase = vocabulary.flag("normalizer.lowercase", True)
    strip_accents = vocabulary.flag("normalizer.strip_accents", lowercase)
    steps.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    steps.pre_tokenizer, steps.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
    first, separator, unknown = map(vocabulary.require, ("bos", "seperator", "unknown"))
    options = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "model": {"type": "WordPiece", "vocab": vocabulary.ids, "unk_token": vocabulary.tokens[unknown]} | options,
        "post_processor": {
            "type": "BertProcessing",
            "cls": (vocabulary.tokens[first], first),
            "sep": (vocabulary.tokens[separator], separator),
        },
    }


# Each sets the steps that are small, and returns the other parts of tokenizer.json.
_KINDS: dict[str, Callable[[Vocabulary, Tokenizer], Json]] = {
    "gpt2": _byte_level_bpe,
    "llama": _sentencepiece_bpe,
    "gemma4": _gemma4_bpe,
    "t5": _unigram,
    "bert": _word_piece,
}


def _bpe(vocabulary: Vocabulary, merges: list[tuple[str, str]]) -> Json:
    return {"type": "BPE", "vocab": vocabulary.ids, "merges": merges}


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """The file's merges, without those that the tokenizers library would refuse since they name no token."""
    ids, listed = vocabulary.ids, vocabulary.model.get("tokenizer.ggml.merges", list[str])
    parts = (merge.partition(" ") for merge in dict.fromkeys(listed))
    return [(left, right) for left, _, right in parts if left in ids and right in ids and left + right in ids]


def _scores(vocabulary: Vocabulary) -> list[float]:
    scores = vocabulary.per_token("scores", list[float], 0)
    if not all(map(math.isfinite, scores)):
        raise vocabulary.model.invalid("a token's score is not a number")
    return scores


def _mark_spaces(steps: Tokenizer, first: list[normalizers.Normalizer], *, has_prefix: bool) -> None:
    """Writes spaces as SentencePiece does. As in llama.cpp, the prefix also follows each added token."""
    prefix = [normalizers.Prepend(SPACE)] if has_prefix else []
    steps.normalizer = normalizers.Sequence([*first, *prefix, normalizers.Replace(" ", SPACE)])
    steps.decoder = sentencepiece_decoder(has_prefix=has_prefix)


def _precompiled(model: Header, table: bytes) -> normalizers.Normalizer:
    """SentencePiece's normalization table: the size of a trie, the trie, and the texts that it points into."""
    size = int.from_bytes(table[:4], "little")
    try:
        if not 0 < size < len(table) - 4:
            raise ValueError
        normalizer = normalizers.Precompiled(table)
    except Exception:  # The tokenizers library raises nothing narrower.
        raise model.invalid("its tokenizer.ggml.precompiled_charsmap is damaged") from None
    return normalizer


def _around_texts(vocabulary: Vocabulary, *, bos: bool, eos: bool) -> Json:
    """Adds BOS and EOS as the file says, or else as given.

    With an EOS, a pair is joined as RoBERTa joins it. ModernBERT has only the EOS between the two, as BERT has.
    """
    before = [vocabulary.require("bos")] if vocabulary.flag("add_bos_token", bos) else []
    after = [vocabulary.require("eos")] if vocabulary.flag("add_eos_token", eos) else []
    if vocabulary.model.architecture == "modern-bert":
        return _template(vocabulary, before, after, after)
    separator = vocabulary.id_of("seperator") if vocabulary.flag("add_sep_token", bool(after)) else None
    return _template(vocabulary, before, after + (before if separator is None else [separator]), after)


def _template(vocabulary: Vocabulary, before: list[int], between: list[int], after: list[int]) -> Json:
    def pieces(*items: int | str) -> list[Json]:
        """An item is a token's id, or the letter of a text."""
        return [
            {"Sequence" if each in ("A", "B") else "SpecialToken": {"id": str(each), "type_id": 0}} for each in items
        ]

    used = before + between + after
    return {
        "type": "TemplateProcessing",
        "single": pieces(*before, "A", *after),
        "pair": pieces(*before, "A", *between, "B", *after),
        "special_tokens": {str(id): {"id": str(id), "ids": [id], "tokens": [vocabulary.tokens[id]]} for id in used},
    }


def _added_tokens(vocabulary: Vocabulary) -> list[Json]:
    """GGUF does not record which tokens swallow the spaces after them. llama.cpp knows Phi-3's by the model's name."""
    is_phi3 = bool(re.search("phi-?3", vocabulary.model.get("general.name", str, "").lower()))
    plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    return [
        {"id": id, "content": (token := vocabulary.tokens[id]), "special": is_control}
        | {"rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")}
        | plain
        for id, is_control in sorted(vocabulary.added.items())
    ]


def _chat_templates(model: Header) -> dict[str, str]:
    files = {}
    for key in model.metadata:
        if found := re.fullmatch(r"tokenizer\.chat_template(?:\.(\w{1,64}))?", key, re.ASCII):
            name = f"additional_chat_templates/{found[1]}" if found[1] else "chat_template"
            files[f"{name}.jinja"] = model.get(key, str)
    if (rerank := "additional_chat_templates/rerank.jinja") in files:
        files[rerank] = _as_score_template(files[rerank])
    return {name: template for name, template in files.items() if template}


def _as_score_template(text: str) -> str:
    """llama.cpp's template for reranking is plain text with two blanks. Jinja drops a last newline, so one is added."""
    return (
        re.sub("{(query|document)}", r"{{ (messages | selectattr('role', 'eq', '\1') | first).content }}", text) + "\n"
    )
