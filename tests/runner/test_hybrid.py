"""Models with windows or recurrent states agree with transformers, however the engine cuts, caches and drafts."""

import random

import pytest
import torch

from nybble.engine.spec_decode import DraftCost
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start

HYBRIDS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe", "granitemoehybrid", "nemotron_h"]
OPTIONS = {"dtype": "float32", "max_model_len": 192, "block_size": 4, "language_model_only": True}
FEW = [70, 71, 72]  # So that a draft is often right, and often wrong.


@pytest.fixture(scope="module", params=["gemma3_text", *HYBRIDS])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_tiny(folder, request.param)


def prompts():
    chance = random.Random(0)
    shared = chance.choices(range(20, 200), k=70)
    return [shared[:keep] + chance.choices(range(20, 200), k=new) for keep, new in [(70, 9), (70, 3), (0, 1), (0, 21)]]


def check(engine, oracle, prompts, max_tokens=12):
    """Compares each token's logprob with one forward pass of transformers over the whole sequence."""
    sampling = {"max_tokens": max_tokens, "logprobs": 0, "temperature": 3.0, "allowed_token_ids": FEW}
    answers, load = run(engine, [request(n, prompt, seed=n, **sampling) for n, prompt in enumerate(prompts)])
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + answer.token_ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(max_tokens), answer.token_ids]
        assert [each.logprob for each in answer.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    return answers, load


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_in_chunks_and_from_a_warm_cache(model, chunk):
    engine = start(model[0], max_num_batched_tokens=chunk, **OPTIONS)
    answers, _ = check(engine, model[1], prompts())
    next_turns = [[*prompt, *answer.token_ids, 5, 6] for prompt, answer in zip(prompts(), answers, strict=True)]
    warm, _ = check(engine, model[1], next_turns[::-1])
    assert len(next_turns[-1]) - warm[0].cached_tokens <= 6


def test_preempted_and_with_rejected_drafts(model, monkeypatch):
    monkeypatch.setattr(DraftCost, "estimate", lambda *_: 0.05)
    engine = start(model[0], num_gpu_blocks_override=52, **OPTIONS)
    _, load = check(engine, model[1], prompts(), max_tokens=80)
    assert load.preemptions and load.drafted_tokens - 10 > load.accepted_tokens > 10


def test_a_model_that_drafts_for_itself_is_always_right(model, monkeypatch):
    monkeypatch.setattr(DraftCost, "estimate", lambda *_: 0.05)
    engine = start(model[0], speculative_config={"model": str(model[0]), "num_speculative_tokens": 3}, **OPTIONS)
    greedy = [request(n, prompt, temperature=0, max_tokens=20) for n, prompt in enumerate(prompts()[:2])]
    _, load = run(engine, greedy)
    assert load.accepted_tokens == load.drafted_tokens > 20
    _, load = check(engine, model[1], prompts())  # It samples with each request's own random numbers.
    assert load.accepted_tokens == load.drafted_tokens > 40
