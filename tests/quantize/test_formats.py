"""The files, as their formats' own code reads them."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from transformers import AutoModelForCausalLM

from nybble.quantize import output
from tests.support.marks import slow
from tests.support.packers import AWQ_ORDER
from tests.support.quantizing import config_of, quantized, tensors_of, write_uneven
from tests.support.ranks import Rank, plan_for

TOKENS = list(range(3, 43))
STORED = Path(__file__).parent / "stored"
PRIVATE = "trainer_state.json", "params.json", "notes.txt", "train.py", "token.json"
HYBRIDS = "qwen3_5", "qwen3_5_moe", "lfm2", "lfm2_moe", "granitemoehybrid", "nemotron_h"
# transformers cannot read Granite's experts once they are quantized. The latent experts' projections stay in floats.
SHAPES = {"granitemoehybrid": {"num_local_experts": 0, "num_experts_per_tok": 0}, "nemotron_h": {"moe_latent_size": 64}}
MODULES = {"self_attn.k_proj": (128, 64), "mlp.down_proj": (320, 128)}  # Inputs and outputs.


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_uneven(tmp_path_factory.mktemp("formats") / "float", "qwen2", torch_dtype="float32")
    for name in PRIVATE:
        (folder / name).write_text("{}")
    return folder


@pytest.fixture(scope="module")
def awq(source):
    return quantized(source, source.parent / "awq", group_size=64)


@pytest.fixture(scope="module")
def compressed(source):
    return quantized(source, source.parent / "compressed", group_size=64, format="compressed-tensors")


def our_weight(folder, module):
    return plan_for(folder)[2].read_linear(f"model.layers.1.{module}", *MODULES[module], False).dequantize()


def parts_of(folder, module):
    prefix = f"model.layers.1.{module}."
    return {name.removeprefix(prefix): each for name, each in tensors_of(folder).items() if name.startswith(prefix)}


@pytest.mark.parametrize("module", MODULES)
def test_compressed_tensors_unpacks_the_same_weights(compressed, module):
    config = QuantizationConfig.model_validate(config_of(compressed)["quantization_config"])
    theirs = BaseCompressor.get_value_from_registry(config.format)
    unpacked = theirs.decompress(parts_of(compressed, module), config.config_groups["group_0"])
    assert torch.equal(unpacked["weight"], our_weight(compressed, module))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma3", "phi3", "qwen3_next", *map(slow, HYBRIDS)])
def test_transformers_loads_it_and_gives_our_logits(tmp_path, family):
    source = write_uneven(tmp_path / "float", family, torch_dtype="float32", **SHAPES.get(family, {}))
    compressed = quantized(source, tmp_path / "out", format="compressed-tensors", method="rtn")
    theirs = AutoModelForCausalLM.from_pretrained(compressed, dtype=torch.float32)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(Rank(compressed, dtype="float32").logits(TOKENS), theirs, atol=1e-3, rtol=0)


def test_granite_4s_stacked_experts_get_the_names_that_vllm_reads(tmp_path):
    out = quantized(write_uneven(tmp_path / "float", "granitemoehybrid"), tmp_path / "out", method="rtn")
    assert all("qweight" in parts_of(out, f"block_sparse_moe.experts.0.{name}_proj") for name in ("gate", "up", "down"))


@pytest.mark.parametrize("module", MODULES)
def test_awq_holds_the_same_weights_in_the_gemm_layout(awq, compressed, module):
    parts, (inputs, outputs) = parts_of(awq, module), MODULES[module]
    assert {name: (each.dtype, *each.shape) for name, each in parts.items() if name != "bias"} == {
        "qweight": (torch.int32, inputs, outputs // 8),
        "qzeros": (torch.int32, inputs // 64, outputs // 8),
        "scales": (torch.float16, inputs // 64, outputs),
    }

    def fields(words):
        return torch.stack([words >> 4 * AWQ_ORDER.index(output) & 15 for output in range(8)], 2).flatten(1)

    zeros, scales = (each.repeat_interleave(64, 0) for each in (fields(parts["qzeros"]), parts["scales"].float()))
    assert torch.equal(((fields(parts["qweight"]) - zeros) * scales).T, our_weight(awq, module))
    torch.testing.assert_close(our_weight(awq, module), our_weight(compressed, module), rtol=1e-3, atol=1e-6)


def test_the_folder_says_what_it_is_and_has_the_small_files(source, awq):
    assert config_of(awq) == config_of(source) | {
        "quantization_config": {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": 64,
            "zero_point": True,
            "modules_to_not_convert": ["lm_head"],
        }
    }
    record = json.loads((awq / "nybble.json").read_text())
    assert record.items() >= {"format_version": 2, "model": "float", "method": "calibrated", "group_size": 64}.items()
    assert record["calibration"].items() >= {"source": "calibration.txt", "tokens": 1024}.items()
    copied = {path.name for path in source.iterdir()} - {"config.json", "model.safetensors", *PRIVATE}
    assert {path.name for path in awq.iterdir()} == {
        "config.json",
        "model.safetensors",
        "nybble.json",
        "nybble.folds",
        *copied,
    }
    assert all((source / name).read_bytes() == (awq / name).read_bytes() for name in copied)
    assert {path.stat().st_mode for path in awq.iterdir()} == {(source / "config.json").stat().st_mode}


def test_shards_hold_the_same_bits_as_one_file(source, tmp_path, monkeypatch):
    whole = quantized(source, tmp_path / "whole", group_size=64, method="rtn")
    monkeypatch.setattr(output, "SMALLEST_SHARD_BYTES", 100_000)
    sharded = quantized(source, tmp_path / "sharded", group_size=64, method="rtn")
    index = json.loads((sharded / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors_of(whole).keys()
    assert {path.name for path in sharded.glob("*.safetensors")} == set(index["weight_map"].values())
    assert len(set(index["weight_map"].values())) == 2
    assert torch.equal(Rank(sharded).logits(TOKENS), Rank(whole).logits(TOKENS))


@pytest.mark.parametrize("name", ["1-awq", "1-compressed-tensors", "2-awq", "2-compressed-tensors"])
def test_what_an_earlier_release_wrote_still_gives_its_answers(name):
    """Never write these again. A new format version adds its own. The logits are transformers', of the latter."""
    expected = torch.tensor(json.loads((STORED / f"{name[0]}-logits.json").read_text()))
    found = Rank(STORED / name, dtype="float32").logits(TOKENS)[-1]
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
