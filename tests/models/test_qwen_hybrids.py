"""Qwen3.5 and Qwen3-Next, whose stored modules hold several matrices that are split by different heads."""

import json
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nybble import LLM, LoRARequest, StartupError
from nybble.core.specs import stacked
from nybble.models.families import build_model
from tests.lora.test_against_peft import SMALL, assert_as_merged
from tests.models.test_mixtures import edit
from tests.support.adapters import change_config, change_tensors, write_adapter
from tests.support.checkpoints import RECIPES, write_tiny
from tests.support.families import QWEN3_VL_VISION
from tests.support.marks import slow
from tests.support.ranks import Rank, mean_kl, plan_for, split_logits

TOKENS = random.Random(0).choices(range(20, 384), k=40)
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def check(folder, oracle, **options):
    found, _ = split_logits(folder, TOKENS, dtype="float32", **options)
    assert_close(found, oracle(torch.tensor([TOKENS])).logits[0], rtol=0, atol=1e-3)


def test_rows_of_an_interleaved_module():
    first, second = stacked("module", [6, 3], blocks=3)
    assert (first.indices(), second.indices()) == ([0, 1, 3, 4, 6, 7], [2, 5, 8])
    assert first.spans((1, 5)) == [(1, 2), (3, 5), (6, 7)]


@pytest.mark.parametrize(
    ("family", "recipe", "config", "options"),
    [
        ("qwen3_5_text", "awq", {"attention_bias": True}, {"tensor_parallel_size": 3}),
        ("qwen3_5_text", "fp8", {"linear_key_head_dim": 40}, {"tensor_parallel_size": 8}),  # Some have no head.
        ("qwen3_5_text", "ct-asymmetric", {"head_dim": 256}, {"pipeline_parallel_size": 2}),
        ("qwen3_5_text", replace(RECIPES["gptq"], skipped="linear_attn|q_proj"), {}, {"tensor_parallel_size": 2}),
        ("qwen3_5_text", replace(RECIPES["ct"], skipped="_z|k_proj"), {}, {}),
        ("qwen3_next", "gptq-actorder", {"linear_num_key_heads": 3}, {"tensor_parallel_size": 2}),
        ("qwen3_next", "fp8", {}, {"tensor_parallel_size": 5, "enable_expert_parallel": True}),
        ("qwen3_next", "awq", {"linear_key_head_dim": 12, "linear_value_head_dim": 20}, {}),  # Cuts within words.
        ("qwen3_next", "ct-actorder", {"linear_num_key_heads": 6}, {"tensor_parallel_size": 4}),
    ],
)
def test_formats_and_splits(tmp_path, family, recipe, config, options):
    check(tmp_path, write_tiny(tmp_path, family, recipe, **TWO_LAYERS | config), **options)


def test_the_tiny_models_remember_beyond_their_convolution(tmp_path):
    """Or else a state that was lost would go unnoticed."""
    write_tiny(tmp_path, "qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"])
    rank = Rank(tmp_path, dtype="float32")
    assert (rank.logits(TOKENS)[-1] - rank.logits(TOKENS[-16:])[-1]).abs().max() > 0.1


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_quantizing_at_load_keeps_the_decay_and_the_learning_rate_in_floats(tmp_path, family):
    oracle = write_tiny(tmp_path, family, **TWO_LAYERS)
    rank = Rank(tmp_path, quantization="int8", dtype="float32")
    assert 1e-5 < mean_kl(rank.logits(TOKENS), oracle(torch.tensor([TOKENS])).logits[0]) < 0.02
    floats = {shard.role for shard in rank.share.weights if "attn" in shard.role and shard.spec.is_float}
    assert floats == {"linear_attn.in_proj_a", "linear_attn.in_proj_b"}
    recurrent, attending = rank.model.model.layers
    assert (len(recurrent.linear_attn.in_proj.runs), len(attending.self_attn.qkv.runs)) == (2, 1)


@pytest.mark.parametrize(("family", "shards"), [("qwen3_5_text", 1), ("qwen3_next", 1), slow("qwen3_next", 3)])
def test_adapters_update_the_stored_modules(tmp_path, family, shards):
    base, folder = write_tiny(tmp_path, family, "gptq", **TWO_LAYERS), tmp_path / "tuned"
    oracles = {None: base, "tuned": write_adapter(folder, base, target_modules=r".*attn\.\w*proj\w*")}
    with LLM(tmp_path, dtype="float32", tensor_parallel_size=shards, **SMALL) as llm:
        assert_as_merged(llm, {"tuned": folder}, oracles)
        change_config(folder, target_modules=None)
        change_tensors(folder, lambda tensors: {k.replace("q_proj", "query_proj"): v for k, v in tensors.items()})
        with pytest.raises(ValueError, match=r"has no .*query_proj"):
            llm.generate(TOKENS, lora_request=LoRARequest("other", 2, folder))


def test_a_text_model_ignores_the_prediction_layer_and_a_vision_encoder(tmp_path):
    oracle = write_tiny(tmp_path, "qwen3_5")
    edit(tmp_path, lambda _: {"mtp.fc.weight": torch.ones(2), "mtp.layers.0.mlp.experts.down_proj": torch.ones(2, 2)})
    assert plan_for(tmp_path)[1].visual
    assert not plan_for(tmp_path, hf_overrides={"language_model_only": True})[1].visual
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["Qwen3_5ForCausalLM"]}))
    assert not plan_for(tmp_path)[1].visual
    check(tmp_path, oracle)


def test_a_mismatch_names_the_stored_module(tmp_path):
    write_tiny(tmp_path, "qwen3_next", **TWO_LAYERS)
    with pytest.raises(StartupError, match=r"linear_attn\.in_proj_qkv\.weight is missing"):
        plan_for(tmp_path, hf_overrides={"architectures": ["Qwen3_5MoeForCausalLM"]})


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_dummy_weights_run(tmp_path, family):
    write_tiny(tmp_path, family, "awq")
    assert Rank(tmp_path, load_format="dummy").logits(TOKENS).std() > 0.5


@pytest.mark.parametrize(
    ("name", "task"), [("Qwen3_5TextModel", "embed"), ("Qwen3_5TextForSequenceClassification", "classify")]
)
def test_the_text_models_other_heads(name, task):
    assert build_model({"model_type": "qwen3_5_text", "architectures": [name]}).stored_task == task


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"layer_types": ["sliding_attention"] * 40}, "sliding_attention.*layer_types"),
        ({"layer_types": ["linear_attention"]}, "layer_types lists 1"),
        ({"output_gate_type": "sigmoid"}, "'sigmoid' in .*output_gate_type, which Nybble does not support"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"linear_num_value_heads": 24}, "16 linear key heads do not divide 24"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved"),
        ({"vision_config": QWEN3_VL_VISION}, "deepstack_visual_indexes"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(config, words):
    with pytest.raises(StartupError, match=words):
        build_model({"model_type": "qwen3_5_moe"} | config)
