"""Configs of real checkpoints, without their weights. They are not part of this repository."""

import json
from collections import Counter
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from nybble.core.devices import Device
from nybble.core.errors import StartupError
from nybble.core.specs import StateSpec
from nybble.layers.base import Layer, find_layers
from tests.support.marks import slow
from tests.support.ranks import plan_for

CONFIGS = Path(__file__).parents[3] / "shared" / "checkpoints"
PUBLISHED = CONFIGS / "published"
VAST = Device(kernels="avx2", threads=1, free_bytes=2**41)
pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the configs are absent")

REFUSED = {
    "MiniMaxAI--MiniMax-M3",
    "deepseek-ai--DeepSeek-V4-Flash",
    "moonshotai--Kimi-K3",
}
# The weights of the quantized ones. The size of a float model follows from its parameters.
GIGABYTES = {
    "Eco-Tech--Qwen3-8B-w8a8-modelslim": 10,
    "Intel--Qwen3-30B-A3B-int4-AutoRound": 17,
    "MiniMaxAI--MiniMax-M2.7": 237,
    "Qwen--Qwen2.5-7B-Instruct-AWQ": 6,
    "Qwen--Qwen3-235B-A22B-FP8": 244,
    "Qwen--Qwen3-32B-FP8": 36,
    "Qwen--Qwen3.5-122B-A10B-quantized": 129,
    "RedHatAI--Llama-3.1-70B-FP8-dynamic": 73,
    "RedHatAI--Llama-3.1-8B-w8a8": 9,
    "RedHatAI--Llama-4-Scout-FP8-dynamic": 114,
    "RedHatAI--Qwen3-8B-NVFP4A16": 7,
    "RedHatAI--Qwen3-8B-w4a16": 7,
    "TheBloke--Genz-70b-GPTQ": 27,
    "TheBloke--Wizard-Vicuna-30B-GPTQ": 17,
    "cyankiwi--Qwen3-30B-A3B-AWQ-4bit": 20,
    "deepseek-ai--DeepSeek-R1": 695,
    "deepseek-ai--DeepSeek-V3.2": 696,
    "hugging-quants--Llama-3.1-8B-GPTQ-INT4": 6,
    "llm-compressor--Qwen3-VL-30B-A3B-AWQ-W8A16": 36,
    "meta-llama--Llama-3.1-405B-FP8": 417,
    "mistralai--Devstral-Small-2-24B": 26,
    "moonshotai--Kimi-K2-Instruct": 1062,
    "moonshotai--Kimi-K2.5": 658,  # Each scale takes 32 bits.
    "nvidia--DeepSeek-V3.1-NVFP4": 429,
    "nvidia--Gemma-4-31B-IT-NVFP4": 35,
    "nvidia--Llama-3.1-70B-Instruct-FP8": 73,
    "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": 21,
    "nvidia--Qwen3-235B-A22B-NVFP4": 149,
    "nvidia--Qwen3.6-27B-NVFP4": 22,
    "openai--gpt-oss-20b": 15,
    "unsloth--Qwen3-8B-bnb-4bit": 7,
    "zai-org--GLM-5.2-FP8": 770,
}
# What each token adds to the cache of a model with latent attention. An indexer's key has 128 values.
LATENT_VALUES = {
    "deepseek-ai--DeepSeek-R1": 61 * 576,
    "deepseek-ai--DeepSeek-V2-Lite": 27 * 576,
    "deepseek-ai--DeepSeek-V3.2": 61 * (576 + 128),
    "moonshotai--Kimi-K2-Instruct": 61 * 576,
    "moonshotai--Kimi-K2.5": 61 * 576,
    "zai-org--GLM-5.2-FP8": 78 * 576 + 21 * 128,
}
# The layers of Gated DeltaNet, and their value heads.
DELTA_NETS = {
    "Qwen--Qwen3-Next-80B-A3B": (36, 32),
    "Qwen--Qwen3.5-122B-A10B-quantized": (36, 64),
    "Qwen--Qwen3.5-27B": (48, 48),
    "Qwen--Qwen3.5-35B-A3B": (30, 32),
}


def parameters_of(model):
    return sum(
        sum(map(numpy.prod, layer.vectors(path).values()))
        + sum((m.inputs + m.bias) * m.outputs for m in layer.matrices(path))
        for path, layer in find_layers(model, Layer)
    )


