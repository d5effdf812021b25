"""A tiny instance of each family, with its config and tensors spelled as the family's published files spell them."""

import re
from dataclasses import dataclass, field

from tests.support.tiny_tokenizer import (
    END_OF_TEXT,
    IMAGE_PAD,
    SMOL_IMAGE,
    TURN_END,
    VIDEO_PAD,
    VISION_END,
    VISION_START,
)

SHARED_CONFIG = {
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": TURN_END,
}


@dataclass
class Family:
    architecture: str
    config: dict = field(default_factory=dict)
    text_config: dict | None = None  # If the decoder's keys are nested.
    processor: dict | None = None
    placeholders: dict | None = None
    renames: dict = field(default_factory=dict)  # From patterns in transformers' names.

    def published_name(self, name):
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


QWEN_TOKENS = {
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
    "image_token_id": IMAGE_PAD,
    "video_token_id": VIDEO_PAD,
}
QWEN_PLACEHOLDERS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
# A low base makes even the slowest axis turn within a small picture.
QWEN2_VL = QWEN_TOKENS | {"rope_theta": 50.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
QWEN2_VL_FILES = {
    "processor": {"min_pixels": 56 * 56, "max_pixels": 80 * 28 * 28},
    "placeholders": QWEN_PLACEHOLDERS,
    "renames": {r"^model\.visual": "visual", r"\.language_model": ""},
}
QWEN3_VL_TOWER = {
    "depth": 3,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 200,
    "out_hidden_size": 128,
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [0, 1],
}
QWEN3_VL_TEXT = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "rope_theta": 50.0,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]},
}
QWEN3_VL_FILES = {
    "processor": {
        "size": {"shortest_edge": 64 * 64, "longest_edge": 80 * 32 * 32},
        "patch_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    },
    "placeholders": QWEN_PLACEHOLDERS,
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", {"sliding_window": None}),
    "qwen2": Family("Qwen2ForCausalLM"),
    "qwen3": Family("Qwen3ForCausalLM", {"head_dim": 64}),
    "qwen2_vl": Family(
        "Qwen2VLForConditionalGeneration",
        QWEN2_VL | {"vision_config": {"depth": 2, "embed_dim": 96, "num_heads": 3, "hidden_size": 128}},
        **QWEN2_VL_FILES,
    ),
    "qwen2_5_vl": Family(
        "Qwen2_5_VLForConditionalGeneration",
        QWEN2_VL
        | {
            "vision_config": {
                "depth": 3,
                "hidden_size": 160,
                "num_heads": 2,
                "intermediate_size": 172,
                "out_hidden_size": 128,
                "fullatt_block_indexes": [1],
                "tokens_per_second": 2,
            }
        },
        **QWEN2_VL_FILES,
    ),
    "qwen3_vl": Family(
        "Qwen3VLForConditionalGeneration",
        QWEN_TOKENS | {"vision_config": QWEN3_VL_TOWER},
        QWEN3_VL_TEXT,
        **QWEN3_VL_FILES,
    ),
    "idefics3": Family(
        "Idefics3ForConditionalGeneration",
        {
            "image_token_id": SMOL_IMAGE,
            "scale_factor": 2,
            "vision_config": {
                "hidden_size": 144,
                "intermediate_size": 200,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "image_size": 64,
                "patch_size": 8,
            },
        },
        {"model_type": "llama", "pad_token_id": END_OF_TEXT},
        processor={"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
        placeholders={"image": "<image>"},
    ),
}
QWEN_VISION = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
VISION = (*QWEN_VISION, "idefics3")
