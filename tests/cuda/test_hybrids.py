"""Tiny checkpoints with recurrent layers or sliding windows, in CUDA graphs and with async scheduling."""

import pytest
import torch
from torch.testing import assert_close

from nybble.backends.cuda import graphs
from nybble.backends.cuda.backend import CudaBackend
from nybble.runner import self_check
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.marks import slow

pytestmark = pytest.mark.usefixtures("gpu")
SMALL = {"device": "cuda", "max_num_batched_tokens": 32, "max_num_seqs": 2, "max_model_len": 64, "block_size": 8}


def assert_right(oracle, prompt, answer, tolerance):
    rows = oracle(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(1)
    found = torch.tensor([each.logprob for each in answer.logprobs])
    assert_close(found, rows[range(len(rows)), answer.token_ids], rtol=0, atol=tolerance)
    assert_close(found, rows.amax(1), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "weight_format", "dtype", "tolerance"),
    [
        slow("qwen3_5_text", "awq", "float16", 0.03),
        slow("nemotron_h", "float", "float32", 1e-3),
    ],
)
def test_cuda_graphs_of_a_hybrid_model_generate_as_transformers_does(
    tmp_path, monkeypatch, family, weight_format, dtype, tolerance
):
    """A prompt takes two steps beside a request that decodes, and then the next turn resumes from a snapshot."""
    backends = []
    monkeypatch.setattr(graphs, "BUCKETS", (2, 32))
    monkeypatch.setattr(self_check, "check_layers", lambda model, plan, rank, backend, _: backends.append(backend))
    oracle = write_tiny(tmp_path, family, weight_format)
    engine, prompts = start(tmp_path, dtype=dtype, **SMALL), [[7], list(range(20, 61))]
    answers, _ = run(engine, [request(n, prompt, max_tokens=3, logprobs=1) for n, prompt in enumerate(prompts)])
    prompts.append(prompts[1] + answers[1].token_ids + [5, 6])
    answers += run(engine, [request(2, prompts[2], max_tokens=2, logprobs=1)])[0]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_right(oracle, prompt, answer, tolerance)
    [backend] = backends
    assert isinstance(backend, CudaBackend) and not backend.reference_operations
    assert engine.ready.plan.limits.async_scheduling and answers[2].cached_tokens >= 40
