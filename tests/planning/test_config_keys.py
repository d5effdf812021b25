"""Each key that may decide a model's arithmetic is applied, harmless, or refused by name, before any weight is read."""

import json
import re

import pytest
import transformers
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from torch.testing import assert_close
from transformers import AutoConfig
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLVisionRotaryEmbedding

from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.models.families import ENCODERS, FAMILIES
from nybble.planning.inventory import take_inventory
from tests.checkpoint.test_formats import AWQ, FP8, GPTQ, ct
from tests.models.test_configs import NO_USABLE_DEFAULT

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
CHUNKS = {"chunk_size": 1024, "local_size": 128, "original_max_position_embeddings": 1024}
AUTO_ROUND_FP8 = {"autoround_version": "0.16.1", "iters": 0, "bits": 8, "data_type": "fp", "sym": True, "act_bits": 8}
VISION = {"model_type": "qwen2_vl"}


@pytest.fixture
def plan(tmp_path):
    """The inventory of a model that has only its small files."""

    def plan(config, files=(), **options):
        config = {"model_type": "llama", "num_hidden_layers": 2} | config
        for name, content in {"config.json": config, **dict(files)}.items():
            (tmp_path / name).write_text(json.dumps(content))
        return take_inventory(Settings(model=str(tmp_path), **options), tmp_path, from_config=True)

    return plan


def advised_override(error):
    return json.loads(re.search("--hf-overrides '(.*)'", str(error.value))[1])


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "rope_parameters.llama_4_scaling_beta"),
        ({"rope_scaling": YARN | {"apply_yarn_scaling": False}}, "rope_scaling.apply_yarn_scaling"),
        ({"rope_scaling": YARN | {"new": 0, "newer": 2}}, "rope_scaling.new to 0, rope_scaling.newer"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_theta": 50, "new": 1}}, "new"),
        ({"rope_scaling": {"factor": 4.0}}, "rope_scaling.factor"),
        ({"rope_scaling": {"type": "linear", "factor": 4.0, "attn_factor": 0.5}}, "attn_factor"),
        ({"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": {"new": 1}}}, "sliding_attention.new"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 50}, "new": 1}}, "rope_parameters.new"),
        (VISION | {"text_config": {"rope_scaling": {"type": "mrope", "new": 1}}}, "rope_scaling.new"),
        (VISION | {"rope_scaling": YARN, "text_config": {"rope_scaling": {"type": "mrope"}}}, "rope_scaling.factor"),
        (VISION | {"rope_scaling": {"type": "mrope", "mrope_interleaved": True}}, "mrope_interleaved"),
        ({"model_type": "qwen3_vl", "rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved"),
        (VISION | {"text_config": {"attn_logit_softcapping": 50.0}}, "attn_logit_softcapping"),
        (VISION | {"vision_config": {"rope_parameters": {"new": 1}}}, "vision_config.rope_parameters.new"),
        (VISION | {"vision_config": {"window_size": 112}}, "vision_config.window_size"),
        (VISION | {"vision_config": {"quantization_config": AWQ}}, "vision_config.quantization_config"),
        ({"sliding_window": 512}, "sliding_window"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ({"attention_multiplier": 0.015625}, "attention_multiplier"),
        ({"logits_scaling": 8}, "logits_scaling"),
        ({"attention_chunk_size": 512}, "attention_chunk_size"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"causal_attention": False}, "causal_attention"),
        ({"use_rope": False}, "use_rope"),
        ({"softmax_scale": 1.0}, "softmax_scale"),
        ({"model_type": "deepseek_v3", "mla_scale_kv_lora": True}, "mla_scale_kv_lora"),
        ({"quantization_config": FP8 | {"data_type": "mx_fp"}}, "data_type"),
        ({"clip_qkv": 8}, "clip_qkv"),
        ({"dual_chunk_attention_config": CHUNKS | {"new": 1}}, "dual_chunk_attention_config.new"),
        ({"model_type": "bert", "is_causal": True}, "is_causal"),
        ({"model_type": "bert", "rotary_emb_fraction": 1.0}, "rotary_emb_fraction"),
        ({"quantization_config": GPTQ | {"adapter": {"name": "lora", "rank": 32}}}, "quantization_config.adapter"),
        ({"quantization_config": GPTQ | {"act_bits": 8}}, "act_bits"),
        ({"quantization_config": GPTQ | {"dynamic": {"a.*": {"adapter": {"rank": 8}}}}}, "dynamic.a.*.adapter"),
        ({"text_config": {"quantization_config": AWQ | {"new": False}}}, "quantization_config.new"),
        ({"quantization_config": FP8 | {"weight_scale_semantics": "inverse"}}, "weight_scale_semantics"),
        ({"compression_config": ct(new=1)}, "compression_config.new"),
        ({"quantization_config": ct(group={"new": 1})}, "group_0.new"),
        ({"quantization_config": ct({"dynamic": True})}, "group_0.weights.dynamic"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantization"),
        ({"architectures": ["LlamaForCausalLM"], "model_type": "novel"}, "model_type is 'novel'"),
    ],
)
def test_a_key_that_is_not_applied_is_refused_with_an_override_that_works(plan, config, key):
    with pytest.raises(StartupError, match=re.escape(key)) as error:
        plan(config)
    plan(config, hf_overrides=advised_override(error))


