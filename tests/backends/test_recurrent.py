"""The recurrent operations: the convolution, the delta rule and the Mamba-2 scan."""

import math
from itertools import count

import pytest
import torch

from nybble.backends.cpu.backend import CpuBackend
from nybble.core.step import NO_SLOT
from tests.backends.on_gpu import assert_agree, representable
from tests.backends.recurrences import Conv, DeltaRule, Ssm, batch_of, buffers_for, chunk, states_for


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cases(*listed):
    """Each case is the class of an operation, and its arguments."""
    return pytest.mark.parametrize("case", listed, ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]))


def make(case):
    return case[0](*case[1:])


def inputs_for(backend, operation, tokens):
    """The rows are neither neighbours nor aligned."""
    return representable(backend, torch.randn(tokens, operation.width + 3))[:, 1:-2]


def bits(x):
    return x.view(torch.int32)


MIXED = [
    chunk(1, 1, {1: 1}),  # A decode, in place.
    chunk(19, NO_SLOT, {2: 2, 16: 3, 19: 4}),  # A new prompt, with snapshots.
    chunk(2, 5, {2: 6}),  # Two requests resume from one snapshot.
    chunk(5, 5, {}),
    chunk(4, 7, {1: 7, 2: 8, 3: 9, 4: 10}),  # A draft, whose first token overwrites what was read.
    chunk(1, NO_SLOT, {1: 11}),
    chunk(6, 12, {3: 12}),
]
DECODES = [chunk(1, 3, {1: 3}), chunk(1, NO_SLOT, {1: 1}), chunk(1, 2, {1: 4}), chunk(1, 5, {})]
SHAPES = cases(
    (Conv, 256, 4, "silu", False),
    (Conv, 1101, 4, "silu", True),
    (Conv, 37, 3, "identity", True),
    (Conv, 3, 2, "identity", False),
    (Conv, 20, 7, "silu", True),
    (DeltaRule, 1, 3, 128, 128),
    (DeltaRule, 2, 6, 24, 40),
    (DeltaRule, 2, 2, 5, 3),
    (Ssm, 1, 2, 128, 64),
    (Ssm, 2, 6, 20, 24, (0.1, 0.5)),
    (Ssm, 3, 3, 3, 5),
)
ONE_OF_EACH = cases((Conv, 150, 4, "silu", True), (DeltaRule, 1, 3, 20, 40), (Ssm, 2, 4, 20, 24))


def check(backend, reference, operation, chunks):
    batch, before = batch_of(chunks), states_for(operation, chunks)
    x, states, expected_states = inputs_for(backend, operation, len(batch.token_ids)), before.clone(), before.clone()
    expected = operation(reference, x, expected_states, batch)
    size = max(1, expected.square().mean().sqrt().item())
    assert_agree(backend, operation(backend, x, states, batch), expected, atol=1e-5 * size, size=size)
    assert_agree(backend, states, expected_states, equal_nan=True)
    written = {slot for each in chunks for slot in each.state_writes.values()}
    untouched = sorted(set(range(len(states))) - written)
    assert torch.equal(bits(states[untouched]), bits(before[untouched]))


@SHAPES
def test_a_mixed_step_matches_the_reference(backend, reference, case):
    check(backend, reference, make(case), MIXED)


@ONE_OF_EACH
@pytest.mark.parametrize("chunks", [DECODES, [chunk(70, 1, {33: 2, 70: 1})]], ids=["decodes", "prompt"])
def test_a_step_of_one_kind_matches_the_reference(backend, reference, case, chunks):
    check(backend, reference, make(case), chunks)


@cases((DeltaRule, 1, 2, 16, 16), (Ssm, 1, 2, 16, 16))
def test_extreme_gates_and_keys_of_zero_match_the_reference(backend, reference, case):
    operation, chunks = make(case), [chunk(8, 1, {8: 1})]
    batch, states, x = batch_of(chunks), states_for(operation, chunks), inputs_for(backend, operation, 8)
    gates = x[:, sum(operation.widths[:3]) :]
    gates[:7] = torch.tensor([-200, -30, -12, 0, 12, 30, 200])[:, None]
    x[5:7, : sum(operation.widths[:3])] *= 2**-5
    x[3, : sum(operation.widths[:3])] = 0
    found, expected = (operation(kernels, x, states.clone(), batch) for kernels in (backend, reference))
    assert_agree(backend, found, expected, size=4)


