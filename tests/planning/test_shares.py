import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from nybble.core.plan import Device
from nybble.planning.shares import deal
from tests.support.checkpoints import write_tiny
from tests.support.ranks import Rank


def test_units_are_dealt_out_whole_and_as_evenly_as_can_be():
    assert [deal(231, rank, 2) for rank in range(2)] == [(0, 116), (116, 231)]
    assert [deal(4, rank, 3) for rank in range(3)] == [(0, 2), (2, 3), (3, 4)]


class ThreadSum:
    """A communicator for ranks that are threads."""

    def __init__(self, ranks):
        self.barrier, self.parts = threading.Barrier(ranks, timeout=60), {}

    def all_reduce(self, x):
        self.parts[threading.get_ident()] = x
        self.barrier.wait()
        total = sum(self.parts.values())
        self.barrier.wait()
        return total


@pytest.mark.parametrize("weight_format", ["float", "awq", "gptq-ragged", "ct-channel"])
def test_uneven_shares_add_up_to_the_whole_model(tmp_path, weight_format):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}
    oracle = write_tiny(tmp_path, "llama", weight_format, attention_bias=True, mlp_bias=True, **heads)
    devices, communicator = [Device(kernels="reference", threads=1, free_bytes=2**32)] * 3, ThreadSum(3)
    ranks = [Rank(tmp_path, rank=n, devices=devices, communicator=communicator, dtype="float32") for n in range(3)]
    assert [rank.share.caches[0].heads for rank in ranks] == [2, 1, 1]
    tokens = list(range(40))
    with ThreadPoolExecutor(3) as pool:
        for logits in pool.map(lambda rank: rank.logits(tokens), ranks):
            assert_close(logits, oracle(torch.tensor([tokens])).logits[0], rtol=0, atol=1e-3)
