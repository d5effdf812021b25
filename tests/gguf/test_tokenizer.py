"""A GGUF's tokenizer gives llama.cpp's ids. tokenizer_cases.json records what llama.cpp made of these vocabularies."""

import json
from pathlib import Path

import llguidance
import msgspec
import pytest
from tokenizers import BertWordPieceTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode, import_protobuf

from nybble.checkpoint.gguf.header import Header
from nybble.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from nybble.checkpoint.gguf.tokenizer import tokenizer_files
from nybble.core.errors import StartupError
from nybble.frontend.tokenizer import load_tokenizer
from tests.frontend.test_tokenizer_files import AS_LLAMA, TEXTS, encode, train_sentencepiece
from tests.support.tiny_tokenizer import CORPUS

CASES = json.loads(Path(__file__).with_name("tokenizer_cases.json").read_text())
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def metadata_of(kind, tokens, types, **keys):
    keys |= {"model": kind, "tokens": tokens, "token_type": types}
    return {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level(texts=(), added=(), **keys):
    """Every part of a text is a token, so each word that the pre-tokenizer leaves becomes one."""
    letters = bytes_to_unicode()
    texts = ["".join(map(letters.get, text.encode())) for text in texts]
    parts = {text[start:stop] for text in texts for stop in range(len(text) + 1) for start in range(stop - 1)}
    parts = sorted(parts, key=lambda part: (len(part), part))
    merges = [f"{part[:cut]} {part[cut:]}" for part in parts for cut in range(1, len(part))]
    added = {"<bos>": CONTROL} | dict(added)
    tokens, types = [*letters.values(), *parts], [NORMAL] * (256 + len(parts))
    keys = {"pre": "qwen2", "merges": merges, "bos_token_id": len(tokens)} | keys
    return metadata_of("gpt2", [*tokens, *added], [*types, *added.values()], **keys)


def like_llama(kind="llama", **keys):
    """Its runs of spaces have equal scores, as Llama 2's have."""
    added = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|end|>": CONTROL, "<b>": USER_DEFINED}
    added["<|endoftext|>"] = CONTROL
    pieces = ["▁a", "ab", "bc", "▁ab", "abc", "\n\n", "a\n", "▁", "a", "b", "c", "\n", "▁▁", "▁▁▁▁", "▁▁▁", "▁" * 5]
    tokens = [*added, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = [-1e9 if token.startswith("▁▁") else -float(id) for id, token in enumerate(tokens)]
    return metadata_of(kind, tokens, [*added.values(), *[BYTE] * 256, *[NORMAL] * len(pieces)], scores=scores, **keys)


SENTENCEPIECE = {
    "llama": like_llama(),
    "gemma 3": like_llama(add_space_prefix=False, add_eos_token=True),
    "phi 3": like_llama(add_bos_token=False) | {"general.name": "Phi-3-mini"},
    "gemma 4": like_llama("gemma4", bos_token_id=1, add_bos_token=False, merges=["a \n", "b c", "▁ a", "a b", "\n \n"]),
}


def convert(metadata):
    return tokenizer_files(Header("model.gguf", metadata, {}, []))


def load(folder, metadata):
    for name, content in convert(metadata).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else msgspec.json.encode(content))
    return load_tokenizer(folder, required=True)


def test_every_pre_tokenizer_has_a_recording():
    assert sorted(name for names in CASES["words"] for name in names.split()) == sorted(PRE_TOKENIZERS)


@pytest.mark.parametrize("names", CASES["words"], ids=lambda names: names.split()[0])
def test_text_is_split_into_llama_cpps_words(tmp_path, names):
    for name in names.split():
        tokenizer = load(tmp_path, byte_level(CASES["texts"], pre=name))
        found = ["¦".join(tokenizer.decode([id]) for id in encode(tokenizer, text)) for text in CASES["texts"]]
        assert found == CASES["words"][names], name


@pytest.mark.parametrize(("name", "count"), [("llama-bpe", 1), ("tekken", 1), ("glm4", 1), ("qwen2", 2)])
def test_some_take_a_whole_word_that_no_merge_makes(tmp_path, name, count):
    tokenizer = load(tmp_path, byte_level(["ab"], pre=name, merges=["no such", "tokens"]))
    assert len(encode(tokenizer, "ab", special=False)) == count


@pytest.mark.parametrize("name", SENTENCEPIECE)
def test_sentencepiece_gives_llama_cpps_ids_and_decodes_them(tmp_path, name):
    tokenizer = load(tmp_path, SENTENCEPIECE[name])
    assert {text: encode(tokenizer, text) for text in CASES["ids"][name]} == CASES["ids"][name]
    ids = encode(tokenizer, text := "ab  é😀\n c", special=False)
    assert tokenizer.decode(ids) == text
    assert tokenizer.first_bytes(ids[0]) + b"".join(map(tokenizer.token_bytes, ids[1:])) == text.encode()
    for_grammars = llguidance.LLTokenizer(tokenizer.require("").backend_tokenizer.to_str(), eos_token=2)
    assert for_grammars.decode_bytes(for_grammars.tokenize_str(text)) == text.encode()


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", AS_LLAMA), ("t5", {"model_type": "unigram", "byte_fallback": False})]
)
def test_a_trained_model_gives_the_ids_of_sentencepiece(tmp_path, kind, options):
    oracle = train_sentencepiece(tmp_path, **options)
    model = import_protobuf().ModelProto.FromString(oracle.serialized_model_proto())
    tokens, types, scores = ([getattr(each, key) for each in model.pieces] for key in ("piece", "type", "score"))
    rules = model.normalizer_spec
    keys = {"precompiled_charsmap": list(rules.precompiled_charsmap), "unknown_token_id": 0, "eos_token_id": 2}
    keys |= {"remove_extra_whitespaces": rules.remove_extra_whitespaces, "add_space_prefix": True}
    tokenizer = load(tmp_path, metadata_of(kind, tokens, types, scores=scores, **keys))
    for text in TEXTS:
        assert encode(tokenizer, text) == oracle.encode(text, add_bos=kind == "llama", add_eos=kind == "t5")