def test_a_quantizers_own_file_is_checked_too(plan):
    files = {"quantize_config.json": {"bits": 4, "adapter": {"rank": 32}}}
    with pytest.raises(StartupError, match="adapter") as error:
        plan({}, files)
    assert plan({}, files, hf_overrides=advised_override(error)).checkpoint.format.name == "gptq"


@pytest.mark.parametrize("architecture", ["Qwen2ForCausalLM", "Qwen2Model"])
@pytest.mark.parametrize(("key", "value"), [("is_causal", False), ("use_bidirectional_attention", True)])
def test_a_decoder_that_attends_both_ways_never_generates(plan, architecture, key, value):
    config = {"model_type": "qwen2", "architectures": [architecture], key: value}
    assert plan(config).pooling.spec.encoder
    with pytest.raises(StartupError, match="cannot generate"):
        plan(config, runner="generate")


@pytest.mark.parametrize(
    "config",
    [
        {"is_causal": True, "use_mrope": False, "rope_interleaved": False, "attention_dropout": 0.1},
        {"_attn_implementation_autoset": True, "use_flash_attn": True, "unsloth_version": "1", "qkv_bias": True},
        {"sliding_window": 2048, "max_window_layers": 2, "layer_types": ["full_attention"] * 4},
        {"sliding_window": 16, "use_sliding_window": False},
        {"rope_scaling": YARN | {"type": "yarn", "finetuned": True, "extrapolation_factor": 1.0}},
        {"rope_scaling": {"type": "mrope", "rope_type": "default", "mrope_section": [16, 24, 24]}},
        {"model_type": "bert", "pooler_num_attention_heads": 12, "add_cross_attention": False},
        {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]},
        {"model_type": "joyai_llm_flash", "architectures": ["DeepseekV3ForCausalLM"]},
        {"model_type": "ministral", "architectures": ["MistralForCausalLM"]},
        {"quantization_config": ct(provider="auto-round")},
        {"quantization_config": FP8 | AUTO_ROUND_FP8 | {"group_size": FP8["weight_block_size"]}},
        {"quantization_config": GPTQ | {"method": "gptq", "lm_head": False, "meta": {"mse": 0}, "rotation": None}},
        {"quantization_config": GPTQ | {"autoround_version": "0.4", "iters": 200, "data_type": "int", "act_bits": 16}},
        {"quantization_config": AWQ | {"do_fuse": False, "backend": "autoawq", "fuse_max_seq_len": 2048}},
    ],
)
def test_what_changes_nothing_is_accepted(plan, config):
    plan(config)


