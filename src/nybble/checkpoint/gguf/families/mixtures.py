"""The config.json of gpt-oss, GLM-4.5 and MiniMax-M2."""

from nybble.checkpoint.gguf.families.common_keys import (
    GROUPS,
    QKV_BIASES,
    SIGMOID,
    decoder_keys,
    dense_layers,
    expert_keys,
    scaled_routing,
    windows,
)
from nybble.checkpoint.gguf.families.metadata import Config, Metadata, family
from nybble.checkpoint.gguf.stored import ReadFloats


def gpt_oss(file: Metadata, read: ReadFloats) -> Config:
    """No file records the limit of the gates, and the first files do not say that YaRN's range is not rounded."""
    config = decoder_keys(file, read) | expert_keys(file, "num_local_experts", "intermediate_size") | windows(file, 2)
    if (rope := config["rope_parameters"])["rope_type"] == "yarn":
        rope.setdefault("truncate", False)
    return config | {"attention_bias": file.has(*QKV_BIASES)} | family("gpt_oss", "GptOssForCausalLM")


def glm4_moe(file: Metadata, read: ReadFloats) -> Config:
    config = decoder_keys(file, read) | expert_keys(file, "n_routed_experts", scoring=SIGMOID)
    own = {
        "attention_bias": file.has(*QKV_BIASES),
        "use_qk_norm": file.has("attn_q_norm.weight"),
        "first_k_dense_replace": dense_layers(file),
        "n_shared_experts": (file.inputs_of("ffn_down_shexp") or 0) // (file.inputs_of("ffn_down_exps") or 1),
        **{name: count or 1 for name, count in file.optional(GROUPS).items()},
    }
    return config | own | scaled_routing(file, normalizes=False) | family("glm4_moe", "Glm4MoeForCausalLM")


def minimax_m2(file: Metadata, read: ReadFloats) -> Config:
    config = decoder_keys(file, read) | expert_keys(file, "num_local_experts", "intermediate_size", SIGMOID)
    return config | family("minimax_m2", "MiniMaxM2ForCausalLM")