def test_a_pair_is_joined_as_xlm_roberta_joins_it(tmp_path):
    keys = {"bos_token_id": 1, "eos_token_id": 2, "seperator_token_id": 2, "unknown_token_id": 0, "add_bos_token": True}
    pair = load(tmp_path, like_llama("t5", **keys)).pair
    assert pair.add_to([[7], [8]], None, "right") == ([1, 7, 2, 2, 8, 2], [0] * 6)


def test_a_pair_is_joined_as_modernbert_joins_it(tmp_path):
    keys = {"pre": "modern-bert", "eos_token_id": 257, "seperator_token_id": 257}
    keys |= {f"add_{role}_token": True for role in ("bos", "eos", "sep")}
    pair = load(tmp_path, byte_level(added={"[SEP]": CONTROL}, **keys) | {"general.architecture": "modern-bert"}).pair
    assert pair.add_to([[7], [8]], None, "right") == ([256, 7, 257, 8, 257], [0] * 5)


@pytest.mark.parametrize("lowercase", [True, False])
def test_word_piece_gives_the_ids_and_types_of_the_original(tmp_path, lowercase):
    trained = BertWordPieceTokenizer(lowercase=lowercase)
    trained.train_from_iterator([CORPUS], 200, show_progress=False)
    oracle = BertWordPieceTokenizer(ids := trained.get_vocab(), lowercase=lowercase)
    pieces = sorted(ids, key=ids.get)
    tokens = pieces[:5] + [piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces[5:]]
    keys = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3, "normalizer.lowercase": lowercase}
    tokenizer = load(tmp_path, metadata_of("bert", tokens, [CONTROL] * 5 + [NORMAL] * (len(ids) - 5), **keys))
    for text in *TEXTS, "The Quíck [MASK]":
        assert encode(tokenizer, text) == oracle.encode(text).ids
    texts, expected = [encode(tokenizer, text, special=False) for text in ("the", "a b")], oracle.encode("the", "a b")
    assert tokenizer.pair.add_to(texts, None, "right") == (expected.ids, expected.type_ids)