def as_shapes(folder, model):
    """transformers' model on the meta device, with the parts that our `model` has."""
    stored = json.loads((folder / "config.json").read_text())
    if stored["model_type"].startswith("kimi"):  # Its own class comes with the checkpoint.
        config = AutoConfig.for_model(**stored.get("text_config", stored) | {"model_type": "deepseek_v3"})
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        if model.encoder:
            theirs = AutoModel.from_config(config, trust_remote_code=False)
            theirs.pooler = None  # BERT's is only for classifiers.
            return theirs
        if model.visual or model.stored_task != "generate":
            return getattr(transformers, stored["architectures"][0])(config)
        return AutoModelForCausalLM.from_config(config.get_text_config(), trust_remote_code=False)


def count(tensors):
    return sum(tensor.numel() for tensor in tensors)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.parent.name for path in PUBLISHED.glob("*/config.json")))
def test_a_published_config_plans_with_the_right_sizes_or_is_refused_by_name(name):
    folder = PUBLISHED / name
    if name in REFUSED:
        with pytest.raises(StartupError, match=json.loads((folder / "config.json").read_text())["architectures"][0]):
            plan_for(folder, [VAST], load_format="dummy")
        return

    plan, model, _ = plan_for(folder, [VAST], load_format="dummy")
    [rank], limits, theirs = plan.ranks, plan.limits, as_shapes(folder, model)
    assert parameters_of(model) == count(theirs.state_dict().values())
    if name in GIGABYTES:
        assert round(rank.weight_bytes / 1e9) == GIGABYTES[name]
    else:  # The plan leaves out norms' weights, and the LM head may have a 4-bit copy.
        tables = count(each.weight for each in theirs.modules() if isinstance(each, torch.nn.Embedding))
        stored = 2 * count(theirs.parameters()) + 2 * tables * (
            theirs.config.dtype == torch.float32
        )  # Only they stay so.
        head_copy = 0.6 * theirs.get_input_embeddings().weight.numel()
        assert 0.999 * stored <= rank.weight_bytes <= 1.005 * stored + head_copy
    if name in LATENT_VALUES:
        assert rank.cache_bytes == limits.num_kv_blocks * limits.block_size * LATENT_VALUES[name] * 2
    if name in DELTA_NETS:
        layers, heads = DELTA_NETS[name]
        assert rank.kv_caches.count(StateSpec(((3, (2 * 16 + heads) * 128), (heads, 128, 128)))) == layers


@pytest.mark.parametrize(
    ("name", "gigabytes", "cached_bytes"),
    [
        ("DeepSeek-R1-AWQ", 382, 61 * 576 * 2),
        ("Qwen3-30B-A3B-FP8", 32, 48 * 2 * 4 * (128 * 2 + 4)),  # int16 codes, and a scale.
    ],
)
def test_parameters_and_memory(name, gigabytes, cached_bytes):
    plan, model, _ = plan_for(CONFIGS / name, [VAST], load_format="dummy")
    assert parameters_of(model) == count(as_shapes(CONFIGS / name, model).state_dict().values())
    [rank], limits = plan.ranks, plan.limits
    assert round(rank.weight_bytes / 1e9) == gigabytes
    assert rank.cache_bytes == limits.num_kv_blocks * limits.block_size * cached_bytes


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
    _, model, checkpoint = plan_for(PUBLISHED / name, [VAST], load_format="dummy")
    elements = {}
    for m in (matrix for path, layer in find_layers(model, Layer) for matrix in layer.matrices(path)):
        if not (spec := checkpoint.describe_linear(m.name, m.stored_inputs, m.outputs, m.bias, fused=m.fused)).is_float:
            elements[checkpoint.locate(m.name, m.outputs, m.fused).module] = spec.element
    assert Counter(elements.values()) == modules


@pytest.mark.parametrize(
    ("name", "gigabytes", "local_heads", "global_heads"),
    [("nvidia--Gemma-4-31B-IT-NVFP4", 33, 50 * 16, 10 * 4), slow("google--gemma-4-26B-A4B", 50, 25 * 8, 5 * 2)],
)
def test_gemma4s_decoder_on_a_gpu(name, gigabytes, local_heads, global_heads):
    folder, gpu = PUBLISHED / name, Device(kind="cuda", kernels="triton", threads=1, free_bytes=2**37)
    plan, model, _ = plan_for(folder, [gpu], load_format="dummy", language_model_only=True)
    assert parameters_of(model) == count(as_shapes(folder, model).state_dict().values())
    [rank], limits = plan.ranks, plan.limits
    assert (plan.dtype, round(rank.weight_bytes / 1e9)) == ("bfloat16", gigabytes)
    values = limits.window_blocks[1024] * local_heads * 256 + limits.num_kv_blocks * global_heads * 512
    assert rank.cache_bytes == values * limits.block_size * 2 * 2
