"""DeepSeek V3.2 and GLM-5 against transformers, on texts that are many times their `index_topk`."""

import json

import pytest
import torch
from torch.testing import assert_close

from nybble.core.errors import StartupError
from tests.models.test_mixtures import TOKENS
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.families import DEEPSEEK_YARN
from tests.support.marks import slow
from tests.support.ranks import Rank, plan_for, specs_by_name, split_logits

FIVE_LAYERS = {"num_hidden_layers": 5, "indexer_types": None}


def assert_matches(found, oracle):
    assert_close(found, oracle(torch.tensor([TOKENS])).logits[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "weight_format", "config"),
    [
        ("glm_moe_dsa", "fp8", FIVE_LAYERS | {"index_topk_freq": 3}),
        slow("glm_moe_dsa", "awq", FIVE_LAYERS | {"index_topk_pattern": "FFSFS", "hidden_act": "gelu"}),
        slow(
            "deepseek_v32", "modelopt-mixture", {"rope_scaling": DEEPSEEK_YARN | {"mscale": 1, "mscale_all_dim": 0.5}}
        ),
    ],
)
def test_formats_and_variants(tmp_path, family, weight_format, config):
    oracle = write_tiny(tmp_path, family, weight_format, **config)
    assert_matches(Rank(tmp_path, dtype="float32").logits(TOKENS), oracle)
    dense = Rank(tmp_path, dtype="float32", hf_overrides={"index_topk": 200}).logits(TOKENS)
    assert (dense - oracle(torch.tensor([TOKENS])).logits[0]).abs().max() > 1


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 23, "block_size": 5, "num_gpu_blocks_override": 26},
        slow({"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        slow({"kernels": "reference", "max_num_batched_tokens": 23}),
    ],
    ids=str,
)
def test_batches_chunks_prefixes_preemption_and_drafts(tmp_path, options):
    oracle = write_tiny(tmp_path, "glm_moe_dsa")
    engine = start(tmp_path, dtype="float32", **options)
    prompts = [TOKENS[:70], TOKENS[:50] + TOKENS[:9], TOKENS[:1]]
    answers, load = run(engine, [request(n, each, logprobs=0, max_tokens=40) for n, each in enumerate(prompts)])
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = oracle(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, -40:].log_softmax(1).max(1)
        assert answer.token_ids == expected.indices.tolist()
        assert_close(torch.tensor([each.logprob for each in answer.logprobs]), expected.values, rtol=0, atol=1e-3)
    assert answers[1].cached_tokens >= 48
    assert bool(load.preemptions) == ("num_gpu_blocks_override" in options)


def test_shards_choose_alike_and_stages_keep_the_layers_that_share(tmp_path):
    oracle = write_tiny(tmp_path, "glm_moe_dsa", **FIVE_LAYERS, index_topk_pattern="FSSSF")
    found, ranks = split_logits(tmp_path, TOKENS, dtype="float32", tensor_parallel_size=2, pipeline_parallel_size=2)
    assert_matches(found, oracle)
    assert {rank.share.layers for rank in ranks} == {(0, 4), (4, 5)}
    with pytest.raises(StartupError, match=r"layers that share .* Lower it to 2"):
        plan_for(tmp_path, pipeline_parallel_size=3)

    plan, _, _ = plan_for(tmp_path, quantization="int4", num_gpu_blocks_override=200)
    assert plan.ranks[0].cache_bytes == 200 * 16 * (5 * (80 + 16) + 2 * 24) * 2
    specs = specs_by_name(plan.ranks[0])
    elements = [specs[f"model.layers.0.self_attn.indexer.{name}"].element for name in ("wq_b", "wk", "weights_proj")]
    assert elements == ["int8", "bfloat16", "bfloat16"]


@pytest.mark.slow
def test_the_config_says_how_the_indexer_rotates_and_which_indexers_run(tmp_path):
    """In transformers, the two families differ only in that rotation."""
    oracle = write_tiny(tmp_path, "deepseek_v32")
    as_glm = {"architectures": ["GlmMoeDsaForCausalLM"], "indexer_rope_interleave": False}
    assert_matches(Rank(tmp_path, dtype="float32", hf_overrides=as_glm).logits(TOKENS), oracle)
    plan, _, _ = plan_for(tmp_path, hf_overrides=as_glm | {"index_topk_pattern": "FS"})
    assert [cache.index_size for cache in plan.ranks[0].kv_caches] == [24, 0]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"indexer_types": ["shared", "full"]}, "first layer has no earlier indexer"),
        ({"index_topk_pattern": "F"}, "index_topk_pattern lists 1 of the 2 layers"),
        ({"index_topk_pattern": "FX"}, "index_topk_pattern"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types lists 1 of the 2 layers"),
        ({"index_head_dim": 32}, "at least qk_rope_head_dim"),
        ({"model_type": "deepseek_v32", "index_topk_freq": 4}, "index_topk_freq"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "glm_moe_dsa", "num_hidden_layers": 2} | config))
    with pytest.raises(StartupError, match=words):
        plan_for(tmp_path, load_format="dummy")
