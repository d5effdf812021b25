"""The config.json of each language model. Where a file is silent, it gets what llama.cpp assumes for its architecture.

The tensors show the biases, the widths of MLPs and the type of each layer, since older files have no keys for those.
"""

from typing import Literal

from nybble.checkpoint.gguf.families.common_keys import (
    GROUPS,
    QKV_BIASES,
    SIGMOID,
    SOFTMAX,
    decoder_keys,
    dense_layers,
    expert_keys,
    layer_types,
    original_context,
    scaled_routing,
)
from nybble.checkpoint.gguf.families.metadata import Config, Count, Few, Metadata, family, given
from nybble.checkpoint.gguf.stored import ReadFloats

_GRANITE_FACTORS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_GLM_5_2_CONTEXT, _GLM_5_2_SHARING = 2**20, {"index_topk_freq": 4, "index_skip_topk_offset": 3}


def llama(file: Metadata, read: ReadFloats) -> Config:
    """Also Mistral and Mixtral."""
    config, window = decoder_keys(file, read), file.get("attention.sliding_window", int, 0) or None
    if file.has("ffn_gate_inp.weight"):
        config |= expert_keys(file, "num_local_experts", "intermediate_size") | {"sliding_window": window}
        return config | family("mixtral", "MixtralForCausalLM")
    if window:
        return config | family("mistral", "MistralForCausalLM") | {"sliding_window": window}
    biases = {"attention_bias": file.has(*QKV_BIASES), "mlp_bias": file.has("ffn_up.bias")}
    return config | biases | family("llama", "LlamaForCausalLM")


def mistral3(file: Metadata, read: ReadFloats) -> Config:
    """Llama, with more keys for RoPE. mscale is not recorded, and is 1 in every published model."""
    config = llama(file, read)
    rope = config["rope_parameters"]
    if (strength := file.get("rope.scaling.yarn_log_multiplier", float, 0)) and rope["rope_type"] == "yarn":
        rope |= {"mscale": 1.0, "mscale_all_dim": strength}
    if beta := file.get("attention.temperature_scale", float, 0):
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original_context(file)}
    is_tuned = beta and config["model_type"] != "mixtral"
    return config | family("ministral3", "Ministral3ForCausalLM") if is_tuned else config


def qwen2(file: Metadata, read: ReadFloats) -> Config:
    return decoder_keys(file, read) | family("qwen2", "Qwen2ForCausalLM")


def qwen2_moe(file: Metadata, read: ReadFloats) -> Config:
    config = decoder_keys(file, read) | _qwen_experts(file, normalizes=False) | {"qkv_bias": file.has(*QKV_BIASES)}
    return config | family("qwen2_moe", "Qwen2MoeForCausalLM")


def qwen3(file: Metadata, read: ReadFloats) -> Config:
    return decoder_keys(file, read) | {"attention_bias": file.has(*QKV_BIASES)} | family("qwen3", "Qwen3ForCausalLM")


def qwen3_moe(file: Metadata, read: ReadFloats) -> Config:
    return qwen3(file, read) | _qwen_experts(file, normalizes=True) | family("qwen3_moe", "Qwen3MoeForCausalLM")


def qwen3_5(file: Metadata, read: ReadFloats) -> Config:
    value_heads = file.size("ssm.time_step_rank")
    delta_net = {
        "layer_types": layer_types(file, "ssm_out.weight", "linear_attention"),
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
    }
    return qwen3(file, read) | delta_net | family("qwen3_5_text", "Qwen3_5ForCausalLM")


def qwen3_5_moe(file: Metadata, read: ReadFloats) -> Config:
    experts = _qwen_experts(file, normalizes=True)
    return qwen3_5(file, read) | experts | family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")


def qwen3_next(file: Metadata, read: ReadFloats) -> Config:
    return qwen3_5_moe(file, read) | family("qwen3_next", "Qwen3NextForCausalLM")


