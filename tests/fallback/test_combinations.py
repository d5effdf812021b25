"""The fallback with weight formats, splits, devices, drafts and pooling."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from nybble import LLM, PoolingParams, SamplingParams, StartupError
from nybble.engine.spec_decode import DraftCost
from tests.cuda.test_engine import assert_right_tokens
from tests.executor.test_splits import GREEDY, assert_scores
from tests.support.ascend.stand_in import strict_aten
from tests.support.decoders import write_decoder
from tests.support.engines import request, start
from tests.support.marks import slow
from tests.support.packers import Recipe
from tests.support.quantizing import quantized
from tests.support.ranks import Rank, mean_kl, median_kl, specs_by_name, split_logits

TOKENS = list(range(20, 60))
AWQ, GPTQ = Recipe("awq", group_size=32, symmetric=False), Recipe("gptq", group_size=32, act_order=True)
FP8, CT = Recipe("fp8", group_size=32), Recipe("compressed-tensors", group_size=32)
SMALL = {"num_gpu_blocks_override": 16, "max_num_batched_tokens": 32, "max_num_seqs": 4}
TRAFFIC = [request(0, TOKENS, max_tokens=2, logprobs=1), request(1, [7], max_tokens=3, logprobs=1)]


def logits_of(model):
    return model(input_ids=torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(
    ("model_type", "recipe", "layout"),
    [
        ("starcoder2", AWQ, {"tensor_parallel_size": 3}),
        ("gpt2", GPTQ, {"pipeline_parallel_size": 2}),
        ("olmoe", FP8, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("glm4", CT, {"tensor_parallel_size": 2}),
        slow("phimoe", GPTQ, {"tensor_parallel_size": 2}),
        slow("exaone", AWQ, {"tensor_parallel_size": 5}),  # One shard has no heads.
        slow("gpt_neox", FP8, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
    ],
)
def test_formats_whole_and_split(tmp_path, model_type, recipe, layout):
    expected = logits_of(write_decoder(tmp_path, model_type, recipe, num_hidden_layers=2))
    assert_close(split_logits(tmp_path, TOKENS, dtype="float32", **layout)[0], expected, rtol=0, atol=1e-3)
    rank = Rank(tmp_path)
    assert median_kl(rank.logits(TOKENS), expected) < 0.005
    assert sum(not spec.is_float for spec in specs_by_name(rank.share).values()) >= 8


@pytest.mark.parametrize(("model_type", "kv_heads"), [("cohere", 1), ("olmo2", 2)])
def test_attention_is_split_unless_its_heads_depend_on_each_other(tmp_path, model_type, kv_heads):
    """OLMo 2 normalizes all heads together."""
    expected = logits_of(write_decoder(tmp_path, model_type, num_hidden_layers=1))
    found, ranks = split_logits(tmp_path, TOKENS, dtype="float32", tensor_parallel_size=2)
    assert_close(found, expected, rtol=0, atol=1e-3)
    assert [rank.share.kv_caches[0].heads for rank in ranks] == [kv_heads] * 2


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.002), ("int4", 0.15)])
def test_quantizing_at_load(tmp_path, quantization, most):
    expected = logits_of(write_decoder(tmp_path, "gpt2", num_hidden_layers=1))
    rank = Rank(tmp_path, quantization=quantization)
    assert specs_by_name(rank.share)["transformer.h.0.attn.c_attn"].element == quantization
    assert mean_kl(rank.logits(TOKENS), expected) < most


@pytest.mark.parametrize("recipe", [GPTQ, FP8, slow(AWQ), slow(CT)])
def test_a_quantized_matrix_that_transformers_would_cut_up_is_refused(tmp_path, recipe):
    write_decoder(tmp_path, "param2moe", recipe, num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"query_key_value is quantized, .* Use the float weights"):
        Rank(tmp_path)


def test_calibrating_is_refused(tmp_path):
    write_decoder(tmp_path / "model", "gpt2", num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"Only native families .* GPT2LMHeadModel .* --quantization int4"):
        quantized(tmp_path / "model", tmp_path / "out")


def test_adapters_are_refused(tmp_path):
    write_decoder(tmp_path, "gpt2", num_hidden_layers=1)
    with pytest.raises(StartupError, match="LoRA adapters need a native family"):
        LLM(tmp_path, enable_lora=True)


@pytest.mark.slow
def test_ranks_that_are_processes(tmp_path):
    model = write_decoder(tmp_path, "starcoder2", AWQ)
    with LLM(tmp_path, dtype="float32", tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        for result in llm.generate([TOKENS, [7], TOKENS[9:]], GREEDY):
            tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])
            assert_scores(result, model(tokens).logits[0].log_softmax(1))


@pytest.mark.slow
def test_a_pipeline_is_refused_where_more_than_the_hidden_states_would_cross(tmp_path):
    write_decoder(tmp_path, "gemma3n_text")
    with pytest.raises(StartupError, match=r"--pipeline-parallel-size is 2, but .* Lower it to 1"):
        Rank(tmp_path, pipeline_parallel_size=2)


@pytest.mark.usefixtures("gpu", "one_run_under_the_interpreter")
@pytest.mark.parametrize(
    ("model_type", "recipe", "config", "dtype", "tolerance"),
    [
        slow("cohere2", AWQ, {"layer_types": ["sliding_attention"]}, "float16", 0.03),
        slow("olmoe", None, {}, "float32", 1e-3),
    ],
)
def test_on_cuda(tmp_path, model_type, recipe, config, dtype, tolerance):
    model = write_decoder(tmp_path, model_type, recipe, num_hidden_layers=1, **config)
    assert_right_tokens(start(tmp_path, device="cuda", dtype=dtype, **SMALL), model, tolerance, TRAFFIC)


@pytest.mark.parametrize(("model_type", "recipe"), [("gpt2", None), slow("cohere2", AWQ), slow("olmoe", None)])
def test_on_ascend(npus, tmp_path, model_type, recipe):
    model, vendor = write_decoder(tmp_path, model_type, recipe, num_experts_per_tok=4), npus()
    with strict_aten():
        assert_right_tokens(start(tmp_path, dtype="float16", **SMALL), model, 0.03, TRAFFIC)
    assert vendor.calls


@pytest.mark.parametrize("method", ["ngram", slow("draft_model")])
def test_drafts_change_no_token(tmp_path, monkeypatch, method):
    monkeypatch.setattr(DraftCost, "estimate", lambda *_: 0.05)
    write_decoder(tmp_path, "olmo3")
    params = SamplingParams(temperature=0, max_tokens=40, allowed_token_ids=[70, 71] if method == "ngram" else None)
    drafts = {"method": method} | ({"model": str(tmp_path)} if method == "draft_model" else {})
    plain, drafting = (LLM(tmp_path, dtype="float32", speculative_config=each) for each in ({"method": "none"}, drafts))
    assert drafting.generate([TOKENS], params)[0].outputs == plain.generate([TOKENS], params)[0].outputs
    assert drafting._engine.step().stats.accepted_tokens


@pytest.mark.parametrize("architecture", ["OlmoModel", "OlmoForSequenceClassification"])
def test_pooling(tmp_path, architecture):
    decoder = write_decoder(tmp_path, "olmo", num_hidden_layers=1)
    model = getattr(transformers, architecture)(decoder.config).eval().requires_grad_(False)
    model.base_model.load_state_dict(decoder.model.state_dict())
    model.save_pretrained(tmp_path)
    output, is_base = model(torch.tensor([TOKENS])), model is model.base_model
    task, expected = ("embed", output[0][0, -1]) if is_base else ("classify", output.logits[0])
    [found] = LLM(tmp_path, dtype="float32").encode([TOKENS], PoolingParams(use_activation=False), pooling_task=task)
    assert_close(found.outputs.data, expected, rtol=0, atol=1e-3)
