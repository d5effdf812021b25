"""The sampler on every back end, against transformers' filters and penalties worked out by hand."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers.generation import logits_process as theirs

from nybble.backends.base import ReferenceBackend
from nybble.backends.sampling import NO_TOKEN_LEFT, NOT_FINITE, ExactLogits, waiting_times
from nybble.core.messages import Request, Sampling, TokenLogprobs
from nybble.core.weights import FloatWeight
from nybble.runner.logprobs import LogprobsOptions, gather_logprobs
from nybble.runner.sampler import Sampler, seeds_at
from tests.backends.conftest import INSTRUCTION_SETS, cpu_backend


@pytest.fixture(params=[*INSTRUCTION_SETS, "reference", "cuda", "cuda-reference"])
def kernels(request):
    torch.manual_seed(0)
    if request.param in INSTRUCTION_SETS:
        return cpu_backend(request.param, request.getfixturevalue("runnable"))
    if request.param == "reference":
        return ReferenceBackend()
    backend = request.getfixturevalue("cuda_backend")("float16")
    return backend if request.param == "cuda" else ReferenceBackend(memory=backend.memory)


def request(id=0, prompt=(0,), output=(), **sampling):
    return Request(id=id, prompt=list(prompt), output=list(output), sampling=Sampling(max_tokens=10**6, **sampling))


def sampler_of(backend, size, requests):
    sampler = Sampler(backend, len(requests), size)
    for each in requests:
        sampler.add_request(each)
    return sampler


def step(backend, sampler, logits, exact=None):
    """Samples every request's next token, from the same logits."""
    running = list(sampler.requests.values())
    rows = backend.memory.upload(logits.repeat(len(running), 1))
    tokens = sampler.sample(rows, running, [len(each.tokens) for each in running], exact).tolist()
    for each, token in zip(running, tokens, strict=True):
        each.append(token)
    return tokens


def sample(backend, logits, requests):
    return step(backend, sampler_of(backend, len(logits), requests), logits)


FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 5},
    {"temperature": 2.0, "top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.2},
    {"temperature": 2.0, "min_p": 0.05, "top_k": 30, "top_p": 0.7},
    {"temperature": 50.0, "top_k": 3000},
    {"temperature": 1.0, "top_p": 1e-9},
    {"temperature": 1e-5, "min_p": 1.0},
]


def probabilities(logits, options):
    stages = [
        theirs.TemperatureLogitsWarper(options["temperature"]),
        theirs.MinPLogitsWarper(options.get("min_p", 0.0)),
        theirs.TopKLogitsWarper(options.get("top_k", len(logits))),
        theirs.TopPLogitsWarper(options.get("top_p", 1.0)),
    ]
    return theirs.LogitsProcessorList(stages)(None, logits[None].double())[0].softmax(0)


def times_of(seeds, size, position=1):
    return waiting_times(*torch.tensor([seeds_at(seed, position) for seed in seeds]).float().split(1, 1), size)


def test_waiting_times_are_exponential_and_independent():
    times = times_of(range(64), 2**14).double()
    uniforms, count = -torch.expm1(-times), times.numel()
    assert (uniforms.flatten().sort().values - torch.arange(count) / count).abs().max() < 2 / count**0.5
    for other in uniforms.roll(1, 0), *(uniforms.roll(2**bit, 1) for bit in range(13)):
        cells = (32 * (32 * uniforms).long() + (32 * other).long()).flatten().bincount()
        assert ((cells - count / 1024) ** 2).sum() / (count / 1024) < 1023 + 5 * (2 * 1023) ** 0.5  # Chi-squared.


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("size", [9001, pytest.param(152064, marks=pytest.mark.slow)])
def test_a_seed_gives_its_token_of_the_distribution_that_transformers_gives(kernels, options, size):
    logits, seeds = 2 * torch.randn(size), range(4 if size < 10**5 else 1)
    expected = (probabilities(logits, options) / times_of(seeds, size)).argmax(1).tolist()
    assert sample(kernels, logits, [request(seed, seed=seed, **options) for seed in seeds]) == expected


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_a_long_output_follows_that_distribution(cpu, options):
    logits, count = 2 * torch.randn(200, generator=torch.Generator().manual_seed(0)), 5000
    sampler = sampler_of(cpu, 200, [request(seed=7, **options)])
    counts = Counter(step(cpu, sampler, logits)[0] for _ in range(count))
    for token, chance in enumerate(probabilities(logits, options).tolist()):
        allowed = 5 * math.sqrt(count * chance * (1 - chance)) + 1 if chance else 0
        assert abs(counts[token] - count * chance) <= allowed, token


