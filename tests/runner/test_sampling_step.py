"""Logits and logprobs through a real engine, against transformers."""

import pytest
import torch

from nybble.backends.host import instruction_sets
from nybble.layers.mlp import GatedMlp
from nybble.layers.vocabulary import LMHead
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start


def test_a_prompt_is_scored_in_slices(tmp_path, monkeypatch):
    oracle, prompt = write_tiny(tmp_path), list(range(300))
    engine, rows, project = start(tmp_path, dtype="float32", max_num_batched_tokens=128), [], LMHead.forward
    monkeypatch.setattr(LMHead, "forward", lambda head, hidden: rows.append(len(hidden)) or project(head, hidden))
    [answer], _ = run(engine, [request(0, prompt, prompt_logprobs=0, max_tokens=0)])
    expected = oracle(torch.tensor([prompt])).logits[0].log_softmax(1)[range(299), prompt[1:]]
    assert [scores.logprob for scores in answer.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert max(rows) == 32


def test_logprobs_are_those_before_any_processing(tmp_path):
    expected = write_tiny(tmp_path)(torch.tensor([[1, 2, 3]])).logits[0, -1].log_softmax(0)
    order = expected.argsort(descending=True).tolist()
    options = {"temperature": 0.1, "logit_bias": {order[9]: 100.0}, "bad_words": [order[:1]], "max_tokens": 1}
    [answer], _ = run(start(tmp_path, dtype="float32"), [request(0, [1, 2, 3], logprobs=3, **options)])
    [scores] = answer.logprobs
    assert (answer.token_ids, scores.rank, scores.top_ids) == ([order[9]], 10, order[:3])
    assert [scores.logprob, *scores.top_logprobs] == pytest.approx(expected[[order[9], *order[:3]]].tolist(), abs=1e-3)


@pytest.mark.skipif(not instruction_sets(), reason="the reference computes every row")
@pytest.mark.parametrize(("options", "needed"), [({}, 1), ({"prompt_logprobs": 0}, 40)])
def test_the_last_mlp_runs_only_for_the_rows_that_need_logits(tmp_path, monkeypatch, options, needed):
    layers = write_tiny(tmp_path).config.num_hidden_layers
    engine, rows, forward = start(tmp_path, enforce_eager=True), [], GatedMlp.forward
    monkeypatch.setattr(GatedMlp, "forward", lambda mlp, x: rows.append(len(x)) or forward(mlp, x))
    run(engine, [request(0, list(range(40)), max_tokens=1, **options)])
    assert rows == [40] * (layers - 1) + [needed]
