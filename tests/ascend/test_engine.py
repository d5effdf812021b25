"""Tiny checkpoints on the stand-in, from requests to tokens."""

import pytest
import torch

from nybble.backends.ascend.backend import AscendBackend
from nybble.core.errors import StartupError
from tests.cuda.test_engine import assert_right_tokens
from tests.cuda.test_repeats import make_flaky
from tests.models.test_vision import error
from tests.runner.test_faults import poison
from tests.support.ascend.host import environment
from tests.support.ascend.stand_in import strict_aten
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.families import longrope
from tests.support.marks import slow
from tests.support.vision import VisionOracle, noise, user

SMALL = {"num_gpu_blocks_override": 16, "max_num_batched_tokens": 32, "max_num_seqs": 4}
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.25}
EVERY_EXPERT = {"n_routed_experts": 3, "n_group": 1, "topk_group": 1}  # Or rounding may change which ones win.
GEMMA_HEADS = {"head_dim": 256, "query_pre_attn_scalar": 256}


@pytest.mark.parametrize(
    ("family", "weight_format", "dtype", "config", "operator"),
    [
        ("qwen2", "awq", "float16", {}, "npu_weight_quant_batchmatmul"),
        ("qwen2", "gptq-head", "bfloat16", {}, "npu_weight_quant_batchmatmul"),
        ("llama", "gptq-ragged", "float16", {}, "npu_weight_quant_batchmatmul"),
        ("qwen3", "ct-8bit", "float16", {}, "npu_weight_quant_batchmatmul"),
        ("qwen3", "ct-per-row", "float16", {}, "npu_weight_quant_batchmatmul"),
        ("qwen2", "fp8", "float16", {}, "npu_add_rms_norm"),
        ("mistral", "float", "float16", {"sliding_window": 7}, "npu_fused_infer_attention_score"),
        ("deepseek_v3", "awq", "bfloat16", EVERY_EXPERT | {"moe_intermediate_size": 128}, "npu_grouped_matmul"),
        ("deepseek_v3", "fp8", "bfloat16", EVERY_EXPERT, "npu_scatter_nd_update_"),
        ("mixtral", "gptq-actorder", "float16", {"num_experts_per_tok": 4}, "npu_moe_token_unpermute"),
        ("deepseek_v3", "awq", "float32", {}, None),
        ("qwen3_5_text", "awq", "bfloat16", {"head_dim": 256}, "npu_fused_infer_attention_score"),
        ("nemotron_h", "float", "float16", EVERY_EXPERT, "npu_grouped_matmul"),
        slow("lfm2", "awq", "float16", {}, "npu_scatter_nd_update_"),
        slow("gemma3_text", "ct", "bfloat16", GEMMA_HEADS, "npu_fused_infer_attention_score"),
        slow("phi3", "gptq-actorder", "float16", longrope(12), "npu_rotary_mul"),
        slow("gpt_oss", "float", "bfloat16", {"num_experts_per_tok": 6}, "npu_grouped_matmul"),
        slow("gemma4_text", "float", "bfloat16", {}, "npu_fused_infer_attention_score"),
        slow("minimax_m2", "float", "float16", {"num_experts_per_tok": 6}, "npu_grouped_matmul"),
        slow("glm_moe_dsa", "float", "float32", {}, None),
        slow("glm_moe_dsa", "float", "float16", EVERY_EXPERT | {"index_topk": 64}, "npu_grouped_matmul"),
    ],
)
def test_ascend_generates_as_transformers_does(npus, tmp_path, family, weight_format, dtype, config, operator):
    oracle, vendor = write_tiny(tmp_path, family, weight_format, **config), npus()
    with strict_aten():
        engine = start(tmp_path, dtype=dtype, max_model_len=128, **SMALL)
        vendor.calls.clear()
        assert_right_tokens(engine, oracle, TOLERANCES[dtype])
    assert vendor.calls[operator] if operator else not vendor.calls


