import inspect
import math
from dataclasses import replace
from functools import partial
from unittest.mock import DEFAULT, Mock

import pytest
import torch

from nybble.backends.base import Backend, ReferenceBackend
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.operands import Routing
from nybble.backends.registry import create_backend, kernels_of
from nybble.cli.kernel_report import named_tests
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.core.specs import E2M1, WeightSpec
from nybble.layers.experts import MixtureShape
from nybble.planning.devices import assign_devices, detect_host
from nybble.runner import kernel_tests
from nybble.runner.self_check import EXPERTS_TOLERANCE, check_layers, relative_error
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.families import FAMILIES
from tests.support.pooling import Oracle
from tests.support.ranks import Rank


def record(backend):
    """Returns a set that will have the name of each operation that the back end is asked for, or asks of itself.

    It will also have each optional argument that is given a value other than its default.
    """
    used = set()
    for name in [name for name, method in vars(Backend).items() if name[0] != "_" and callable(method)]:
        setattr(backend, name, Mock(wraps=getattr(backend, name), side_effect=partial(note, used, name)))
    return used


def note(used, name, *arguments, **keywords):
    signature = inspect.signature(getattr(Backend, name))
    used.add(name)
    for key, value in signature.bind(None, *arguments, **keywords).arguments.items():
        default = signature.parameters[key].default
        if default is not signature.empty and (isinstance(value, torch.Tensor) or value != default):
            used.add(f"{name}({key})")
    return DEFAULT


@pytest.mark.parametrize("family", FAMILIES)
def test_a_start_tries_every_operation_that_the_decoder_uses(tmp_path, family):
    """A new kind of layer fails here until the check has a test for it."""
    write_tiny(tmp_path, family)
    rank = Rank(tmp_path, kernels="reference", max_model_len=64, max_num_batched_tokens=4, max_num_seqs=1)
    used = record(rank.backend)
    rank.logits([20, 21, 22])
    running = used - {"gated_linear"}  # It is checked only on a back end that fuses it.
    running -= {"on_rows"}  # It computes nothing itself. The operations that it calls are counted.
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


def without(*names):
    return lambda sound, *arguments, **keywords: sound(*arguments, **keywords | dict.fromkeys(names))


def with_activation(**changes):
    return lambda sound, *arguments: sound(*arguments[:-1], replace(arguments[-1], **changes))


def with_first_kv_head(sound, queries, keys, values, *others, **keywords):
    return sound(queries, keys[:, :64], values[:, :64], *others, **keywords)


@pytest.mark.parametrize(
    ("row", "operation", "fault"),
    [
        ("Attention: a soft cap", "paged_attention", without("soft_cap")),
        ("Attention: sinks", "paged_attention", without("sinks")),
        ("Attention: whole images", "paged_attention", without("ahead")),
        ("Encoder attention: a window, in groups", "segment_attention", without("window")),
        ("Encoder attention: a window, in groups", "segment_attention", without("scale")),
        ("Encoder attention: a window, in groups", "segment_attention", with_first_kv_head),
        ("Encoder attention: a position bias", "segment_attention", without("bias")),
        ("Experts: with biases and a limit", "experts", with_activation(limit=math.inf)),
        ("Experts: with biases and a limit", "experts", with_activation(offset=0)),
        ("Experts: with biases and a limit", "pack", lambda sound, weight, _: sound(replace(weight, bias=None))),
        ("Experts: with GELU and scales", "experts", with_activation(function="silu")),
        ("Experts: with GELU and scales", "route", lambda sound, *arguments: sound(*arguments[:-1])),
        ("Gated product: floats", "gated_linear", lambda sound, x, weight, _: sound(x, weight, "relu2")),
        ("Product: NF4, 1 x 512", "pack", lambda sound, weight, _: sound(replace(weight, table=E2M1))),
        ("RoPE alone", "apply_rope", lambda sound, x, *_: x),
        ("Queries, scaled by position", "scale_by_position", lambda sound, x, at, *others: sound(x, at + 1, *others)),
        ("Logits with a soft cap", "soft_cap", lambda sound, x, _: x),
    ],
)
def test_a_kernel_that_ignores_an_option_is_found_out(row, operation, fault):
    settings, backend = Settings(model=""), ReferenceBackend()
    test = dict(named_tests(assign_devices(settings, [detect_host(settings)])[0], "float16"))[row]
    expected = test(backend)
    setattr(backend, operation, partial(fault, getattr(backend, operation)))
    assert relative_error(test(backend), expected) > EXPERTS_TOLERANCE


@pytest.mark.parametrize(("architecture", "option"), [("MPNetModel", "bias"), ("ModernBertModel", "window")])
def test_a_start_tries_the_options_of_an_encoder(tmp_path, monkeypatch, architecture, option):
    folder = Oracle(tmp_path, architecture).folder
    rank = Rank(folder, max_model_len=48)
    check_layers(rank.model, rank.plan, 0, rank.backend, set())
    monkeypatch.setattr(rank.backend, "segment_attention", partial(without(option), rank.backend.segment_attention))
    with pytest.raises(StartupError, match=f"The encoder attention kernel disagrees .*{option}"):
        check_layers(rank.model, rank.plan, 0, rank.backend, set())


def test_the_log_names_an_operation_that_runs_on_the_reference(tmp_path, monkeypatch, caplog):
    write_tiny(tmp_path)
    [expected], _ = run(start(tmp_path), [request(0, [1, 2, 3])])
    assert not caplog.messages
    monkeypatch.delattr(CpuBackend, "rms_norm")
    assert run(start(tmp_path), [request(0, [1, 2, 3])])[0] == [expected]
    assert caplog.messages == ["With no kernel for this device, these run on PyTorch: rms_norm."]


@pytest.mark.parametrize(("inputs", "group_size"), [(48, 48), (48, 128), (240, 48), (240, 96), (512, 512)])
@pytest.mark.parametrize("element", ["fp8", "int8"])
def test_the_experts_that_a_start_makes_up_fit_the_kernel_of_the_real_ones(element, inputs, group_size):
    settings, spec = Settings(model=""), WeightSpec(inputs=inputs, outputs=64, element=element, group_size=group_size)
    device = assign_devices(settings, [detect_host(settings)])[0]
    kernel = kernels_of(device).kernel_name(spec, device, exact=False)
    shape = MixtureShape(experts=4, width=inputs, routing=Routing(top_k=2))
    test = partial(kernel_tests.mix, shape, range(4), spec, kernel, 5)
    assert relative_error(test(create_backend(device, "float16")), test(ReferenceBackend())) < EXPERTS_TOLERANCE
