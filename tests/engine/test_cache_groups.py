"""Sliding windows and recurrent states: what they hold, and where a later request can resume."""

import random

import pytest

from nybble.engine.block_pool import BlockPool
from tests.engine.simulation import LOOPS, MOSTLY_LOOPS, Simulation, answer_alone, make_drafting, make_request

END = 99  # Ends a message.
GROUPS = {
    "states": {"state_slots": 16},
    "a window": {"window_blocks": {8: 96}},
    "all": {"state_slots": 16, "window_blocks": {8: 96, 21: 128}},
}


def text(seed, length):
    return random.Random(seed).choices(range(12), k=length)


@pytest.fixture(params=GROUPS)
def simulation(request):
    return Simulation(context_length=2048, num_kv_blocks=2048, max_num_batched_tokens=48, **GROUPS[request.param])


def recomputed(simulation, *prompts, max_tokens=1):
    """Sends the prompts together, and returns how many tokens of each missed the prefix cache."""
    numbered = enumerate(prompts, len(simulation.outputs))
    requests = [make_request(n, prompt, max_tokens, end_token_ids=[END]) for n, prompt in numbered]
    simulation.run(*requests)
    assert all(simulation.answer(each.id) == answer_alone(each) for each in requests)
    return [len(each.prompt) - simulation.cached_tokens(each.id) for each in requests]


def test_the_next_turn_resumes_at_the_end_of_the_reply(simulation):
    history = text(0, 300)
    recomputed(simulation, history, max_tokens=50)
    for turn in range(6):
        history += simulation.answer(turn).token_ids + text(turn, 9)
        assert recomputed(simulation, history, max_tokens=50)[0] <= 9 + 4


def test_a_turn_whose_template_drops_the_thinking_resumes_at_the_end_of_the_prompt(simulation):
    history, opens_thinking = text(0, 300), [50, 51, 52, 53]
    recomputed(simulation, history + opens_thinking, max_tokens=400)
    for turn in range(4):
        history += text(turn, 30)
        assert recomputed(simulation, history + opens_thinking, max_tokens=400)[0] <= 30 + 16 + 4


@pytest.mark.parametrize("together", [False, True])
def test_a_second_user_resumes_at_the_end_of_the_system_prompt(simulation, together):
    prompts = [[*text(0, 501), END, *text(user, 700)] for user in (1, 2, 3)]
    counts = recomputed(simulation, *prompts) if together else [recomputed(simulation, each)[0] for each in prompts]
    assert counts == [1202, 702, 702]


def test_where_prompts_have_diverged_once_the_next_resumes_there(simulation):
    first, *others = (text(0, 900) + text(user, 100) for user in range(1, 5))
    recomputed(simulation, first)
    second, third, fourth = recomputed(simulation, *others)
    assert second <= 256
    assert third == fourth == 100


def test_choices_share_their_prompt(simulation):
    assert recomputed(simulation, *[text(0, 203)] * 3, max_tokens=9) == [203, 3, 3]


def test_a_long_prompt_does_not_flush_other_conversations(simulation):
    chat = text(0, 60)
    recomputed(simulation, chat, max_tokens=30)
    recomputed(simulation, text(1, 2000))
    assert recomputed(simulation, chat + simulation.answer(0).token_ids + [1])[0] <= 4


def test_blocks_on_probation_keep_a_quarter_of_a_full_pool():
    pool = BlockPool(8)
    for number in range(40):
        pool.cache(block := pool.allocate(), bytes([number]))
        pool.free(block, on_probation=number >= 8)
    assert [number for number in range(40) if pool.get_cached(bytes([number])) is not None] == [
        *range(3, 8),
        37,
        38,
        39,
    ]


def test_a_window_holds_only_what_it_can_see():
    simulation = Simulation(window_blocks={8: 12}, max_num_seqs=4)
    requests = [make_request(number, text(number, 100), 150) for number in range(4)]
    simulation.run(*requests)
    assert max(map(len, simulation.chunk_sizes())) == 4 and not simulation.stats.preemptions
    assert [simulation.answer(each.id) for each in requests] == list(map(answer_alone, requests))


def test_a_request_waits_for_a_state_slot():
    simulation = Simulation(state_slots=3, prefix_caching=False)
    simulation.run(*(make_request(number, [number], 20) for number in range(5)))
    assert max(map(len, simulation.chunk_sizes())) == 3 and not simulation.stats.preemptions


@pytest.mark.parametrize("seed", [LOOPS, MOSTLY_LOOPS])
def test_drafts_and_snapshots_add_no_step_and_no_token(seed):
    plain, hybrid = (Simulation(drafting=make_drafting(), state_slots=slots) for slots in (0, 16))
    for simulation in plain, hybrid:
        simulation.run(make_request(0, text(0, 100), 150, seed=seed))
    assert hybrid.chunk_sizes() == plain.chunk_sizes() and hybrid.stats.accepted_tokens > 40
    assert hybrid.answer(0) == plain.answer(0)