@pytest.mark.parametrize("family", [*FAMILIES, *ENCODERS], ids=lambda family: family.model_type)
def test_every_key_that_transformers_saves_is_accepted(plan, family):
    config = AutoConfig.for_model(family.model_type, **NO_USABLE_DEFAULT.get(family.model_type, {}))
    plan(json.loads(config.to_json_string(use_diff=False)), hf_overrides={"num_hidden_layers": 1})


def test_every_key_that_the_formats_makers_save_is_accepted(plan):
    groups = {"group_0": preset_name_to_scheme("W4A16_ASYM", ["Linear"])}
    for settings in (
        transformers.GPTQConfig(bits=4, dataset="c4").to_dict(),
        transformers.AwqConfig().to_dict(),
        transformers.FineGrainedFP8Config().to_dict(),
        QuantizationConfig(config_groups=groups, format="pack-quantized").model_dump(mode="json"),
    ):
        assert plan({"quantization_config": settings}).checkpoint.format.name == settings["quant_method"]


@pytest.mark.parametrize("name", ["quant_model_description.json", "quant_model_description_w8a8.json"])
def test_a_format_that_only_a_side_file_names_is_not_taken_for_float(plan, name):
    assert plan({"quantize": "w8a8"}, {name: {"model_quant_type": "W8A8"}}).checkpoint.format.name == "ascend"
    with pytest.raises(StartupError, match=f"{name}.*gives no tensor's kind"):
        plan({}, {name: {}})
    assert plan({"quantization_config": AWQ}, {name: {}}).checkpoint.format.name == "awq"


def test_the_model_type_decides_the_family_unless_the_user_names_an_architecture(plan):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "mistral"}
    assert type(plan(config).model).__name__ == "Mistral"
    assert type(plan(config, hf_overrides={"architectures": ["LlamaForCausalLM"]}).model).__name__ == "Llama"


def test_a_decoder_of_another_type_behind_a_vision_encoder_is_refused(plan):
    with pytest.raises(StartupError, match="model_type in text_config is 'granite'"):
        plan({"model_type": "idefics3", "scale_factor": 7, "text_config": {"model_type": "granite"}})


def test_code_that_is_not_run_gets_a_note(plan):
    (note,) = plan({"auto_map": {"AutoModelForCausalLM": "own.Model"}}).model.config.notes(64)
    assert "auto_map" in note


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "gemma3"])
@pytest.mark.parametrize("outer", [True, False])
def test_the_head_is_tied_where_transformers_ties_it(plan, model_type, outer):
    config = {"tie_word_embeddings": outer, "text_config": {"tie_word_embeddings": not outer}}
    found = plan(config | {"model_type": model_type}).ties
    assert bool(found) == AutoConfig.for_model(model_type, **config).tie_word_embeddings


def test_a_vision_encoders_own_rope_base_is_applied(plan):
    config = {"vision_config": {"rope_parameters": {"rope_type": "axial", "rope_theta": 50.0}}}
    found = plan(VISION | config).model.visual.rotary.frequencies
    theirs = Qwen2VLVisionRotaryEmbedding(AutoConfig.for_model("qwen2_vl", **config).vision_config)
    assert_close(found, theirs.inv_freq.repeat(2))


def test_dual_chunk_attention_is_served_as_far_as_it_is_ordinary_attention(plan):
    config = {"dual_chunk_attention_config": CHUNKS}
    served = plan(config, max_model_len=896).model.config
    assert served.usual_context == 896
    assert "dual_chunk_attention_config" in served.notes(896)[0]
    with pytest.raises(StartupError, match=r"Past 896 tokens.*dual_chunk_attention_config") as error:
        plan(config, max_model_len=897)
    assert plan(config, max_model_len=897, hf_overrides=advised_override(error)).model.config.usual_context == 2048
