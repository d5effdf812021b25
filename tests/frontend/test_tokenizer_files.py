"""Each kind of tokenizer file gives the ids of the library that owns its format."""

import base64
import json
import random
import subprocess
import sys

import llguidance
import pytest
import sentencepiece
import tiktoken
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors

from nybble.core.errors import StartupError
from nybble.frontend.tokenizer import load_tokenizer
from tests.frontend.conftest import write_sentencepiece
from tests.support.tiny_tokenizer import CORPUS, write_tokenizer

_dice = random.Random(0)
TEXTS = [CORPUS, " the", "  the  end ", *("".join(_dice.choices("the quick 1.\né你😀ﬁ", k=20)) for _ in range(100))]
AS_LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"


def encode(tokenizer, text, special=True):
    return tokenizer.encode(text, add_special_tokens=special, field="prompt")


def train_sentencepiece(folder, **options):
    with (folder / "tokenizer.model").open("wb") as file:
        lines = [*CORPUS.splitlines(), "a    b        c"] * 3
        common = {"vocab_size": 360, "hard_vocab_limit": False, "byte_fallback": True, "model_type": "bpe"}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, minloglevel=2, num_threads=1, **common | options
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    "options",
    [
        AS_LLAMA | {"allow_whitespace_only_pieces": True},
        AS_LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "1."]},
        AS_LLAMA | {"model_type": "unigram"},
        {},
    ],
    ids=["llama", "gemma", "unigram", "normalizing"],
)
def test_tokenizer_model_alone_gives_the_ids_of_sentencepiece(tmp_path, options):
    oracle = train_sentencepiece(tmp_path, **options)
    tokenizer = load_tokenizer(tmp_path, required=True)
    assert (tokenizer.end_token_ids, tokenizer.special_ids) == ({oracle.eos_id()}, {0, 1, 2})
    for text in TEXTS:
        assert encode(tokenizer, text) == oracle.encode(text, add_bos=True)
        assert tokenizer.decode(oracle.encode(text)) == oracle.decode(oracle.encode(text))


