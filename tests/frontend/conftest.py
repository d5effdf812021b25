import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from nybble.frontend.tokenizer import load_tokenizer
from tests.support.scripted import frontend_for
from tests.support.tiny_tokenizer import write_tokenizer


def write_sentencepiece(folder):
    """As Llama 2 and Mistral have it: a start token, a space before the first word, and bytes for the unknown."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé�", "▁a", "▁▁", "ab", "▁ab"]
    merges = [("▁", "a"), ("▁a", "b"), ("a", "b"), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("byte_level"), 384)
    return load_tokenizer(folder, required=True)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    write_sentencepiece(folder := tmp_path_factory.mktemp("sentencepiece"))
    return load_tokenizer(folder, required=True)


@pytest.fixture
def folder(tmp_path):
    """A model's small files."""
    write_tokenizer(tmp_path, 384)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return tmp_path


@pytest.fixture
def make_frontend(folder):
    """For a model with 400 ids and a context of 64."""

    def make(generation=None, **options):
        if generation is not None:
            (folder / "generation_config.json").write_text(json.dumps(generation))
        return frontend_for(folder, 400, 64, **options)

    return make
