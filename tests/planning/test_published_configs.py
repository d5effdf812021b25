"""Configs of real checkpoints, without their weights. They are not part of this repository."""

import json
from collections import Counter
from pathlib import Path

import numpy
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from nybble.core.devices import Device
from nybble.core.specs import StateSpec
from nybble.layers.base import Layer, find_layers
from tests.support.marks import slow
from tests.support.ranks import plan_for

CONFIGS = Path(__file__).parents[3] / "shared" / "checkpoints"
VAST = Device(kernels="avx2", threads=1, free_bytes=2**41)
pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the configs are absent")


def parameters_of(model):
    return sum(
        sum(map(numpy.prod, layer.vectors(path).values()))
        + sum(m.inputs * m.outputs for m in layer.matrices(path))
        + sum(m.outputs for m in layer.matrices(path) if m.bias)
        for path, layer in find_layers(model, Layer)
    )


def assert_parameters(model, folder, billions):
    ours = parameters_of(model)
    auto = AutoModelForImageTextToText if model.visual else AutoModelForCausalLM
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        theirs = auto.from_config(config if model.visual else config.get_text_config())
    assert ours == sum(tensor.numel() for tensor in theirs.state_dict().values())
    assert round(ours / 1e9) == billions


@pytest.mark.parametrize(
    ("name", "billions", "gigabytes", "cached_bytes"),
    [
        ("DeepSeek-R1", 671, 695, 61 * 576 * 2),
        ("DeepSeek-R1-AWQ", 671, 382, 61 * 576 * 2),
        ("DeepSeek-V2-Lite", 16, 32, 27 * 576 * 2),
        ("Qwen3-30B-A3B-FP8", 31, 32, 48 * 2 * 4 * (128 * 2 + 4)),  # int16 codes, and a scale.
    ],
)
def test_parameters_and_memory(name, billions, gigabytes, cached_bytes):
    plan, model, _ = plan_for(CONFIGS / name, [VAST], load_format="dummy")
    assert_parameters(model, CONFIGS / name, billions)
    [rank], limits = plan.ranks, plan.limits
    assert round(rank.weight_bytes / 1e9) == gigabytes
    assert rank.cache_bytes == limits.num_kv_blocks * limits.block_size * cached_bytes


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        slow("Intel--Qwen3-30B-A3B-int4-AutoRound", 17),
        ("unsloth--Qwen3-8B-bnb-4bit", 7),
        ("Eco-Tech--Qwen3-8B-w8a8-modelslim", 10),
        ("TheBloke--Genz-70b-GPTQ", 27),
    ],
)
def test_integer_formats(name, gigabytes):
    [rank] = plan_for(CONFIGS / "published" / name, [VAST], load_format="dummy")[0].ranks
    assert round(rank.weight_bytes / 1e9) == gigabytes


@pytest.mark.parametrize(
    ("name", "billions", "gigabytes", "recurrent_layers", "value_heads"),
    [
        ("Qwen3.5-27B", 27, 55, 48, 48),
        slow("Qwen3.5-35B-A3B", 35, 71, 30, 32),
        slow("Qwen3.5-122B-A10B-quantized", 123, 129, 36, 64),
        slow("Qwen3-Next-80B-A3B", 80, 160, 36, 32),
    ],
)
def test_qwens_hybrids(name, billions, gigabytes, recurrent_layers, value_heads):
    folder = CONFIGS / "published" / f"Qwen--{name}"
    plan, model, _ = plan_for(folder, [VAST], load_format="dummy")
    assert_parameters(model, folder, billions)
    [rank] = plan.ranks
    assert round(rank.weight_bytes / 1e9) == gigabytes
    state = StateSpec(((3, (2 * 16 + value_heads) * 128), (value_heads, 128, 128)))
    assert rank.kv_caches.count(state) == recurrent_layers


