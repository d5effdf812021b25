import math

import pytest
import torch

from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.operands import LoraSlots
from nybble.core.adapters import NO_ADAPTER
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight
from nybble.runner.input_batch import InputBatch
from tests.backends.on_gpu import assert_agree, representable

RANKS = [19, 0, 1, 8]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_updates(inputs, outputs, dtype=torch.float32):
    """The rows past each rank hold what an earlier adapter left there."""
    down, up = torch.randn(len(RANKS), 19, inputs) / inputs**0.5, torch.randn(len(RANKS), 19, outputs) / 4
    return LoraSlots(down.to(dtype), up.to(dtype), torch.tensor(RANKS, dtype=torch.int32))


def mixed_slots(rows):
    """A prompt, then tokens of any slot."""
    slots = torch.randint(NO_ADAPTER, len(RANKS), (rows,), dtype=torch.int32)
    slots[: (rows + 1) // 2] = 0
    return slots


def by_definition(x, y, updates, slots):
    merged = [
        updates.down[slot, :rank].double().T @ updates.up[slot, :rank].double() for slot, rank in enumerate(RANKS)
    ]
    terms = [
        0 * y[0] if slot == NO_ADAPTER else row.double() @ merged[slot] for row, slot in zip(x, slots, strict=True)
    ]
    return (y + torch.stack(terms)).float()


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [(1, 1100, 1090, torch.float16), (37, 75, 130, torch.float32), (14, 3, 1, torch.bfloat16)],
)
def test_each_token_gets_its_own_slots_update(backend, reference, rows, inputs, outputs, dtype):
    updates, slots = make_updates(inputs, outputs, dtype), mixed_slots(rows)
    x, y = torch.randn(rows, inputs + 5)[:, 5:], torch.randn(rows, outputs + 9)
    expected, beside = by_definition(x, y[:, 9:], updates, slots), y[:, :9].clone()
    assert_agree(reference, reference.add_low_rank(x, y[:, 9:].clone(), updates, slots), expected)
    assert_agree(backend, backend.add_low_rank(x, y[:, 9:], updates, slots), expected, size=3)
    assert torch.equal(y[:, :9], beside)


def test_a_token_without_an_update_keeps_its_bits_and_nan_stays_in_its_row(backend):
    slots = torch.tensor([0, NO_ADAPTER, RANKS.index(0), 0, 3], dtype=torch.int32)
    x, y = torch.randn(5, 40), representable(backend, torch.randn(5, 24))
    x[:3], y[1, 0] = math.nan, -0.0
    found = backend.add_low_rank(x, y.clone(), make_updates(40, 24), slots)
    assert torch.equal(found[1:3].view(torch.int32), y[1:3].view(torch.int32))
    assert found[0].isnan().all()
    assert found[3:].isfinite().all()


def test_a_rows_bits_depend_on_neither_its_neighbours_nor_the_threads(cpu, instruction_set):
    updates, slots = make_updates(300, 1200, torch.float16), mixed_slots(50)
    x, y, serial = torch.randn(50, 300), torch.randn(50, 1200), CpuBackend(instruction_set, 1)
    alone = [serial.add_low_rank(x[[row]], y[[row]], updates, slots[[row]]) for row in range(50)]
    assert torch.equal(cpu.add_low_rank(x, y, updates, slots), torch.cat(alone))


def test_a_replay_follows_the_slots_and_their_contents(cpu):
    updates, table = make_updates(32, 32), cpu.pack_table(FloatWeight(torch.randn(8, 32)))
    buffers, slots = InputBatch(tokens=8, sequences=1, context_length=8, block_size=8), mixed_slots(8)

    def forward(batch):
        x = cpu.embed(batch.token_ids, table)
        return cpu.add_low_rank(x, cpu.scale(x, 1), updates, slots)

    replay = cpu.capture(forward, buffers.batch)
    slots.copy_(slots.flip(0))
    updates.up.neg_()
    tokens = buffers.fill([Chunk(request_id=0, start=0, token_ids=list(range(6)), blocks=[0])])
    assert_agree(cpu, replay(tokens), by_definition(table.values[:6], table.values[:6], updates, slots[:6]))
