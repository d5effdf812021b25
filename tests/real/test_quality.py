"""What speed costs in accuracy, on real weights.

`make test-slow` scores a quarter of the text. `make test-quantized` scores it all, and prints the manual's figures.
"""

from functools import cache

import pytest
import torch

from nybble.runner.sampler import Sampler
from tests.support.engines import request
from tests.support.ranks import Rank, mean_kl

SCORED = slice(256, 512)


@pytest.fixture(
    scope="module",
    params=[pytest.param(4, marks=pytest.mark.slow, id="part"), pytest.param(1, marks=pytest.mark.quantized, id="all")],
)
def texts(request, chunks):
    return chunks[:: request.param]


@pytest.fixture(scope="module")
def float_logits(oracle, texts):
    return [oracle(torch.tensor([text]), logits_to_keep=256).logits[0] for text in texts]


@pytest.fixture(scope="module")
def forward(smollm, texts):
    """Returns a rank with some options, and its last hidden states for each text. Each is computed once."""

    @cache
    def forward(**options):
        rank = Rank(smollm, **options)
        return rank, [rank.hidden(text)[SCORED].clone() for text in texts]

    return forward


def logits_of(rank, states):
    return [rank.model.lm_head(hidden) for hidden in states]


def divergence(found, truth):
    return sum(map(mean_kl, found, truth)) / len(truth)


def test_divergence_of_float_weights(forward, float_logits):
    from_float = divergence(logits_of(*forward()), float_logits)
    print(f"bfloat16: KL {from_float:.3g} from the float model")
    assert from_float < 1e-4


@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.01), ("int4", 0.25)])
def test_divergence_of_quantized_weights(forward, float_logits, quantization, limit):
    fast = logits_of(*forward(quantization=quantization))
    exact = logits_of(*forward(quantization=quantization, dtype="float32"))
    from_float, from_exact = divergence(fast, float_logits), divergence(fast, exact)
    print(f"{quantization}: KL {from_float:.3g} from the float model, {from_exact:.3g} from float32")
    assert from_float < limit
    assert from_exact < 0.005


def test_divergence_of_the_8_bit_cache(forward, float_logits):
    """With float weights, so that the KV cache is the only approximation."""
    from_float = divergence(logits_of(*forward(kv_cache_dtype="int8")), float_logits)
    print(f"bfloat16 with an int8 cache: KL {from_float:.3g} from the float model")
    assert from_float < 0.005


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_the_shortlist_changes_under_one_token_in_a_thousand(forward, quantization):
    rank, states = forward(quantization=quantization)
    cuts = {}, {"top_k": 20}, {"top_k": 64}, {"top_p": 0.9}, {"min_p": 0.05}
    # At a high temperature, the edge of the nucleus is among tokens that are only estimated.
    cuts += {"temperature": 2.0, "top_p": 0.3}, {"temperature": 2.0, "top_p": 0.7, "top_k": 1000}
    head, styles = rank.model.lm_head, [{}, *({"temperature": 1.0} | each for each in cuts)]
    if head.shortlist is None:
        pytest.skip("the reference back end has no shortlist")
    sampler, changed, position = Sampler(rank.backend, len(styles), head.vocabulary_size), torch.zeros(len(styles)), 0
    for number, style in enumerate(styles):
        sampler.add_request(request(number, [0], **style))
    for hidden in states:
        for rows in zip(hidden, head(hidden), head.estimate(hidden), strict=True):
            row, logits, estimate = (x.repeat(len(styles), 1) for x in rows)
            asked = list(sampler.requests.values()), [position := position + 1] * len(styles)
            changed += sampler.sample(estimate, *asked, head.exact(row)) != sampler.sample(logits, *asked)
    tokens = sum(map(len, states))
    print(f"{quantization}: of {tokens:,} tokens, {changed.int().tolist()} changed, of {styles}")
    assert max(changed) < 0.001 * tokens
