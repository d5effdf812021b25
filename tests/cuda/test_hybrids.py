"""Tiny checkpoints with recurrent layers or sliding windows, in CUDA graphs."""

import pytest
import torch
from torch.testing import assert_close

from nybble.backends.cuda import graphs
from nybble.runner import self_check
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu", "backends")]
SMALL = {"device": "cuda", "max_num_batched_tokens": 32, "max_num_seqs": 2, "max_model_len": 64, "block_size": 8}


@pytest.fixture
def backends(monkeypatch):
    """Those that have started. Under the interpreter, their self-tests and more buckets would be most of the time."""
    started = []
    monkeypatch.setattr(graphs, "BUCKETS", (2, 8, 32))
    monkeypatch.setattr(self_check, "check_layers", lambda model, plan, rank, backend, _: started.append(backend))
    return started


def assert_right_logprobs(oracle, prompt, answer, tolerance):
    rows = oracle(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(1)
    found = torch.tensor([each.logprob for each in answer.logprobs])
    assert_close(found, rows[range(len(rows)), answer.token_ids], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "weight_format", "dtype", "tolerance"),
    [("qwen3_5_text", "awq", "float16", 0.03), ("nemotron_h", "float", "float32", 1e-3)],
)
def test_cuda_runs_a_hybrid_model_on_its_own_kernels(tmp_path, backends, family, weight_format, dtype, tolerance):
    """A prompt takes two steps beside a request that decodes, and then the next turn resumes from a snapshot."""
    oracle = write_tiny(tmp_path, family, weight_format)
    engine, prompts = start(tmp_path, dtype=dtype, **SMALL), [[7], list(range(20, 61))]
    answers, _ = run(engine, [request(n, prompt, max_tokens=3, logprobs=1) for n, prompt in enumerate(prompts)])
    prompts.append(prompts[1] + answers[1].token_ids + [5, 6])
    answers += run(engine, [request(2, prompts[2], max_tokens=2, logprobs=1)])[0]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_right_logprobs(oracle, prompt, answer, tolerance)
    assert [backend.reference_operations for backend in backends] == [set()]
    assert engine.ready.plan.limits.async_scheduling and answers[2].cached_tokens >= 40


def test_cuda_rolls_a_state_back_after_a_rejected_draft(tmp_path):
    oracle, prompt = write_tiny(tmp_path, "qwen3_5_text"), [5, 6, 7, 5, 7, 6, 6, 5] * 2
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    engine = start(tmp_path, dtype="float32", speculative_config=drafts, **SMALL)
    [answer], load = run(engine, [request(0, prompt, max_tokens=8, logprobs=1, allowed_token_ids=[5, 6, 7])])
    assert_right_logprobs(oracle, prompt, answer, 1e-3)
    assert 0 < load.accepted_tokens < load.drafted_tokens


def test_cuda_gives_a_window_its_own_blocks(tmp_path):
    oracle = write_tiny(tmp_path, "gemma3_text", sliding_window=7, layer_types=["sliding_attention", "full_attention"])
    options = SMALL | {"max_num_batched_tokens": 12, "block_size": 4, "max_model_len": 256}
    engine, prompt = start(tmp_path, dtype="float32", **options), list(range(20, 110))
    [answer], _ = run(engine, [request(0, prompt, max_tokens=4, logprobs=1)])
    assert_right_logprobs(oracle, prompt, answer, 1e-3)
    assert 4 * engine.ready.plan.limits.window_blocks[7] < len(prompt)
