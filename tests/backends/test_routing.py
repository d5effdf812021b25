import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nybble.backends.operands import Routing

GROUPED = Routing(top_k=8, scoring="sigmoid", scale=2.5, groups=8, topk_groups=4, scores_per_group=2)
ROUTINGS = [
    (32, Routing(top_k=8)),
    (60, Routing(top_k=4, normalize=False)),
    (256, GROUPED),
    (21, Routing(top_k=5, normalize=False, scale=16.0, groups=7, topk_groups=3)),
    (5, Routing(top_k=5, scoring="sigmoid")),
    (1, Routing(top_k=1)),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("count", "routing"), ROUTINGS)
@pytest.mark.parametrize("biased", [False, True])
def test_routing_matches_the_reference(backend, reference, count, routing, biased):
    logits, bias = 2 * torch.randn(50, count + 3)[:, 3:], torch.randn(count) / 4 if biased else None
    chosen, weights = backend.route(logits, routing, bias)
    assert_close((chosen, weights), reference.route(logits, routing, bias))
    assert torch.equal(backend.route(logits[7:8], routing, bias)[1], weights[7:8])


@pytest.mark.parametrize(("count", "routing"), ROUTINGS[::2])
def test_scales_weigh_and_do_not_choose(backend, reference, count, routing):
    logits, scales = 2 * torch.randn(9, count), torch.randn(count)
    assert_close(backend.route(logits, routing, None, scales), reference.route(logits, routing, None, scales))


@pytest.mark.parametrize(("count", "routing"), ROUTINGS)
def test_of_equals_the_lower_number_wins(backend, reference, count, routing):
    logits = torch.randint(2, (40, count)).float()
    logits[0] = 0
    chosen, _ = backend.route(logits, routing, None)
    assert chosen[0].tolist() == list(range(routing.top_k))
    assert torch.equal(chosen, reference.route(logits, routing, None)[0])


def test_a_group_is_judged_by_its_leaders_and_the_bias_does_not_weigh(backend, reference):
    scores, bias = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.2, 0.1]]), torch.tensor([0, 0, 0, 0, 0.5, 0])
    routing = replace(GROUPED, top_k=2, groups=2, topk_groups=1)
    for kernels in backend, reference:
        chosen, weights = kernels.route(scores.logit(), routing, bias)
        assert chosen.tolist() == [[4, 3]]
        assert_close(weights, 2.5 * torch.tensor([[0.25, 0.75]]))


@pytest.mark.parametrize(("count", "routing"), ROUTINGS)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_bad_logits_still_choose_different_experts(backend, reference, count, routing, poison):
    logits = torch.randn(4, count)
    logits[0], logits[1, -1], logits[2, 0] = poison, poison, poison
    for kernels in backend, reference:
        chosen, weights = kernels.route(logits, routing, None)
        assert all(len(set(row) & set(range(count))) == routing.top_k for row in chosen.tolist())
        assert weights[3].isfinite().all()
        assert weights[:3].isnan().all() or not math.isnan(poison)
