"""An adapter that PEFT has written gives the answers of the model that PEFT merges it into."""

import random
import re

import pytest
import torch
from torch.testing import assert_close

from nybble import LLM, LoRARequest, SamplingParams, StartupError
from nybble.backends.cpu.backend import CpuBackend
from tests.lora.conftest import tune
from tests.support.adapters import change_tensors, token_logprobs, write_adapter
from tests.support.ascend.stand_in import strict_aten
from tests.support.checkpoints import write_tiny
from tests.support.families import TEXT_ONLY
from tests.support.marks import slow
from tests.support.vision import VisionOracle, noise, user

PROMPT = random.Random(0).choices(range(256), k=40)
SCORING = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
SMALL = {"enable_lora": True, "max_lora_rank": 19, "max_model_len": 128, "max_num_batched_tokens": 64}
# PEFT itself refuses Nemotron's mixer.out_proj.
ADAPTABLE = r"(?!.*(vis|\.experts\.|shared_expert\.|kv_b_proj|mixer\.out_proj)).*layers.*(_proj(_[a-z_]+)?|\.w[qk].*)"
USUAL = ("qwen3", "granitemoe", "deepseek_v3", "phi3")


def adaptable(model):
    linears = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return [name for name in linears if re.fullmatch(ADAPTABLE, name)]


def scores(result):
    [output] = result.outputs
    tokens, rows = result.prompt_token_ids + output.token_ids, result.prompt_logprobs[1:] + output.logprobs
    return tokens, torch.tensor([row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)])


def assert_as_merged(llm, folders, oracles, tolerance=1e-3, prompt=PROMPT):
    """All the adapters and the base model, in one call."""
    requests = [name and LoRARequest(name, 1, folders[name]) for name in oracles]
    results = llm.generate([prompt] * len(requests), SamplingParams(**SCORING), lora_request=requests)
    for (name, oracle), result in zip(oracles.items(), results, strict=True):
        tokens, found = scores(result)
        assert_close(found, token_logprobs(oracle, tokens), rtol=0, atol=tolerance)
        assert not name or (found - token_logprobs(oracles[None], tokens)).abs().max() > 3 * tolerance


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-3),
        slow({"dtype": "float32", "kernels": "reference"}, 1e-3),
        ({"dtype": "float32", "enforce_eager": True, "max_loras": 1}, 1e-3),
        ({}, 0.2),
        slow({"dtype": "float32", "tensor_parallel_size": 3, "max_loras": 2}, 1e-3),
        slow({"dtype": "float32", "pipeline_parallel_size": 2, "max_loras": 1}, 1e-3),
        slow({"dtype": "float32", "data_parallel_size": 2}, 1e-3),
    ],
)
def test_mixed_adapters_on_four_bits(tuned, options, tolerance):
    with LLM(tuned.base, **SMALL | options) as llm:
        assert_as_merged(llm, tuned.folders, tuned.oracles, tolerance)


@pytest.mark.parametrize(
    "weight_format", ["float", "gptq-actorder", "modelopt-mixture", *map(slow, ["fp8", "ct-mixed", "ct-mixture"])]
)
def test_base_formats(tmp_path, weight_format):
    tuned = tune(tmp_path, weight_format)
    assert_as_merged(LLM(tuned.base, dtype="float32", **SMALL), tuned.folders, tuned.oracles)


def test_a_base_that_is_rounded_at_load(tmp_path):
    tuned = tune(tmp_path, "float")
    assert_as_merged(LLM(tuned.base, dtype="float32", quantization="int8", **SMALL), tuned.folders, tuned.oracles, 0.2)


@pytest.mark.parametrize("family", [name if name in USUAL else slow(name) for name in TEXT_ONLY])
def test_families(tmp_path, family):
    base = write_tiny(tmp_path, family)
    oracles = {None: base, "tuned": write_adapter(tmp_path / "tuned", base, target_modules=adaptable(base))}
    assert_as_merged(LLM(tmp_path, dtype="float32", **SMALL), {"tuned": tmp_path / "tuned"}, oracles)


@pytest.mark.parametrize(
    ("family", "in_old_names"),
    [("qwen2_5_vl", True), ("qwen3_vl", False), *(slow(name, False) for name in ("idefics3", "gemma3"))],
)
def test_the_language_part_of_a_vision_model(tmp_path, family, in_old_names):
    folder, image = tmp_path / "tuned", noise(90, 70)
    merged = write_adapter(folder, write_tiny(tmp_path, family), target_modules=r"model\.(?!vis).*layers.*_proj")
    if in_old_names:
        change_tensors(folder, lambda tensors: {k.replace(".language_model", ""): v for k, v in tensors.items()})
    messages, oracle = [user(image, "What is this?")], VisionOracle(tmp_path, merged)
    llm = LLM(tmp_path, dtype="float32", enable_lora=True)
    letters = SamplingParams(**SCORING, allowed_token_ids=list(range(65, 91)))  # Never a placeholder.
    tokens, found = scores(llm.chat(messages, letters, lora_request=LoRARequest("tuned", 1, folder))[0])
    expected = oracle.logprobs(oracle.inputs(messages, [image]), tokens[-4:-1])[-4:]
    assert_close(found[-4:], expected[range(4), tokens[-4:]], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("gpu", "one_run_under_the_interpreter")
def test_cuda_graphs_replay_with_any_mix(tuned):
    options = {"dtype": "float16", "max_loras": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16}
    llm = LLM(tuned.base, device="cuda", max_num_seqs=4, **SMALL | options)
    assert_as_merged(llm, tuned.folders, tuned.oracles, 0.05, PROMPT[:9])


@pytest.mark.slow
def test_ascend(npus, tuned):
    npus()
    with strict_aten():
        llm = LLM(tuned.base, device="ascend", dtype="float16", max_loras=2, num_gpu_blocks_override=8, **SMALL)
        assert_as_merged(llm, tuned.folders, tuned.oracles, 0.05)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda self, x, y, updates, slots: y, "disagrees with the reference"),
        (lambda self, x, y, updates, slots: y.view(-1, 997) if len(y) == 20 else y, "fails"),
    ],
)
def test_a_wrong_kernel_stops_the_start(tuned, monkeypatch, kernel, fault):
    monkeypatch.setattr(CpuBackend, "add_low_rank", kernel)
    with pytest.raises(StartupError, match=f"The LoRA kernel {fault} on 128 inputs"):
        LLM(tuned.base, **SMALL)
