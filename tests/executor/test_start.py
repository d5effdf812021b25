"""The start of a rank, and the engine in this process."""

import gc
import shutil
import weakref
from pkgutil import resolve_name

import pytest
import torch
from msgspec import msgpack
from msgspec.structs import replace

from nybble import LLM, SamplingParams
from nybble.backends import host
from nybble.backends.registry import kernels_of
from nybble.checkpoint.tensors import Tensors
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles
from nybble.core.plan import Plan
from nybble.core.settings import Settings
from nybble.executor.ipc import Phase, WorkerContext
from nybble.executor.local import LocalEngine
from nybble.executor.start import load_model
from nybble.layers.vocabulary import LMHead
from nybble.planning.summary import describe
from tests.executor.test_changing_files import restart
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.families import FAMILIES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awq")
    write_tiny(folder, weight_format="awq", vocab_size=2500)
    return folder


def test_a_processor_without_vector_units_falls_back_and_says_so(model, monkeypatch):
    monkeypatch.setattr(host, "instruction_sets", list)
    engine = start(model)
    assert "reference kernels, which are slow. For the fast ones, all need AVX2" in "\n".join(describe(engine.ready))
    assert len(run(engine, [request(0, [1, 2])])[0][0].token_ids) == 12
    with pytest.raises(StartupError, match=r"cannot run --kernels avx2.*reference"):
        start(model, kernels="avx2")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantization": "gptq"}, "for gptq weights, but this checkpoint's are awq"),
        ({"quantization": "int8"}, "for float or FP8 weights"),
        ({"quantization": "hqq"}, "choose from: int4"),
        ({"device": "ascend"}, "Ascend NPUs need torch_npu.*CANN"),
        ({"device": "cuda"}, "--device cuda (needs a CUDA build of PyTorch|finds no GPU)"),
        ({"threads": 10**6}, "--threads"),
        ({"hf_overrides": {"num_hidden_layers": 3}}, r"model\.layers\.2\."),
        ({"hf_overrides": {"num_hidden_layers": 1}}, r"model\.layers\.1\."),
        ({"hf_overrides": {"intermediate_size": 384}}, r"gate_proj\.qweight"),
    ],
)
def test_refusals_come_before_any_weight_is_read(model, monkeypatch, options, words):
    monkeypatch.delattr("nybble.executor.start.load_weights")
    with pytest.raises(StartupError, match=words):
        start(model, **options)


@pytest.mark.parametrize("name", ["awq", "awq_marlin", "moe_wna16"])
def test_other_engines_names_for_the_format_are_accepted(model, name):
    assert start(model, quantization=name).ready.plan.weight_format.startswith("AWQ")


@pytest.mark.parametrize(
    ("options", "sampling", "used"),
    [
        ({}, {}, bool(host.instruction_sets())),
        ({}, {"logprobs": 0}, False),
        ({}, {"temperature": 1.0}, bool(host.instruction_sets())),
        ({"enable_head_shortlist": False}, {}, False),
        ({"dtype": "float32"}, {}, False),
    ],
)
def test_who_uses_the_shortlist(model, monkeypatch, options, sampling, used):
    engine, calls, estimate = start(model, **options), [], LMHead.estimate
    monkeypatch.setattr(LMHead, "estimate", lambda *arguments: calls.append(1) or estimate(*arguments))
    run(engine, [request(0, [1], **sampling)])
    assert bool(calls) == used


def test_engines_share_a_process_and_leave_it_as_they_found_it(model):
    threads = torch.get_num_threads()
    first, second = start(model), start(model)
    first.send([request(0, [1, 2])])
    [begun] = first.step().outputs
    assert run(second, [request(0, [1, 2])])[0][0].token_ids[:2] == begun.token_ids + first.step().outputs[0].token_ids
    backend = weakref.ref(first._model.backend)
    del first
    gc.collect()
    assert backend() is None
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_that_restarts_knows_its_first_plan_again(tmp_path, monkeypatch, family):
    monkeypatch.setattr("nybble.executor.start._load", lambda settings, plan, *_: plan)
    write_tiny(tmp_path, family)
    for task in "generate", "embed":
        arguments = Settings(model=str(tmp_path), task=task), ModelFiles(str(tmp_path)), WorkerContext()
        first = msgpack.decode(msgpack.encode(load_model(*arguments)), type=Plan)
        assert load_model(*arguments, first).task == task
        with pytest.raises(StartupError, match="files have changed"):
            load_model(*arguments, replace(first, vocabulary_size=1))


def test_a_hub_model_that_cannot_fit_is_refused_before_its_download(model, tmp_path, monkeypatch):
    shutil.copy(model / "config.json", tmp_path)
    monkeypatch.delattr("nybble.executor.start.fetch_weights")
    with pytest.raises(StartupError, match="does not fit"):
        LocalEngine(Settings(model="a/b", gpu_memory_utilization=1e-9), ModelFiles(str(tmp_path), "a/b"))


@pytest.mark.parametrize("options", [{}, {"load_format": "dummy"}])
def test_the_callers_default_dtype_changes_nothing(model, options):
    each = request(0, [1, 2], temperature=1.0, top_k=5, frequency_penalty=0.3, repetition_penalty=1.1)
    torch.set_default_dtype(torch.bfloat16)
    try:
        [answer], _ = run(start(model, **options), [each])
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(answer.token_ids) == 12
    assert options or [answer] == run(start(model), [each])[0]


def test_no_tensor_is_mapped_twice(tmp_path, monkeypatch):
    """`ulimit -v` counts each mapped tensor beside its copy."""
    names, read = [], Tensors.read
    monkeypatch.setattr(Tensors, "read", lambda self, name: names.append(name) or read(self, name))
    write_tiny(tmp_path, vocab_size=2500)
    [rank] = restart(tmp_path).ranks
    assert rank.shortlist or not kernels_of(rank.device).has_head_shortlist
    assert len(names) == len(set(names))


def test_an_allocation_that_fails_names_the_limit(tmp_path, monkeypatch):
    def send(phase):
        if phase == Phase("weights", "lm_head"):
            torch.empty(2**60, dtype=torch.uint8)

    write_tiny(tmp_path)
    monkeypatch.setattr(host, "free_bytes", lambda root=None: 2**33)
    monkeypatch.setattr(host, "mapping_limits", lambda: [host.MappingLimit("ulimit -v", 2**32)])
    with pytest.raises(StartupError, match=r"lack of memory.*`ulimit -v`"):
        restart(tmp_path, context=WorkerContext(send=send))


@pytest.mark.parametrize(
    "place",
    [
        "executor.local.RunnerExecutor.submit",
        "executor.local.RunnerExecutor.collect",
        "engine.block_pool.BlockPool.allocate",
    ],
)
def test_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_usable(model, monkeypatch, place):
    def interrupt(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    original, greedy = resolve_name(f"nybble.{place}"), SamplingParams(temperature=0, max_tokens=6)
    with LLM(model) as llm:
        [expected] = llm.generate([5, 6], greedy)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(f"nybble.{place}", interrupt)
            llm.generate([[1, 2], [3, 4]], greedy)
        assert llm.generate([5, 6], greedy)[0].outputs == expected.outputs
