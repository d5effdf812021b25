"""Tiny checkpoints on a GPU, from requests to tokens."""

import math
import weakref

import pytest
import torch
from msgspec.structs import replace
from torch.testing import assert_close

from nybble.backends.cuda import graphs, tiles
from nybble.backends.cuda.backend import CudaBackend
from nybble.backends.cuda.tiles import self_test_rows
from nybble.core import heap
from nybble.core.errors import StartupError
from nybble.core.messages import Cancel
from nybble.runner.model_runner import ModelRunner
from tests.runner.test_faults import poison, spoil
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.marks import slow

pytestmark = pytest.mark.usefixtures("gpu")
SMALL = {
    "device": "cuda",
    "num_gpu_blocks_override": 32,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 4,
    "max_model_len": 128,
}
# A layer of each kind. Qwen2 keeps two that are alike, which must not share a cache or a workspace's contents.
FEWEST_LAYERS = {name: {"num_hidden_layers": 1} for name in ("llama", "phi3", "qwen3", "qwen2_moe", "granitemoe")}
FEWEST_LAYERS |= {name: {"num_hidden_layers": 2} for name in ("deepseek_v2", "deepseek_v3")}
TRAFFIC = [
    request(0, list(range(20, 70)), max_tokens=4, logprobs=1, prompt_logprobs=1),
    request(1, [7], max_tokens=6, logprobs=1),
    request(2, list(range(100, 109)), max_tokens=3, logprobs=1),
]


@pytest.fixture
def unchecked(monkeypatch):
    """Under the interpreter, the check is most of a start."""
    monkeypatch.setattr(ModelRunner, "check", lambda runner: None)


def assert_right_tokens(engine, oracle, tolerance, traffic=TRAFFIC):
    """Each token is the oracle's best, or so near it that rounding may decide."""
    for each, answer in zip(traffic, run(engine, traffic)[0], strict=True):
        assert len(answer.token_ids) == each.sampling.max_tokens
        tokens, scores = each.prompt + answer.token_ids, answer.prompt_logprobs + answer.logprobs
        rows = oracle(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
        expected, drawn = rows[range(len(rows)), tokens[1:]], len(answer.token_ids)
        assert_close(torch.tensor([x.logprob for x in scores]), expected[-len(scores) :], rtol=0, atol=tolerance)
        assert_close(expected[-drawn:], rows[-drawn:].amax(1), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "weight_format", "dtype", "tolerance"),
    [
        ("qwen2", "awq", "float16", 0.03),
        slow("deepseek_v3", "awq", "float32", 1e-3),
        slow("deepseek_v2", "fp8", "float32", 1e-3),
        slow("qwen2", "gptq-head", "bfloat16", 0.25),
        slow("qwen3", "ct-8bit", "float32", 1e-3),
        slow("llama", "ct-mixture", "float32", 1e-3),
        slow("llama", "float", "bfloat16", 0.25),
        slow("qwen2", "fp8", "float16", 0.6),  # From Hopper on, activations are rounded to FP8.
        slow("qwen2_moe", "gptq-actorder", "float32", 1e-3),
        slow("granitemoe", "float", "float32", 1e-3),
        slow("gemma3_text", "ct", "bfloat16", 0.25),
        slow("phi3", "gptq-actorder", "float16", 0.03),
    ],
)
def test_cuda_generates_as_transformers_does(tmp_path, family, weight_format, dtype, tolerance):
    oracle = write_tiny(tmp_path, family, weight_format, **FEWEST_LAYERS.get(family, {}))
    assert_right_tokens(start(tmp_path, dtype=dtype, **SMALL), oracle, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt_oss", {}),
        ("gemma4_text", {}),
        ("glm_moe_dsa", {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2}),
    ],
)
def test_cuda_runs_sinks_shared_caches_and_sparse_attention(tmp_path, unchecked, family, config):
    """The prompt is longer than their windows and than `index_topk`."""
    oracle = write_tiny(tmp_path, family, **config)
    traffic = [request(0, list(range(20, 36)), max_tokens=2, logprobs=1, prompt_logprobs=1)]
    assert_right_tokens(start(tmp_path, dtype="float32", **SMALL), oracle, 1e-3, traffic)


@pytest.mark.slow
def test_cuda_runs_deepseek_in_16_bits(tmp_path, unchecked):
    """Every expert is chosen, since rounding may change which of two nearly equal ones wins."""
    oracle = write_tiny(
        tmp_path, "deepseek_v3", "awq", num_hidden_layers=2, n_routed_experts=3, n_group=1, topk_group=1
    )
    assert_right_tokens(start(tmp_path, dtype="float16", **SMALL), oracle, 0.03)


