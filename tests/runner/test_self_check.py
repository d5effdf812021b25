from dataclasses import replace
from functools import partial
from unittest.mock import DEFAULT, Mock

import pytest

from nybble.backends.base import Backend
from nybble.backends.cpu.backend import CpuBackend
from nybble.core.errors import StartupError
from nybble.runner.self_check import check_layers
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.families import FAMILIES
from tests.support.ranks import Rank


def record(backend):
    """Returns a set that will have the name of each operation that the back end is asked for, or asks of itself."""
    used = set()
    for name in [name for name, method in vars(Backend).items() if name[0] != "_" and callable(method)]:
        setattr(backend, name, Mock(wraps=getattr(backend, name), side_effect=partial(note, used, name)))
    return used


def note(used, name, *arguments, **keywords):
    used.add(name)
    return DEFAULT


@pytest.mark.parametrize("family", FAMILIES)
def test_a_start_tries_every_operation_that_the_decoder_uses(tmp_path, family):
    """A new kind of layer fails here until the check has a test for it."""
    write_tiny(tmp_path, family)
    rank = Rank(tmp_path, kernels="reference", max_model_len=64, max_num_batched_tokens=4, max_num_seqs=1)
    used = record(rank.backend)
    rank.logits([20, 21, 22])
    running = used - {"gated_linear"}  # It is checked only on a back end that fuses it.
    used.clear()
    check_layers(rank.model, rank.plan, 0, rank.backend, set())
    assert "linear" in running
    assert running - used == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpu_has_a_kernel_for_every_operation_of_a_family(tmp_path, family):
    write_tiny(tmp_path, family)
    rank = Rank(tmp_path, max_model_len=64, max_num_batched_tokens=4, max_num_seqs=1)
    rank.logits([20, 21, 22])
    assert isinstance(rank.backend, CpuBackend)
    assert not rank.backend.reference_operations


@pytest.mark.parametrize(
    ("family", "operation", "kernel"),
    [
        ("lfm2", "causal_conv1d", "convolution"),
        ("qwen3_5_text", "gated_delta_rule", "delta rule"),
        ("nemotron_h", "ssm_scan", "Mamba-2 scan"),
    ],
)
def test_a_start_finds_a_kernel_that_takes_its_snapshots_late(tmp_path, monkeypatch, family, operation, kernel):
    write_tiny(tmp_path, family)
    rank = Rank(tmp_path, max_model_len=64, max_num_batched_tokens=4, max_num_seqs=1)
    sound = getattr(rank.backend, operation)

    def faulty(*arguments):
        writes = arguments[-1].state_writes.clone()
        writes[:-2] = writes[:-2].roll(1)
        return sound(*arguments[:-1], replace(arguments[-1], state_writes=writes))

    check_layers(rank.model, rank.plan, 0, rank.backend, set())
    monkeypatch.setattr(rank.backend, operation, faulty)
    with pytest.raises(StartupError, match=f"The {kernel} kernel disagrees"):
        check_layers(rank.model, rank.plan, 0, rank.backend, set())


def test_the_log_names_an_operation_that_runs_on_the_reference(tmp_path, monkeypatch, caplog):
    write_tiny(tmp_path)
    [expected], _ = run(start(tmp_path), [request(0, [1, 2, 3])])
    assert not caplog.messages
    monkeypatch.delattr(CpuBackend, "rms_norm")
    assert run(start(tmp_path), [request(0, [1, 2, 3])])[0] == [expected]
    assert caplog.messages == ["With no kernel for this device, these run on PyTorch: rms_norm."]
