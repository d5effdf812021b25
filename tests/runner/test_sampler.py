import math
import random
from collections import Counter

import pytest
import torch
from transformers.generation import logits_process as theirs

from nybble.backends.catalog import create_backend
from nybble.backends.host import describe
from nybble.core.messages import Request, Sampling
from nybble.core.settings import Settings
from nybble.planning.devices import divide_hosts
from nybble.runner.penalties import Penalties
from nybble.runner.sampler import NoTokenLeftError, Sampler


@pytest.fixture(scope="module", params=["auto", "reference"])
def backend(request):
    return create_backend(*divide_hosts(Settings(model="", kernels=request.param), [describe()]))


def noise(size, seed=0):
    return 2 * torch.randn(size, generator=torch.Generator().manual_seed(seed))


def request(prompt=(0,), output=(), **sampling):
    return Request(id=0, prompt=list(prompt), output=list(output), sampling=Sampling(max_tokens=10**6, **sampling))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 5},
        {"temperature": 2.0, "top_p": 0.9},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 2.0, "min_p": 0.05, "top_k": 30, "top_p": 0.7},
        {"temperature": 1.0, "top_p": 1e-9},
        {"temperature": 1e-5, "min_p": 1.0},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(backend, options):
    logits, draws = noise(200), 5000
    stages = [
        theirs.TemperatureLogitsWarper(options["temperature"]),
        theirs.MinPLogitsWarper(options.get("min_p", 0.0)),
        theirs.TopKLogitsWarper(options.get("top_k", 200)),
        theirs.TopPLogitsWarper(options.get("top_p", 1.0)),
    ]
    expected = theirs.LogitsProcessorList(stages)(None, logits[None].clone())[0].softmax(0)
    sampler = Sampler(request(seed=7, **options), backend)
    counts = Counter(sampler.sample(logits.clone())[0] for _ in range(draws))
    for token, chance in enumerate(expected.tolist()):
        allowed = 5 * math.sqrt(draws * chance * (1 - chance)) + 1 if chance else 0
        assert abs(counts[token] - draws * chance) <= allowed, token


def test_a_draw_depends_on_seed_and_position_alone(backend):
    def tokens(count, **fields):
        sampler = Sampler(request(temperature=2.0, **fields), backend)
        return [sampler.sample(noise(500))[0] for _ in range(count)]

    first = tokens(20, seed=2**64 - 1)
    assert first[5:] == tokens(15, seed=2**64 - 1, output=first[:5])
    assert first != tokens(20, seed=1)
    assert len(set(first)) > 10


def test_penalties_apply_in_order():
    penalties = Penalties(
        request(
            prompt=[0, 1],
            output=[2, 2],
            allowed_token_ids=[0, 1, 2, 3, 4, 5, 6, 7],
            logit_bias={1: -3.0, 2: 3.0, 8: 100.0},
            repetition_penalty=2.0,
            frequency_penalty=0.25,
            presence_penalty=0.125,
            min_tokens=4,
            stop_token_ids=[4],
            end_token_ids=[5],
            bad_words=[[2, 3, 6], [1, 2, 2, 3, 7]],  # The second begins in the prompt, so it does not count.
        )
    )

    def applied():
        logits = torch.ones(9)
        penalties.apply(logits)
        return logits.tolist()

    penalties.record(3)
    assert applied() == [0.5, -4, 2 - 0.625, 0.5 - 0.375, -math.inf, -math.inf, -math.inf, 1, -math.inf]
    penalties.record(3)
    assert applied()[3:8] == [0.5 - 0.625, 1, 1, 1, 1]


@pytest.mark.parametrize("window", [1, 5, 64])
def test_a_window_penalizes_the_last_tokens_of_prompt_and_output_and_no_others(window):
    tokens = random.Random(window).choices(range(12), k=40)
    options = {"repetition_penalty": 2.0, "frequency_penalty": 0.25, "presence_penalty": 0.5, "penalty_window": window}
    running = Penalties(request(tokens[:8], **options))
    for end in range(8, len(tokens)):
        counts = Counter(tokens[:end][-window:])
        expected = [0.5 - 0.25 * counts[token] - 0.5 if token in counts else 1 for token in range(12)]
        for penalties in running, Penalties(request(tokens[:8], tokens[8:end], **options)):  # The second has resumed.
            penalties.apply(logits := torch.ones(12))
            assert logits.tolist() == expected
        running.record(tokens[end])


def test_logprobs_are_those_before_any_processing(backend):
    logits = noise(300)
    expected, order = logits.log_softmax(0), logits.argsort(descending=True).tolist()
    sampler = Sampler(request(logprobs=3, temperature=0.1, logit_bias={order[9]: 100.0}), backend)
    token, scores = sampler.sample(logits)
    assert (token, scores.rank, scores.top_ids) == (order[9], 10, order[:3])
    assert [scores.logprob, *scores.top_logprobs] == expected[[token, *order[:3]]].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_a_rough_estimate_leads_to_the_same_tokens(backend, seed):
    chance = random.Random(seed)
    each = request(
        prompt=chance.sample(range(5000), 1000),
        seed=seed,
        temperature=chance.choice([0.0, 1.0]),
        top_k=chance.choice([1, 5, 64]),
        top_p=chance.choice([1.0, 0.9]),
        repetition_penalty=1.2,
        presence_penalty=1.0,
        penalty_window=[0, 3, 500][seed % 3],
        logit_bias=dict.fromkeys(chance.sample(range(5000), 50), 4.0),
        allowed_token_ids=chance.choice([None, [3, 4, 5], chance.sample(range(5000), 2000)]),
    )
    exact, rough, logits = Sampler(each, backend), Sampler(each, backend), noise(5000, seed)
    assert rough.can_use_shortlist
    for step in range(10):
        estimate = logits + 0.1 * noise(5000, 100 + step)
        assert rough.sample_from_estimate(estimate, lambda ids: logits[ids]) == exact.sample(logits.clone())[0]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 3}, {"logprobs": 0}])
def test_impossible_rows_raise(backend, options):
    with pytest.raises(NoTokenLeftError):
        Sampler(request(allowed_token_ids=[1], bad_words=[[1]], **options), backend).sample(noise(100))
    for poison in math.nan, math.inf:
        with pytest.raises(FloatingPointError):
            Sampler(request(**options), backend).sample(noise(100).index_fill(0, torch.tensor(77), poison))