@pytest.mark.parametrize(
    ("family", "weight_format", "config"), [("llama", "ct-mixture", {}), slow("deepseek_v3", "ct-w8a8", EVERY_EXPERT)]
)
def test_ascend_generates_with_int8_activations(npus, tmp_path, family, weight_format, config):
    """The tolerance is that of the CPU's kernels, which round activations too."""
    oracle, vendor = write_tiny(tmp_path, family, weight_format, **config), npus()
    with strict_aten():
        engine = start(tmp_path, dtype="float16", max_model_len=128, **SMALL)
        vendor.calls.clear()
        assert_right_tokens(engine, oracle, 0.4)
    assert vendor.calls["npu_quant_matmul"]


def test_ascend_has_an_int8_cache_only_with_the_reference_operations(npus, tmp_path):
    oracle, _ = write_tiny(tmp_path, "qwen2", "awq"), npus()
    options = SMALL | {"kv_cache_dtype": "int8", "max_model_len": 128}
    with pytest.raises(StartupError, match=r"int8.*Ascend.*Leave the flag out"):
        start(tmp_path, **options)
    with strict_aten():
        assert_right_tokens(start(tmp_path, kernels="reference", **options), oracle, 0.1)


@pytest.mark.parametrize(
    ("family", "weight_format", "dtype", "split"),
    [
        ("qwen2_5_vl", "awq", "float16", {"tensor_parallel_size": 2}),
        ("qwen2_vl", "float", "bfloat16", {}),
        slow("qwen3_vl", "awq", "float16", {"pipeline_parallel_size": 2}),
        slow("idefics3", "float", "float16", {}),
    ],
)
def test_ascend_ranks_see_as_transformers_does(npus, tmp_path, monkeypatch, family, weight_format, dtype, split):
    """tests/real/test_cases.py has four ranks, and test_vendors_package.py both splits at once."""
    npus()
    for name, value in environment(4).items():
        monkeypatch.setenv(name, value)
    oracle = VisionOracle(tmp_path, write_tiny(tmp_path, family, weight_format))
    images = [noise(150, 60), noise(260, 260, 1)]
    messages, options = [user("What is", *images)], {"device": "npu", "dtype": dtype, **SMALL, **split}
    assert error(oracle, oracle.inputs(messages, images), messages, **options) < 1.6 * TOLERANCES[dtype]


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_ascend_serves_requests_that_share_more_blocks_than_the_cache_has(npus, tmp_path, family):
    npus()
    write_tiny(tmp_path, family, "awq", **EVERY_EXPERT)
    options = {"dtype": "float16", "max_model_len": 512, "block_size": 128, "num_gpu_blocks_override": 7}
    traffic = [request(n, [*range(20, 280), n, n], max_tokens=2, logprobs=1, allowed_token_ids=[5]) for n in range(4)]
    engine = start(tmp_path, **options)
    run(engine, traffic[:1])
    found, expected = run(engine, traffic)[0], run(start(tmp_path, device="cpu", **options), traffic)[0]
    assert [answer.cached_tokens for answer in found] == [256] * 4
    found, expected = ([x.logprob for answer in each for x in answer.logprobs] for each in (found, expected))
    assert found == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize("head_dim", [32, 200])
def test_ascend_serves_contexts_with_more_blocks_than_a_windows_cache_has(npus, tmp_path, head_dim):
    oracle, _ = write_tiny(tmp_path, "gemma3_text", head_dim=head_dim, max_position_embeddings=2048), npus()
    options = {"max_model_len": 2048, "max_num_seqs": 2, "max_num_batched_tokens": 100, "num_gpu_blocks_override": 20}
    engine, lengths = start(tmp_path, dtype="bfloat16", **options), (1700, 385)
    assert max(engine.ready.plan.limits.window_blocks.values()) < lengths[0] / 128
    traffic = [request(n, [20 + i * i % 97 for i in range(n)], max_tokens=12, logprobs=1) for n in lengths]
    with strict_aten():
        assert_right_tokens(engine, oracle, TOLERANCES["bfloat16"], traffic)


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3", slow("qwen3_5_text")])
def test_ascend_fails_a_request_alone(npus, tmp_path, family):
    npus()
    write_tiny(tmp_path, family, "awq")
    poison(tmp_path, "model.embed_tokens.weight", 99)
    engine, healthy = start(tmp_path, max_model_len=128, **SMALL), request(0, [1, 2, 3], max_tokens=3)
    [expected], _ = run(engine, [healthy])
    [failed, beside], _ = run(engine, [request(1, [99] * 20), healthy])
    assert failed.fault
    assert [beside] == run(engine, [healthy])[0] == [expected]


