"""Headers: read as the `gguf` package reads them, and refused with one message when they are bad."""

import random
import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFEndian, GGUFReader, GGUFValueType, GGUFWriter

from nybble.checkpoint.files import locate
from nybble.checkpoint.gguf import header
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.frontend.input_processor import read_assets
from nybble.planning.inventory import take_inventory
from tests.support.gguf_files import random_blocks

LARGEST = 2**64 - 1


def parse(content):
    return header.read_header("model.gguf", "model.gguf", len(content), lambda start, stop: content[start:stop])


def start(path, **options):
    """All that a start does with a file before it reads weights."""
    settings, files = Settings(model=str(path), **options), locate(str(path))
    return take_inventory(settings, Path(files.folder), from_config=False), read_assets(settings, files)


def refusal(path, **options):
    with pytest.raises(StartupError) as error:
        start(path, **options)
    message = str(error.value)
    assert path.name in message and "nybble/gguf" not in message and "\n" not in message
    return message


def test_it_reads_what_the_package_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_READ", 5)  # So that values lie across reads.
    writer = GGUFWriter(path := tmp_path / "model.gguf", "test")
    writer.add_custom_alignment(256)
    for kind in set(GGUFValueType) - {GGUFValueType.ARRAY}:
        value = {"STRING": "é語", "BOOL": True, "FLOAT32": 0.5}.get(kind.name, -100 if kind.name[0] == "I" else 200)
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, GGUFValueType.ARRAY, kind)
    for axes in range(1, 5):
        writer.add_tensor(f"tensor{axes}", np.zeros((2, 3, 4, 5)[:axes], np.float16))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    ours, theirs = parse(path.read_bytes()), GGUFReader(path)
    assert ours.metadata == {key: each.contents() for key, each in theirs.fields.items() if "GGUF." not in key}
    assert [(each.name, each.type, each.shape, each.start, each.size) for each in ours.tensors.values()] == [
        (each.name, each.tensor_type.name, each.data.shape, each.data_offset, each.n_bytes) for each in theirs.tensors
    ]


def patched(content, after, skip, layout, value):
    """Overwrites a number that lies `skip` bytes after some text."""
    content = bytearray(content)
    struct.pack_into(f"<{layout}", content, content.index(after) + len(after) + skip, value)
    return bytes(content)


