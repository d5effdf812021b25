import tracemalloc

from nybble.engine.blocks import BlockPool


def test_takes_freed_blocks_then_fresh_ones_then_evicts():
    pool = BlockPool(3)
    cached, plain = pool.take(), pool.take()
    pool.publish(cached, b"key")
    pool.release(plain)
    pool.release(cached)

    assert pool.take() == plain
    assert pool.take() not in (cached, plain)
    assert pool.find(b"key") == cached
    assert pool.take() == cached
    assert pool.find(b"key") is None


def test_a_shared_block_is_held_until_its_last_holder_leaves():
    pool = BlockPool(1)
    block = pool.take()
    pool.publish(block, b"key")
    pool.share(block)
    pool.release(block)
    assert pool.available == 0
    pool.release(block)
    assert pool.available == 1


def test_a_newer_copy_frees_an_idle_older_one():
    pool = BlockPool(3)
    older, newer = pool.take(), pool.take()
    pool.publish(older, b"key")
    pool.release(older)
    pool.publish(newer, b"key")

    assert pool.take() == older
    assert pool.find(b"key") == newer


def test_a_large_pool_costs_nothing_until_it_is_used():
    tracemalloc.start()
    try:
        BlockPool(10_000_000).take()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100_000
