import gc

import pytest
import torch

from nybble.backends.base import Backend, eager_reference, reference
from nybble.backends.cpu.backend import CpuBackend
from nybble.core.batch import NO_TOKEN
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight
from nybble.runner.input_batch import InputBatch


@pytest.fixture
def buffers():
    return InputBatch(tokens=20, sequences=1, context_length=20, block_size=20)


@pytest.fixture
def table(cpu):
    return cpu.pack_table(FloatWeight(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) / 8))


def test_a_replay_follows_new_contents_and_keeps_live_views_intact(cpu, buffers, table):
    def forward(batch):
        early, _ = cpu.embed(batch.token_ids, table).chunk(2, 1)  # Only a view keeps this buffer.
        x = cpu.embed(batch.slot_mapping, table)
        for _ in range(5):
            x = cpu.linear(x, table)
        x = cpu.activate(cpu.layer_norm(x, table.values[0], table.values[1], 1e-6), "gelu")
        return cpu.activate(early, "silu", cpu.add(x[:, :32], x[:, 32:]))

    replay = cpu.capture(forward, buffers.batch)
    gc.collect()
    for start, token_ids in (0, [5]), (0, list(range(20))), (9, [7, NO_TOKEN, 1]):
        tokens = buffers.fill([Chunk(request_id=0, start=start, token_ids=token_ids, blocks=[0])])
        assert torch.equal(replay(tokens), forward(buffers.batch.first(tokens)))
    with pytest.raises(ValueError, match="does not fit"):
        replay(21)


def test_python_runs_between_kernels_at_each_replay(cpu, buffers, table):
    seen = []

    def forward(batch):
        x = cpu.embed(batch.token_ids, table)
        for _ in range(3):
            x = cpu.linear(x, table)
            cpu.between_kernels(lambda rows: seen.append(len(rows.add_(1))), x)
        return x

    replay = cpu.capture(forward, buffers.batch)
    tokens = buffers.fill([Chunk(request_id=0, start=0, token_ids=[3, 4], blocks=[0])])
    found = replay(tokens)
    assert seen == [2, 2, 2]
    assert torch.equal(found, forward(buffers.batch.first(tokens)))


def test_a_deep_model_needs_no_more_buffers_than_a_shallow_one(cpu, buffers, table):
    addresses = set()

    def forward(batch):
        x = cpu.embed(batch.token_ids, table)
        for _ in range(50):
            x = cpu.linear(x, table)
            cpu.between_kernels(print, x)
            addresses.add(x.data_ptr())
        return x

    cpu.capture(forward, buffers.batch)
    assert len(addresses) == 2


def test_eager_calls_reuse_only_the_buffers_that_were_dropped(cpu):
    with cpu.reusing_buffers():
        kept, x, addresses = cpu.scale(torch.ones(3, 8), 5)[1], torch.ones(3, 8), set()
        for _ in range(10):
            x = cpu.add(x, x)
            addresses.add(x.data_ptr())
    assert len(addresses) == 2
    assert (kept.unique().item(), x.unique().item()) == (5, 2**10)


@pytest.mark.parametrize(
    "stray",
    [
        lambda x: x + 1,
        lambda x: x.mul_(2),
        lambda x: x.T.contiguous(),
        lambda x: x[:, [0, 1]],
        lambda x: x[0, 0].item(),
    ],
)
def test_a_pytorch_operation_fails_the_capture(cpu, buffers, table, stray):
    with pytest.raises(RuntimeError, match="cannot be captured"):
        cpu.capture(lambda batch: stray(cpu.embed(batch.token_ids, table)), buffers.batch)
    assert torch.equal(cpu.embed(buffers.batch.token_ids, table)[0], table.values[0])


class Gated(Backend):
    """Has two operations that are new, and that no kernel knows."""

    @reference
    def gate(self, x, gates, *, bias):
        return self.scale(x * gates.sigmoid(), 2.0) + bias, gates.argmax(1)

    @eager_reference
    def running_sum(self, x, positions, batch):
        return torch.cat([rows.cumsum(0) for rows in x.split([each.new for each in batch.lengths])]) + positions


class GatedCpu(CpuBackend, Gated):
    pass


def test_a_tape_replays_operations_that_have_only_a_reference(instruction_set, buffers, table):
    backend, bias = GatedCpu(instruction_set, 2), torch.arange(20.0)  # As long as the batch, yet not cut with it.

    def forward(batch):
        x = backend.embed(batch.token_ids, table)
        for _ in range(3):
            gated, best = backend.gate(x[:, 4:24], x[:, 30:50], bias=bias)
            x = backend.add(x, backend.running_sum(backend.linear(x, table), batch.positions[:, :1], batch))
        return backend.running_sum(gated, best[:, None], batch)

    replay = backend.capture(forward, buffers.batch)
    gc.collect()
    for start, token_ids in (0, [5]), (0, list(range(20))), (9, [7, 3, 1]):
        tokens = buffers.fill([Chunk(request_id=0, start=start, token_ids=token_ids, blocks=[0])])
        assert torch.equal(replay(tokens), forward(buffers.batch.first(tokens)))
    assert backend.reference_operations == {"gate", "running_sum"}


def test_a_pass_that_needs_the_host_is_not_captured_in_graphs(buffers):
    backend, x = Gated(), torch.ones(20, 1)

    def record(forward, batch):
        forward(batch)
        return "graphs"

    assert backend.capture_graphs(record, lambda batch: backend.gate(x, x, bias=0), buffers.batch) == "graphs"
    eager = backend.capture_graphs(record, lambda batch: backend.running_sum(x[:2], 0, batch), buffers.batch)
    assert eager(buffers.fill([Chunk(request_id=0, start=0, token_ids=[3, 4], blocks=[0])])).tolist() == [[1], [2]]