@ONE_OF_EACH
def test_nan_spoils_its_own_sequence_only(backend, case):
    operation, chunks = make(case), [chunk(3, 1, {3: 1}), chunk(3, 2, {3: 2}), chunk(3, NO_SLOT, {3: 3})]
    batch, clean_states, x = batch_of(chunks), states_for(operation, chunks), inputs_for(backend, operation, 9)
    states = clean_states.clone()
    clean = operation(backend, x, clean_states, batch)
    x[4] = math.nan
    y, spared = operation(backend, x, states, batch), [0, 1, 2, 3, 6, 7, 8]
    assert y[4:6].isnan().all() and states[2].isnan().any()
    assert torch.equal(y[spared], clean[spared]) and torch.equal(states[[1, 3]], clean_states[[1, 3]])


@ONE_OF_EACH
def test_spare_rows_change_no_state(backend, case):
    """A GPU's graph runs on more rows than the step has. A tape never does, so the CPU's kernels refuse them."""
    operation, buffers = make(case), buffers_for(8, 6)
    tokens, x = buffers.fill(DECODES), inputs_for(backend, operation, 8)
    x[tokens:] = math.nan
    states = states_for(operation, DECODES)
    expected_states = states.clone()
    if isinstance(backend, CpuBackend):
        with pytest.raises(IndexError, match="lengths"):
            operation(backend, x, states, buffers.batch)
    else:
        expected = operation(backend, x[:tokens], expected_states, buffers.batch.first(tokens))
        assert_agree(backend, operation(backend, x, states, buffers.batch)[:tokens], expected)
    assert_agree(backend, states, expected_states, equal_nan=True)


@cases((Conv, 1101, 4, "silu", True), (DeltaRule, 2, 6, 128, 128), (DeltaRule, 1, 2, 9, 75), (Ssm, 2, 6, 40, 64))
def test_bits_do_not_depend_on_chunks_neighbours_snapshots_or_threads(cpu, instruction_set, case):
    operation, alone, length = make(case), CpuBackend(instruction_set, threads=1), 150
    x, snapshots = inputs_for(cpu, operation, length), torch.zeros(2, *operation.shape)
    whole = operation(alone, x, snapshots, batch_of([chunk(length, NO_SLOT, {72: 0, length: 1})]))
    states, parts, done = torch.zeros(12, *operation.shape), [], 0
    for size in 1, 7, 64, 1, 2, 75:
        writes = dict(zip(range(1, size), count(3))) if size == 7 else {}
        chunks = [chunk(3, 1, {3: 1}), chunk(size, 0 if done else NO_SLOT, writes | {size: 0}), chunk(1, 2, {1: 2})]
        rows = torch.cat([x[:3], x[done : done + size], x[:1]])
        parts.append(operation(cpu, rows, states, batch_of(chunks))[3:-1])
        done += size
        assert done != 72 or torch.equal(states[0], snapshots[0])
    assert torch.equal(torch.cat(parts), whole) and torch.equal(states[0], snapshots[1])


@ONE_OF_EACH
def test_a_replay_follows_the_slots(cpu, case):
    operation, buffers = make(case), buffers_for(40, 8)
    x, states = inputs_for(cpu, operation, 40), torch.randn(13, *operation.shape)
    expected_states = states.clone()
    replay = cpu.capture(lambda batch: operation(cpu, x, states, batch), buffers.batch)
    for chunks in MIXED, DECODES:
        tokens = buffers.fill(chunks)
        assert torch.equal(replay(tokens), operation(cpu, x[:tokens], expected_states, buffers.batch.first(tokens)))
        assert torch.equal(states, expected_states)


@cases((DeltaRule, 1, 4, 8, 16), (Ssm, 1, 4, 8, 16))
def test_a_state_that_only_decays_never_becomes_denormal(cpu, case):
    """Arithmetic on denormals is many times slower on some processors."""
    operation, chunks = make(case), [chunk(400, 1, {length: 1 + length // 4 for length in range(4, 401, 4)})]
    x, states = inputs_for(cpu, operation, 400), states_for(operation, chunks)
    x[:, : sum(operation.widths[:3])] = 0
    operation(cpu, x, states, batch_of(chunks))
    sizes = states[2:-1].abs()
    assert sizes[-1, -1].max() < 1e-15 and not ((sizes > 0) & (sizes < torch.finfo().tiny)).any()