@pytest.mark.parametrize("kernels", [slow("auto"), "reference"])
def test_cuda_generates_from_an_int8_cache(tmp_path, unchecked, kernels):
    oracle = write_tiny(tmp_path, "qwen2", "awq")
    engine = start(tmp_path, dtype="float16", kv_cache_dtype="int8", kernels=kernels, **SMALL)
    assert engine.ready.plan.kv_cache_dtype == "int8"
    assert_right_tokens(engine, oracle, 0.1)


def test_cuda_refuses_an_int8_cache_of_latents(tmp_path):
    write_tiny(tmp_path, "deepseek_v3", "awq")
    with pytest.raises(StartupError, match=r"int8.*not for latent attention.*Leave the flag out"):
        start(tmp_path, kv_cache_dtype="int8", **SMALL)


@pytest.mark.slow
def test_cuda_slides_its_window(tmp_path, unchecked):
    oracle = write_tiny(tmp_path, "mistral", sliding_window=7)
    assert_right_tokens(start(tmp_path, dtype="float16", block_size=5, **SMALL), oracle, 0.03)


@pytest.mark.slow
def test_cuda_before_hopper_widens_fp8(tmp_path, interpreted, unchecked):
    interpreted(89)
    oracle, engine = write_tiny(tmp_path, "qwen2", "fp8"), start(tmp_path, dtype="float16", **SMALL)
    assert "fp8a16" in {shard.kernel for shard in engine.ready.plan.ranks[0].weights}
    assert_right_tokens(engine, oracle, 0.03)


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_cuda_reference_operations_generate_as_transformers_does(tmp_path, family):
    oracle = write_tiny(tmp_path, family, "awq")
    assert_right_tokens(start(tmp_path, dtype="float32", kernels="reference", **SMALL), oracle, 1e-3)


@pytest.mark.parametrize(("family", "dtype"), [("qwen2", "float16"), slow("deepseek_v3", "float32")])
def test_cuda_graphs_replay_as_eager_mode_runs(tmp_path, monkeypatch, unchecked, family, dtype):
    """Steps of 1, 2, 3, 5 and more tokens fill a bucket, leave rows of one spare, or outgrow the last."""
    monkeypatch.setattr(graphs, "BUCKETS", (1, 4, 16))
    write_tiny(tmp_path, family, "awq", **FEWEST_LAYERS.get(family, {}))
    traffic = [replace(each, sampling=replace(each.sampling, logprobs=5)) for each in TRAFFIC]
    waves = traffic, [request(0, [3, 4, 5, 6, 7], max_tokens=2, logprobs=5)]
    engines = (start(tmp_path, dtype=dtype, enforce_eager=eager, **SMALL) for eager in (False, True))
    replayed, eager = (
        [scores.top_logprobs for wave in waves for answer in run(engine, wave)[0] for scores in answer.logprobs]
        for engine in engines
    )
    assert_close(replayed, eager, rtol=0, atol=0.02)


@pytest.mark.slow
def test_cuda_running_ahead_changes_no_answer(tmp_path, unchecked):
    """With preemption, a stop that is seen a step late, and words that need the last token on the host."""
    write_tiny(tmp_path, num_hidden_layers=1)
    options = SMALL | {"dtype": "float32", "max_model_len": 24, "block_size": 2, "num_gpu_blocks_override": 21}
    ahead, in_turn = (start(tmp_path, async_scheduling=each, **options) for each in (None, False))
    assert (ahead.ready.plan.limits.async_scheduling, in_turn.ready.plan.limits.async_scheduling) == (True, False)
    first = run(in_turn, [request(0, [5], max_tokens=4)])[0][0].token_ids
    traffic = [
        *(request(n, [n, n], max_tokens=22, temperature=1.0, seed=n, frequency_penalty=1.0) for n in (0, 1)),
        request(2, [5], stop_token_ids=first[2:3]),
        request(3, [5], max_tokens=4, bad_words=[first[1:3]]),
    ]
    answers, load = run(ahead, traffic)
    assert answers == run(in_turn, traffic)[0]
    assert answers[2].token_ids == first[:3] != answers[3].token_ids[:3]
    assert load.preemptions


def test_cuda_gives_a_cancelled_requests_id_and_seat_to_another(tmp_path, unchecked):
    write_tiny(tmp_path, num_hidden_layers=1)
    engine, heir = start(tmp_path, dtype="float32", **SMALL | {"max_num_seqs": 1}), request(0, [8, 9], max_tokens=3)
    expected, _ = run(engine, [heir])
    engine.send([request(0, [5], allowed_token_ids=[7])])
    engine.step(), engine.step(), engine.send([Cancel(0)])
    assert run(engine, [heir])[0] == expected