def test_a_token_depends_on_seed_and_position_alone(kernels):
    logits = torch.randn(500)

    def tokens(count, **fields):
        sampler = sampler_of(kernels, 500, [request(temperature=2.0, **fields)])
        return [step(kernels, sampler, logits)[0] for _ in range(count)]

    first = tokens(6, seed=2**64 - 1)
    assert first[3:] == tokens(3, seed=2**64 - 1, output=first[:3])
    assert first[:2] != tokens(2, seed=1)
    assert len(set(first)) > 3


def test_the_longest_wait_beats_an_impossible_token_with_the_shortest(kernels):
    times = times_of(range(1000), 2000)
    for seed in int(times.amax(1).argmax()), int(times.amin(1).argmin()):
        slowest = int(times[seed].argmax())
        assert sample(
            kernels, torch.randn(2000), [request(seed=seed, temperature=1.0, allowed_token_ids=[slowest])]
        ) == [slowest]


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.1}], ids=str)
def test_ties_stay_together_and_greedy_takes_the_first(kernels, options):
    tied, seeds = [130, 260, 499], range(1, 9)
    logits = torch.zeros(500).index_fill(0, torch.tensor(tied), 9.0)
    sampling = [request(seed, seed=seed, temperature=1.0, **options) for seed in seeds]
    expected = [tied[index] for index in times_of(seeds, 500)[:, tied].argmin(1)]
    assert set(expected) == set(tied)
    assert sample(kernels, logits, [request(), *sampling]) == [130, *expected]


@pytest.mark.parametrize("extreme", [1e-40, 1e40])
def test_numbers_past_float32_are_taken(kernels, extreme):
    logits, requests = torch.randn(300), [request(temperature=extreme), request(1, [5], repetition_penalty=extreme)]
    sampled, penalized = sample(kernels, logits, requests)
    assert sampled == logits.argmax() or (extreme > 1 and sampled >= 0)
    assert penalized == (5 if extreme < 1 and logits[5] > 0 else logits.argmax())


def by_hand(logit, token, sampling, prompt, output):
    """One token's logit, after all that a request may ask for."""
    window = sampling.penalty_window
    counted = (prompt + output)[-window:] if window else output
    words = [word for word in sampling.bad_words if word[:-1] == output[max(0, len(output) + 1 - len(word)) :]]
    is_early_stop = len(output) < sampling.min_tokens and token in sampling.stop_token_ids + sampling.end_token_ids
    if token not in (sampling.allowed_token_ids or [token]) or token in [word[-1] for word in words] or is_early_stop:
        return -math.inf
    logit += sampling.logit_bias.get(token, 0)
    if token in counted or (token in prompt and not window):
        logit = logit / sampling.repetition_penalty if logit > 0 else logit * sampling.repetition_penalty
    return logit - counted.count(token) * sampling.frequency_penalty - (token in counted) * sampling.presence_penalty


@pytest.mark.parametrize("window", [0, 1, 3, 6])
def test_penalties_are_as_by_hand_in_a_slot_that_was_anothers(kernels, window):
    chance, size = random.Random(window), 12
    sampler = Sampler(kernels, 1, size)
    for number in range(3):
        options = {
            "allowed_token_ids": chance.choice([None, chance.sample(range(size), 9)]),
            "logit_bias": {chance.randrange(size): chance.uniform(-2, 2) for _ in range(3)},
            "repetition_penalty": chance.choice([1.0, 0.7, 2.0]),
            "frequency_penalty": chance.uniform(-0.2, 1),
            "presence_penalty": chance.uniform(-0.2, 1),
            "penalty_window": window * number,
            "min_tokens": chance.choice([0, 6]),
            "stop_token_ids": [0],
            "end_token_ids": [1],
            "bad_words": [[2], *(chance.sample(range(size), chance.choice([2, 2, 3])) for _ in range(12))],
        }
        prompt, output = chance.sample(range(size), 4), chance.choices(range(size), k=chance.choice([0, 3]))
        each = request(number, prompt, output, **options if number < 2 else {})  # The last must see none of them.
        sampler.add_request(each)
        for _ in range(8):
            logits = torch.randn(size) + 2 * (torch.arange(size) < 2)
            expected = [by_hand(x, token, each.sampling, prompt, output) for token, x in enumerate(logits.tolist())]
            output += step(kernels, sampler, logits)
            assert output[-1] == expected.index(max(expected)) == sampler.last_tokens([number]).item()
        sampler.remove_request(number)


def test_a_bad_word_does_not_begin_in_the_prompt(kernels):
    logits = torch.arange(9.0)
    assert sample(kernels, logits, [request(0, [1], [2], bad_words=[[1, 2, 8], [2, 7]])]) == [8]
    assert sample(kernels, logits, [request(0, [0], [1, 2], bad_words=[[1, 2, 8], [2, 7]])]) == [6]


