"""When the scheduler drafts, and how much. The clock is the simulated runner's."""

import random

import pytest

from tests.engine.simulation import (
    LOOPS,
    MOSTLY_LOOPS,
    VOCABULARY,
    SimulatedDraftModel,
    Simulation,
    answer_alone,
    make_drafting,
    make_model_drafting,
    make_request,
)

LOOP = list(range(VOCABULARY)) * 2
RANDOM = 5  # A seed.


def fetching_weights(tokens):
    """As on a CPU: a few rows cost little more than one, and then each costs the same."""
    return max(1 + (tokens - 1) / 20, tokens / 4)


def simulate(requests, cost=fetching_weights, draft_model=None, **limits):
    drafting = make_model_drafting() if draft_model else make_drafting()
    simulation = Simulation(1, draft_model, **{"drafting": drafting, "num_kv_blocks": 1024} | limits)
    simulation.runner.cost = cost
    simulation.run(*requests)
    assert [simulation.answer(each.id) for each in requests] == list(map(answer_alone, requests))
    return simulation


def speed_up(requests, cost=fetching_weights, **options):
    plain = simulate(requests, cost, drafting=None, max_num_seqs=64)
    return plain.runner.seconds / simulate(requests, cost, max_num_seqs=64, **options).runner.seconds


def test_an_answer_that_quotes_its_prompt_comes_several_tokens_at_a_time():
    assert speed_up([make_request(0, LOOP, 200, seed=LOOPS)]) > 3


@pytest.mark.parametrize("cost", [fetching_weights, lambda tokens: 1 + tokens / 2, lambda tokens: tokens])
@pytest.mark.parametrize("streams", [1, 4])
def test_wrong_drafts_soon_stop_whatever_they_cost(cost, streams):
    requests = [make_request(n, [n], 250, seed=RANDOM + n) for n in range(streams)]
    assert speed_up(requests, cost) > 0.97
    assert speed_up(requests, cost, draft_model=SimulatedDraftModel(seed=0)) > 0.8


def test_drafts_are_longer_where_rows_are_cheaper():
    request = make_request(0, LOOP, 200, seed=LOOPS + 1)
    cheap, dear = (simulate([request], cost).stats for cost in (lambda n: 1 + n / 50, lambda n: 1 + n * 2))
    assert cheap.drafted_tokens > 2 * dear.drafted_tokens > 0


def test_a_full_batch_and_a_step_that_reads_a_prompt_have_no_drafts():
    requests = [make_request(n, LOOP, 20 + 20 * n, seed=LOOPS) for n in range(6)]
    simulation = simulate(
        requests, drafting=make_drafting(most_streams=3), max_num_batched_tokens=16, prefix_caching=False
    )
    with_drafts = [step.chunks for step in simulation.runner.steps if any(chunk.drafted for chunk in step.chunks)]
    assert max(map(len, with_drafts)) == 3
    assert all(len(chunk.token_ids) == chunk.drafted + 1 for chunks in with_drafts for chunk in chunks)


@pytest.mark.parametrize(
    ("prompt", "lengths", "expected"),
    [
        ([7, 8, 9, 10, 0, 1, 2, 9, 10, 3, 4, 5, 7, 8, 9], (1, 32), [0, 1]),  # The longest match,
        ([7, 8, 9, 10, 0, 1, 2, 9, 10, 3, 4, 5, 7, 8, 9], (1, 2), [3, 4]),  # or the latest that is long enough.
        ([7, 8, 9, 10, 0, 1, 2, 9, 10, 3, 4, 5, 7, 8, 9], (5, 5), []),
        ([10] * 15, (1, 32), [10, 10]),
    ],
)
def test_which_match_is_drafted(prompt, lengths, expected):
    prompt = [11] * 7 + prompt  # So that the first token of the answer is 10.
    drafting = make_drafting(match_lengths=lengths, most_tokens=2, usual_cost=0.01)
    simulation = simulate([make_request(0, prompt, 4, seed=LOOPS)], drafting=drafting)
    assert simulation.runner.steps[1].chunks[0].token_ids == [10, *expected]


