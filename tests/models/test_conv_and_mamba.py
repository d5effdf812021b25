"""What is particular to LFM2, Granite 4 and Nemotron-H. The tests of all families cover the rest."""

import json
import math
import random

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from nybble import LLM
from nybble.core.devices import Device
from nybble.core.errors import StartupError
from nybble.layers.base import Layer, find_layers
from nybble.models.families import build_model
from tests.lora.test_against_peft import SMALL, assert_as_merged
from tests.models.test_mixtures import edit
from tests.support.adapters import change_tensors, write_adapter
from tests.support.checkpoints import write_tiny
from tests.support.marks import slow
from tests.support.ranks import Rank, median_kl, plan_for, split_logits

TOKENS = random.Random(0).choices(range(20, 384), k=40)
GRANITE, NEMOTRON = "granitemoehybrid", "nemotron_h"
LATENT = {"moe_latent_size": 64}


def check_split(folder, oracle, shards, stages=1, **options):
    options |= {"tensor_parallel_size": shards, "pipeline_parallel_size": stages}
    logits, ranks = split_logits(folder, TOKENS, dtype="float32", **options)
    assert_close(logits, oracle(torch.tensor([TOKENS])).logits[0], rtol=0, atol=1e-3)
    return ranks


@pytest.mark.parametrize(
    ("family", "weight_format", "config", "shards", "by_expert"),
    [
        ("lfm2", "gptq-actorder", {"conv_bias": True}, 3, False),
        ("lfm2", "fp8", {}, 5, False),  # A shard has no channels.
        ("lfm2_moe", "awq", {}, 2, True),
        (GRANITE, "awq", {"num_local_experts": 0}, 2, False),
        (GRANITE, "fp8", {"mamba_proj_bias": True, "mamba_d_conv": 3}, 3, True),
        (GRANITE, "ct-asymmetric", {"mamba_n_groups": 4}, 3, False),  # Each shard has whole groups.
        (NEMOTRON, "gptq-actorder", LATENT, 2, False),
        (NEMOTRON, "ct-mixed", LATENT, 3, True),  # One group spans two shards, and the other does not.
        (NEMOTRON, "fp8", {"mlp_bias": True, "use_bias": True}, 5, False),
    ],
)
def test_formats_and_shards(tmp_path, family, weight_format, config, shards, by_expert):
    oracle = write_tiny(tmp_path, family, weight_format, **config)
    check_split(tmp_path, oracle, shards, enable_expert_parallel=by_expert)


def test_a_shard_with_no_heads_joins_the_norms_all_reduce(tmp_path):
    ranks = check_split(tmp_path, write_tiny(tmp_path, NEMOTRON, mamba_num_heads=4), shards=5)
    assert [rank.share.kv_caches[0].size > 0 for rank in ranks] == [True, True, False, True, True]


def test_a_stage_may_have_no_attention_or_no_cache(tmp_path):
    ranks = check_split(tmp_path, write_tiny(tmp_path, NEMOTRON), shards=1, stages=5)
    assert [rank.share.cache_bytes > 0 for rank in ranks] == [True, False, True, False, True]


@pytest.mark.parametrize(("family", "weight_format"), [("lfm2", "awq"), (GRANITE, "gptq"), (NEMOTRON, "fp8")])
def test_a_config_alone_gives_the_forms_that_the_files_hold(tmp_path, family, weight_format):
    write_tiny(tmp_path, family, weight_format)
    real, dummy = Rank(tmp_path), Rank(tmp_path, load_format="dummy")
    assert {each.role: each.spec for each in dummy.share.weights} == {
        each.role: each.spec for each in real.share.weights
    }
    assert dummy.logits(TOKENS).isfinite().all()


@pytest.mark.parametrize("family", ["lfm2", NEMOTRON])
def test_quantizing_at_load(tmp_path, family):
    expected = write_tiny(tmp_path, family)(torch.tensor([TOKENS])).logits[0]
    assert 1e-5 < median_kl(Rank(tmp_path, quantization="int8", dtype="float32").logits(TOKENS), expected) < 0.01


@pytest.mark.parametrize(
    ("family", "targets", "shards"),
    [
        ("lfm2", "in_proj out_proj w1 w2 w3", 1),
        (GRANITE, "in_proj input_linear output_linear", 1),
        slow(NEMOTRON, "in_proj fc1_latent_proj fc2_latent_proj shared_experts.up_proj", 3),
    ],
)
def test_adapters_name_modules_as_the_checkpoint_does(tmp_path, family, targets, shards):
    base, folder = write_tiny(tmp_path, family, **LATENT if family == NEMOTRON else {}), tmp_path / "tuned"
    oracles = {None: base, "tuned": write_adapter(folder, base, target_modules=targets.split())}
    if family == NEMOTRON:  # As if it had been trained with the checkpoint's own code.
        change_tensors(folder, lambda old: {k.replace("model.layers", "backbone.layers"): v for k, v in old.items()})
    with LLM(tmp_path, dtype="float32", tensor_parallel_size=shards, **SMALL) as llm:
        assert_as_merged(llm, {"tuned": folder}, oracles)