@pytest.mark.parametrize("family", ["qwen2", slow("deepseek_v3")])
def test_cuda_fails_a_request_alone_and_its_blocks_stay_harmless(tmp_path, unchecked, family):
    write_tiny(tmp_path, family, "awq", **FEWEST_LAYERS.get(family, {}))
    poison(tmp_path, "model.embed_tokens.weight", 99)
    engine = start(tmp_path, dtype="float32", enable_prefix_caching=False, **SMALL)
    healthy = request(0, [1, 2, 3], max_tokens=3)
    [expected], _ = run(engine, [healthy])
    others = [
        request(1, [99] * 20),
        request(2, [5, 99, 5], prompt_logprobs=0, max_tokens=0),
        request(3, [5], allowed_token_ids=[7], bad_words=[[7]]),
    ]
    [*failed, beside], _ = run(engine, [*others, healthy])
    assert [answer.fault.is_client_error for answer in failed] == [False, False, True]
    assert [beside] == run(engine, [healthy])[0] == [expected]


@pytest.mark.parametrize(
    ("family", "operation", "words"),
    [
        ("qwen2", "linear", r"w4a16 kernel.*layers\.0\.self_attn\.q_proj \(128 inputs"),
        ("qwen2", "sample", "sampling kernel.*384 tokens"),
        slow("qwen2", "paged_attention", "heads of size 32"),
        slow("qwen2_vl", "segment_attention", "vision attention"),
        slow("deepseek_v3", "latent_attention", "96 cached values"),
        slow("mixtral", "experts", "2 of 4 experts"),
    ],
)
def test_cuda_start_names_a_wrong_kernel(tmp_path, monkeypatch, family, operation, words):
    write_tiny(tmp_path, family, "awq")
    spoil(monkeypatch, CudaBackend, operation)
    with pytest.raises(StartupError, match=f"{words}.*--kernels reference"):
        start(tmp_path, enforce_eager=True, **SMALL)


@pytest.mark.slow
def test_cuda_start_passes_its_check_in_every_tile(tmp_path, monkeypatch):
    write_tiny(tmp_path, "qwen2", "awq", num_hidden_layers=1)
    monkeypatch.setattr(tiles, "self_test_rows", self_test_rows)
    assert start(tmp_path, dtype="float16", enforce_eager=True, **SMALL).ready


def test_cuda_start_checks_the_head_in_every_tile(tmp_path, monkeypatch):
    write_tiny(tmp_path, num_hidden_layers=1)
    right = CudaBackend.linear
    monkeypatch.setattr(tiles, "self_test_rows", self_test_rows)

    def wrong_for_many_logits(backend, x, weight):
        return right(backend, x, weight) * (2 if weight.result_type == torch.float32 and len(x) > 64 else 1)

    monkeypatch.setattr(CudaBackend, "linear", wrong_for_many_logits)
    with pytest.raises(StartupError, match=r"disagrees.*384 outputs"):
        start(tmp_path, enforce_eager=True, **SMALL)


def test_cuda_memory_is_returned_once_an_engine_is_closed(tmp_path, monkeypatch, unchecked):
    write_tiny(tmp_path, num_hidden_layers=1)
    kv_caches, allocate, were_freed = [], CudaBackend.allocate_kv_cache, []

    def allocate_and_watch(*arguments):
        kv_caches.append(weakref.ref((cache := allocate(*arguments)).keys))
        return cache

    monkeypatch.setattr(CudaBackend, "allocate_kv_cache", allocate_and_watch)
    engine = start(tmp_path, **SMALL)
    run(engine, TRAFFIC[1:2])
    monkeypatch.setattr(heap, "return_freed_memory", lambda: were_freed.extend(each() is None for each in kv_caches))
    engine.close()
    assert were_freed and all(were_freed)


def test_cuda_start_names_a_wrong_graph(tmp_path, monkeypatch):
    write_tiny(tmp_path, num_hidden_layers=1)
    replay = graphs.Graphs.__call__
    monkeypatch.setattr("nybble.runner.self_check.check_layers", lambda *_: None)
    monkeypatch.setattr(graphs.Graphs, "__call__", lambda *arguments: replay(*arguments) * math.e)
    with pytest.raises(StartupError, match=r"captured step.*--enforce-eager"):
        start(tmp_path, **SMALL)
