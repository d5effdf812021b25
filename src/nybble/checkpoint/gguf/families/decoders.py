"""The config.json of each language model. Where a file is silent, it gets what llama.cpp assumes for its architecture.

The tensors show the biases, the widths of MLPs and the type of each layer, since older files have no keys for those.
"""

import math
from typing import Annotated, Literal

from msgspec import Meta

from nybble.checkpoint.gguf.families.metadata import Config, Count, Few, Metadata, family, given
from nybble.checkpoint.gguf.stored import ReadFloats

_SOFTMAX, _SIGMOID = 1, 2  # The values of expert_gating_func.
_GEMMA3_27B_LAYERS = 62
_QKV_BIASES = "attn_q.bias", "attn_qkv.bias"
_YARN = {
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
}
_GROUPS = {"n_group": ("expert_group_count", Few), "topk_group": ("expert_group_used_count", Few)}
_GRANITE_FACTORS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def llama(file: Metadata, read: ReadFloats) -> Config:
    """Also Mistral and Mixtral."""
    config, window = _decoder(file, read), file.get("attention.sliding_window", int, 0) or None
    if file.has("ffn_gate_inp.weight"):
        config |= _experts(file, "num_local_experts", "intermediate_size") | {"sliding_window": window}
        return config | family("mixtral", "MixtralForCausalLM")
    if window:
        return config | family("mistral", "MistralForCausalLM") | {"sliding_window": window}
    biases = {"attention_bias": file.has(*_QKV_BIASES), "mlp_bias": file.has("ffn_up.bias")}
    return config | biases | family("llama", "LlamaForCausalLM")


def qwen2(file: Metadata, read: ReadFloats) -> Config:
    return _decoder(file, read) | family("qwen2", "Qwen2ForCausalLM")


def qwen2_moe(file: Metadata, read: ReadFloats) -> Config:
    config = _decoder(file, read) | _qwen_experts(file, normalizes=False) | {"qkv_bias": file.has(*_QKV_BIASES)}
    return config | family("qwen2_moe", "Qwen2MoeForCausalLM")


def qwen3(file: Metadata, read: ReadFloats) -> Config:
    return _decoder(file, read) | {"attention_bias": file.has(*_QKV_BIASES)} | family("qwen3", "Qwen3ForCausalLM")


def qwen3_moe(file: Metadata, read: ReadFloats) -> Config:
    return qwen3(file, read) | _qwen_experts(file, normalizes=True) | family("qwen3_moe", "Qwen3MoeForCausalLM")


def qwen3_5(file: Metadata, read: ReadFloats) -> Config:
    value_heads = file.size("ssm.time_step_rank")
    delta_net = {
        "layer_types": _layer_types(file, "ssm_out.weight", "linear_attention"),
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


def gemma3(file: Metadata, read: ReadFloats) -> Config:
    """No file records the scale of attention, and the 27B model's differs from the others'."""
    window, pattern = file.get("attention.sliding_window", int, 0), "attention.sliding_window_pattern"
    slides = file.get(pattern, Count | list[bool | int], 6) if window else 1
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in file.layers]
    usual_scalar = file.width // file.heads if len(file.layers) == _GEMMA3_27B_LAYERS else file.head_size
    scale = file.get("attention.scale", float, 0)
    own = {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": window or None,
        "rope_local_base_freq": file.get("rope.freq_base_swa", float, 1e4),
        "query_pre_attn_scalar": scale**-2 if scale else usual_scalar,
        "attention_bias": file.has(*_QKV_BIASES),
    }
    return _decoder(file, read) | given(own) | family("gemma3_text", "Gemma3ForCausalLM")


