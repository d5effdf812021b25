import json
import math
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import WEIGHT_FORMATS, write_tiny
from tests.support.families import MIXTURES, TEXT_ONLY, YARN, longrope, with_variants
from tests.support.ranks import Rank, mean_kl, split_logits

TOKENS = random.Random(0).choices(range(384), k=300)


def check(folder, oracle, **options):
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    for kernels in "auto", "reference":
        found = Rank(folder, dtype="float32", kernels=kernels, **options).logits(TOKENS)
        assert_close(found, expected, rtol=0, atol=1e-3)
    assert mean_kl(Rank(folder, **options).logits(TOKENS), expected) < 0.005


@pytest.mark.parametrize(("family", "config"), with_variants(name for name in TEXT_ONLY if name not in MIXTURES))
def test_families(tmp_path, family, config):
    check(tmp_path, write_tiny(tmp_path, family, **config))


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", sorted({*TEXT_ONLY, *MIXTURES}))
def test_as_transformers_saves_it(tmp_path, family, original_format):
    oracle, tokens = write_tiny(tmp_path, family), [token for token in TOKENS[:150] if token >= 20]  # No placeholders.
    oracle.save_pretrained(tmp_path, save_original_format=original_format)
    found = Rank(tmp_path, dtype="float32").logits(tokens)
    assert_close(found, oracle(torch.tensor([tokens])).logits[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_formats(tmp_path, weight_format):
    check(tmp_path, write_tiny(tmp_path, "qwen2", weight_format))


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_fused_modules_are_cut_apart_in_every_format(tmp_path, weight_format):
    oracle, tokens = write_tiny(tmp_path, "phi3", weight_format, num_hidden_layers=1), TOKENS[:20]
    found, _ = split_logits(tmp_path, tokens, dtype="float32", tensor_parallel_size=3)
    assert_close(found, oracle(torch.tensor([tokens])).logits[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("asked", "context", "kind"), [(None, 64, "short"), (64, 64, "short"), (65, 65, "long")])
def test_the_served_context_chooses_the_factors_of_longrope(tmp_path, asked, context, kind):
    """transformers goes by the sequence's own length, so a long one's first logits are those of the long factors."""
    oracle = write_tiny(tmp_path, "phi3", original_max_position_embeddings=64, **longrope(12))
    rank = Rank(tmp_path, dtype="float32", max_model_len=asked)
    assert rank.plan.limits.context_length == context
    assert any(f"LongRoPE's {kind} factors" in note for note in rank.plan.notes)
    expected = oracle(torch.tensor([TOKENS[:context]])).logits[0]
    for length in 30, context:
        assert_close(rank.logits(TOKENS[:length]), expected[:length], rtol=0, atol=1e-3)


@pytest.mark.parametrize("kept", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_table_may_be_stored_under_either_name(tmp_path, kept):
    oracle = write_tiny(tmp_path, tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in kept}, tmp_path / "model.safetensors")
    check(tmp_path, oracle)


def test_mistral_with_alternating_windows(tmp_path):
    layer_types = ["full_attention", "sliding_attention"]
    write_tiny(tmp_path, "mistral", sliding_window=8, head_dim=32, layer_types=layer_types)
    check(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False))


def test_a_float_projection_among_quantized_ones(tmp_path):
    oracle, module = write_tiny(tmp_path, "llama", "awq"), "model.layers.0.self_attn.k_proj"
    stored = load_file(tmp_path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in stored.items() if not name.startswith(module)}
    tensors[f"{module}.weight"] = oracle.get_parameter(f"{module}.weight").data
    save_file(tensors, tmp_path / "model.safetensors")
    check(tmp_path, oracle)


def test_yarn_added_to_a_newer_config_keeps_its_base(tmp_path):
    oracle = write_tiny(tmp_path, rope_parameters={"rope_type": "yarn", "rope_theta": 500, **YARN})
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 500}
    config["rope_scaling"] = {"rope_type": "yarn", **YARN}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, oracle)


def test_dynamic_scaling_changes_nothing_within_the_context(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    check(tmp_path, write_tiny(tmp_path, rope_scaling=rope, max_position_embeddings=len(TOKENS)))


def test_yarns_attn_factor_multiplies_the_usual_magnitude(tmp_path):
    """transformers ignores that key, so it is given the product as its attention_factor."""
    rope, factor = {"rope_type": "yarn", **YARN}, 0.6
    oracle = write_tiny(tmp_path, rope_scaling=rope | {"attention_factor": factor * (1 + 0.1 * math.log(4))})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": rope | {"attn_factor": factor}}))
    found = Rank(tmp_path, dtype="float32").logits(TOKENS[:40])
    assert_close(found, oracle(torch.tensor([TOKENS[:40]])).logits[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("quantization", "least", "most"), [("int8", 1e-5, 0.01), ("int4", 0.02, 0.5)])
def test_quantizing_at_load_costs_what_its_bits_should(tmp_path, quantization, least, most):
    oracle = write_tiny(tmp_path, intermediate_size=200)  # Not whole groups.
    found = Rank(tmp_path, quantization=quantization, dtype="float32").logits(TOKENS)
    assert least < mean_kl(found, oracle(torch.tensor([TOKENS])).logits[0]) < most