def test_the_settings_beside_tokenizer_model_are_applied(tmp_path):
    oracle = train_sentencepiece(tmp_path, control_symbols=["<reserved>"], **AS_LLAMA)
    size, word = oracle.vocab_size(), oracle.encode("the")
    added = {"3": {"content": "<|turn|>", "special": True}, str(size): {"content": "<|end|>", "special": True}}
    write_settings(tmp_path, add_bos_token=False, legacy=True, eos_token="<|end|>", added_tokens_decoder=added)
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}")
    tokenizer = load_tokenizer(tmp_path, required=True)
    assert encode(tokenizer, "the<|turn|>the<|end|>") == [*word, 3, *word, size]
    assert tokenizer.end_token_ids == {size}
    assert tokenizer.require("").chat_template == "{{ eos_token }}"
    for_grammars = llguidance.LLTokenizer(tokenizer.require("").backend_tokenizer.to_str(), eos_token=size)
    assert for_grammars.decode_bytes(word) == b" the"


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[THINK]"]])
def test_tekken_json_alone_begins_a_text_with_its_bos(tmp_path, listed):
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"he", b" t", b"the", b" the", b"  ", b"ck", b"qu"]
    content = {
        "config": {"pattern": PATTERN, "default_vocab_size": 30 + len(tokens) - 1, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(tokens)],
        "special_tokens": listed and [{"rank": rank, "token_str": each} for rank, each in enumerate(listed)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    ranks = {token: rank for rank, token in enumerate(tokens[:-1])}  # The file holds more than the model has.
    oracle = tiktoken.Encoding("tekken", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    tokenizer = load_tokenizer(tmp_path, required=True)
    for text in TEXTS:
        assert encode(tokenizer, text) == [1, *(30 + rank for rank in oracle.encode(text))]
    assert encode(tokenizer, "<s>[THINK]" if listed else "<s>[INST]", special=False) == [1, 3]
    assert (tokenizer.end_token_ids, tokenizer.special_ids) == ({2}, set(range(30)))


def test_kimis_tiktoken_model_gives_the_ids_of_tiktoken_and_its_code_is_not_run(tmp_path):
    texts = [*TEXTS, "camelCase HTTPServer I'M éÉ", "the你好ひら々 12345\r\n/ é\u0301."]
    pairs = {data[at : at + size] for data in map(str.encode, texts) for at in range(len(data)) for size in (2, 3, 4)}
    tokens = sorted({*(bytes([byte]) for byte in range(256)), *pairs}, key=lambda token: (len(token), token))
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    size, named = len(tokens), {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|tool_call_begin|>": 13}
    added = {size + at: {"content": token, "special": at < 13} for token, at in named.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    write_settings(tmp_path, **settings)
    with pytest.raises(StartupError, match="only Kimi's way is known"):
        load_tokenizer(tmp_path, required=True)

    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    write_settings(tmp_path, tokenizer_class="TikTokenTokenizer", auto_map=code, **settings)
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*"))
    pattern = "|".join([r"[\p{Han}]+", *words, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
    ranks, special = {token: rank for rank, token in enumerate(tokens)}, {k: size + at for k, at in named.items()}
    oracle = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    tokenizer = load_tokenizer(tmp_path, required=True)
    for text in *texts, "a<|im_end|> b<|tool_call_begin|>":
        assert encode(tokenizer, text) == oracle.encode(text, allowed_special="all")
        assert tokenizer.decode(encode(tokenizer, text)) == text
    assert tokenizer.end_token_ids == {size + 1}
    assert tokenizer.special_ids == set(range(size, size + 256)) - {size + 13}


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (lambda folder: write_tokenizer(folder, 384), "LlamaTokenizerFast"),  # As the R1 distills have it.
        (lambda folder: write_tokenizer(folder, 384), "GemmaTokenizer"),
        (write_sentencepiece, "Qwen2Tokenizer"),
    ],
)
def test_tokenizer_json_wins_over_a_class_of_another_kind(tmp_path, write, named):
    write(tmp_path)
    write_settings(tmp_path, tokenizer_class=named)
    tokenizer, oracle = load_tokenizer(tmp_path, required=True), Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert encode(tokenizer, CORPUS) == oracle.encode(CORPUS).ids
    assert tokenizer.decode(encode(tokenizer, CORPUS, special=False)) == CORPUS


def write_byte_level(folder, post_processor):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([CORPUS], 300, show_progress=False, special_tokens=["<s>", "<pad>", "</s>", "<unk>"])
    tokenizer.post_processor = post_processor
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.encode("the", add_special_tokens=False).ids


@pytest.mark.parametrize(
    ("post_processor", "asked", "opening"),
    [
        (processors.ByteLevel(), True, [0]),  # As DeepSeek-R1 and its distills have it.
        (processors.ByteLevel(), False, []),
        (processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)]), True, [0]),
    ],
)
def test_a_bos_that_the_settings_ask_for_is_added_once(tmp_path, post_processor, asked, opening):
    word = write_byte_level(tmp_path, post_processor)
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    write_settings(tmp_path, tokenizer_class="LlamaTokenizerFast", add_bos_token=asked, **names)
    tokenizer = load_tokenizer(tmp_path, required=True)
    assert (encode(tokenizer, "the"), encode(tokenizer, "the", special=False)) == ([*opening, *word], word)
    assert tokenizer.bos_token_ids == opening


@pytest.mark.parametrize(("config", "ends"), [({"model_type": "roberta"}, {2}), ({"model_type": "gpt2"}, set())])
def test_special_tokens_that_only_the_class_names_count_if_the_file_has_them(tmp_path, config, ends):
    write_byte_level(tmp_path, processors.RobertaProcessing(("</s>", 2), ("<s>", 0)))
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(tmp_path, required=True)
    assert tokenizer.end_token_ids == ends
    assert tokenizer.require("").pad_token_id == (1 if ends else None)


@pytest.mark.parametrize("name", ["tokenizer.model", "tekken.json", "tiktoken.model"])
@pytest.mark.parametrize("content", ["", "{}", "IQ== 0\nIg== 1\n", "version https://git-lfs"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=name):
        load_tokenizer(tmp_path, required=True)


def test_the_servers_tokenizer_loads_without_pytorch_and_leaves_it_importable(folder):
    """transformers has no switch for this, so a new release of it could begin to import PyTorch again."""
    program = f"""
import importlib.util, pathlib, sys
from nybble.frontend.tokenizer import load_tokenizer
tokenizer = load_tokenizer(pathlib.Path({str(folder)!r}), required=True, without_pytorch=True)
tokenizer.require("").apply_chat_template([{{"role": "user", "content": "Hi"}}], tokenize=False)
assert "torch" not in sys.modules and importlib.util.find_spec("torch")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