def phi3(file: Metadata, read: ReadFloats) -> Config:
    own = {
        "sliding_window": file.get("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": _original_context(file),
    }
    return _decoder(file, read) | own | family("phi3", "Phi3ForCausalLM")


def deepseek(file: Metadata, read: ReadFloats) -> Config:
    """In newer files, key_length and value_length describe the latent cache, and the heads have keys of their own."""
    rotary_size = file.size("rope.dimension_count")
    config: Config = _decoder(file, read) | {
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
        "first_k_dense_replace": _dense_layers(file),
        "num_experts_per_tok": 1,
    }
    if strength := file.get("rope.scaling.yarn_log_multiplier", float, 0):
        # It is a tenth of mscale_all_dim. mscale is not recorded, and equals that in every published model.
        mscales = dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * strength, 6))
        config["rope_parameters"] |= mscales if config["rope_parameters"]["rope_type"] == "yarn" else {}
    if not (width := file.inputs_of("ffn_down_exps")):
        return config | family("deepseek_v2", "DeepseekV2ForCausalLM")
    is_biased, groups = file.has("exp_probs_b.bias"), file.optional(_GROUPS)
    scoring = file.get("expert_gating_func", Literal[0, 1, 2], 0) or (_SIGMOID if is_biased else _SOFTMAX)
    unbiased_method = "group_limited_greedy" if groups.get("n_group", 0) > 1 else "greedy"
    config |= _scaled_routing(file, normalizes=False) | {
        "n_shared_experts": (file.inputs_of("ffn_down_shexp") or 0) // width,
        "scoring_func": "sigmoid" if scoring == _SIGMOID else "softmax",
        "topk_method": "noaux_tc" if is_biased else unbiased_method,
        **{name: groups.get(name) or None for name in _GROUPS},
    }
    config |= _experts(file, "n_routed_experts", scoring=scoring)
    version = 3 if is_biased else 2
    return config | family(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM")


def granite(file: Metadata, read: ReadFloats) -> Config:
    """Granite 4's config describes all but Granite MoE: a dense model is one with neither experts nor Mamba."""
    config = _decoder(file, read) | {name: file.get(key, float, 0) or 1.0 for name, key in _GRANITE_FACTORS.items()}
    config["attention_multiplier"] = file.get("attention.scale", float, 0) or file.head_size**-0.5
    config["attention_bias"] = file.has(*_QKV_BIASES)
    has_experts, has_rope = file.has("ffn_gate_inp.weight"), file.get("rope.scaling.finetuned", bool, True)
    config |= _experts(file, "num_local_experts", "intermediate_size") if has_experts else {"num_local_experts": 0}
    shared_width = file.inputs_of("ffn_down_shexp" if has_experts else "ffn_down")
    if has_experts and has_rope and not shared_width:
        return config | family("granitemoe", "GraniteMoeForCausalLM")
    own = {
        "layer_types": _layer_types(file, "ssm_out.weight", "linear_attention"),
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
    config = _decoder(file, read)
    own = {
        "layer_types": _layer_types(file, "shortconv.conv.weight", "conv"),
        "norm_eps": config.pop("rms_norm_eps"),
        "conv_L_cache": file.size("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }
    return config | own | family("lfm2", "Lfm2ForCausalLM")


def lfm2_moe(file: Metadata, read: ReadFloats) -> Config:
    config = lfm2(file, read) | _experts(file, "num_experts", scoring=_SIGMOID) | _scaled_routing(file, normalizes=True)
    own = {"num_dense_layers": _dense_layers(file), "use_expert_bias": file.has("exp_probs_b.bias")}
    return config | own | family("lfm2_moe", "Lfm2MoeForCausalLM")


def nemotron_h(file: Metadata, read: ReadFloats) -> Config:
    letters = {"ssm_out.weight": "M", "attn_output.weight": "*", "ffn_gate_inp.weight": "E"}
    pattern = (next((letters[name] for name in letters if file.tensor(layer, name)), "-") for layer in file.layers)
    epsilon, heads = file.get("attention.layer_norm_epsilon", float, 0), file.size("ssm.time_step_rank")
    config = _decoder(file, read, epsilon) | {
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
        config |= _experts(file, "n_routed_experts", scoring=_SIGMOID) | _scaled_routing(file, normalizes=False)
        config |= file.optional(_GROUPS | {"moe_latent_size": ("moe_latent_size", Count)})
        config |= given({"moe_shared_expert_intermediate_size": file.inputs_of("ffn_down_shexp")})
    return config | family("nemotron_h", "NemotronHForCausalLM")


def _decoder(file: Metadata, read: ReadFloats, epsilon: float = 0) -> Config:
    """What all decoders have. An `epsilon` wins over the file's for RMSNorm."""
    head_size, rms = file.head_size, "attention.layer_norm_rms_epsilon"
    rotary_size = file.get("rope.dimension_count", Count, head_size)
    share = rotary_size / head_size
    if not file.has("ffn_gate_inp.weight"):
        file.allow("expert_used_count")
    file.allow(rms)
    file.allow("attention.layer_norm_epsilon")  # None of them has a LayerNorm.
    config = {
        "vocab_size": file.header.tensor("token_embd.weight").shape[0],
        "hidden_size": file.width,
        "intermediate_size": file.inputs_of("ffn_down"),
        "num_hidden_layers": len(file.layers),
        "num_attention_heads": file.heads,
        "num_key_value_heads": file.kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": file.size("context_length"),
        "rms_norm_eps": epsilon or file.get(rms, float),
        "tie_word_embeddings": "output.weight" not in file.header.tensors,
        "is_causal": file.get("attention.causal", bool, None),
        "partial_rotary_factor": share if int(share * head_size) == rotary_size else math.nextafter(share, 1),
        "rope_parameters": {"rope_theta": file.get("rope.freq_base", float, 1e4)} | _scaling(file, read) | _axes(file),
    }
    return given(config)


def _scaling(file: Metadata, read: ReadFloats) -> Config:
    """RoPE's scaling. Llama 3's and LongRoPE's are stored as a factor for each frequency."""
    tensors = file.header.tensors

    def factors(name: str) -> list[float]:
        if math.prod((tensor := file.header.tensor(name)).shape) > file.head_size:
            raise file.header.invalid(f"its tensor {name} has more factors than a head has frequencies")
        return list(read(tensor).ravel().tolist())

    kind = file.get("rope.scaling.type", Literal["none", "linear", "yarn", "longrope"], "linear")
    key = "rope.scaling.factor" if file.get("rope.scaling.factor", float, 0) else "rope.scale_linear"
    factor, original = file.get(key, float, 0) or 1.0, _original_context(file)
    file.allow("rope.scaling.finetuned")
    file.allow("rope.scaling.attn_factor", 1)
    stored = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"} & tensors.keys()
    if (is_scaled := kind in ("linear", "yarn") and factor != 1) and stored:
        raise file.header.invalid(f"it scales RoPE both by {key} and by {min(stored)}, which is not supported")
    if stored == {"rope_freqs.weight"}:
        return {"rope_type": "per_frequency", "factors": factors("rope_freqs.weight")}
    if stored or kind == "longrope":
        return {
            "rope_type": "longrope",
            **{f"{length}_factor": factors(f"rope_factors_{length}.weight") for length in ("short", "long")},
            "original_max_position_embeddings": original,
            "attention_factor": file.get("rope.scaling.attn_factor", float, 1.0),
        }
    if kind == "yarn":
        return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original} | _yarn(file)
    return {"rope_type": "linear", "factor": factor} if is_scaled else {"rope_type": "default"}


def _yarn(file: Metadata) -> Config:
    """One key holds either the whole magnitude, which is above 1, or a factor that lowers the usual one."""
    file.allow("rope.scaling.yarn_ext_factor", 1, -1)
    either = file.get("rope.scaling.yarn_attn_factor", float, 1.0)
    magnitude = either * file.get("rope.scaling.attn_factor", float, 1.0)
    return file.optional(_YARN) | {"attention_factor" if either > 1 else "attn_factor": magnitude}


def _original_context(file: Metadata) -> int:
    return int(file.get("rope.scaling.original_context_length", int, 0) or file.size("context_length"))


def _axes(file: Metadata) -> Config:
    """M-RoPE's sections. Without images they change nothing, since a text's positions are equal on all axes."""
    sections = file.get("rope.dimension_sections", Annotated[list[Few], Meta(min_length=3)], [])
    if any(sections[3:]):
        raise file.header.invalid("its rope.dimension_sections has a fourth axis, which is not supported")
    return {"mrope_section": sections[:3]} if sections else {}


def _layer_types(file: Metadata, tensor: str, kind: str) -> list[str]:
    """The layers that have the `tensor` are of that `kind`."""
    return [kind if file.tensor(layer, tensor) else "full_attention" for layer in file.layers]


def _dense_layers(file: Metadata) -> int:
    """How many layers come before the first with experts."""
    return next((layer for layer in file.layers if file.tensor(layer, "ffn_gate_inp.weight")), len(file.layers))


def _experts(file: Metadata, count: str, width: str = "moe_intermediate_size", scoring: int = _SOFTMAX) -> Config:
    """`count` and `width` are the family's names for those."""
    file.allow("expert_gating_func", scoring)
    file.allow("expert_weights_scale", 1)
    file.allow("expert_weights_norm", True)
    for key, _ in _GROUPS.values():
        file.allow(key, 1)
    config = {
        count: file.size("expert_count"),
        width: file.inputs_of("ffn_down_exps") or file.inputs_of("ffn_down.0"),
        "num_experts_per_tok": file.size("expert_used_count"),
    }
    return given(config)


def _scaled_routing(file: Metadata, *, normalizes: bool) -> Config:
    return {
        "norm_topk_prob": file.get("expert_weights_norm", bool, normalizes),
        "routed_scaling_factor": file.get("expert_weights_scale", float, 0) or 1.0,
    }


def _qwen_experts(file: Metadata, *, normalizes: bool) -> Config:
    own = {
        "norm_topk_prob": file.get("expert_weights_norm", bool, normalizes),
        "shared_expert_intermediate_size": file.inputs_of("ffn_down_shexp"),
        "mlp_only_layers": [layer for layer in file.layers if not file.tensor(layer, "ffn_gate_inp.weight")],
    }
    return _experts(file, "num_experts") | given(own)
