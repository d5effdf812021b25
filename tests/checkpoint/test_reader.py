"""Checkpoints that must load, and give back exactly what was stored."""

import json
import os
import struct
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from nybble.checkpoint.tensors import Tensors
from tests.support.checkpoints import RECIPES, WEIGHT_FORMATS
from tests.support.packers import Recipe

UP = "model.layers.0.mlp.up_proj"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_every_format_is_read_exactly(tiny, weight_format):
    checkpoint = tiny(weight_format).assert_reads_exactly()
    assert checkpoint.describe_linear(UP, 128, 320, False).is_float == (weight_format == "float")
    assert checkpoint.describe_linear("lm_head", 128, 384, False).is_float != weight_format.endswith("-head")
    assert checkpoint.has("lm_head")


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_every_family_is_read_from_shards_that_divide_its_modules(tiny, family):
    model = tiny("gptq-actorder", family)
    model.shard()
    model.assert_reads_exactly()


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("awq", group_size=-1, symmetric=False),
        Recipe("gptq", symmetric=False, act_order=True),
        Recipe("gptq", bits=8, group_size=256, v2=True),
        *(Recipe("gptq", bits=b, symmetric=False, word_bits=w) for b in (4, 8) for w in (8, 16, 64)),
        Recipe("compressed-tensors", symmetric=False, act_order=True),
        Recipe("compressed-tensors", group_size=-1, symmetric=False, head=True),
        Recipe("compressed-tensors", bits=8, symmetric=False, old=True),
    ],
    ids=repr,
)
def test_sizes_need_not_fill_a_word_or_a_group(tiny, monkeypatch, recipe):
    monkeypatch.setitem(RECIPES, "odd", recipe)
    tiny("odd", intermediate_size=203).assert_reads_exactly()


@pytest.mark.parametrize("weight_format", ["gptq-mixed", "ct-mixed"])
def test_each_module_has_its_own_bits_and_group_size(tiny, weight_format):
    checkpoint = tiny(weight_format).open()
    up, down = checkpoint.describe_linear(UP, 128, 320, False), checkpoint.describe_linear(DOWN, 320, 128, False)
    assert (up.element, up.group_size, down.element, down.group_size) == ("int4", 64, "int8", 32)


def test_a_module_left_in_float_is_read_as_float_whatever_the_config_lists(tiny):
    model = tiny("awq")
    for part in ("qweight", "qzeros", "scales"):
        model.change(f"{UP}.{part}", lambda _: None)
    model.change(f"{UP}.weight", lambda _: model.oracle.get_parameter(f"{UP}.weight"))
    assert model.assert_reads_exactly().describe_linear(UP, 128, 320, False).element == "float32"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_float_weights_keep_their_stored_type(tiny, dtype):
    checkpoint = tiny(dtype=dtype).assert_reads_exactly()
    assert checkpoint.describe_linear(UP, 128, 320, False).element == dtype
    assert checkpoint.read_linear(UP, 128, 320, False).values.dtype == getattr(torch, dtype)
    assert checkpoint.read_vector("model.norm.weight", 128).dtype == torch.float32


def test_a_quantizers_non_zero_bias_is_kept(tiny):
    model = tiny("gptq")
    model.change(f"{UP}.bias", lambda bias: bias + 0.5)
    assert model.describe().read_linear(UP, 128, 320, False).bias.tolist() == [0.5] * 320


def test_a_tied_head_may_be_absent_or_stored(tiny):
    model = tiny(tie_word_embeddings=True)
    assert not model.assert_reads_exactly().has("lm_head")
    model.change("lm_head.weight", lambda _: torch.zeros(384, 128))
    assert model.open().has("lm_head")


def test_leftover_buffers_and_files_are_passed_over(tiny):
    model = tiny()
    model.change("model.layers.0.self_attn.rotary_emb.inv_freq", lambda _: torch.ones(16))
    (model.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "float-model.safetensors"}}')
    model.assert_reads_exactly()
    model.shard()
    for name in ("consolidated.safetensors", "adapter_model.safetensors", "._model.safetensors"):
        save_file({"other": torch.ones(1)}, model.folder / name)
    model.assert_reads_exactly()
    (model.folder / "model.safetensors.index.json").unlink()
    model.assert_reads_exactly()


@pytest.mark.parametrize("weight_format", ["awq", "gptq", "ct"])
def test_old_files_may_have_unaligned_data(tiny, weight_format):
    model = tiny(weight_format)
    content = model.path.read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.dumps(json.loads(content[8:end])).encode()
    header += b" " * (1 - len(header) % 2)
    model.path.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
    model.assert_reads_exactly()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("weight_format", ["awq", "gptq-8bit", "ct-per-row"])
def test_only_live_values_or_codes_keep_the_file_mapped(tiny, weight_format):
    model = tiny(weight_format, dtype="float32")

    def is_mapped():
        return str(model.path) in Path("/proc/self/maps").read_text()

    checkpoint = model.describe()
    weight = checkpoint.read_linear("model.layers.0.self_attn.q_proj", 128, 128, True)
    kept = [weight.scales, weight.zeros, weight.bias, checkpoint.read_vector("model.norm.weight", 128)]
    del weight
    assert not is_mapped()
    kept.append(checkpoint.read_linear("lm_head", 128, 384, False))
    assert is_mapped()
    kept.pop()
    assert not is_mapped()


def test_a_file_larger_than_memory_with_unaligned_tensors(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) + 1
    entries = {
        "vast": {"dtype": "I8", "shape": [size], "data_offsets": [0, size]},
        "small": {"dtype": "F32", "shape": [2], "data_offsets": [size, size + 8]},
    }
    header = json.dumps(entries).encode().ljust(256)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size, os.SEEK_CUR)  # A hole, which takes no room on disk.
        file.write(struct.pack("<2f", 1.5, -2))
    assert Tensors(tmp_path).read("small").tolist() == [1.5, -2]
    (tmp_path / "model.safetensors").unlink()