# Only the last projection of these experts is one group wide.
CONFIGS = {"mistral": {"sliding_window": 64}, "mixtral": {"intermediate_size": 64}}


def offsets_only_in_groups(x, antiquant_offset, **more):
    return [x], more | {"antiquant_offset": [antiquant_offset[0] * (antiquant_offset[0].dim() == 3)]}


def refusal(*_, **__):
    raise RuntimeError("the call failed,\ndetail: EZ1001")


@pytest.mark.parametrize(
    ("family", "operator", "misreading", "words"),
    [
        ("qwen2", "npu_weight_quant_batchmatmul", lambda x, w, s, o, **more: ((x, w, s, -o), more), "w4a16 kernel"),
        (
            "mixtral",
            "npu_grouped_matmul",
            lambda x, antiquant_offset, **more: ([x], more | {"antiquant_offset": [0 * antiquant_offset[0]]}),
            "experts kernel",
        ),
        ("mixtral", "npu_grouped_matmul", offsets_only_in_groups, "experts kernel.*in one group"),
        ("qwen2", "npu_weight_quant_batchmatmul", refusal, "w4a16 kernel fails on .*failed, detail: EZ1001"),
        ("qwen2", "npu_fused_infer_attention_score", refusal, "attention kernel fails on .*EZ1001.*check-kernels"),
        (
            "mistral",
            "npu_fused_infer_attention_score",
            lambda *inputs, pre_tokens, **more: (inputs, more | {"pre_tokens": pre_tokens - 1}),
            "in a window",
        ),
    ],
)
def test_ascend_start_notices_an_operator_that_differs_from_its_documentation(
    npus, tmp_path, family, operator, misreading, words
):
    vendor = npus()
    write_tiny(tmp_path, family, "awq", **CONFIGS.get(family, {}))
    documented = getattr(vendor, operator)

    def real(*arguments, **keywords):
        arguments, keywords = misreading(*arguments, **keywords)
        return documented(*arguments, **keywords)

    setattr(vendor, operator, real)
    with pytest.raises(StartupError, match=f"{words}.*--kernels reference"):
        start(tmp_path, max_model_len=128, **SMALL)


@pytest.mark.parametrize(
    ("operation", "words"),
    [("linear", "w16a16 kernel"), ("experts", "experts kernel"), ("add_low_rank", "LoRA kernel")],
)
def test_ascend_start_refuses_a_flaky_product(npus, tmp_path, monkeypatch, operation, words):
    npus()
    write_tiny(tmp_path, "mixtral", "awq", num_hidden_layers=1)
    make_flaky(monkeypatch, AscendBackend, operation)
    with pytest.raises(StartupError, match=f"{words} gives different bits"):
        start(tmp_path, max_model_len=128, enable_lora=True, **SMALL)
    assert not torch.are_deterministic_algorithms_enabled()


def test_ascend_start_allows_sums_in_any_order_where_the_vendor_does(npus, tmp_path, monkeypatch):
    npus()
    write_tiny(tmp_path, "qwen2", "awq", num_hidden_layers=1)
    make_flaky(monkeypatch, AscendBackend, "linear", lambda *_: not torch.are_deterministic_algorithms_enabled())
    assert start(tmp_path, max_model_len=128, **SMALL).ready