@pytest.mark.parametrize("limit", [{"max_tokens": 5}, {"max_tokens": 50, "stop_token_ids": [4]}])
def test_a_draft_never_passes_the_end_of_an_answer(limit):
    simulation = simulate([make_request(0, LOOP, seed=LOOPS, **limit)])
    assert [chunk.token_ids for step in simulation.runner.steps[1:] for chunk in step.chunks] == [[0, 1, 2, 3]]


def test_a_fault_that_only_a_draft_brings_about_ends_no_request():
    request, simulation = make_request(0, LOOP, 30, seed=LOOPS), Simulation(drafting=make_drafting())
    simulation.runner.poison = 3
    simulation.run(request)
    assert simulation.answer(0) == answer_alone(request)
    assert simulation.stats.drafts == simulation.stats.preemptions == 1


def test_a_draft_model_that_is_the_main_one_is_always_right_however_blocks_are_shared_and_taken_away():
    chance = random.Random(0)
    prompts = [LOOP[: chance.randrange(24)] + chance.choices(range(VOCABULARY), k=3) for _ in range(12)]
    requests = [make_request(n, prompt, 60, seed=RANDOM) for n, prompt in enumerate(prompts)]
    stats = simulate(
        requests, draft_model=SimulatedDraftModel(RANDOM), num_kv_blocks=40, max_num_batched_tokens=16
    ).stats
    assert stats.preemptions and stats.prefix_hit_tokens
    assert stats.accepted_tokens == stats.drafted_tokens > 300


@pytest.mark.parametrize(("seed", "seconds_per_token"), [(0, 0.1), (0, 0.4), (RANDOM, 1.5)])
def test_a_drafter_that_is_wrong_or_too_slow_backs_off(seed, seconds_per_token):
    requests = [make_request(0, [0], 250, seed=RANDOM)]
    assert speed_up(requests, draft_model=SimulatedDraftModel(seed, seconds_per_token)) > 0.9


def test_a_drafter_that_is_always_right_backs_off_where_verifying_costs_as_much_as_decoding():
    limits = {"context_length": 1024, "drafting": make_model_drafting(context_length=1024)}
    request, drafter = make_request(0, [0], 900, seed=RANDOM), SimulatedDraftModel(RANDOM, 0.4)
    steps = simulate([request], lambda tokens: tokens, drafter, **limits).runner.steps
    assert sum(chunk.drafted for step in steps[-100:] for chunk in step.chunks) <= 4


def test_short_answers_do_not_each_have_to_find_out_that_the_drafter_is_wrong():
    requests = [make_request(n, [n % VOCABULARY], 8, seed=RANDOM + n) for n in range(40)]
    plain = simulate(requests, drafting=None, max_num_seqs=1)
    drafting = simulate(requests, draft_model=SimulatedDraftModel(0, 0.2), max_num_seqs=1)
    assert plain.runner.seconds / drafting.runner.seconds > 0.9


def test_drafts_are_shorter_where_the_drafter_is_slower():
    def mean_length(seconds_per_token):
        request = make_request(0, LOOP, 200, seed=MOSTLY_LOOPS)
        stats = simulate([request], draft_model=SimulatedDraftModel(LOOPS, seconds_per_token)).stats
        return stats.drafted_tokens / stats.drafts

    assert mean_length(0.01) > 1.5 * mean_length(0.6)


def test_with_ngrams_and_a_drafter_each_answer_gets_the_better():
    both = make_drafting(drafter_tokens=2, most_tokens=12)
    quoting, novel = [make_request(0, LOOP, 200, seed=LOOPS)], [make_request(0, LOOP, 200, seed=RANDOM)]
    assert speed_up(quoting, draft_model=SimulatedDraftModel(0), drafting=both) > 3
    assert speed_up(novel, draft_model=SimulatedDraftModel(RANDOM), drafting=both) > 2.4
