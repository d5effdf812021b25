"""The batched recurrences against the reference, on steps that reach the limits of their groups, tiles and chunks."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nybble.backends.ascend import limits
from nybble.backends.ascend.backend import AscendBackend
from nybble.backends.base import ReferenceBackend
from nybble.core.specs import StateSpec
from nybble.core.step import NO_SLOT
from tests.backends.on_gpu import OnNpu
from tests.backends.test_recurrent import (
    ONE_OF_EACH,
    Conv,
    DeltaRule,
    Ssm,
    batch_of,
    cases,
    check,
    chunk,
    inputs_for,
    make,
    states_for,
)
from tests.support.rehearsal import MetaMemory, NoCrossing, Peak

LONG = 2 * limits.SCAN_TOKENS + 70
STEPS = {
    "tiles": [chunk(LONG, 1, {128: 2, LONG: 1}), chunk(100, NO_SLOT, {100: 3}), chunk(65, 4, {65: 4})],
    "crowd": [chunk(n, slot, {n: slot}) for slot, n in enumerate([1, 3, 4] * (limits.SCAN_STATES + 1), 1)],
}


@pytest.fixture
def npu(ascend_backend):
    torch.manual_seed(0)
    return OnNpu(ascend_backend("float16"))


@ONE_OF_EACH
def test_ascend_large_steps_match_the_reference(npu, case):
    for chunks in STEPS.values():
        check(npu, ReferenceBackend(), make(case), chunks)


@pytest.mark.parametrize("dt", [-20, 6e4])
def test_ascend_delta_rule_stays_accurate_where_one_key_repeats(npu, dt):
    """Without decay, the matrix to invert is all ones. One huge decay must not drown those after it."""
    operation, chunks = DeltaRule(1, 2, 16, 16), [chunk(128, 1, {128: 1})]
    batch, states, x = batch_of(chunks), states_for(operation, chunks), inputs_for(npu, operation, 128)
    _, keys, _, steps, beta = x.split(operation.widths, 1)
    keys[:], steps[:], steps[70], beta[:] = keys[0].clone(), -3 if dt > 0 else dt, dt, 10
    found, expected = (operation(kernels, x, states.clone(), batch) for kernels in (npu, ReferenceBackend()))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@cases((Conv, 10240, 4, "silu", True), (DeltaRule, 16, 48, 128, 128), (Ssm, 8, 64, 128, 64))
def test_ascend_recurrences_stay_within_their_workspace_and_read_nothing_back(npus, case):
    """On the meta device, at the shapes of Qwen3.5-27B and Nemotron 3."""
    backend = AscendBackend(npus(), MetaMemory(), "bfloat16")
    with torch.device("meta"):
        operation = make(case)
        x, states = torch.empty(512, operation.width, dtype=torch.bfloat16), torch.empty(32, *operation.shape)
    for length in 16, 512:
        batch = batch_of([chunk(length, slot, {length: slot} if slot else {}) for slot in range(512 // length)])
        with NoCrossing(), Peak() as peak:
            operation(backend, x, states, batch)
        assert x.nbytes < peak.most <= limits.scan_bytes(StateSpec((operation.shape,)))


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += not function.is_view
        return function(*arguments, **(keywords or {}))


@ONE_OF_EACH
def test_ascend_launches_far_fewer_operators_than_a_step_has_tokens(npu, case):
    def launches(chunks):
        operation, batch = make(case), batch_of(chunks)
        states, x = states_for(operation, chunks), inputs_for(npu, operation, len(batch.token_ids)).half()
        operation(npu.backend, x, states, batch)
        with Launches() as counted:
            operation(npu.backend, x, states, batch)
        return counted.count

    decodes = [chunk(1, slot, {1: slot}) for slot in range(limits.SCAN_STATES)]
    assert launches(decodes) == launches(decodes[:2]) < 64
    assert launches([chunk(2048, 1, {2048: 1})]) < 2048 / 3