def phi3(file: Metadata, read: ReadFloats) -> Config:
    own = {
        "sliding_window": file.get("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": original_context(file),
    }
    return decoder_keys(file, read) | own | family("phi3", "Phi3ForCausalLM")


def deepseek(file: Metadata, read: ReadFloats) -> Config:
    """Also Kimi K2 and GLM-4.7-Flash.

    In newer files, key_length and value_length describe the latent cache, and the heads have keys of their own.
    """
    rotary_size = file.size("rope.dimension_count")
    config: Config = decoder_keys(file, read) | {
        "num_key_value_heads": file.heads,
        "head_dim": rotary_size,
        "partial_rotary_factor": 1.0,
        "attention_bias": file.has("attn_output.bias"),
        "mlp_bias": file.has("ffn_up.bias", "ffn_up_shexp.bias"),
        "q_lora_rank": file.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_size,
        "qk_nope_head_dim": file.size("attention.key_length_mla", file.head_size) - rotary_size,
        "v_head_dim": file.size("attention.value_length_mla", file.size("attention.value_length")),
        "first_k_dense_replace": dense_layers(file),
        "num_experts_per_tok": 1,
    }
    if strength := file.get("rope.scaling.yarn_log_multiplier", float, 0):
        # It is a tenth of mscale_all_dim. mscale is not recorded, and equals that in every published model.
        mscales = dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * strength, 6))
        config["rope_parameters"] |= mscales if config["rope_parameters"]["rope_type"] == "yarn" else {}
    if not (width := file.inputs_of("ffn_down_exps")):
        return config | family("deepseek_v2", "DeepseekV2ForCausalLM")
    is_biased, groups = file.has("exp_probs_b.bias"), file.optional(GROUPS)
    scoring = file.get("expert_gating_func", Literal[0, 1, 2], 0) or (SIGMOID if is_biased else SOFTMAX)
    unbiased_method = "group_limited_greedy" if groups.get("n_group", 0) > 1 else "greedy"
    config |= scaled_routing(file, normalizes=False) | {
        "n_shared_experts": (file.inputs_of("ffn_down_shexp") or 0) // width,
        "scoring_func": "sigmoid" if scoring == SIGMOID else "softmax",
        "topk_method": "noaux_tc" if is_biased else unbiased_method,
        **{name: groups.get(name) or None for name in GROUPS},
    }
    config |= expert_keys(file, "n_routed_experts", scoring=scoring)
    version = 3 if is_biased else 2
    return config | family(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM")


def deepseek_v32(file: Metadata, read: ReadFloats) -> Config:
    indexer = {
        "index_n_heads": file.size("attention.indexer.head_count"),
        "index_head_dim": file.size("attention.indexer.key_length"),
        "index_topk": file.size("attention.indexer.top_k"),
    }
    return deepseek(file, read) | indexer | family("deepseek_v32", "DeepseekV32ForCausalLM")


def glm_dsa(file: Metadata, read: ReadFloats) -> Config:
    """GLM-5.2's first files do not say which layers share an indexer, so they are known by their context's length."""
    config = deepseek_v32(file, read) | family("glm_moe_dsa", "GlmMoeDsaForCausalLM")
    if has_own := file.get("attention.indexer.types", list[bool | int], []):
        return config | {"indexer_types": ["full" if each else "shared" for each in has_own]}
    return config | _GLM_5_2_SHARING if file.size("context_length") >= _GLM_5_2_CONTEXT else config


def granite(file: Metadata, read: ReadFloats) -> Config:
    """Dense Granite, Granite MoE, or else Granite 4, which may have Mamba, no RoPE, or a shared MLP."""
    config = decoder_keys(file, read) | {name: file.get(key, float, 0) or 1.0 for name, key in _GRANITE_FACTORS.items()}
    config["attention_multiplier"] = file.get("attention.scale", float, 0) or file.head_size**-0.5
    config["attention_bias"] = file.has(*QKV_BIASES)
    has_experts, has_rope = file.has("ffn_gate_inp.weight"), file.get("rope.scaling.finetuned", bool, True)
    if has_rope and not has_experts and not file.size("ssm.conv_kernel", 0):
        return config | {"mlp_bias": file.has("ffn_up.bias")} | family("granite", "GraniteForCausalLM")
    config |= expert_keys(file, "num_local_experts", "intermediate_size") if has_experts else {"num_local_experts": 0}
    shared_width = file.inputs_of("ffn_down_shexp" if has_experts else "ffn_down")
    if has_experts and has_rope and not shared_width:
        return config | family("granitemoe", "GraniteMoeForCausalLM")
    own = {
        "layer_types": layer_types(file, "ssm_out.weight", "linear_attention"),
        "position_embedding_type": "rope" if has_rope else "nope",
        "shared_intermediate_size": shared_width,
        "mamba_n_heads": file.size("ssm.time_step_rank", 1),
        "mamba_n_groups": file.size("ssm.group_count", 1),
        "mamba_d_state": file.size("ssm.state_size", 1),
        "mamba_d_conv": file.size("ssm.conv_kernel", 4),
        "mamba_expand": file.size("ssm.inner_size", file.width) // file.width,
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }
    return config | given(own) | family("granitemoehybrid", "GraniteMoeHybridForCausalLM")


def lfm2(file: Metadata, read: ReadFloats) -> Config:
    config = decoder_keys(file, read)
    own = {
        "layer_types": layer_types(file, "shortconv.conv.weight", "conv"),
        "norm_eps": config.pop("rms_norm_eps"),
        "conv_L_cache": file.size("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }
    return config | own | family("lfm2", "Lfm2ForCausalLM")


def lfm2_moe(file: Metadata, read: ReadFloats) -> Config:
    config = (
        lfm2(file, read) | expert_keys(file, "num_experts", scoring=SIGMOID) | scaled_routing(file, normalizes=True)
    )
    own = {"num_dense_layers": dense_layers(file), "use_expert_bias": file.has("exp_probs_b.bias")}
    return config | own | family("lfm2_moe", "Lfm2MoeForCausalLM")


def nemotron_h(file: Metadata, read: ReadFloats) -> Config:
    letters = {"ssm_out.weight": "M", "attn_output.weight": "*", "ffn_gate_inp.weight": "E"}
    pattern = (next((letters[name] for name in letters if file.tensor(layer, name)), "-") for layer in file.layers)
    epsilon, heads = file.get("attention.layer_norm_epsilon", float, 0), file.size("ssm.time_step_rank")
    config = decoder_keys(file, read, epsilon) | {
        "hybrid_override_pattern": "".join(pattern),
        "mlp_bias": file.has("ffn_up.bias", "ffn_up_shexp.bias"),
        "mamba_num_heads": heads,
        "mamba_head_dim": file.size("ssm.inner_size") // heads,
        "n_groups": file.size("ssm.group_count"),
        "ssm_state_size": file.size("ssm.state_size"),
        "conv_kernel": file.size("ssm.conv_kernel"),
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "use_bias": file.has("ssm_in.bias"),
    }
    config["layer_norm_epsilon"] = config.pop("rms_norm_eps")
    if file.get("expert_count", Few, 0):
        config |= expert_keys(file, "n_routed_experts", scoring=SIGMOID) | scaled_routing(file, normalizes=False)
        config |= file.optional(GROUPS | {"moe_latent_size": ("moe_latent_size", Count)})
        config |= given({"moe_shared_expert_intermediate_size": file.inputs_of("ffn_down_shexp")})
    return config | family("nemotron_h", "NemotronHForCausalLM")


def _qwen_experts(file: Metadata, *, normalizes: bool) -> Config:
    own = {
        "norm_topk_prob": file.get("expert_weights_norm", bool, normalizes),
        "shared_expert_intermediate_size": file.inputs_of("ffn_down_shexp"),
        "mlp_only_layers": [layer for layer in file.layers if not file.tensor(layer, "ffn_gate_inp.weight")],
    }
    return expert_keys(file, "num_experts") | given(own)