@pytest.mark.parametrize(
    ("others", "keys", "ends"),
    [
        (["<|im_end|>", "<|endoftext|>", "<|im_start|>"], {}, ["<|im_end|>", "<|endoftext|>"]),
        (["<a>", "<b>", "<c>"], {"eot_token_id": 257, "eom_token_id": 258}, ["<a>", "<b>"]),
        (["<|end|>", "<|return|>", "<|call|>"], {"eos_token_id": 258}, ["<|return|>", "<|call|>"]),
        (["<|end|>"], {"eos_token_id": 2**32 - 1}, ["<|end|>"]),
        (["</s>", "<eos>", "<turn|>", "<|tool_response>"], {}, ["<eos>", "<turn|>", "<|tool_response>"]),
        (["</s>", "<eos>", "<end_of_turn>"], {}, ["<eos>", "<end_of_turn>"]),
        (["<|user|>", "<|observation|>", "<|assistant|>"], {}, ["<|user|>", "<|observation|>"]),
        (["<|user|>", "<|end|>", "</s>"], {}, ["<|end|>", "</s>"]),
        (["[EOS]", "<|im_end|>", "<|im_user|>", "[EOT]"], {}, ["[EOS]", "<|im_end|>", "[EOT]"]),
        (["]~b]", "[e~["], {}, ["[e~["]),
    ],
)
def test_end_tokens_are_known_by_their_role_or_their_text(others, keys, ends):
    metadata = byte_level(added=dict.fromkeys(others, CONTROL), **keys)
    ids = convert(metadata)["generation_config.json"]["eos_token_id"]
    assert sorted(metadata["tokenizer.ggml.tokens"][id] for id in ids) == sorted(ends)


def test_only_control_tokens_are_hidden_and_padding_is_no_token(tmp_path):
    added = {"<think>": USER_DEFINED, "": NORMAL, "<|im_end|>": USER_DEFINED, "[PAD260]": UNUSED}
    tokenizer = load(tmp_path, byte_level(added=added, padding_token_id=0, eos_token_id=259))
    assert encode(tokenizer, "!<think><|im_end|>") == [0, 257, 259]
    assert (tokenizer.special_ids, tokenizer.end_token_ids, tokenizer.token_bytes(260)) == ({256, 259}, {259}, b"")


def test_templates_and_sampling_defaults_come_from_the_metadata(tmp_path):
    metadata = byte_level() | {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    for name in "", ".tool_use", ".../outside":
        metadata[f"tokenizer.chat_template{name}"] = "{{ bos_token }}" + name
    pretrained, chat = load(tmp_path, metadata).require(""), [{"role": "user", "content": "Hi"}]
    assert set(pretrained.chat_template) == {"default", "tool_use"}
    assert pretrained.apply_chat_template(chat, tokenize=False) == "<bos>"
    assert pretrained.apply_chat_template(chat, [{"type": "function"}], tokenize=False) == "<bos>.tool_use"
    assert convert(metadata)["generation_config.json"] == {"eos_token_id": [], "temperature": 0.6, "top_k": 20}
    metadata["tokenizer.ggml.suppress_tokens"] = [3, 2]
    assert convert(metadata)["generation_config.json"]["suppress_tokens"] == [3, 2]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (byte_level(pre="new"), "pre-tokenizer 'new'"),
        (like_llama("rwkv"), "kind 'rwkv'"),
        (byte_level(add_eos_token=True), "eos_token_id"),
        (like_llama() | {"tokenizer.ggml.scores": [0.0]}, "1 in tokenizer.ggml.scores"),
        (like_llama() | {"tokenizer.ggml.scores": [float("nan")] * 300}, "not a number"),
        (like_llama("t5", precompiled_charsmap=[255] * 8), "precompiled_charsmap"),
    ],
)
def test_what_cannot_be_read_is_named(metadata, message):
    with pytest.raises(StartupError, match=message):
        convert(metadata)
