"""gpt-oss against transformers: each way in which its experts are stored, whole and split."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble.core.errors import StartupError
from tests.models.test_scaled_formats import SPLIT, TOKENS, check
from tests.support.checkpoints import write_tiny
from tests.support.integer_recipes import Nf4Recipe
from tests.support.marks import slow
from tests.support.ranks import Rank, median_kl, plan_for, specs_by_name
from tests.support.scaled_recipes import GPT_OSS

SMALL = {"num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("recipe", "experts"),
    [
        ("float", "stacked"),
        (GPT_OSS, "stacked"),
        ("gptq-actorder", "listed"),
        slow("awq", "listed"),
        slow("fp8", "listed"),
        slow("ct", "apart"),
        slow("modelopt-nvfp4", "apart"),
    ],
)
def test_its_experts_may_be_stored_in_any_makers_way(tmp_path, recipe, experts):
    oracle = write_tiny(tmp_path, "gpt_oss", recipe, experts=experts, intermediate_size=160, **SMALL)
    check(tmp_path, oracle, SPLIT, SPLIT | {"enable_expert_parallel": True})


@pytest.mark.parametrize(
    ("recipe", "experts", "renames"),
    [
        (Nf4Recipe(), "listed", {".router.": ".router.linear."}),
        slow("gptq", "listed", {"_projs.": "."}),
        slow("ct", "apart", {".experts.": ".experts.experts."}),
    ],
    ids=["Unsloth", "GPTQModel", "LLM Compressor"],
)
def test_each_makers_names(tmp_path, recipe, experts, renames):
    oracle, [(old, new)] = write_tiny(tmp_path, "gpt_oss", recipe, experts=experts, **SMALL), renames.items()
    tensors = load_file(path := tmp_path / "model.safetensors")
    assert any(old in name for name in tensors)
    save_file({name.replace(old, new): each.clone() for name, each in tensors.items()}, path)
    check(tmp_path, oracle)


@pytest.mark.slow
def test_ninety_groups_are_split_among_any_shards(tmp_path):
    oracle = write_tiny(tmp_path, "gpt_oss", GPT_OSS, intermediate_size=2880, **SMALL | {"num_local_experts": 2})
    check(tmp_path, oracle, *({"tensor_parallel_size": shards} for shards in (2, 4, 8)))


def test_quantizing_at_load_rounds_attention_and_keeps_mxfp4(tmp_path):
    expected = write_tiny(tmp_path, "gpt_oss", GPT_OSS, **SMALL)(torch.tensor([TOKENS])).logits[0]
    rank = Rank(tmp_path, quantization="int8", dtype="float32")
    specs, stored = specs_by_name(rank.share), specs_by_name(plan_for(tmp_path)[0].ranks[0])
    assert specs["model.layers.0.self_attn.q_proj"].element == "int8"
    assert specs[up := "model.layers.0.mlp.experts.0.up_proj"] == stored[up]
    assert 1e-6 < median_kl(rank.logits(TOKENS), expected) < 0.01


def test_another_slope_of_the_gate_is_refused(tmp_path):
    write_tiny(tmp_path, "gpt_oss", swiglu_alpha=1.0, **SMALL)
    with pytest.raises(StartupError, match=r"swiglu_alpha to 1\.0"):
        plan_for(tmp_path)
