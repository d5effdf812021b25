"""Whole models from AutoRound, bitsandbytes, ModelSlim, and GPTQ at 2 and 3 bits, against transformers."""

import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from nybble import LLM, LoRARequest, RequestError, SamplingParams
from tests.lora.test_against_peft import SMALL, assert_as_merged
from tests.support.adapters import change_config, write_adapter
from tests.support.checkpoints import write_tiny
from tests.support.integer_recipes import AutoRoundRecipe, Nf4Recipe, write_modelslim
from tests.support.marks import slow
from tests.support.packers import Recipe
from tests.support.ranks import Rank, median_kl, plan_for, specs_by_name, split_logits

TOKENS = random.Random(0).choices(range(20, 384), k=40)
SPLIT = {"tensor_parallel_size": 3}


def tiny(recipe, **config):
    return partial(write_tiny, weight_format=recipe, **config)


WRITERS = {
    "gptq-2": tiny(Recipe("gptq", bits=2, group_size=32, symmetric=False, act_order=True)),
    "gptq-2-v2": tiny(Recipe("gptq", bits=2, symmetric=False, v2=True, word_bits=16)),
    "gptq-3": tiny(Recipe("gptq", bits=3, group_size=128, symmetric=False, act_order=True)),
    "gptq-3-v2": tiny(Recipe("gptq", bits=3, v2=True, mixed=True)),
    "auto-round": tiny(AutoRoundRecipe(mixed=True, skipped="o_proj", head=True)),
    "auto-round-v2": tiny(AutoRoundRecipe(kind="auto_round", bits=2, symmetric=False)),
    "auto-round-gptqmodel": tiny(AutoRoundRecipe(kind="auto_round:gptqmodel", bits=8)),
    "auto-round-awq": tiny(AutoRoundRecipe(kind="auto_round:auto_awq", symmetric=False, mixed=True)),
    "nf4": tiny(Nf4Recipe(skipped="layers.0.self_attn.k_proj")),
    "nf4-fsdp": tiny(Nf4Recipe(nested=False, storage=torch.bfloat16, head=True)),
    "nf4-across-rows": tiny(Nf4Recipe(), intermediate_size=176),
    "nf4-widened": tiny(Nf4Recipe(), intermediate_size=101),
    "static": partial(write_modelslim, shifted=True, skipped="(k|down)_proj"),
    "static-early": partial(write_modelslim, shifted=True, early=True),
    "static-mix": partial(write_modelslim, kind="W8A8_MIX"),
    "dynamic": partial(write_modelslim, kind="W8A8_DYNAMIC"),
    "w8a16": partial(write_modelslim, kind="W8A16"),
    "w8a16-groups": partial(write_modelslim, kind="W8A16", group_size=64),
}


def check(folder, oracle, *layouts, most_kl=0.005):
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    for layout in {}, *layouts:
        assert_close(split_logits(folder, TOKENS, dtype="float32", **layout)[0], expected, rtol=0, atol=1e-3)
    assert median_kl(Rank(folder).logits(TOKENS), expected) < most_kl


@pytest.mark.parametrize("name", WRITERS)
def test_whole_and_split_and_planned_from_the_config(tmp_path, name):
    check(tmp_path, WRITERS[name](tmp_path, "qwen2", num_hidden_layers=1), SPLIT)
    stored, planned = (plan_for(tmp_path, load_format=each)[0] for each in ("auto", "dummy"))
    quantized = [{k: v for k, v in specs_by_name(x.ranks[0]).items() if v.is_integer} for x in (stored, planned)]
    assert quantized[0] and quantized[0] == quantized[1]
    rounds_activations = name.startswith(("static", "dynamic"))
    assert any("activations" in note and "passed over" in note for note in stored.notes) == rounds_activations


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "nf4"),
        ("qwen3_moe", "static-early"),
        ("mixtral", "gptq-3"),
        ("phi3", "nf4"),
        slow("qwen3_moe", "auto-round"),
        slow("qwen3_moe", "gptq-2"),
        slow("deepseek_v3", "dynamic"),
        slow("deepseek_v3", "nf4"),
    ],
)
def test_experts_and_fused_modules(tmp_path, family, name):
    has_experts = family != "phi3"
    check(tmp_path, WRITERS[name](tmp_path, family), SPLIT, *[SPLIT | {"enable_expert_parallel": True}] * has_experts)


@pytest.mark.slow
def test_a_hybrid(tmp_path):
    """Rounding activations costs this random model about 0.006 on GPTQ's weights too."""
    check(tmp_path, WRITERS["w8a16"](tmp_path, "qwen3_5"), SPLIT, most_kl=0.01)


def test_a_qlora_adapter_serves_on_its_base(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    oracle = write_tiny(base, "qwen2", Nf4Recipe())
    oracles = {None: oracle, "tuned": write_adapter(adapter, oracle)}
    change_config(adapter, base_model_name_or_path="unsloth/Tiny-unsloth-bnb-4bit")
    llm = LLM(base, dtype="float32", quantization="bitsandbytes", load_format="bitsandbytes", **SMALL)
    assert_as_merged(llm, {"tuned": adapter}, oracles)


def test_shifted_activations_are_served_but_not_with_a_float_models_adapter(tmp_path):
    source, served, adapter = tmp_path / "source", tmp_path / "served", tmp_path / "adapter"
    write_adapter(adapter, write_tiny(source))
    oracle = write_modelslim(served, shifted=True)
    llm, request = LLM(served, dtype="float32", quantization="ascend", **SMALL), LoRARequest("tuned", 1, adapter)
    assert_as_merged(llm, {}, {None: oracle})
    with pytest.raises(RequestError, match="norms a bias"):
        llm.generate([TOKENS], SamplingParams(max_tokens=1), lora_request=request)
