"""What the conformance suite's small cases do not reach: several tiles and chunks, graphs, and states far apart."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.cuda.kernels import CONVOLUTION, DELTA_RULE, MAMBA
from benchmarks.cuda.recurrent import Convolution, DeltaRule, Ssm, step_of
from nybble.backends.cuda import driver
from nybble.core.batch import NO_SLOT
from nybble.core.specs import StateSpec
from tests.backends.on_gpu import ROUNDING
from tests.backends.random_weights import relative_error
from tests.cuda.test_repeats import assert_repeats

LAYERS = [Convolution(520, 4), DeltaRule(3, 1, 24, 40), Ssm(2, 2, 16, 72)]
SLOTS = 10
# Each sequence's tokens, the slot that it reads, and the slots that it writes, after so many tokens.
PROMPTS = [(1, 0, {1: 0}), (75, 1, {2: 2, 3: 3, 40: 4, 75: 1}), (3, 5, {1: 5, 3: 6}), (18, NO_SLOT, {18: 7})]
DRAFTS = [(2, 3, {1: 3, 2: 8}), (1, 1, {1: 9})]


def each_of(layers):
    return pytest.mark.parametrize("layer", layers, ids=lambda layer: type(layer).__name__)


def assert_rounds_to(found, expected, dtype):
    """Row by row, or slot by slot, so that one wrong among many shows."""
    assert max(map(relative_error, found.cpu().float(), expected)) < ROUNDING[dtype]


@each_of(LAYERS)
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_cuda_graph_of_a_recurrent_layer_follows_the_lengths_and_the_slots(cuda_backend, reference, layer, dtype):
    """One graph takes prompts with snapshots, and then a few drafts among spare rows of NaN."""
    backend, rows = cuda_backend(dtype), sum(new for new, _, _ in PROMPTS)
    x, expected = torch.randn(rows, layer.width).to(backend.dtype).float(), torch.randn(SLOTS, *layer.state_shape)
    with backend.stepping():
        given, states = backend.memory.upload(x.to(backend.dtype)), backend.memory.upload(expected)
        batch = replace(step_of([], backend.memory, rows, 6), lengths=[])
        replay, y = driver.Recorder().record(partial(layer.on(backend), given, states, batch))
        for sequences in PROMPTS, DRAFTS:
            tokens, step = sum(new for new, _, _ in sequences), step_of(sequences, reference.memory, rows, 6)
            for name in "query_lengths", "state_reads", "state_writes":
                getattr(batch, name).copy_(getattr(step, name))
            given[tokens:] = math.nan
            replay()
            outputs = layer.on(reference)(x[:tokens], expected, step.first(tokens))
            assert_rounds_to(y[:tokens], outputs, backend.dtype)
            assert_rounds_to(states, expected, backend.dtype)
            assert not y[tokens:].any()


@each_of(LAYERS)
def test_cuda_reaches_the_last_of_very_many_states(cuda_backend, reference, layer):
    backend = cuda_backend("float16")
    x, expected = torch.randn(10, layer.width).half(), torch.randn(2, *layer.state_shape)
    last = 2**31 // math.prod(layer.state_shape) + 2
    with backend.stepping():
        [states] = backend.allocate_states(StateSpec((layer.state_shape,)), last + 1)
        states[-2:] = expected
        far = step_of([(1, last, {1: last}), (9, last - 1, {9: last - 1})], backend.memory)
        y = layer.on(backend)(backend.memory.upload(x), states, far)
        near = step_of([(1, 1, {1: 1}), (9, 0, {9: 0})], reference.memory)
        assert_rounds_to(y, layer.on(reference)(x.float(), expected, near), backend.dtype)
        assert_rounds_to(states[-2:], expected, backend.dtype)


@pytest.mark.slow
@each_of([CONVOLUTION, DELTA_RULE, MAMBA] if torch.cuda.device_count() else LAYERS)
def test_cuda_states_that_are_overwritten_in_place_repeat_their_bits(cuda_backend, reference, layer):
    """At real shapes on a real GPU, where a program that read a state after another wrote it would show."""
    backend, lengths = cuda_backend("bfloat16"), [600, 17, 5, *[1] * 40] if torch.cuda.device_count() else [17, 1]
    x, before = torch.randn(sum(lengths), layer.width).bfloat16(), torch.randn(len(lengths), *layer.state_shape)
    sequences = [(new, slot, {new: slot}) for slot, new in enumerate(lengths)]
    with backend.stepping():
        run, batch = layer.on(backend), step_of(sequences, backend.memory)
        given, states = map(backend.memory.upload, (x, before))
        expected = layer.on(reference)(x.float(), before, step_of(sequences, reference.memory))
        assert_rounds_to(run(given, states.clone(), batch), expected, backend.dtype)

        def outputs_and_states():
            y = run(given, after := states.clone(), batch)
            return torch.cat([y.flatten().float(), after.flatten()])

        assert_repeats(outputs_and_states)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cuda_delta_rule_stays_accurate_over_a_run_of_one_key(cuda_backend, reference, dtype):
    """With beta near 1 and no decay, each update undoes the last, so the roundings of a whole chunk add up."""
    backend, layer, sequences = cuda_backend(dtype), DeltaRule(1, 1, 32, 16), [(128, NO_SLOT, {128: 0})]
    x = torch.randn(128, layer.width)
    _, keys, queries, dt, beta = x.split(layer.widths, 1)
    keys[:], dt[:], beta[:] = 1 + keys / 16, -20, 8
    queries += 1
    x, expected = x.to(backend.dtype), torch.zeros(1, *layer.state_shape)
    with backend.stepping():
        given, states = map(backend.memory.upload, (x, expected))
        y = layer.on(backend)(given, states, step_of(sequences, backend.memory))
        outputs = layer.on(reference)(x.float(), expected, step_of(sequences, reference.memory))
        assert relative_error(y.cpu().float(), outputs) < 2 * ROUNDING[backend.dtype]
        assert relative_error(states.cpu(), expected) < 2 * ROUNDING[backend.dtype]
