"""Damaged and mismatched checkpoints: each gives one message, which names the file or tensor."""

import json
import re
import resource
import shutil

import psutil
import pytest
import torch
from safetensors import SafetensorError, safe_open

from nybble.checkpoint.tensors import Tensors
from nybble.core.errors import StartupError

UP = "model.layers.0.mlp.up_proj"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
TENSORS = [
    ("float", f"{UP}.weight"),
    ("float", "model.norm.weight"),
    ("awq", "model.layers.0.self_attn.q_proj.bias"),
    *(("awq", f"{UP}.{part}") for part in ("qweight", "qzeros", "scales")),
    *(("gptq-actorder", f"{UP}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx")),
    *(("ct-asymmetric", f"{UP}.weight_{part}") for part in ("packed", "scale", "shape", "zero_point")),
    ("ct-actorder", f"{UP}.weight_g_idx"),
]


def refused(*phrases):
    return pytest.raises(StartupError, match=".*".join(map(re.escape, phrases)))


@pytest.mark.parametrize(("weight_format", "name"), TENSORS)
def test_a_misshapen_mistyped_or_missing_tensor_is_found_from_headers(tiny, weight_format, name):
    model = tiny(weight_format)
    original = model.tensors()[name]
    model.change(name, lambda _: original[:-1])
    with refused(name, "model.safetensors has shape", "should have"):
        model.describe()
    model.change(name, lambda _: original.double())
    with refused(name, "model.safetensors has type F64"):
        model.describe()
    model.change(name, lambda _: None)
    with refused(f"{name} is missing"):
        model.describe()


@pytest.mark.parametrize(
    ("weight_format", "name"),
    [
        ("float", "model.layers.1.input_layernorm.weight"),
        ("float", f"{UP}.bias"),
        ("awq", f"{UP}.weight"),
        ("awq", f"{UP}.g_idx"),
        ("ct", f"{UP}.input_scale"),
        ("float", "lm_head_2.weight"),
    ],
)
def test_a_surplus_tensor(tiny, weight_format, name):
    model = tiny(weight_format)
    model.change(name, lambda _: torch.ones(320))
    with refused(f"no place for tensor {name}"):
        model.describe(ignored=["lm_head"])


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file(tiny, length):
    model = tiny()
    model.path.write_bytes(model.path.read_bytes()[:length])
    with refused("model.safetensors is truncated", "download it again"):
        model.open()


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": {"dtype": "F32", "shape": [2]}},
        {"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}},
        {"a": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}},
        {name: {"dtype": "I64", "shape": [], "data_offsets": [0, 8]} for name in "ab"},
    ],
)
def test_a_header_that_safetensors_refuses(tiny, header):
    model, text = tiny(), json.dumps(header).encode()
    model.path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(SafetensorError):
        safe_open(model.path, framework="numpy")
    with refused("model.safetensors is truncated or damaged"):
        model.open()


def test_a_file_that_is_too_large_to_map_is_read_a_tensor_at_a_time(tmp_path):
    size = 2**36  # The file is sparse.
    parts = {"small": ("F32", [2], [0, 8]), "large": ("I8", [size], [8, 8 + size])}
    keys = "dtype", "shape", "data_offsets"
    text = json.dumps({name: dict(zip(keys, part, strict=True)) for name, part in parts.items()}).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + 8 + size)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size // 2, before[1]))
    try:
        assert Tensors(tmp_path).read("small").tolist() == [0, 0]
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_git_lfs_pointer(tiny, name):
    model = tiny()
    (model.folder / name).write_text(LFS_POINTER)
    with refused(f"{name} is a Git LFS pointer", "git lfs pull"):
        model.open()


def test_an_absent_shard_and_a_broken_index(tiny):
    model = tiny()
    model.shard()
    (model.folder / "model-00002-of-00002.safetensors").unlink()
    with refused("lacks model-00002-of-00002.safetensors", "1 of 2"):
        model.open()
    (model.folder / "model.safetensors.index.json").write_text('{"weight_map": []}')
    with refused("model.safetensors.index.json has no weight_map"):
        model.open()


def test_two_sets_of_weights(tiny):
    model = tiny("gptq-old")
    shutil.copy(model.folder / "gptq_model-4bit-64g.safetensors", model.folder / "copy.safetensors")
    with refused("is in both", "copy.safetensors", "gptq_model-4bit-64g.safetensors"):
        model.open()


def test_pickles_or_no_weights(tiny):
    model = tiny()
    model.path.rename(model.folder / "pytorch_model.bin")
    with refused("pytorch_model.bin", "Convert them to safetensors"):
        model.open()
    (model.folder / "pytorch_model.bin").rename(model.folder / "training_args.bin")
    with refused("has no model.safetensors", "--load-format dummy"):
        model.open()
    (model.folder / "training_args.bin").rename(model.folder / "consolidated.safetensors")
    with refused("only consolidated weights", "Hugging Face layout"):
        model.open()


@pytest.mark.parametrize(
    ("weight_format", "settings", "phrases"),
    [
        ("awq", None, ["qweight", "stored as AWQ or GPTQ", "describes float"]),
        (
            "ct",
            {"quant_method": "awq"} | dict.fromkeys(["format", "config_groups", "ignore", "quantization_status"]),
            ["weight_packed", "stored as compressed-tensors", "describes awq"],
        ),
        ("awq", {"quant_method": "gptq", "version": None}, ["qweight", "has shape [128, 16]", "[16, 128]", "GPTQ"]),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, ["qweight", "has shape [16, 128]", "AWQ"]),
        ("gptq", {"bits": 8}, ["qweight", "8 bits"]),
        ("awq", {"group_size": 32}, ["qzeros", "groups of 32"]),
        ("gptq-mixed", {"dynamic": None}, ["down_proj.qweight", "4 bits"]),
        ("gptq", {"dynamic": {"down_proj": {"group_size": 72}}}, ["more than one of the config's group sizes"]),
    ],
)
def test_a_config_that_describes_other_tensors(tiny, weight_format, settings, phrases):
    with refused(*phrases):
        tiny(weight_format).describe(quantization_config=settings)


@pytest.mark.parametrize(
    ("word", "label", "remedy"), [(-0x77777778, "gptq", "gptq_v2"), (0x77777777, "gptq_v2", "gptq")]
)
def test_symmetric_gptq_under_the_other_versions_name(tiny, word, label, remedy):
    model = tiny("gptq")
    model.change(f"{UP}.qzeros", lambda zeros: zeros.fill_(word))
    with refused(f"{UP}.qzeros", f'"checkpoint_format": "{remedy}"'):
        model.open(quantization_config={"checkpoint_format": label}).read_linear(UP, 128, 320, False)


@pytest.mark.parametrize(
    ("weight_format", "part", "value"),
    [
        ("gptq", "g_idx", 2),
        ("gptq", "g_idx", 1),
        ("gptq", "g_idx", -1),
        ("ct-actorder", "weight_g_idx", 2**31 - 1),
        ("ct", "weight_shape", 319),
    ],
)
def test_an_impossible_value(tiny, weight_format, part, value):
    model = tiny(weight_format)
    model.change(f"{UP}.{part}", lambda tensor: tensor.index_fill(0, torch.tensor([0]), value))
    with refused(f"{UP}.{part}", "should"):
        model.open().read_linear(UP, 128, 320, False)
