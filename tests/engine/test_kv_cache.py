"""The block pool, and prefix caching."""

import tracemalloc

import pytest

from nybble.core.messages import Cancel
from nybble.engine.block_pool import BlockPool
from tests.engine.simulation import Simulation, answer_alone, make_request


def test_allocates_freed_blocks_then_fresh_ones_then_evicts():
    pool = BlockPool(3)
    cached, plain = pool.allocate(), pool.allocate()
    pool.cache(cached, b"key")
    pool.free(plain)
    pool.free(cached)

    assert pool.allocate() == plain
    assert pool.allocate() not in (cached, plain)
    assert pool.get_cached(b"key") == cached
    assert pool.allocate() == cached
    assert pool.get_cached(b"key") is None


def test_a_shared_block_is_used_until_its_last_user_leaves():
    pool = BlockPool(1)
    block = pool.allocate()
    pool.cache(block, b"key")
    pool.share(block)
    pool.free(block)
    assert pool.num_free == 0
    pool.free(block)
    assert pool.num_free == 1


def test_a_newer_copy_frees_an_evictable_older_one():
    pool = BlockPool(3)
    older, newer = pool.allocate(), pool.allocate()
    pool.cache(older, b"key")
    pool.free(older)
    pool.cache(newer, b"key")

    assert pool.allocate() == older
    assert pool.get_cached(b"key") == newer


def test_a_large_pool_costs_nothing_until_it_is_used():
    tracemalloc.start()
    try:
        BlockPool(10_000_000).allocate()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize(("length", "cached"), [(3, 0), (4, 0), (5, 4), (12, 8), (13, 12)])
def test_a_repeated_prompt_reuses_its_full_blocks_but_computes_the_last_token(length, cached):
    simulation = Simulation()
    simulation.run(make_request(0, range(length)))
    simulation.run(make_request(1, range(length)))
    assert (simulation.cached_tokens(0), simulation.cached_tokens(1)) == (0, cached)
    assert (simulation.stats.prefix_queried_tokens, simulation.stats.prefix_hit_tokens) == (2 * length, cached)


def test_the_next_turn_reuses_the_generated_tokens():
    simulation = Simulation()
    simulation.run(make_request(0, range(6), max_tokens=11))
    simulation.run(make_request(1, [*range(6), *simulation.answer(0).token_ids, 1, 2]))
    assert simulation.cached_tokens(1) == 16


def test_a_salt_keeps_caches_apart():
    simulation = Simulation()
    for request_id, salt in enumerate(["a", "b", "", "a"]):
        simulation.run(make_request(request_id, range(9), cache_salt=salt))
    assert [simulation.cached_tokens(request_id) for request_id in range(4)] == [0, 0, 0, 8]


def test_nothing_is_shared_or_awaited_when_caching_is_off():
    simulation = Simulation(prefix_caching=False)
    simulation.run(make_request(0, range(9), 1), make_request(1, range(9), 1))
    simulation.run(make_request(2, range(9), 1))
    assert simulation.chunk_sizes() == [{0: 9, 1: 9}, {2: 9}]
    assert simulation.stats.prefix_queried_tokens == 0


def test_eviction_takes_the_least_recently_used_prefix_from_its_tail():
    simulation = Simulation(num_kv_blocks=8, context_length=32)
    first, second, third = [1] * 13, [2] * 13, [3] * 9
    for request_id, prompt in enumerate([first, second, first, third, first, second]):
        simulation.run(make_request(request_id, prompt, 1))
    assert (simulation.cached_tokens(4), simulation.cached_tokens(5)) == (12, 8)


@pytest.mark.parametrize("depth", [1, 3])
def test_choices_that_arrive_together_compute_their_prompt_once(depth):
    simulation = Simulation(depth, max_num_batched_tokens=16)
    simulation.run(*(make_request(choice, range(42), 1, seed=choice) for choice in range(4)))
    assert [simulation.cached_tokens(choice) for choice in range(4)] == [0, 40, 40, 40]


def test_a_choice_takes_over_when_the_one_it_awaits_is_cancelled():
    simulation = Simulation(max_num_batched_tokens=16)
    simulation.accept(make_request(0, range(42)), make_request(1, range(42)))
    simulation.step()
    simulation.run(Cancel(0))
    assert simulation.cached_tokens(1) == 16


def test_shared_blocks_do_not_count_twice_at_admission():
    simulation = Simulation(num_kv_blocks=14, context_length=56)
    simulation.accept(*(make_request(choice, range(41), seed=choice) for choice in range(4)))
    simulation.step(2)
    assert (simulation.stats.running, simulation.stats.cache_usage) == (4, 1.0)


def test_scoring_a_prompt_skips_the_cache_but_feeds_it():
    simulation = Simulation()
    requests = [make_request(0, range(9), 0, prompt_logprobs=0), make_request(1, range(9), 0, prompt_logprobs=0)]
    for request in [*requests, make_request(2, range(9))]:
        simulation.run(request)
    assert [simulation.cached_tokens(request_id) for request_id in range(3)] == [0, 0, 8]
    assert simulation.answer(1) == answer_alone(requests[1])


def test_nobody_waits_for_a_block_that_was_cached_and_then_lost():
    simulation = Simulation(num_kv_blocks=12, context_length=48)
    simulation.accept(make_request(0, range(8), 9))
    # The second request's copy of the last block replaces the first's, and the third evicts that copy.
    for request_id, prompt in enumerate([range(8), [9] * 32, [*range(8), 99]], 1):
        simulation.step(2)
        simulation.accept(make_request(request_id, prompt, 1))
    simulation.step()
    assert (simulation.cached_tokens(3), simulation.answer(0).finish) == (4, None)