@pytest.mark.parametrize(
    ("name", "billions", "gigabytes"),
    [
        ("openai--gpt-oss-20b", 21, 15),
        ("mistralai--Devstral-Small-2-24B", 24, 25),
        slow("MiniMaxAI--MiniMax-M2.7", 229, 237),
    ],
)
def test_mxfp4_and_fp8_as_their_makers_publish_them(name, billions, gigabytes):
    folder = CONFIGS / "published" / name
    plan, model, _ = plan_for(folder, [VAST], load_format="dummy", language_model_only=True)
    assert round(plan.ranks[0].weight_bytes / 1e9) == gigabytes
    assert_parameters(model, folder, billions)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("RedHatAI--Llama-3.1-70B-FP8-dynamic", {"fp8": 80 * 7}),
        ("RedHatAI--Llama-3.1-8B-w8a8", {"int8": 32 * 7}),
        ("RedHatAI--Qwen3-8B-NVFP4A16", {"int4": 36 * 7}),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", {"fp8": 80 * 7}),
        ("meta-llama--Llama-3.1-405B-FP8", {"fp8": 126 * 7 - 10}),
        # These two list each quantized module by name.
        ("nvidia--Qwen3.6-27B-NVFP4", {"fp8": 208, "int4": 193}),
        ("nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4", {"fp8": 46, "int4": 5935}),
        slow("nvidia--Qwen3-235B-A22B-NVFP4", {"int4": 94 * (4 + 128 * 3)}),
        slow("nvidia--DeepSeek-V3.1-NVFP4", {"int4": 61 + 3 * (3 + 58 * 257)}),  # Of attention, only o_proj.
    ],
)
def test_each_module_is_planned_in_its_own_format(name, modules):
    _, model, checkpoint = plan_for(CONFIGS / "published" / name, [VAST], load_format="dummy")
    elements = {}
    for m in (matrix for path, layer in find_layers(model, Layer) for matrix in layer.matrices(path)):
        if not (spec := checkpoint.describe_linear(m.name, m.stored_inputs, m.outputs, m.bias, fused=m.fused)).is_float:
            elements[checkpoint.locate(m.name, m.outputs, m.fused).module] = spec.element
    assert Counter(elements.values()) == modules


@pytest.mark.parametrize(
    ("name", "gigabytes", "local_heads", "global_heads"),
    [("nvidia--Gemma-4-31B-IT-NVFP4", 33, 50 * 16, 10 * 4), slow("google--gemma-4-26B-A4B", 50, 25 * 8, 5 * 2)],
)
def test_gemma4(name, gigabytes, local_heads, global_heads):
    folder, gpu = CONFIGS / "published" / name, Device(kind="cuda", kernels="triton", threads=1, free_bytes=2**37)
    plan, model, _ = plan_for(folder, [gpu], load_format="dummy", language_model_only=True)
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder).text_config)
    assert parameters_of(model) == sum(tensor.numel() for tensor in theirs.state_dict().values())
    [rank], limits = plan.ranks, plan.limits
    assert (plan.dtype, round(rank.weight_bytes / 1e9)) == ("bfloat16", gigabytes)
    values = limits.window_blocks[1024] * local_heads * 256 + limits.num_kv_blocks * global_heads * 512
    assert rank.cache_bytes == values * limits.block_size * 2 * 2


@pytest.mark.parametrize(
    ("name", "billions", "gigabytes", "cached_values"),
    [
        slow("deepseek-ai--DeepSeek-V3.2", 672, 696, 61 * (576 + 128)),
        slow("zai-org--GLM-5.2-FP8", 743, 770, 78 * 576 + 21 * 128),
        slow("moonshotai--Kimi-K2-Instruct", 1026, 1062, 61 * 576),
        slow("moonshotai--Kimi-K2.5", 1026, 658, 61 * 576),  # Each scale takes 32 bits.
    ],
)
def test_deepseeks_relatives(name, billions, gigabytes, cached_values):
    folder = CONFIGS / "published" / name
    plan, model, _ = plan_for(folder, [VAST], load_format="dummy")
    stored = json.loads((folder / "config.json").read_text())
    decoder = stored.get("text_config", stored)
    kind = decoder.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **decoder), trust_remote_code=False)
    assert parameters_of(model) == sum(tensor.numel() for tensor in theirs.state_dict().values())
    [rank], limits = plan.ranks, plan.limits
    assert (round(parameters_of(model) / 1e9), round(rank.weight_bytes / 1e9)) == (billions, gigabytes)
    assert rank.cache_bytes == limits.num_kv_blocks * limits.block_size * cached_values * 2
