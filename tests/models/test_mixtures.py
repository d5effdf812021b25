"""The families with experts, and latent attention, against transformers."""

import random
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nybble.core.errors import StartupError
from tests.support.checkpoints import RECIPES, write_tiny
from tests.support.engines import request, run, start
from tests.support.families import MIXTURES, RELATIVES, with_variants
from tests.support.marks import slow
from tests.support.ranks import Rank, median_kl, plan_for

TOKENS = random.Random(0).choices(range(20, 384), k=150)


def check(folder, oracle):
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    for kernels in "auto", "reference":
        assert_close(Rank(folder, dtype="float32", kernels=kernels).logits(TOKENS), expected, rtol=0, atol=1e-3)
    # An early flip reaches every later position, so one text's median is a matter of luck.
    rounding, texts = Rank(folder, dtype="float16"), [TOKENS[start:] + TOKENS[:start] for start in (0, 50, 100)]
    found = torch.cat([rounding.logits(text) for text in texts])
    assert median_kl(found, oracle(torch.tensor(texts)).logits.flatten(0, 1)) < 0.005


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize(("family", "config"), with_variants(MIXTURES))
def test_families(tmp_path, family, config):
    check(tmp_path, write_tiny(tmp_path, family, **config))


@pytest.mark.parametrize("family", RELATIVES)
def test_relatives_as_published_and_as_transformers_saves_them(tmp_path, family):
    oracle = write_tiny(tmp_path / "published", family)
    for original_format in True, False:
        oracle.save_pretrained(tmp_path / str(original_format), save_original_format=original_format)
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    for folder in tmp_path.iterdir():
        assert_close(Rank(folder, dtype="float32").logits(TOKENS), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("experts", ["apart", slow("stacked")])
@pytest.mark.parametrize("weight_format", ["awq", "gptq", "gptq-actorder", "gptq-mixed", "ct-asymmetric", "fp8"])
def test_every_format_runs_on_the_latent_cache(tmp_path, weight_format, experts):
    check(tmp_path, write_tiny(tmp_path, "deepseek_v3", weight_format, experts=experts))
    plan, _, _ = plan_for(tmp_path, num_gpu_blocks_override=200)
    assert plan.ranks[0].cache_bytes == 200 * 16 * 3 * (80 + 16) * 2


@pytest.mark.parametrize(
    ("family", "weight_format"),
    [("mixtral", "awq"), ("granitemoe", "ct"), ("granitemoe", "fp8"), ("qwen3_vl_moe", "fp8")],
)
def test_quantized_under_other_names(tmp_path, family, weight_format):
    check(tmp_path, write_tiny(tmp_path, family, weight_format))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe"])
@pytest.mark.parametrize("weight_format", ["gptq-actorder", "ct", "fp8"])
def test_any_module_may_be_quantized_or_not(tmp_path, family, weight_format):
    skipped = r"layers\.1\.mlp|experts\.3\.|experts\.5\.up_proj|kv_a_proj"
    recipe = replace(RECIPES[weight_format], routers=True, skipped=skipped)
    check(tmp_path, write_tiny(tmp_path, family, recipe, num_hidden_layers=3))


@pytest.mark.parametrize(("weight_format", "options"), [("float", {"quantization": "int4"}), ("gptq", {})])
def test_a_routers_inputs_are_never_rounded(tmp_path, weight_format, options):
    write_tiny(tmp_path, "qwen3_moe", weight_format if options else replace(RECIPES[weight_format], routers=True))
    rank = Rank(tmp_path, **options)
    _, _, checkpoint = plan_for(tmp_path)
    stored = checkpoint.read_linear("model.layers.0.mlp.gate", 128, 10, False).dequantize()
    x = torch.randn(9, 128, generator=torch.Generator().manual_seed(0))
    _, weights = rank.model.model.layers[0].mlp.gate(x)
    assert_close(weights, (x @ stored.T).topk(3).values.softmax(1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("weight_format", ["float", "fp8"])
def test_quantizing_at_load(tmp_path, weight_format):
    oracle = write_tiny(tmp_path, "deepseek_v3", weight_format)
    found = Rank(tmp_path, quantization="int8", dtype="float32").logits(TOKENS)
    assert 1e-5 < median_kl(found, oracle(torch.tensor([TOKENS])).logits[0]) < 0.01


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe", "qwen2"])
@pytest.mark.parametrize("weight_format", ["float", "ct"])
def test_activations_may_outgrow_float16(tmp_path, family, weight_format):
    """Every update of the residual stream, and what is inside each MLP, grows by a power of two, which is exact."""
    oracle, gain = write_tiny(tmp_path, family, weight_format), 2**20
    grown = r"embed_tokens|o_proj|up_proj"
    expected = oracle(torch.tensor([TOKENS]), output_hidden_states=True)
    assert all(gain * state.abs().max() > 65504 for state in expected.hidden_states)

    def grow(tensors):
        return {
            name: each * gain for name, each in tensors.items() if re.search(grown, name) and each.is_floating_point()
        }

    edit(tmp_path, grow)
    reference = Rank(tmp_path, dtype="float32", kernels="reference").logits(TOKENS)
    assert median_kl(reference, expected.logits[0]) < 1e-6
    found = Rank(tmp_path, dtype="float16").logits(TOKENS)
    assert found.isfinite().all()
    assert median_kl(found, reference) < 0.005


@pytest.mark.parametrize(
    "options",
    [{}, {"max_num_batched_tokens": 7, "block_size": 5}, {"num_gpu_blocks_override": 12}, {"enforce_eager": True}],
    ids=str,
)
def test_the_latent_cache_serves_decoding_chunks_prefixes_and_preemption(tmp_path, options):
    oracle = write_tiny(tmp_path, "deepseek_v3", "gptq-actorder")
    engine = start(tmp_path, dtype="float32", **options)
    prompts = [TOKENS[:100], TOKENS[:70] + TOKENS[:9], TOKENS[:1]]
    answers, load = run(engine, [request(n, each, logprobs=0, max_tokens=60) for n, each in enumerate(prompts)])
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = oracle(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, -60:].log_softmax(1).max(1)
        assert answer.token_ids == expected.indices.tolist()
        assert_close(torch.tensor([each.logprob for each in answer.logprobs]), expected.values, rtol=0, atol=1e-3)
    assert answers[1].cached_tokens >= 64
    assert bool(load.preemptions) == ("num_gpu_blocks_override" in options)


def test_only_the_declared_prediction_layers_are_skipped(tmp_path):
    write_tiny(tmp_path, "deepseek_v3", num_nextn_predict_layers=2)
    edit(tmp_path, lambda _: {f"model.layers.{layer}.enorm.weight": torch.ones(128) for layer in (3, 4)})
    plan_for(tmp_path)
    edit(tmp_path, lambda _: {"model.layers.30.enorm.weight": torch.ones(128)})
    with pytest.raises(StartupError, match=r"no place for tensor model\.layers\.30\.enorm"):
        plan_for(tmp_path)


@pytest.mark.parametrize(
    ("family", "overrides", "words"),
    [
        ("mixtral", {"num_local_experts": 5}, r"block_sparse_moe\.gate\.weight .* shape \[4, 128\]"),
        ("mixtral", {"intermediate_size": 64}, r"experts\.0\.w1\.weight .* should have \[64, 128\]"),
        ("granitemoe", {"intermediate_size": 32}, r"input_linear\.weight\[0\] .* should have \[64, 128\]"),
        ("deepseek_v3", {"topk_method": "greedy"}, "no place for tensor .*e_score_correction_bias"),
    ],
)
def test_a_mismatch_names_the_tensor_as_it_is_stored(tmp_path, family, overrides, words):
    write_tiny(tmp_path, family)
    with pytest.raises(StartupError, match=words):
        plan_for(tmp_path, hf_overrides=overrides)


@pytest.mark.parametrize(
    ("family", "grown", "shrunk"), [("llama", "v_proj", "o_proj"), ("deepseek_v3", "kv_a_layernorm", "kv_b_proj")]
)
def test_what_outgrows_a_float16_cache_is_an_error_whose_remedy_works(tmp_path, family, grown, shrunk):
    expected = write_tiny(tmp_path, family)(torch.tensor([TOKENS])).logits[0]
    edit(
        tmp_path,
        lambda tensors: {
            name: each * 2.0 ** (17 * ((grown in name) - (shrunk in name))) for name, each in tensors.items()
        },
    )
    with pytest.raises(StartupError, match="--dtype bfloat16"):
        start(tmp_path, dtype="float16")
    for dtype in ("bfloat16", "auto") if family == "llama" else ("bfloat16",):  # An int16 cache has no such range.
        assert median_kl(Rank(tmp_path, dtype=dtype).logits(TOKENS), expected) < 0.005
