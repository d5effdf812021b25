"""The config.json of Gemma 2, 3 and 4."""

from nybble.checkpoint.gguf.families.common_keys import QKV_BIASES, decoder_keys, expert_keys, windows
from nybble.checkpoint.gguf.families.metadata import Config, Count, Few, Metadata, family, given
from nybble.checkpoint.gguf.stored import ReadFloats

_GEMMA2_27B_LAYERS, _GEMMA3_27B_LAYERS = 46, 62
_NO_TURN = 1e20  # A frequency that is divided by more than this stands for none.


def gemma2(file: Metadata, read: ReadFloats) -> Config:
    """The first files have neither the window nor the soft caps, so the family's defaults stand."""
    file.allow("rope.freq_base_swa", file.get("rope.freq_base", float, 1e4))
    own = file.optional({key: (key, float) for key in ("attn_logit_softcapping", "final_logit_softcapping")})
    own |= windows(file, 2) if file.get("attention.sliding_window", int, 0) else {}
    return decoder_keys(file, read) | own | _attention(file, _GEMMA2_27B_LAYERS) | family("gemma2", "Gemma2ForCausalLM")


def gemma3(file: Metadata, read: ReadFloats) -> Config:
    own = windows(file, 6) | _attention(file, _GEMMA3_27B_LAYERS)
    own["rope_local_base_freq"] = file.get("rope.freq_base_swa", float, 1e4)
    return decoder_keys(file, read) | given(own) | family("gemma3_text", "Gemma3ForCausalLM")


def gemma4(file: Metadata, read: ReadFloats) -> Config:
    """No file says whether an image's tokens see each other. They do in the sizes without per-layer embeddings."""
    attention = _gemma4_attention(file)
    config = decoder_keys(file, read, kv_heads=attention["per_layer_config"]["0"]["num_key_value_heads"])
    per_layer = file.get("embedding_length_per_layer_input", Few, 0)
    last_mlp = file.header.tensor(f"blk.{file.layers[-1]}.ffn_down.weight")
    local_rope = {"rope_theta": file.get("rope.freq_base_swa", float, 1e4)}
    own = {
        "use_double_wide_mlp": last_mlp.shape[-1] != config["intermediate_size"],
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": config["vocab_size"],
        "use_bidirectional_attention": None if per_layer else "vision",
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0) or None,
        "rope_parameters": {"full_attention": _proportional(file, config), "sliding_attention": local_rope},
    }
    if file.has("ffn_gate_inp.weight"):
        own |= expert_keys(file, "num_experts") | {"enable_moe_block": True}
        own["top_k_experts"] = own.pop("num_experts_per_tok")
    return config | given(attention | own) | family("gemma4_text", "Gemma4ForCausalLM")


def _attention(file: Metadata, layers_of_27b: int) -> Config:
    """No converter records the scale of attention, and the 27B model's differs from the others'."""
    usual = file.width // file.heads if len(file.layers) == layers_of_27b else file.head_size
    scale = file.get("attention.scale", float, 0)
    return {"query_pre_attn_scalar": scale**-2 if scale else usual, "attention_bias": file.has(*QKV_BIASES)}


def _gemma4_attention(file: Metadata) -> Config:
    config, local_size = windows(file, 6), file.size("attention.key_length_swa")
    is_full = [kind == "full_attention" for kind in config["layer_types"]]
    kv_heads = file.get("attention.head_count_kv", Count | list[Count])
    kv_heads = [kv_heads] * len(is_full) if isinstance(kv_heads, int) else kv_heads
    if not len(kv_heads) == len(is_full) == len(file.layers) > 0:
        raise file.header.invalid("it does not give the KV heads and the window of each of its layers")
    file.allow("rope.dimension_count_swa", local_size)
    file.allow("attention.value_length_swa")
    with_own_keys = [layer for layer in file.layers if is_full[layer] and file.tensor(layer, "attn_k.weight")]
    return config | {
        "head_dim": local_size,
        "per_layer_config": {
            str(layer): {"head_dim": file.head_size if is_full[layer] else local_size, "num_key_value_heads": heads}
            for layer, heads in enumerate(kv_heads)
        },
        "attention_k_eq_v": any(not file.tensor(layer, "attn_v.weight") for layer in with_own_keys),
        "attention_bias": file.has(*QKV_BIASES),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", Few, 0),
    }


def _proportional(file: Metadata, config: Config) -> Config:
    """Proportional RoPE is stored as factors: 1 for the pairs that turn, and then a huge one for the rest."""
    rope = config["rope_parameters"]
    factors = rope.get("factors", [])
    turning = factors.count(1)
    if not factors or 2 * len(factors) != file.head_size or not all(each > _NO_TURN for each in factors[turning:]):
        raise file.header.invalid("its rope_freqs.weight does not describe proportional RoPE")
    share = min(1, (turning + 0.5) / len(factors))  # It is rounded down to whole pairs.
    return {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": share}
