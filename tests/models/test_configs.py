import json

import msgspec
import pytest
from transformers import AutoConfig

from nybble.checkpoint.config import read_config
from nybble.core.errors import StartupError
from nybble.layers.rotary import LinearRope, Llama3Rope, PlainRope
from nybble.models.families import FAMILIES, build_model
from tests.support import families
from tests.support.families import GEMMA4_EXPERTS, LLAMA3

TINY = families.FAMILIES | families.RELATIVES
SMOL = {"scale_factor": 7, "text_config": {"model_type": "llama"}}
NO_USABLE_DEFAULT = {
    "gemma3": {"mm_tokens_per_image": 49},
    "glm4_moe": {"head_dim": 128},
    "idefics3": SMOL,
    "smolvlm": SMOL,
    "deepseek_v2": {"num_experts_per_tok": 6},
}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_absent_keys_mean_what_they_do_in_transformers(family):
    given = NO_USABLE_DEFAULT.get(family.model_type, {})
    model, whole = (
        build_model({"model_type": family.model_type} | given),
        AutoConfig.for_model(family.model_type, **given),
    )
    ours, theirs = model.config, whole.get_text_config()
    derived = {"partial_rotary_factor", "num_key_value_heads", "head_dim", "sliding_window", "layer_types"}
    derived |= {"use_sliding_window", "max_window_layers"}  # The window that they lead to is compared below.
    derived |= {
        "num_local_experts" if "qwen" in family.model_type else "",
        "num_nextn_predict_layers",
        "mlp_only_layers",
    }
    derived |= {"auto_map", "text_model_type", "dual_chunk_attention_config"}  # transformers has no defaults for these.
    derived |= {"is_causal", "use_bidirectional_attention", "gguf_metadata"}
    if tiny := TINY.get(family.model_type) or TINY.get(family.model_type.removesuffix("_text")):
        derived.update(tiny.own_keys)
    if "unified" in family.model_type:  # It has neither experts nor per-layer embeddings.
        derived |= {
            *TINY["gemma4"].own_keys,
            *GEMMA4_EXPERTS,
            "hidden_size_per_layer_input",
            "vocab_size_per_layer_input",
        }
    if not hasattr(whole, "vision_config"):
        derived |= {"image_token_id", "video_token_id", "boi_token_id", "eoi_token_id", "mm_tokens_per_image"}
        derived |= {"image_token_index", "boi_token_index", "eoi_token_index"}
    if ours.original_max_position_embeddings is None:
        derived.add("original_max_position_embeddings")
    for name, value in msgspec.structs.asdict(ours).items():
        if name == "vision_config":
            found = msgspec.to_builtins(value) or {}
            if "rope_parameters" in found:
                found.pop("rope_theta", None)
                found["rope_parameters"] = {"rope_theta": value.rope.rope_theta, "rope_type": "axial"}
            assert found == {key: msgspec.to_builtins(getattr(whole.vision_config, key)) for key in found}
        elif name not in derived and not name.startswith("rope"):
            assert value == getattr(whole if hasattr(whole, name) else theirs, name), name
    for layer, kind in enumerate(getattr(theirs, "layer_types", None) or [None]):
        if ours.has_rope:
            assert ours.rope(layer).rope_theta == theirs.rope_parameters.get(kind, theirs.rope_parameters)["rope_theta"]
    if hasattr(theirs, "kv_lora_rank"):
        return
    shape = ours.attention_shape(ours.num_hidden_layers - 1)
    theirs = theirs.per_layer_config[ours.num_hidden_layers - 1]
    head_size = getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads
    assert (shape.cache.heads, shape.cache.head_size) == (theirs.num_key_value_heads, head_size)
    is_global = (getattr(theirs, "layer_types", None) or [None])[-1] == "full_attention"
    assert shape.cache.window == (None if is_global else getattr(theirs, "sliding_window", None) or None)


def test_every_family_has_a_tiny_instance():
    assert {each.build for each in FAMILIES} == {each.build for each in FAMILIES if each.model_type in TINY}


def test_dynamic_scaling_ends_where_it_would_begin_to_matter_and_its_remedy_works():
    config = {"model_type": "llama", "max_position_embeddings": 4096, "rope_scaling": {"type": "dynamic", "factor": 2}}
    dynamic = build_model(config).config
    dynamic.check_context(dynamic.context_length)
    with pytest.raises(StartupError, match="Lower --max-model-len to 4096") as raised:
        dynamic.check_context(4097)
    remedy = json.loads(str(raised.value).split("'")[-2])
    assert build_model(config | remedy).config.context_length == 8192


def test_yarn_lengthens_the_context():
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert build_model({"model_type": "qwen2", "rope_scaling": rope}).config.context_length == 131072


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "mamba"}, "'mamba'.*LlamaForCausalLM"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"model_type": None}, "no architecture"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "5 KV heads do not divide 32"),
        ({"head_dim": 7}, "even head size"),
        ({"rope_scaling": {"type": "new"}}, "'new' is not one of default"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}}, "must each list 64"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 0}}, "factor"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 experts for each token cannot be chosen from 8"),
        ({"model_type": "qwen3_moe", "num_experts": 0}, "num_experts"),
        ({"model_type": "granitemoe", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "deepseek_v2"}, "num_experts_per_tok"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "256 experts are not 7 equal groups"),
        ({"model_type": "deepseek_v3", "n_group": 256}, "groups of 2 or more"),
        ({"model_type": "deepseek_v3", "topk_group": 9}, "9 groups of experts cannot be chosen from 8"),
        ({"model_type": "deepseek_v3", "scoring_func": "tanh"}, "scoring_func"),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 7}, "even head size"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3", "final_logit_softcapping": 30.0, "vision_config": {}}, "final_logit_softcapping"),
        ({"model_type": "gemma3", "vision_config": {}}, "14 patches a side cannot be pooled into 256"),
        ({"model_type": "mistral3", "vision_feature_layer": -2}, "vision_feature_layer"),
        *(({"model_type": name, "is_causal": False}, "both directions") for name in ("deepseek_v3", "qwen3_next")),
        ({"model_type": "phi3", "partial_rotary_factor": 0.99}, "an even part of it, not 95"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(config, words):
    with pytest.raises(StartupError, match=words):
        build_model({"model_type": "llama"} | config)


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 500, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_theta": 500, "rope_type": "llama3", **LLAMA3}},
    ],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4}}, LinearRope(rope_theta=500, factor=4)),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4}}, LinearRope(rope_theta=500, factor=4)),
        ({"rope_scaling": None}, PlainRope(rope_theta=500)),
        ({"rope_scaling": {"factor": 2}}, Llama3Rope(rope_theta=500, **LLAMA3 | {"factor": 2})),
        ({"rope_theta": 900}, Llama3Rope(rope_theta=900, **LLAMA3)),
        ({"rope_parameters": {"rope_theta": 900}}, Llama3Rope(rope_theta=900, **LLAMA3)),
    ],
)
def test_an_override_of_rope_wins_in_either_spelling(tmp_path, stored, overrides, expected):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LLaMAForCausalLM"]} | stored))
    assert build_model(read_config(tmp_path, overrides)).config.rope() == expected


def test_an_override_leaves_the_rope_of_sliding_layers_alone(tmp_path):
    by_type = {"full_attention": {"rope_theta": 500}, "sliding_attention": {"rope_theta": 50}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text", "rope_parameters": by_type}))
    config = build_model(read_config(tmp_path, {"rope_scaling": {"type": "linear", "factor": 4}})).config
    assert (config.rope(0), config.rope(5)) == (PlainRope(rope_theta=50), LinearRope(rope_theta=500, factor=4))