def test_only_nemotrons_prediction_layers_are_skipped(tmp_path):
    write_tiny(tmp_path, NEMOTRON)
    edit(tmp_path, lambda _: {"mtp.layers.0.enorm.weight": torch.ones(128)})
    plan_for(tmp_path)
    with pytest.raises(StartupError, match=r"no place for tensor backbone\.layers\.4\."):
        plan_for(tmp_path, hf_overrides={"num_hidden_layers": 4})


@pytest.mark.parametrize(
    ("family", "config", "words"),
    [
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "'sliding_attention'.*layer_types"),
        ("lfm2", {"layer_types": ["conv"]}, "layer_types lists 1 of the 32"),
        ("lfm2", {"use_pos_enc": False}, "use_pos_enc"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("lfm2_moe", {"hidden_act": "gelu"}, "hidden_act"),
        (GRANITE, {"layer_types": ["mamba", "m2rnn"]}, "'m2rnn'.*layer_types"),
        (GRANITE, {"position_embedding_type": "alibi"}, "position_embedding_type"),
        (GRANITE, {"normalization_function": "layernorm"}, "normalization_function"),
        (GRANITE, {"mamba_d_head": 32}, "mamba_d_head must be 8192"),
        (GRANITE, {"mamba_n_groups": 3}, "3 groups do not divide 128"),
        (GRANITE, {"num_experts_per_tok": 0}, "num_experts_per_tok"),
        (GRANITE, {"time_step_limit": [2, 1]}, "time_step_limit"),
        (NEMOTRON, {"hybrid_override_pattern": "MG*"}, "layer type 'G'"),
        (NEMOTRON, {"layers_block_type": ["mamba", "gdn"]}, "'gdn'.*layers_block_type"),
        (NEMOTRON, {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        (NEMOTRON, {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        (NEMOTRON, {"mamba_dt_limit": [0, 1]}, "mamba_dt_limit"),
        (NEMOTRON, {"sliding_window": 512}, "sliding_window"),
        (NEMOTRON, {"position_embedding_type": "rope"}, "position_embedding_type"),
        (NEMOTRON, LATENT | {"mlp_bias": True}, "moe_latent_size.*mlp_bias"),
    ],
)
def test_what_is_not_built_is_refused_by_name(family, config, words):
    with pytest.raises(StartupError, match=words):
        build_model({"model_type": family} | config)


LFM2_1B = {"hidden_size": 2048, "block_ff_dim": 12288, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
LFM2_1B |= {"num_heads": 32, "conv_dim": 2048, "use_pos_enc": True, "block_use_swiglu": True}
LFM2_8B = {"num_hidden_layers": 24}
LFM2_8B["layer_types"] = ["full_attention" if n in (2, 6, 10, 14, 18, 21) else "conv" for n in range(24)]
GRANITE_TINY = {"hidden_size": 1536, "intermediate_size": 512, "num_local_experts": 64, "num_experts_per_tok": 6}
GRANITE_TINY |= {"num_attention_heads": 12, "num_key_value_heads": 4, "position_embedding_type": "nope"}
GRANITE_TINY |= {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "normalization_function": "rmsnorm"}
GRANITE_TINY |= {"vocab_size": 100352, "tie_word_embeddings": True, "num_hidden_layers": 40}
GRANITE_TINY["layer_types"] = ["attention" if n % 10 == 5 else "mamba" for n in range(40)]
NEMOTRON_8B = {"hybrid_override_pattern": "M-M-M-M*" + "-M-M-M-M-M*" * 3 + "-M-M-M-M-M-", "attention_head_dim": 128}
NEMOTRON_120B = {"hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4}
NEMOTRON_120B |= {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_latent_size": 1024}
NEMOTRON_120B |= {"moe_intermediate_size": 2688, "moe_shared_expert_intermediate_size": 5376, "num_key_value_heads": 2}
NEMOTRON_120B |= {"time_step_limit": [0.0, math.inf], "rope_theta": 10000, "partial_rotary_factor": 1.0}


@pytest.mark.parametrize(
    ("family", "config", "billions"),
    [
        ("lfm2", LFM2_1B, 1.2),
        ("lfm2_moe", LFM2_8B, 8.3),
        (GRANITE, GRANITE_TINY, 6.9),
        (NEMOTRON, NEMOTRON_8B, 8.1),
        slow(NEMOTRON, NEMOTRON_120B, 120.7),
    ],
)
def test_the_published_shapes_have_their_parameters(tmp_path, family, config, billions):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | config))
    plan, model, _ = plan_for(tmp_path, [Device(kernels="avx2", threads=1, free_bytes=2**41)], load_format="dummy")
    sizes = {}
    for path, layer in find_layers(model, Layer):
        sizes |= {name: torch.empty(shape, device="meta").numel() for name, shape in layer.vectors(path).items()}
        sizes |= {each.name: each.inputs * each.outputs for each in layer.matrices(path)}
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert sum(sizes.values()) == sum(tensor.numel() for tensor in theirs.state_dict().values())
    assert round(sum(size for name, size in sizes.items() if name not in plan.ties) / 1e9, 1) == billions
