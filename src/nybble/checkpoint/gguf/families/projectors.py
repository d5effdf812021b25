"""A vision encoder's config, its image settings and the names of its tensors, from the mmproj file that holds it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nybble.checkpoint.gguf.families.metadata import Config, Count, Metadata, family, given
from nybble.checkpoint.gguf.header import Header
from nybble.checkpoint.gguf.stored import Computed, Source, Stored
from nybble.core.errors import StartupError

_NAME = re.compile(r"(?:v\.(blk|deepstack)\.(\d{1,4})\.)?(.+)\.(weight|bias)")
_PATCHES, _SECOND_FRAME = "v.patch_embd.weight", "v.patch_embd.weight.1"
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
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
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


@dataclass(frozen=True)
class ProjectorType:
    name: str  # As clip.projector_type has it.
    # From the decoder's model type, the additions to its config, and the settings of each kind of processor.
    describe: Callable[[Metadata, str], tuple[Config, dict[str, Config]]]
    tokens: Mapping[str, str]  # The placeholders, by their keys in the config.
    outside_blocks: Mapping[str, str]
    in_blocks: Mapping[str, str]


def metadata_of(projector: Header) -> Metadata:
    return Metadata(projector, "clip.vision", "v.blk")


def with_vision(config: Config, model: Header, tower: Metadata, types: Sequence[ProjectorType]) -> dict[str, Config]:
    """The decoder's config with the vision encoder's, and the files of its processors."""
    kind, tokens = _type_of(tower, types), model.get("tokenizer.ggml.tokens", list)
    if missing := [token for token in kind.tokens.values() if token not in tokens]:
        raise model.invalid(f"its vocabulary lacks the placeholder {missing[0]}")
    # The tensors show the sizes. The epsilon that the converter writes for Qwen is the decoder's, and not the true one.
    for key in "projection_dim", "image_size", "is_deepstack_layers", "attention.layer_norm_epsilon":
        tower.allow(key)
    own, processors = kind.describe(tower, config["model_type"])
    own |= {key: tokens.index(token) for key, token in kind.tokens.items()}
    if config["architectures"][0].endswith("ForSequenceClassification"):
        own["architectures"] = [f"{own['model_type']}ForSequenceClassification"]
    levels = {key: tower.get(key, list[float]) for key in ("image_mean", "image_std")}
    return {"config.json": config | own} | {f"{name}_config.json": levels | each for name, each in processors.items()}


def name_all(projector: Header, types: Sequence[ProjectorType]) -> dict[str, Source | None]:
    tower = metadata_of(projector)
    kind, taps = _type_of(tower, types), _taps(tower)
    in_blocks = dict(kind.in_blocks)
    if _has_swapped_names(tower):
        in_blocks |= {"ffn_up": in_blocks["ffn_down"], "ffn_down": in_blocks["ffn_up"]}
    sources: dict[str, Source | None] = {}
    for tensor in projector.tensors.values():
        if not (match := _NAME.fullmatch(tensor.name)):
            continue
        group, number, module, suffix = match.groups()
        if group == "blk" and module in in_blocks:
            name = f"blocks.{number}.{in_blocks[module]}"
        elif group == "deepstack" and module in _DEEPSTACK and int(number) in taps:
            name = f"deepstack_merger_list.{taps.index(int(number))}.{_DEEPSTACK[module]}"
        elif not group and module in kind.outside_blocks:
            name = kind.outside_blocks[module]
        else:
            continue
        sources[f"visual.{name}.{suffix}"] = _patches(projector) if tensor.name == _PATCHES else Stored(tensor)
    return sources


def _type_of(tower: Metadata, types: Sequence[ProjectorType]) -> ProjectorType:
    name = tower.get("projector_type", str, None) or tower.header.get("clip.projector_type", str)
    for kind in types:
        if kind.name == name:
            return kind
    raise StartupError(
        f"{tower.header.name} has the projector type {name!r:.80}, but this model runs with "
        f"{' or '.join(kind.name for kind in types)}. Put the model's own mmproj beside it, or move this one away to "
        "serve only text."
    )


def _patches(projector: Header) -> Source:
    """Qwen's patches are two frames deep, and the converter stores a tensor for each frame."""
    first, second = projector.tensor(_PATCHES), projector.tensors.get(_SECOND_FRAME)
    if second is None:
        return Stored(first)
    if first.shape != second.shape or len(first.shape) != 4:
        raise projector.invalid(f"its tensors {first.name} and {second.name} do not fit together")
    return Computed([first, second], (*first.shape[:2], 2, *first.shape[2:]), lambda *frames: np.stack(frames, 2))


