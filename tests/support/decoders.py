"""A tiny random model of any decoder architecture in the installed transformers, and its checkpoint in any format."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as DECODERS
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as WITH_IMAGES

from tests.support.packers import quantization_config, quantize, stored_tensors
from tests.support.tiny_tokenizer import write_tokenizer

VOCABULARY, LAYERS, WINDOW, CONTEXT = 384, 4, 8, 96

# A config's keys that match a pattern get its value, if they have a number by default. The first match counts.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(num_hidden_|num_|n_|decoder_|encoder_|num_decoder_|num_encoder_)layers?|depth": LAYERS,
    r"(out_)?hidden_size|adapter_(in_dim|out_dim|input_size)|d_model|n_embd|embed_dim|emb_dim": 64,
    r"(word_)?embed(ding)?_(size|proj_dim)|(in|out)put_embedding_size": 64,
    r"\w*(key_value|kv)_heads|num_query_groups": 2,
    r"mamba_(n|num)_heads": 8,
    r"\w*_heads?": 4,
    r"(qk_rope_head|rotary)_dim": 8,
    r"qk_head_dim": 24,
    r"\w*head_(dim|size)|kv_channels|d_head|mamba_d_head|mamba_headdim": 16,
    r"\w*lora_rank|\w*(d_state|state_size)|hidden_size_per_layer_input|laurel_rank|moe_latent_size": 16,
    r"\w*(intermediate|ffn|mlp)\w*_(size|dim)\w*|n_inner|dff|d_inner|lru_width": 96,
    r"\w*(experts_per_tok(en)?|top_?k_experts|moe_top_?k|moe_k)|top_k": 2,
    r"\w*shared_experts?|first_k_dense_replace|n_groups?|topk_group|mamba_n_groups": 1,
    r"\w*experts|zero_expert_num": 4,
    r"\w*(sliding_window\w*|window_size)|local_attention|index_topk": WINDOW,
    r"(mamba_)?chunk_size": 16,
    r"max_(position_embeddings|target_positions|seq_len)|n_positions": CONTEXT,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_WITH_NO_DEFAULT = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
_WITH_NO_DEFAULT |= {"n_shared_experts": 1, "vocab_size": VOCABULARY, "intermediate_size": 96, "is_decoder": True}
# What those rules do not get right.
_MAMBA = {"mamba_d_head": 16}
_INDEXED = {"index_n_heads": 32}  # With few heads, many scores are zero, and ties decide which tokens are read.
_QWEN4 = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": WINDOW}
_QWEN4 |= {"indexer_compress_ratio": 4}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_EXTRAS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v32": _INDEXED,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "initializer_range": 0.5},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * LAYERS, "head_dim": 24},
    "emu3": {"vocabulary_map": {"<image>": 4, "<|extra_200|>": 5, "<|visual token 000000|>": 6}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "attn_resolutions": []},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma3": {"mm_tokens_per_image": 49},
    "glm_moe_dsa": _INDEXED,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"floor_scale": WINDOW, "no_rope_layers": [1, 0, 1, 1], "moe_layers": [1, 3], "layer_types": None},
    "mamba2": {"num_heads": 8},
    "moshi": {"sliding_window": CONTEXT},  # As published. Only transformers' KV cache applies it.
    "reformer": {"axial_pos_embds_dim": (16, 48), "axial_pos_shape": (8, 16), "max_position_embeddings": 128},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), _QWEN4),
}


def tiny_settings(config):
    """The arguments for a small config like this one. Lists by layer are cut, and keep each kind of layer."""
    settings, depth = {}, getattr(config, "num_hidden_layers", None)
    for key, declared in type(config).__dataclass_fields__.items():
        value = vars(config).get(key)
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = {"model_type": value.model_type} | tiny_settings(value)
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            settings[key] = 3 + len(settings) % 16 if isinstance(value, list) or value > 19 else value
        elif isinstance(value, list | tuple) and len(value) == depth and len(value) > LAYERS:
            kinds = list({str(each): each for each in value}.values())
            settings[key] = [size] * LAYERS if size else (kinds * LAYERS)[:LAYERS]
        elif type(value) is int and value > 0 and size is not None:
            is_derived = declared.default is None and key not in _WITH_NO_DEFAULT and key.endswith(("_dim", "_size"))
            settings[key] = None if is_derived and "head" in key else size
        elif not value and key in _WITH_NO_DEFAULT:
            settings[key] = _WITH_NO_DEFAULT[key]
    if "kv_lora_rank" in settings:  # Latent attention has a key for each head.
        settings |= {"num_key_value_heads": 4, **({"head_dim": 8} if "head_dim" in settings else {})}
    return settings | _EXTRAS.get(config.model_type, {})


def tiny_model(model_type, **overrides):
    """Its weights, norms and biases are large enough that any of them shows in the logits."""
    kind, settings = getattr(transformers, (WITH_IMAGES | DECODERS)[model_type]), CONFIG_MAPPING[model_type]
    config = settings(**copy.deepcopy(tiny_settings(settings()) | overrides))
    if model_type in WITH_IMAGES and not isinstance(config, kind.config_class):  # That is how it is published.
        kind = getattr(transformers, WITH_IMAGES[model_type])
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        size = sum(each.numel() for each in kind._from_config(copy.deepcopy(config), **options).parameters())
    if size > 30e6:
        raise ValueError(f"it still has {size:,} parameters")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind._from_config(config, **options).eval().requires_grad_(False)
        tensors = {id(tensor): (name, tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
        for name, tensor in tensors.values():
            is_buffer = not isinstance(tensor, torch.nn.Parameter)
            if not tensor.is_floating_point() or (is_buffer and tensor.ndim > 1):
                continue
            if name.endswith("bias") or tensor.ndim < 2 or "norm" in name:
                tensor.add_(0.2 * torch.randn_like(tensor))
            else:
                tensor.normal_(std=1.2 / 64**0.5 if tensor.shape[-1] > 8 else 0.4)
    return model


def write_decoder(folder, model_type, recipe=None, **overrides):
    """Saves a tiny model under the names that it is published with. Returns the model that holds the same weights."""
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(folder)
    write_tokenizer(folder, VOCABULARY)
    if not recipe:
        return model
    file, stored, meant = folder / "model.safetensors", {}, {}
    for name, tensor in load_file(file).items():
        module = name.removesuffix(".weight")
        if tensor.ndim != 2 or not re.search(r"\.\d+\.", name) or module.endswith(("gate", "router")):
            stored[name] = meant[name] = tensor.clone()
            continue
        turn = torch.t if model_type == "gpt2" else torch.clone  # Its floats are stored as [inputs, outputs].
        weight = quantize(turn(tensor), recipe)
        stored |= {f"{module}.{part}": each for part, each in stored_tensors(weight, recipe).items()}
        meant[name] = turn(weight.dequantize()).contiguous()
    save_file(meant, file, metadata={"format": "pt"})
    model = copy.deepcopy(type(model).from_pretrained(folder, experts_implementation="eager")).requires_grad_(False)
    save_file(stored, file, metadata={"format": "pt"})
    change_config(folder, quantization_config=quantization_config(recipe))
    return model


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