def test_forbidding_a_token_that_the_model_lacks_leaves_the_next_row_alone(kernels):
    forbidding = request(min_tokens=1, end_token_ids=[17], bad_words=[[16]])
    assert sample(kernels, torch.arange(9.0), [forbidding, request(1)]) == [8, 8]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 3}], ids=str)
def test_impossible_rows_are_reported(kernels, options):
    logits, hemmed_in = torch.randn(300), request(allowed_token_ids=[1], bad_words=[[1]], **options)
    assert sample(kernels, logits, [hemmed_in]) == [NO_TOKEN_LEFT]
    for poison in math.nan, math.inf:
        requests = [request(0, **options), request(1, allowed_token_ids=[4], **options)]
        assert sample(kernels, logits.index_fill(0, torch.tensor(277), poison), requests) == [NOT_FINITE, 4]


@pytest.mark.parametrize("size", [5, 4099])
def test_a_bitmask_forbids_its_zeros_in_its_rows(kernels, size):
    logits, allowed, rows = torch.randn(3, size), torch.rand(2, size) < 0.5, torch.tensor([2, 0], dtype=torch.int32)
    logits[:, ::3] = math.nan
    bitmask = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little"))
    found = kernels.memory.upload(logits.clone())
    kernels.apply_token_bitmask(found, *map(kernels.memory.upload, (rows, bitmask)))
    logits[rows] = logits[rows].where(allowed, -math.inf)
    assert_close(found.cpu(), logits, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_logprobs_come_with_ranks_and_the_tokens_asked_for(kernels, monkeypatch, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    logprobs = torch.randn(300).log_softmax(0)
    order, values = logprobs.argsort(descending=True).tolist(), logprobs.sort(descending=True).values.tolist()
    rows = kernels.memory.upload(torch.stack([logprobs, logprobs, logprobs, logprobs * math.nan]))
    options = [LogprobsOptions(3), LogprobsOptions(1, order[20:10:-2]), *[LogprobsOptions(0, distribution=True)] * 2]
    tokens = kernels.memory.upload(torch.tensor([order[9]] * 4))
    assert gather_logprobs(kernels, rows, tokens, options, 4)() == [
        TokenLogprobs(values[9], 10, order[:3], values[:3]),
        TokenLogprobs(values[9], 10, order[20:10:-2], values[20:10:-2], top_ranks=[21, 19, 17, 15, 13]),
        TokenLogprobs(values[9], 10, [], [], logprobs.numpy().tobytes()),
        None,
    ]


@pytest.mark.parametrize(("seed", "error"), [*enumerate([0.02, 0.2, 0.2, 1.0, 100.0, math.nan])])
def test_any_estimate_leads_to_the_same_tokens(cpu, reference, seed, error):
    chance, size = random.Random(seed), 5000
    torch.manual_seed(seed)
    requests = [
        request(
            number,
            prompt=chance.sample(range(size), 1000),
            seed=seed,
            temperature=chance.choice([0.0, 1.0]),
            top_k=chance.choice([0, 0, 1, 5, 64, 500]),
            top_p=chance.choice([1.0, 0.9]),
            repetition_penalty=1.2,
            presence_penalty=1.0,
            penalty_window=[0, 3, 500][number % 3],
            logit_bias=dict.fromkeys(chance.sample(range(size), 50), 4.0),
            allowed_token_ids=chance.choice([None, [3, 4, 5], chance.sample(range(size), 2000)]),
            bad_words=[[4]],
        )
        for number in range(5)
    ]
    hidden, head = torch.randn(1, 16).repeat(len(requests), 1), FloatWeight(torch.randn(size, 16) / 2)
    for backend in cpu, reference:
        exact, rough = (sampler_of(backend, size, requests) for _ in range(2))
        table = backend.pack_table(head)
        logits = backend.linear(hidden, table)[0]
        for _ in range(10):
            estimate = logits + error * torch.randn(size)
            assert step(backend, rough, estimate, ExactLogits(hidden, table)) == step(backend, exact, logits)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 20}], ids=str)
def test_good_estimates_leave_the_rest_of_the_head_unread(cpu, options):
    hidden, head = torch.ones(1, 1), 3 * torch.randn(5000, 1, generator=torch.Generator().manual_seed(0))
    logits, damaged = head[:, 0].clone(), cpu.pack_table(FloatWeight(head.masked_fill(head < -3, math.nan)))
    exact, rough = (sampler_of(cpu, 5000, [request(**options)]) for _ in range(2))
    for _ in range(20):
        estimate = logits + 0.1 * torch.randn(5000)
        assert step(cpu, rough, estimate, ExactLogits(hidden, damaged)) == step(cpu, exact, logits)
