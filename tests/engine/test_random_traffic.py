"""Whatever else is going on, a request gets the answer that it would get alone, and nothing is left behind.

After the plain ones, each run has a random mix of cache groups, in pools as small as they may be. In the last ones, no
chunk may end inside an image.
"""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from nybble.core.messages import Cancel
from nybble.core.step import PLACEHOLDER_TOKEN
from tests.engine.simulation import (
    IMAGE,
    MOSTLY_LOOPS,
    VOCABULARY,
    SimulatedDraftModel,
    Simulation,
    answer_alone,
    make_adapter,
    make_drafting,
    make_request,
)

CONTEXT = 96
LARGEST_IMAGE = 9
PLAIN_SEEDS, WHOLE_IMAGE_SEEDS, SEEDS = range(100), range(160, 200), range(200)


def random_simulation(rng, depth, async_scheduling, drafts, is_plain, whole_images):
    block_size = rng.choice([1, 2, 3, 4, 8, 16])
    chunked_prefill = rng.random() < 0.8
    max_num_batched_tokens = rng.choice([1, 2, 3, 7, 16, 50]) if chunked_prefill else CONTEXT
    shortest_chunk = LARGEST_IMAGE if whole_images else 1
    max_num_batched_tokens = max(max_num_batched_tokens, shortest_chunk)
    num_kv_blocks = -(-rng.choice([1, 1, 1, 2, 8]) * CONTEXT // block_size)
    # A window's pool may be as small as one sequence's window with the blocks of its shortest chunk.
    windows = [] if is_plain else rng.sample([1, 2, 5, 16, 33], rng.choice([0, 1, 1, 2]))
    written = 1 - (1 - shortest_chunk) // block_size
    least = {size: max(1, -((1 - size) // block_size)) + written for size in windows}
    least = least if chunked_prefill else dict.fromkeys(windows, num_kv_blocks)
    slots = 0 if is_plain else rng.choice([0, 2, 3, 8, 40, 40])
    return Simulation(
        depth,
        SimulatedDraftModel(MOSTLY_LOOPS) if drafts == "model" else None,
        drafting=drafts
        and make_drafting(
            max_num_batched_tokens=max_num_batched_tokens,
            most_streams=max_num_batched_tokens - 1,
            drafter_tokens=6 * (drafts == "model"),
            context_length=80,
            has_states=slots > 0,
        ),
        async_scheduling=async_scheduling,
        context_length=CONTEXT,
        block_size=block_size,
        num_kv_blocks=num_kv_blocks,
        window_blocks={size: blocks + rng.choice([0, 1, 8, 100, 100]) for size, blocks in least.items()},
        state_slots=slots,
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=rng.choice([1, 3, 8, 8, 8]),
        chunked_prefill=chunked_prefill,
        prefix_caching=rng.random() < 0.8,
        by_priority=rng.random() < 0.5,
        whole_images=whole_images,
        encoder_budget=rng.choice([1, 12]),
        encoder_cache_tokens=rng.choice([LARGEST_IMAGE, 20, 200]),
        adapter_slots=rng.choice([0, 0, 1, 2]),
    )


def random_tokens(rng, most):
    """Sometimes with an image, which is one of a few. Text follows, so that two never merge."""
    mm_item = [IMAGE + rng.randrange(3)] * rng.choice([0, 0, 1, 4, LARGEST_IMAGE])
    return mm_item + rng.choices(range(VOCABULARY), k=rng.randint(1, most))


def random_request(rng, request_id, histories, adapters, salts):
    """Prompts repeat, cut short and continue earlier conversations, so that there is much to share."""
    history = rng.choice(histories)
    prompt = rng.choice([history, history[: rng.randint(1, len(history))], random_tokens(rng, 6)])
    prompt = (prompt + rng.choice([[], [0, *random_tokens(rng, 8)]]))[:CONTEXT]
    room = CONTEXT - len(prompt)
    request = make_request(
        request_id,
        prompt,
        rng.choice([0, rng.randint(0, room), rng.randint(0, room), room]),
        priority=rng.randint(-1, 1),
        cache_salt=rng.choice(salts),
        adapter=rng.choice([None, *adapters]),
        seed=rng.choice([0, MOSTLY_LOOPS]),
        stop_token_ids=rng.choice([[], [], [], [0]]),
        end_token_ids=[1],
        bad_words=[] if request_id % 4 else [[VOCABULARY] * 2],  # Such a request cannot run ahead.
        ignore_eos=rng.random() < 0.8,
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.choice([None, None, 0]),
    )
    answer = answer_alone(request).token_ids
    histories.append(prompt + answer[:12])
    if answer and rng.random() < 0.15:
        return replace(request, output=answer[: rng.randrange(len(answer))])
    return request


def run_traffic(seed, depth, async_scheduling, drafts):
    """Returns a count of the events that make the run worth having."""
    rng = random.Random(f"{seed} {depth}")
    simulation = random_simulation(rng, depth, async_scheduling, drafts, seed in PLAIN_SEEDS, seed in WHOLE_IMAGE_SEEDS)
    histories = [random_tokens(rng, 24)]
    adapters = list(map(make_adapter, "abc")) if simulation.limits.adapter_slots else []
    salts = ["", "", "", "pepper"]
    if seed not in PLAIN_SEEDS:  # Windows and states can resume at few points, so there must be more to share.
        histories, adapters, salts = [histories[0] + random_tokens(rng, 30)], adapters[: seed % 4 == 0], [""]
    requests = [random_request(rng, request_id, histories, adapters, salts) for request_id in range(16)]
    cancelled = {}
    for request in requests:
        if rng.random() < 0.1:
            simulation.runner.faulty_positions[request.id] = rng.randrange(len(request.prompt) + 4)
        simulation.accept(request)
        simulation.step(rng.choice([0, 0, 1, 2, 5, 30]))
        if rng.random() < 0.25:
            victim = rng.randint(max(0, request.id - 4), request.id)
            simulation.accept(Cancel(victim))
            cancelled[victim] = simulation.answer(victim)
    simulation.run()

    events = Counter(preemptions=simulation.stats.preemptions, hits=simulation.stats.prefix_hit_tokens)
    limits, chunks = simulation.limits, [chunk for step in simulation.runner.steps for chunk in step.chunks]
    events["hits with states"] = events["hits"] * bool(limits.state_slots)
    events["hits with windows"] = events["hits"] * bool(limits.window_blocks)
    if limits.whole_images:
        events["preemptions with whole images"] = events["preemptions"]
        starts = ((chunk.start, requests[chunk.request_id].mm_items) for chunk in chunks)
        events["resumed in a whole image"] = sum(each.start < at < each.stop for at, some in starts for each in some)
    events["drafts with states"] = sum(chunk.drafted for chunk in chunks if chunk.state_writes)
    events["right"] = simulation.stats.accepted_tokens
    events["wrong"] = simulation.stats.drafted_tokens - simulation.stats.accepted_tokens
    events["evictions"] = sum(len(step.evicted) for step in simulation.runner.steps)
    events["swaps"] = max(0, sum(len(step.adapters) for step in simulation.runner.steps) - len(adapters))
    events["ahead"] = sum(chunk.token_ids == [PLACEHOLDER_TOKEN] for chunk in chunks)
    for request in requests:
        answer, alone = simulation.answer(request.id), answer_alone(request)
        events[answer.finish or "cancelled"] += 1
        assert answer == cancelled.get(request.id, answer)
        if answer.finish in ("stop", "length"):
            assert answer == alone
        else:
            assert request.id in (simulation.runner.faulty_positions if answer.finish else cancelled)
            assert answer.token_ids == alone.token_ids[: len(answer.token_ids)]
    return events


@pytest.mark.parametrize(
    ("depth", "async_scheduling", "drafts"),
    [(1, False, "ngram"), (2, False, "model"), (3, False, "ngram"), (1, True, None)],
)
def test_every_request_gets_the_answer_it_would_get_alone(depth, async_scheduling, drafts):
    events = Counter()
    for seed in SEEDS:
        try:
            events += run_traffic(seed, depth, async_scheduling, drafts)
        except Exception as error:
            error.add_note(f"Reproduce with run_traffic({seed}, {depth}, {async_scheduling}, {drafts!r})")
            raise
    for event in ("preemptions", "hits", "evictions", "swaps", "stop", "length", "error", "cancelled"):
        assert events[event] >= 50, events
    assert min(events["hits with states"], events["hits with windows"]) >= 250, events
    assert min(events["preemptions with whole images"], events["resumed in a whole image"]) >= 3, events
    assert bool(events["ahead"]) == async_scheduling
    assert min(events["right"], events["wrong"], events["drafts with states"]) >= 500 or not drafts, events
