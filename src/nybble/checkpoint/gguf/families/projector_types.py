"""Each type of mmproj: the config of its vision encoder, and the model's name for each of its tensors."""

import math

import numpy as np

from nybble.checkpoint.gguf.families.metadata import Config, Count, Metadata, family, given
from nybble.checkpoint.gguf.families.projectors import Described, ProjectorType, deepstack_taps, mlp_width
from nybble.checkpoint.gguf.families.tensors import halves_apart
from nybble.checkpoint.gguf.stored import Computed, Source, Stored
from nybble.core.errors import StartupError

_PIXELS = {"min_pixels": ("image_min_pixels", Count), "max_pixels": ("image_max_pixels", Count)}
_QWEN_TOKENS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
_QWEN_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj", "attn_qkv": "attn.qkv"} | {
    f"attn_{letter}": f"attn.qkv.{letter}" for letter in "qkv"
}
_QWEN2_OUTSIDE = {
    "v.patch_embd": "patch_embed.proj",
    "v.post_ln": "merger.ln_q",
    "mm.0": "merger.mlp.0",
    "mm.2": "merger.mlp.2",
}
# No file records these, so they are as Qwen published them.
_QWEN2_PIXELS = {"min_pixels": 4 * 28 * 28, "max_pixels": 16384 * 28 * 28}
_QWEN3_VIDEO_SIZE = {"shortest_edge": 4 * 32 * 32, "longest_edge": 24576 * 32 * 32}
_QWEN2_5_TOKENS_PER_SECOND = 2
# The family that each decoder belongs to once it has Qwen3-VL's encoder.
_WITH_QWEN3_VISION = {
    "qwen3": family("qwen3_vl", "Qwen3VLForConditionalGeneration"),
    "qwen3_moe": family("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"),
    "qwen3_5_text": family("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe_text": family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
}
_SIGLIP_OUTSIDE = {
    "v.patch_embd": "patch_embedding",
    "v.position_embd": "position_embedding",
    "v.post_ln": "post_layernorm",
}
_SIGLIP_BLOCK = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_GEMMA4_TOKENS = {
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "boi_token_id": "<|image>",
    "eoi_token_id": "<image|>",
}
_GEMMA4_PROJECTION = {"mm.input_projection": "projector.embedding_projection"}
_GEMMA4_LINEARS = {
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_CLIPPING_BOUNDS = "input_min", "input_max", "output_min", "output_max"
_CHANNELS = 3


def _activation(tower: Metadata) -> str:
    if tower.header.get("clip.use_silu", bool, False):
        return "silu"
    return "gelu_pytorch_tanh" if tower.header.get("clip.use_gelu", bool, False) else "quick_gelu"


def _qwen_encoder(tower: Metadata) -> Config:
    return {
        "depth": len(tower.layers),
        "hidden_size": tower.width,
        "intermediate_size": mlp_width(tower),
        "num_heads": tower.heads,
        "patch_size": tower.size("patch_size"),
        "spatial_merge_size": tower.size("spatial_merge_size", 2),
        "hidden_act": _activation(tower),
    }


def _qwen2(tower: Metadata, decoder: str) -> Described:
    encoder = _qwen_encoder(tower) | {"embed_dim": tower.width, "mlp_ratio": mlp_width(tower) / tower.width}
    config = family("qwen2_vl", "Qwen2VLForConditionalGeneration") | {"vision_config": encoder}
    return config, {"preprocessor": _QWEN2_PIXELS | tower.optional(_PIXELS)}


def _qwen2_5(tower: Metadata, decoder: str) -> Described:
    period = tower.size("n_wa_pattern")
    encoder = _qwen_encoder(tower) | {
        "fullatt_block_indexes": list(tower.layers[period - 1 :: period]),
        "window_size": tower.size("window_size", 112),
        "tokens_per_second": _QWEN2_5_TOKENS_PER_SECOND,
    }
    config = family("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration") | {"vision_config": encoder}
    return config, {"preprocessor": _QWEN2_PIXELS | tower.optional(_PIXELS)}


def _qwen3(tower: Metadata, decoder: str) -> Described:
    encoder = _qwen_encoder(tower) | {
        "num_position_embeddings": tower.header.tensor("v.position_embd.weight").shape[0],
        "deepstack_visual_indexes": deepstack_taps(tower),
    }
    processors = {"preprocessor": tower.optional(_PIXELS), "video_preprocessor": {"size": _QWEN3_VIDEO_SIZE}}
    return _WITH_QWEN3_VISION[decoder] | {"vision_config": encoder}, processors


def _transformer(tower: Metadata) -> Config:
    """The sizes that transformers names alike in most encoders."""
    return {
        "num_hidden_layers": len(tower.layers),
        "hidden_size": tower.width,
        "intermediate_size": mlp_width(tower),
        "num_attention_heads": tower.heads,
        "patch_size": tower.size("patch_size"),
    }


def _siglip(tower: Metadata) -> Config:
    return _transformer(tower) | {
        "image_size": tower.size("image_size"),
        "hidden_act": _activation(tower),
        "layer_norm_eps": tower.get("attention.layer_norm_epsilon", float),
    }


def _longest_edge(tower: Metadata) -> dict[str, Config]:
    return {"preprocessor": {"size": given({"longest_edge": tower.get("preproc_image_size", Count, None)})}}


def _idefics3(tower: Metadata, decoder: str) -> Described:
    own = {"vision_config": _siglip(tower), "scale_factor": tower.size("projector.scale_factor")}
    return family("idefics3", "Idefics3ForConditionalGeneration") | own, _longest_edge(tower)


def _gemma3(tower: Metadata, decoder: str) -> Described:
    encoder = _siglip(tower)
    side = encoder["image_size"] // encoder["patch_size"] // tower.size("projector.scale_factor", 4)
    own = {"vision_config": encoder, "mm_tokens_per_image": side**2}
    return family("gemma3", "Gemma3ForConditionalGeneration") | own, {"preprocessor": {}}


def _gemma4_patches(tower: Metadata) -> Config:
    return {
        "patch_size": tower.size("patch_size"),
        "pooling_kernel_size": tower.size("projector.scale_factor", 3),
        "rms_norm_eps": tower.get("attention.layer_norm_epsilon", float),
    }


def _gemma4_positions(tower: Metadata) -> int:
    """How many columns have a learned vector. As many rows do."""
    return math.prod(tower.header.tensor("v.position_embd.weight").shape) // (2 * tower.width)


def _gemma4(tower: Metadata, decoder: str) -> Described:
    header = tower.header
    head_size = header.tensor("v.blk.0.attn_q_norm.weight").shape[0]
    encoder = {
        "head_dim": head_size,
        "num_key_value_heads": header.tensor("v.blk.0.attn_k.weight").shape[0] // head_size,
        "position_embedding_size": _gemma4_positions(tower),
        "use_clipped_linears": tower.has("attn_q.input_min"),
        "standardize": "v.std_bias" in header.tensors,
    }
    own = {"vision_config": _transformer(tower) | _gemma4_patches(tower) | encoder}
    return family("gemma4", "Gemma4ForConditionalGeneration") | own, {"preprocessor": {"do_normalize": True}}


def _gemma4_unified(tower: Metadata, decoder: str) -> Described:
    encoder = _gemma4_patches(tower) | {"mm_embed_dim": tower.width, "mm_posemb_size": _gemma4_positions(tower)}
    config = family("gemma4_unified", "Gemma4UnifiedForConditionalGeneration") | {"vision_config": encoder}
    return config, {"preprocessor": {"do_normalize": True}}


def _pixtral(tower: Metadata, decoder: str) -> Described:
    header = tower.header
    if "mm.patch_merger.weight" not in header.tensors:
        raise StartupError(
            f"{header.name} has no patch merger, as Pixtral 12B's has none, and only Mistral 3's projector is "
            "supported. Move it away to serve only text."
        )
    encoder = _transformer(tower) | {
        "image_size": tower.size("image_size"),
        "hidden_act": "silu" if _activation(tower) == "silu" else "gelu",
        "rope_theta": header.get("clip.rope.freq_base", float, 1e4),
    }
    own = {
        "vision_config": encoder,
        "spatial_merge_size": tower.size("spatial_merge_size", 1),
        "multimodal_projector_bias": "mm.1.bias" in header.tensors,
    }
    return family("mistral3", "Mistral3ForConditionalGeneration") | own, _longest_edge(tower)


def _both_frames(tower: Metadata, stored: Stored) -> Source:
    """Qwen's patches are two frames deep, and the converter stores a tensor for each frame."""
    first, second = stored.tensor, tower.header.tensor(f"{stored.tensor.name}.1")
    if first.shape != second.shape or len(first.shape) != 4:
        raise tower.header.invalid(f"its tensors {first.name} and {second.name} do not fit together")
    return Computed([first, second], (*first.shape[:2], 2, *first.shape[2:]), lambda *frames: np.stack(frames, 2))


def _less_one(tower: Metadata, stored: Stored) -> Source:
    return Computed(stored.tensors, stored.shape, lambda weight: weight - 1)


def _channels_innermost(tower: Metadata, stored: Stored) -> Source:
    """The converter orders a patch's values by channel first, as a convolution takes them."""
    outputs = stored.shape[0] if len(stored.shape) > 1 else 1
    shape = outputs, math.prod(stored.shape) // outputs
    return Computed(stored.tensors, shape, lambda values: values.reshape(outputs, _CHANNELS, -1).swapaxes(1, 2))


def _positions_first(tower: Metadata, stored: Stored) -> Source:
    if len(stored.shape) != 3:
        raise tower.header.invalid(f"its tensor {stored.tensor.name} is not a table for each of two axes")
    axes, positions, width = stored.shape
    return Computed(stored.tensors, (positions, axes, width), lambda table: table.swapaxes(0, 1))


def _halves_apart(tower: Metadata, stored: Stored) -> Source:
    return halves_apart(tower, stored, tower.heads)


_FRAMES = {"v.patch_embd.weight": _both_frames}

QWEN2_VL = ProjectorType(
    "qwen2vl_merger",
    _qwen2,
    _QWEN_TOKENS,
    _QWEN2_OUTSIDE,
    _QWEN_BLOCK | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    _FRAMES,
)
QWEN2_5_VL = ProjectorType(
    "qwen2.5vl_merger",
    _qwen2_5,
    _QWEN_TOKENS,
    _QWEN2_OUTSIDE,
    _QWEN_BLOCK | {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    _FRAMES,
)
QWEN3_VL = ProjectorType(
    "qwen3vl_merger",
    _qwen3,
    _QWEN_TOKENS,
    {
        "v.patch_embd": "patch_embed.proj",
        "v.position_embd": "pos_embed",
        "v.post_ln": "merger.norm",
        "mm.0": "merger.linear_fc1",
        "mm.2": "merger.linear_fc2",
    },
    _QWEN_BLOCK | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    _FRAMES,
)
IDEFICS3 = ProjectorType(
    "idefics3", _idefics3, {"image_token_id": "<image>"}, _SIGLIP_OUTSIDE | {"mm.model.fc": "proj"}, _SIGLIP_BLOCK
)
GEMMA3 = ProjectorType(
    "gemma3",
    _gemma3,
    {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"},
    {
        **_SIGLIP_OUTSIDE,
        "mm.input_projection": "projector.mm_input_projection_weight$",
        "mm.soft_emb_norm": "projector.mm_soft_emb_norm",
    },
    _SIGLIP_BLOCK,
    {"mm.soft_emb_norm.weight": _less_one},
    optional_tokens={"image_token_index": "<image_soft_token>"},  # Many files' vocabularies end just before it.
)
GEMMA4 = ProjectorType(
    "gemma4v",
    _gemma4,
    _GEMMA4_TOKENS,
    {
        **_GEMMA4_PROJECTION,
        "v.patch_embd": "patch_embedder.input_proj",
        "v.position_embd": "patch_embedder.position_embedding_table$",
        "v.std_bias": "std_bias",
        "v.std_scale": "std_scale",
    },
    {
        "ln1": "input_layernorm",
        "ln2": "post_attention_layernorm",
        "attn_post_norm": "attention_output_norm",
        "ffn_post_norm": "mlp_output_norm",
        **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
        **{stored: f"{own}.linear" for stored, own in _GEMMA4_LINEARS.items()},
        **{f"{stored}.{each}": f"{own}.{each}" for stored, own in _GEMMA4_LINEARS.items() for each in _CLIPPING_BOUNDS},
    },
    {"v.patch_embd.weight": _channels_innermost},
)
GEMMA4_UNIFIED = ProjectorType(
    "gemma4uv",
    _gemma4_unified,
    _GEMMA4_TOKENS,
    {
        **_GEMMA4_PROJECTION,
        "v.patch_norm.1": "patch_ln1",
        "v.patch_embd": "patch_dense",
        "v.patch_norm.2": "patch_ln2",
        "v.position_embd": "pos_embedding$",
        "v.patch_norm.3": "pos_norm",
    },
    {},
    {
        **dict.fromkeys(("v.patch_norm.1.weight", "v.patch_norm.1.bias", "v.patch_embd.weight"), _channels_innermost),
        "v.position_embd.weight": _positions_first,
    },
)
PIXTRAL = ProjectorType(
    "pixtral",
    _pixtral,
    {"image_token_index": "[IMG]"},
    {
        "v.patch_embd": "patch_conv",
        "v.pre_ln": "ln_pre",
        "mm.input_norm": "projector.norm",
        "mm.patch_merger": "projector.patch_merger.merging_layer",
        "mm.1": "projector.linear_1",
        "mm.2": "projector.linear_2",
    },
    {
        "ln1": "attention_norm",
        "ln2": "ffn_norm",
        **{f"attn_{letter}": f"attention.{letter}_proj" for letter in "qkv"},
        "attn_out": "attention.o_proj",
        **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")},
    },
    dict.fromkeys(("attn_q.weight", "attn_k.weight"), _halves_apart),
)