QUERY = b"attn_q.weight"  # Its name is followed by 4 bytes of axes, 16 of shape, 4 of type and 8 of offset.
BAD_BYTES = {
    "empty": (lambda _: b"", "truncated.*download it again"),
    "half a header": (lambda whole: whole[:3000], "header is not whole"),
    "a byte short": (lambda whole: whole[:-1], r"has [\d,]+ bytes, and its header describes.*download it again"),
    "pointer": (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "page": (lambda _: b"\n<!DOCTYPE html><html>", "web page.*/resolve/"),
    "ggml": (lambda whole: b"tjgg" + whole, "GGML format"),
    "zeros": (lambda whole: bytes(len(whole)), "not a GGUF"),
    "version 1": (lambda whole: patched(whole, b"GGUF", 0, "I", 1), "version 1.*newer GGUF"),
    "version 4": (lambda whole: patched(whole, b"GGUF", 0, "I", 4), "version 4.*upgrade"),
    "tensors": (lambda whole: patched(whole, b"GGUF", 4, "Q", LARGEST), "declares 18,446.* tensors"),
    "keys": (lambda whole: patched(whole, b"GGUF", 12, "Q", 2**40), "declares .* keys"),
    "tokens": (lambda whole: patched(whole, b"ggml.tokens", 8, "Q", 2**40), "declares .* items"),
    "string": (lambda whole: patched(whole, b"general.name", 4, "Q", LARGEST), "not whole"),
    "nested": (lambda whole: patched(whole, b"ggml.tokens", 4, "I", 9), "unknown kind 9"),
    "axes": (lambda whole: patched(whole, QUERY, 0, "I", 2**31), "declares .* axes"),
    "part of a block": (lambda whole: patched(whole, QUERY, 4, "Q", 128), "type Q4_K cannot have"),
    "huge": (lambda whole: patched(whole, QUERY, 12, "Q", 2**60), "overlap"),
    "unknown type": (lambda whole: patched(whole, QUERY, 20, "I", 77), "type 77, which is unknown.*Q4_K_M"),
    "ik's type": (lambda whole: patched(whole, QUERY, 20, "I", 139), "ik_llama.cpp.*Q4_K_M"),
    "repacked": (lambda whole: patched(whole, QUERY, 20, "I", 31), "dropped.*Q4_K_M"),
    "misaligned": (lambda whole: patched(whole, QUERY, 24, "Q", 7), "not aligned"),
    "overlapping": (lambda whole: patched(whole, QUERY, 24, "Q", 0), "overlap"),
    "twice": (lambda whole: whole.replace(QUERY, b"attn_k.weight"), "two tensors of one name"),
}


@pytest.mark.parametrize("fault", BAD_BYTES)
def test_a_damaged_file_is_explained(tiny, tmp_path, fault):
    damage, phrase = BAD_BYTES[fault]
    path = tiny.write(tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=phrase):
        raise StartupError(refusal(path))


def test_a_big_endian_file_is_explained(tiny, tmp_path):
    assert "big-endian" in refusal(tiny.write(tmp_path / "model.gguf", endianess=GGUFEndian.BIG))


VECTOR = "F32", np.ones(256, np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "phrase"),
    [
        ({"general.architecture": "rwkv7"}, {}, "rwkv7"),
        ({"general.type": "adapter"}, {}, "LoRA adapter.*--lora-modules"),
        ({"general.type": "imatrix"}, {}, "importance matrix"),
        ({"general.architecture": "clip"}, {}, "an mmproj.*beside"),
        ({"general.alignment": 0}, {}, "alignment"),
        ({"qwen3.block_count": 2**31 - 1}, {}, "block_count is 2,147,483,647"),
        ({"qwen3.attention.key_length": 2**31 - 2}, {}, "more than its tensors can hold"),
        ({"qwen3.block_count": "two"}, {}, "qwen3.block_count"),
        ({"qwen3.embedding_length": None}, {}, "lacks the key qwen3.embedding_length"),
        ({"qwen3.attention.head_count_kv": 3}, {}, "head"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "rwkv.*--tokenizer"),
        ({}, {"blk.0.ffn_up.weight": None}, "no tensor for .*up_proj"),
        ({}, {"blk.0.new.weight": VECTOR}, "blk.0.new.weight"),
        ({}, {"blk.0.attn_q_norm.weight": VECTOR}, r"has shape \[256\], but should have \[64\]"),
        ({}, {"blk.0.attn_q.weight": ("I8", np.zeros((256, 256), np.int8))}, "type I8.*Q4_K_M"),
    ],
)
def test_what_is_no_model_that_is_served_is_explained(tiny, tmp_path, metadata, tensors, phrase):
    with pytest.raises(StartupError, match=phrase):
        raise StartupError(refusal(tiny.changed(metadata, tensors).write(tmp_path / "model.gguf")))


def test_an_endless_header_takes_bounded_memory():
    start = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + struct.pack("<IQ", 8, 2**39)
    tracemalloc.start()
    try:
        with pytest.raises(StartupError, match="no end"):
            header.read_header("x", "x", 2**40, lambda at, stop: start[at:stop].ljust(stop - at, b"\0"))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_mutated_bytes_are_refused_or_describe_tensors_within_the_file(tiny, tmp_path):
    short = {key: value[:4] for key, value in tiny.metadata.items() if isinstance(value, list)}
    whole = tiny.changed(short).write(tmp_path / "model.gguf").read_bytes()
    generator, length, accepted = random.Random(0), parse(whole).parts[0].header_size, 0
    for _ in range(2000):
        changed = bytearray(whole[:length])
        for _ in range(generator.randint(1, 3)):
            at, size = generator.randrange(length), generator.choice([1, 4, 8])
            new = generator.choice([bytes(size), b"\xff" * size, generator.randbytes(size)])
            changed[at : at + generator.choice([size, size, size, 0])] = new
        with suppress(StartupError):
            found, accepted = parse(content := bytes(changed) + whole[length:]), accepted + 1
            end = found.parts[0].header_size
            for tensor in sorted(found.tensors.values(), key=lambda each: each.start):
                assert end <= tensor.start < tensor.start + tensor.size <= len(content)
                end = tensor.start + tensor.size
    assert 50 < accepted < 1000


ODD_VALUES = [None, 0, 1, -1, 3, 2**31 - 1, -0.5, 1e30, float("nan"), True, "x", [0], [2**31 - 1] * 3, ["a b"]]


def test_mutated_metadata_starts_or_is_refused(tiny, tmp_path):
    generator, refused = random.Random(0), 0
    small = tiny.changed(tensors={"output.weight": ("Q4_0", random_blocks("Q4_0", (400, 256)))})
    for _ in range(120):
        keys = generator.sample(list(small.metadata)[1:], generator.randint(1, 2))
        path = small.changed({key: generator.choice(ODD_VALUES) for key in keys}).write(tmp_path / "model.gguf")
        try:
            start(path)
        except StartupError as error:
            refused += 1
            assert "nybble/gguf" not in str(error)
    assert 60 < refused < 120