def _has_swapped_names(tower: Metadata) -> bool:
    """Older converters called the first matrix of an MLP ffn_down, and the second ffn_up."""
    return tower.inputs_of("ffn_up") != tower.width == tower.inputs_of("ffn_down")


def _mlp_width(tower: Metadata) -> int:
    return tower.inputs_of("ffn_up" if _has_swapped_names(tower) else "ffn_down") or tower.width


def _taps(tower: Metadata) -> list[int]:
    """The blocks whose outputs DeepStack takes."""
    return [block for block in tower.layers if f"v.deepstack.{block}.fc1.weight" in tower.header.tensors]


def _activation(tower: Metadata) -> str:
    if tower.header.get("clip.use_silu", bool, False):
        return "silu"
    return "gelu_pytorch_tanh" if tower.header.get("clip.use_gelu", bool, False) else "quick_gelu"


def _qwen_encoder(tower: Metadata) -> Config:
    return {
        "depth": len(tower.layers),
        "hidden_size": tower.width,
        "intermediate_size": _mlp_width(tower),
        "num_heads": tower.heads,
        "patch_size": tower.size("patch_size"),
        "spatial_merge_size": tower.size("spatial_merge_size", 2),
        "hidden_act": _activation(tower),
    }


def _qwen2(tower: Metadata, decoder: str) -> tuple[Config, dict[str, Config]]:
    encoder = _qwen_encoder(tower) | {"embed_dim": tower.width, "mlp_ratio": _mlp_width(tower) / tower.width}
    config = family("qwen2_vl", "Qwen2VLForConditionalGeneration") | {"vision_config": encoder}
    return config, {"preprocessor": _QWEN2_PIXELS | tower.optional(_PIXELS)}


def _qwen2_5(tower: Metadata, decoder: str) -> tuple[Config, dict[str, Config]]:
    period = tower.size("n_wa_pattern")
    encoder = _qwen_encoder(tower) | {
        "fullatt_block_indexes": list(tower.layers[period - 1 :: period]),
        "window_size": tower.size("window_size", 112),
        "tokens_per_second": _QWEN2_5_TOKENS_PER_SECOND,
    }
    config = family("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration") | {"vision_config": encoder}
    return config, {"preprocessor": _QWEN2_PIXELS | tower.optional(_PIXELS)}


def _qwen3(tower: Metadata, decoder: str) -> tuple[Config, dict[str, Config]]:
    encoder = _qwen_encoder(tower) | {
        "num_position_embeddings": tower.header.tensor("v.position_embd.weight").shape[0],
        "deepstack_visual_indexes": _taps(tower),
    }
    processors = {"preprocessor": tower.optional(_PIXELS), "video_preprocessor": {"size": _QWEN3_VIDEO_SIZE}}
    return _WITH_QWEN3_VISION[decoder] | {"vision_config": encoder}, processors


def _idefics3(tower: Metadata, decoder: str) -> tuple[Config, dict[str, Config]]:
    encoder = {
        "num_hidden_layers": len(tower.layers),
        "hidden_size": tower.width,
        "intermediate_size": _mlp_width(tower),
        "num_attention_heads": tower.heads,
        "image_size": tower.size("image_size"),
        "patch_size": tower.size("patch_size"),
        "hidden_act": _activation(tower),
        "layer_norm_eps": tower.get("attention.layer_norm_epsilon", float),
    }
    own = {"vision_config": encoder, "scale_factor": tower.size("projector.scale_factor")}
    size = given({"longest_edge": tower.get("preproc_image_size", Count, None)})
    return family("idefics3", "Idefics3ForConditionalGeneration") | own, {"preprocessor": {"size": size}}


QWEN2_VL = ProjectorType(
    "qwen2vl_merger", _qwen2, _QWEN_TOKENS, _QWEN2_OUTSIDE, _QWEN_BLOCK | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
)
QWEN2_5_VL = ProjectorType(
    "qwen2.5vl_merger",
    _qwen2_5,
    _QWEN_TOKENS,
    _QWEN2_OUTSIDE,
    _QWEN_BLOCK | {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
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
)
IDEFICS3 = ProjectorType(
    "idefics3",
    _idefics3,
    {"image_token_id": "<image>"},
    {
        "v.patch_embd": "patch_embedding",
        "v.position_embd": "position_embedding",
        "v.post_ln": "post_layernorm",
        "mm.model.fc": "proj",
    },
    {
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    },
)
