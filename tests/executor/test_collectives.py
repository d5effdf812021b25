import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch

from nybble.backends.base import ReferenceBackend
from nybble.backends.collectives import GlooCommunicator, GpuCommunicator
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.host import instruction_sets
from nybble.backends.shared_memory import share_memory
from nybble.core.devices import ParallelLayout
from nybble.core.errors import PeerError


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (
            RuntimeError("[pair.cc:534] Connection closed by peer. This is typical"),
            PeerError,
            "Connection closed by peer",
        ),
        (RuntimeError("NCCL error in: a.cpp\nLast error:\nNo room in /dev/shm"), PeerError, "No room in /dev/shm"),
        (RuntimeError("NCCL error\nLast error:\n"), PeerError, "NCCL error"),
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError, "CUDA out of memory"),
    ],
)
def test_a_failed_collective_names_its_cause(error, kind, words):
    def fail(*_):
        raise error

    class Broken(GlooCommunicator):
        def _join(self, *_):
            return SimpleNamespace(broadcast=fail)

    layout = ParallelLayout(shards=2)
    communicator = Broken(ReferenceBackend(), layout, layout.place(0), torch.distributed.HashStore(), "127.0.0.1", 1)
    with pytest.raises(kind, match=f"^{words}$"):
        communicator.broadcast(torch.ones(1))


@pytest.mark.parametrize("work", [None, Mock()], ids=["as NCCL", "as Gloo"])
def test_a_gpus_all_reduce_is_synchronous_and_waits_for_any_work(work):
    group, layout = Mock(**{"allreduce.return_value": work}), ParallelLayout(shards=2)

    class Joined(GpuCommunicator):
        def _join(self, *_):
            return group

    backend, store = ReferenceBackend(), torch.distributed.HashStore()
    Joined(Mock(kind="cuda"), backend, layout, layout.place(0), store, "127.0.0.1", 1).all_reduce(torch.ones(1))
    assert group.allreduce.call_args.args[1].asyncOp is False
    assert work is None or work.wait.called


def on_each_rank(ranks, work):
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(lambda rank: work(store, rank), range(ranks)))


def shared_all_reduce(store, rank, ranks, timeout=60):
    share = partial(share_memory, store, "memory", rank, ranks)
    return CpuBackend(instruction_sets()[0], 1).shared_all_reduce(share, rank, ranks, timeout)


@pytest.mark.skipif(not instruction_sets(), reason="it is a kernel")
@pytest.mark.parametrize("ranks", [2, 5])
def test_sums_through_shared_memory_are_in_order_of_rank_at_any_size(ranks):
    terms = [torch.randn(ranks, *shape) for shape in [(1, 1), (3, 65536), (70, 1001), *[(1, 500)] * 100]]

    def work(store, rank):
        all_reduce, own = shared_all_reduce(store, rank, ranks), [each[rank].clone() for each in terms]
        for each in own:
            all_reduce(each)
        return own

    for sums in on_each_rank(ranks, work):
        assert all(torch.equal(found, sum(each)) for found, each in zip(sums, terms, strict=True))


@pytest.mark.skipif(not instruction_sets(), reason="it is a kernel")
def test_a_rank_that_never_adds_its_term_is_an_error():
    first, _ = on_each_rank(2, lambda store, rank: shared_all_reduce(store, rank, 2, timeout=1))
    with pytest.raises(PeerError, match="timed out"):
        first(torch.ones(1, 1))


def test_no_rank_shares_memory_if_one_finds_another_file_at_its_path(monkeypatch):
    answers, readlink, before = iter([True, False, True]), os.readlink, psutil.Process().num_fds()
    monkeypatch.setattr(os, "readlink", lambda path: readlink(path) if next(answers) else "/a/database")
    assert on_each_rank(3, lambda store, rank: share_memory(store, "memory", rank, 3, 4096)) == [None] * 3
    assert psutil.Process().num_fds() <= before
