"""The parts of config.json that many decoders share: their sizes, RoPE, and their experts."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from nybble.checkpoint.gguf.families.metadata import Config, Count, Few, Metadata, given
from nybble.checkpoint.gguf.stored import ReadFloats

SOFTMAX, SIGMOID = 1, 2  # The values of expert_gating_func.
QKV_BIASES = "attn_q.bias", "attn_qkv.bias"
GROUPS = {"n_group": ("expert_group_count", Few), "topk_group": ("expert_group_used_count", Few)}
_YARN = {
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
}


def decoder_keys(file: Metadata, read: ReadFloats, epsilon: float = 0, *, kv_heads: int = 0) -> Config:
    """What all decoders have. An `epsilon` for RMSNorm and `kv_heads` win over the file's."""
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
        "num_key_value_heads": kv_heads or file.kv_heads,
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
    factor, original = file.get(key, float, 0) or 1.0, original_context(file)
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


def original_context(file: Metadata) -> int:
    return int(file.get("rope.scaling.original_context_length", int, 0) or file.size("context_length"))


def _axes(file: Metadata) -> Config:
    """M-RoPE's sections. Without images they change nothing, since a text's positions are equal on all axes."""
    sections = file.get("rope.dimension_sections", Annotated[list[Few], Meta(min_length=3)], [])
    if any(sections[3:]):
        raise file.header.invalid("its rope.dimension_sections has a fourth axis, which is not supported")
    return {"mrope_section": sections[:3]} if sections else {}


def layer_types(file: Metadata, tensor: str, kind: str) -> list[str]:
    """The layers that have the `tensor` are of that `kind`."""
    return [kind if file.tensor(layer, tensor) else "full_attention" for layer in file.layers]


def windows(file: Metadata, period: int) -> Config:
    """The sliding window, and the layers that have it. Unless the file says otherwise, all but each `period`-th do."""
    window = file.get("attention.sliding_window", int, 0)
    slides = file.get("attention.sliding_window_pattern", Count | list[bool | int], period) if window else 1
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in file.layers]
    types = ["sliding_attention" if each else "full_attention" for each in slides]
    return given({"layer_types": types, "sliding_window": window or None})


def dense_layers(file: Metadata) -> int:
    """How many layers come before the first with experts."""
    return next((layer for layer in file.layers if file.tensor(layer, "ffn_gate_inp.weight")), len(file.layers))


def expert_keys(file: Metadata, count: str, width: str = "moe_intermediate_size", scoring: int = SOFTMAX) -> Config:
    """`count` and `width` are the family's names for those."""
    file.allow("expert_gating_func", scoring)
    file.allow("expert_weights_scale", 1)
    file.allow("expert_weights_norm", True)
    for key, _ in GROUPS.values():
        file.allow(key, 1)
    config = {
        count: file.size("expert_count"),
        width: file.inputs_of("ffn_down_exps") or file.inputs_of("ffn_down.0"),
        "num_experts_per_tok": file.size("expert_used_count"),
    }
    return given(config)


def scaled_routing(file: Metadata, *, normalizes: bool) -> Config:
    return {
        "norm_topk_prob": file.get("expert_weights_norm", bool, normalizes),
        "routed_scaling_factor": file.get("expert_weights_scale", float, 0) or 1.0,
    }
