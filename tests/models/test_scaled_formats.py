"""Whole models in FP8, FP4 and signed bytes, against transformers with the same weights."""

import random

import pytest
import torch
from torch.testing import assert_close

from nybble import StartupError
from tests.support.checkpoints import write_tiny
from tests.support.marks import slow
from tests.support.quantizing import quantized
from tests.support.ranks import Rank, mean_kl, split_logits
from tests.support.scaled_recipes import SCALED

TOKENS = random.Random(0).choices(range(20, 384), k=40)
SPLIT = {"tensor_parallel_size": 3}


def check(folder, oracle, *layouts):
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    for layout in {}, *layouts:
        assert_close(split_logits(folder, TOKENS, dtype="float32", **layout)[0], expected, rtol=0, atol=1e-3)
    return expected


@pytest.mark.parametrize("name", [name for name in SCALED if name.startswith("ct-") or name == "modelopt-mixture"])
def test_whole_and_split(tmp_path, name):
    expected = check(tmp_path, write_tiny(tmp_path, "qwen2", name, num_hidden_layers=1), SPLIT)
    rank = Rank(tmp_path)
    assert mean_kl(rank.logits(TOKENS), expected) < 0.005
    assert any("activations" in note and "passed over" in note for note in rank.plan.notes)


@pytest.mark.parametrize(
    ("family", "recipe", "experts"),
    [
        ("qwen3_moe", "modelopt-nvfp4", "apart"),
        ("granitemoe", "ct-w8a8", "stacked"),
        ("qwen3_vl_moe", "mistral", "transposed"),
        slow("qwen3_vl_moe", "fbgemm", "transposed"),
        slow("mixtral", "ct-mxfp4", "apart"),
        slow("qwen3_moe", "ct-nvfp4", "stacked"),
        slow("deepseek_v3", "modelopt-mixture", "apart"),
    ],
)
def test_experts(tmp_path, family, recipe, experts):
    oracle = write_tiny(tmp_path, family, recipe, experts=experts)
    check(tmp_path, oracle, SPLIT, SPLIT | {"enable_expert_parallel": True})


@pytest.mark.parametrize("family", ["phi3", slow("qwen3_5"), slow("nemotron_h")])
def test_fused_modules_are_cut_apart(tmp_path, family):
    check(tmp_path, write_tiny(tmp_path, family, "modelopt-mixture"), SPLIT)


def test_mistrals_fp8_beside_its_vision_encoder(tmp_path):
    check(tmp_path, write_tiny(tmp_path, "mistral3", "mistral"), SPLIT)


def test_a_quantized_embedding_may_be_the_head_too(tmp_path):
    check(tmp_path, write_tiny(tmp_path, "llama", "ct-mixture", tie_word_embeddings=True, num_hidden_layers=1), SPLIT)


@pytest.mark.parametrize("name", ["ct-channel", "modelopt-mxfp8"])
def test_fp8_may_be_rounded_at_load(tmp_path, name):
    expected = write_tiny(tmp_path, "llama", name, num_hidden_layers=1)(torch.tensor([TOKENS])).logits[0]
    assert 1e-5 < mean_kl(Rank(tmp_path, quantization="int8", dtype="float32").logits(TOKENS), expected) < 0.01


def test_only_fp8_is_a_source_for_nybble_quantize(tmp_path):
    expected = write_tiny(tmp_path / "fp8", "llama", "modelopt-tensor", num_hidden_layers=1)(torch.tensor([TOKENS]))
    out = quantized(tmp_path / "fp8", tmp_path / "out", method="rtn")
    assert 0.005 < mean_kl(Rank(out, dtype="float32").logits(TOKENS), expected.logits[0]) < 0.5
    write_tiny(tmp_path / "fp4", "llama", "modelopt-mixture", num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"quantized already.*NVFP4.*Give the float"):
        quantized(tmp_path / "fp4", tmp_path / "refused", method="rtn")
