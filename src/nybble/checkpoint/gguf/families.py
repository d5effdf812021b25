"""Each GGUF architecture's config.json, and the model's name for each of its tensors."""

import re
from typing import Any

import numpy as np

from nybble.checkpoint.gguf.header import Header
from nybble.checkpoint.gguf.stored import ReadFloats, Source, Stored
from nybble.core.errors import StartupError

_FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def takes_projector(model: Header) -> bool:
    """Whether an mmproj file beside the model could be served with it."""
    return False


def config_files(model: Header, projector: Header | None, read: ReadFloats) -> dict[str, Any]:
    """The content of config.json, and of any other JSON files that describe the model, by their paths."""
    if model.architecture not in _FAMILIES:
        raise StartupError(
            f"{model.name} has the architecture {model.architecture!r}, which is not supported. "
            f"Use a model of one of these: {', '.join(_FAMILIES)}."
        )
    width, heads = model.get("{arch}.embedding_length", int), model.get("{arch}.attention.head_count", int)
    config = {
        "architectures": [_FAMILIES[model.architecture]],
        "model_type": model.architecture,
        "vocab_size": model.tensor("token_embd.weight").shape[0],
        "hidden_size": width,
        "intermediate_size": model.get("{arch}.feed_forward_length", int),
        "num_hidden_layers": model.get("{arch}.block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": model.get("{arch}.attention.head_count_kv", int, heads),
        "head_dim": model.get("{arch}.attention.key_length", int, width // max(heads, 1)),
        "max_position_embeddings": model.get("{arch}.context_length", int),
        "rms_norm_eps": model.get("{arch}.attention.layer_norm_rms_epsilon", float),
        "rope_theta": model.get("{arch}.rope.freq_base", float, 10000.0),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }
    return {"config.json": config}


def name_tensors(model: Header, projector: Header | None) -> dict[str, Source | None]:
    """Each tensor under the name that it has in safetensors. One that is left out is refused as surplus.

    A tensor that the model has no use for is given under its own name, as None.
    """
    sources: dict[str, Source | None] = {}
    heads = model.get("{arch}.attention.head_count", int)
    permuted = {"attn_q": heads, "attn_k": model.get("{arch}.attention.head_count_kv", int, heads)}
    for name, tensor in model.tensors.items():
        if not (match := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)):
            continue
        layer, module, part = match.groups()
        rows = None
        if model.architecture == "llama" and module in permuted:
            rows = np.arange(tensor.shape[0]).reshape(permuted[module], -1, 2).swapaxes(1, 2).ravel().tolist()
        if layer is None and module in _OUTER:
            sources[f"{_OUTER[module]}.{part}"] = Stored(tensor)
        elif module in _IN_LAYER:
            sources[f"model.layers.{layer}.{_IN_LAYER[module]}.{part}"] = Stored(tensor, rows=rows)
    return sources
