"""A tiny instance of each family, with its config and tensors spelled as the family's published files spell them.

An entry here is all that a family needs to be tested against transformers: split, with adapters and on each back end.
"""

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
ENCODER_CONFIG = {
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 384,
    "max_position_embeddings": 66,
}


@dataclass
class Family:
    architecture: str
    config: dict = field(default_factory=dict)
    text_config: dict | None = None  # If the decoder's keys are nested.
    processor: dict | None = None
    placeholders: dict | None = None
    experts: str = "apart"
    renames: dict = field(default_factory=dict)  # From patterns in transformers' names.
    variants: list = field(default_factory=list)  # Changes to the config, each compared with transformers too.
    own_keys: tuple = ()  # Those that only the published code reads, or that transformers has for a sister family.

    @property
    def has_experts(self):
        return any("experts" in key for key in self.config | (self.text_config or {}))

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
# A low base makes even the slowest axis turn within a small image.
QWEN2_VL = QWEN_TOKENS | {"rope_theta": 50.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
QWEN2_VL_FILES = {
    "processor": {"min_pixels": 56 * 56, "max_pixels": 80 * 28 * 28},
    "placeholders": QWEN_PLACEHOLDERS,
    "renames": {r"^model\.visual": "visual", r"\.language_model": ""},
}
QWEN3_VL_VISION = {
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
# Value heads are three times the key heads, and of another size.
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "head_dim": 64,
}
QWEN3_5_ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
QWEN3_5_TEXT = DELTA_NET | {"attn_output_gate": True, "rope_parameters": QWEN3_5_ROPE | {"mrope_interleaved": True}}
QWEN3_5 = QWEN_TOKENS | {"vision_config": QWEN3_VL_VISION | {"depth": 2, "deepstack_visual_indexes": []}}
QWEN_HYBRID_KEYS = ("full_attention_interval", "output_gate_type", "language_model_only")

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
DEEPSEEK_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64}

EXPERTS = {"moe_intermediate_size": 96, "num_experts_per_tok": 3}
QWEN_EXPERTS = EXPERTS | {"num_experts": 10}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
DEEPSEEK = EXPERTS | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_key_value_heads": 4,
    "kv_lora_rank": 80,
    "qk_nope_head_dim": 40,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
}

DEEPSEEK_V3 = DEEPSEEK | {"q_lora_rank": 64, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
DEEPSEEK_KEYS = ("mlp_bias", "moe_layer_freq", "scoring_func", "topk_method")
LISTED_MLP_KEYS = (*DEEPSEEK_KEYS, "mlp_layer_types", "num_mtp_layers")
# With so many heads, no two positions tie at a score of 0, which transformers would order as it pleases.
SPARSE = DEEPSEEK_V3 | {"num_hidden_layers": 2, "index_topk": 12, "index_n_heads": 24, "index_head_dim": 24}
SHARING_KEYS = ("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset")
KIMI_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 48, "sliding_window": 9, "sliding_window_pattern": 2}
GEMMA |= {"rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA_KEYS = ("hidden_act", "sliding_window_pattern")
# Layers 3 and 4 read the caches of 1 and 2. The global layers' k_proj has the shape of the others', in fewer heads.
GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
    "sliding_window": 9,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 192,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 384,
    "final_logit_softcapping": 6.0,
}
GEMMA4_DENSE = {
    "num_hidden_layers": 2,
    "layer_types": None,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 96}
GEMMA4_KEYS = ("hidden_act", "global_head_dim", "num_global_key_value_heads", "per_layer_config")
TOWER = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
# An image has more tokens than a window.
GEMMA3_IMAGES = {"mm_tokens_per_image": 16, "vision_config": TOWER | {"image_size": 48, "patch_size": 4}}
GEMMA3_IMAGES |= {"boi_token_index": VISION_START, "eoi_token_index": VISION_END, "image_token_index": IMAGE_PAD}

BESIDE_A_TOWER = {r"^model\.language_model": "language_model.model", r"^model\.": "", "^lm_": "language_model.lm_"}

# The tests' prompts are many times as long as this original context.
TUNED_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 16}
TUNED_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
MINISTRAL = {"head_dim": 32, "rope_parameters": TUNED_YARN, "sliding_window": None}
PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 24, "patch_size": 14, "hidden_act": "silu", "rope_theta": 50.0}

MIXTRAL_EXPERTS = {r"\.gate_proj": ".w1", r"\.up_proj": ".w3", r"\.down_proj": ".w2"}
MIXTRAL_NAMES = {r"\.mlp\.": ".block_sparse_moe.", **MIXTRAL_EXPERTS}
GRANITE_FACTORS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE = GRANITE_FACTORS | {"num_local_experts": 6, "intermediate_size": 64}
GRANITE_FILES = {
    "experts": "stacked",
    "renames": {
        r"experts\.gate_up_proj": "input_linear.weight",
        r"experts\.down_proj": "output_linear.weight",
        r"linear\.weight\.": "linear.",
        r"\.router\.": ".router.layer.",
    },
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM2_KEYS = ("hidden_act", "rms_norm_eps", "tie_embedding", "block_ff_dim", "full_attn_idxs")


def longrope(pairs, name="longrope"):
    short, long = ([1 + growth * pair / pairs for pair in range(pairs)] for growth in (1, 30))
    return {"rope_scaling": {"type": name, "short_factor": short, "long_factor": long}}


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        variants=[
            {"attention_bias": True, "mlp_bias": True, "head_dim": 40, "num_key_value_heads": None},
            {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
            {"rope_scaling": {"type": "linear", "factor": 2}, "hidden_act": "gelu"},
            {"tie_word_embeddings": True, "torch_dtype": "float32", "vocab_size": 401},
        ],
    ),
    "mistral": Family(
        "MistralForCausalLM", {"sliding_window": None}, variants=[{"sliding_window": 40, "torch_dtype": "float16"}]
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        MINISTRAL,
        variants=[{"rope_parameters": TUNED_YARN | {"mscale_all_dim": 0.5}, "sliding_window": 40}],
    ),
    "mistral3": Family(
        "Mistral3ForConditionalGeneration",
        {"vision_config": PIXTRAL},
        MINISTRAL | {"model_type": "ministral3"},
        processor={"size": {"longest_edge": 200}},
        placeholders={"image": "[IMG]"},
        renames=BESIDE_A_TOWER,
        variants=[{"text_config": SHARED_CONFIG | {"model_type": "mistral", "head_dim": 32, "sliding_window": 40}}],
        own_keys=("tie_word_embeddings",),
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        variants=[
            {"sliding_window": 40, "max_window_layers": 0},
            {"sliding_window": 40, "max_window_layers": 1, "use_sliding_window": True},
            {"rope_scaling": {"type": "yarn", **YARN}},
            {"rope_scaling": {"type": "yarn", "factor": 2.0, "mscale": 2.0, "mscale_all_dim": 0.7}},
        ],
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        {"head_dim": 64},
        variants=[
            {"rope_parameters": {"rope_type": "default", "rope_theta": 500}, "attention_bias": True},
            {"rope_scaling": {"rope_type": "yarn", "attention_factor": 1.3, "truncate": False, **YARN}},
            {"rope_scaling": {"rope_type": "yarn", "beta_fast": 8, "beta_slow": 2, **YARN}},
            {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
        ],
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        {"num_local_experts": 4, "intermediate_size": 160},
        renames=MIXTRAL_NAMES,
        variants=[{"sliding_window": 30}],
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        # A third of the gates and half of the other values pass this limit.
        {"head_dim": 32, "num_local_experts": 6, "intermediate_size": 128, "sliding_window": 9, "swiglu_limit": 0.5},
        experts="stacked",
        variants=[{"layer_types": ["full_attention", "sliding_attention"], "attention_bias": False}],
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        EXPERTS | {"head_dim": 32, "n_routed_experts": 8, "attention_bias": True, "routed_scaling_factor": 1.5},
        variants=[{"use_qk_norm": True, "n_group": 4, "topk_group": 2, "norm_topk_prob": False, "hidden_act": "gelu"}],
    ),
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM",
        {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 96},
        renames=MIXTRAL_NAMES,
        own_keys=("rotary_dim", "num_mtp_modules"),
    ),
    "granite": Family("GraniteForCausalLM", GRANITE_FACTORS | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        GRANITE,
        variants=[{"tie_word_embeddings": True, "attention_bias": True}],
        **GRANITE_FILES,
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        QWEN_EXPERTS | {"shared_expert_intermediate_size": 200},
        variants=[
            {"decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False},
            {"use_sliding_window": True, "sliding_window": 30},
        ],
        own_keys=("attention_bias",),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        QWEN_EXPERTS | {"head_dim": 64, "norm_topk_prob": True},
        variants=[
            {"mlp_only_layers": [1], "norm_topk_prob": False},
            {"use_sliding_window": True, "sliding_window": 30},
        ],
    ),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM",
        DEEPSEEK | {"q_lora_rank": None},
        variants=[
            {"rope_scaling": DEEPSEEK_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}, "q_lora_rank": 48},
            {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 3.0},
            {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
        ],
        own_keys=("rope_interleave", "moe_layer_freq", "scoring_func", "num_mtp_layers"),
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        DEEPSEEK | {"q_lora_rank": 72, "n_group": 4, "topk_group": 2},
        variants=[
            {"rope_scaling": DEEPSEEK_YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}, "first_k_dense_replace": 0},
            {"rope_scaling": DEEPSEEK_YARN, "q_lora_rank": None, "n_shared_experts": 2},
            {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
        ],
        own_keys=DEEPSEEK_KEYS,
    ),
    "glm_moe_dsa": Family(
        "GlmMoeDsaForCausalLM",
        SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
        own_keys=(*LISTED_MLP_KEYS, "indexer_rope_interleave", *SHARING_KEYS),
    ),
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
        QWEN_TOKENS | {"vision_config": QWEN3_VL_VISION},
        QWEN3_VL_TEXT,
        **QWEN3_VL_FILES,
    ),
    "qwen3_vl_moe": Family(
        "Qwen3VLMoeForConditionalGeneration",
        QWEN_TOKENS | {"vision_config": QWEN3_VL_VISION},
        QWEN3_VL_TEXT | QWEN_EXPERTS | {"moe_intermediate_size": 64},  # So gate and up are square either way round.
        experts="transposed",
        own_keys=("norm_topk_prob",),
        **QWEN3_VL_FILES,
    ),
    "qwen3_5": Family(
        "Qwen3_5ForConditionalGeneration", QWEN3_5, QWEN3_5_TEXT, own_keys=QWEN_HYBRID_KEYS, **QWEN3_VL_FILES
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM",
        QWEN3_5_TEXT,
        variants=[
            {"layer_types": None, "full_attention_interval": 3, "attention_bias": True, "tie_word_embeddings": True},
            {"linear_num_value_heads": 2, "linear_key_head_dim": 40, "linear_conv_kernel_dim": 3, "rms_norm_eps": 0.1},
        ],
        own_keys=QWEN_HYBRID_KEYS,
    ),
    "qwen3_5_moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        QWEN3_5,
        QWEN3_5_TEXT | QWEN_EXPERTS | SHARED_EXPERT,
        experts="stacked",
        own_keys=(*QWEN_HYBRID_KEYS, "intermediate_size"),
        **QWEN3_VL_FILES,
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        DELTA_NET | QWEN_EXPERTS | SHARED_EXPERT,
        variants=[{"mlp_only_layers": [0], "norm_topk_prob": False, "partial_rotary_factor": 0.5}],
        own_keys=QWEN_HYBRID_KEYS,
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
    "phi3": Family(
        "Phi3ForCausalLM",
        {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 512, "pad_token_id": END_OF_TEXT},
        variants=[
            longrope(12) | {"tie_word_embeddings": True},
            longrope(48, "su") | {"hidden_size": 384, "partial_rotary_factor": 1.0, "sliding_window": 40},
        ],
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        {"head_dim": 64, "query_pre_attn_scalar": 48, "sliding_window": 9}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0},
        variants=[{"layer_types": ["full_attention", "sliding_attention"], "attn_logit_softcapping": None}],
        own_keys=("hidden_act",),
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        GEMMA,
        variants=[
            {"head_dim": 256, "num_key_value_heads": 1, "query_pre_attn_scalar": 256, "tie_word_embeddings": True},
            {
                "layer_types": ["full_attention", "sliding_attention"],
                "attention_bias": True,
                "final_logit_softcapping": 6.0,
            },
        ],
        own_keys=GEMMA_KEYS,
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        GEMMA3_IMAGES,
        GEMMA,
        processor={"size": {"height": 48, "width": 48}, "resample": 2, "do_pan_and_scan": None},
        placeholders={"image": "<|vision_start|>"},
        renames=BESIDE_A_TOWER | {"^vision_tower": "vision_tower.vision_model"},
        own_keys=GEMMA_KEYS,
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        GEMMA4,
        variants=[
            {"attention_k_eq_v": False, "attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.01},
        ],
        own_keys=GEMMA4_KEYS,
    ),
    "gemma4": Family(
        "Gemma4ForConditionalGeneration",
        text_config=GEMMA4 | GEMMA4_DENSE | GEMMA4_EXPERTS,
        experts="stacked",
        own_keys=GEMMA4_KEYS,
    ),
    "lfm2": Family(
        "Lfm2ForCausalLM",
        LFM2 | {"intermediate_size": 400, "block_multiple_of": 64},
        variants=[
            {"conv_bias": True, "conv_L_cache": 5, "norm_eps": 0.1, "block_auto_adjust_ff_dim": False},
            {"layer_types": None, "full_attn_idxs": [2], "block_ff_dim": 200, "tie_embedding": True},
        ],
        own_keys=LFM2_KEYS,
    ),
    "lfm2_moe": Family(
        "Lfm2MoeForCausalLM",
        LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1},
        renames=MIXTRAL_EXPERTS,
        variants=[{"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.7}],
        own_keys=LFM2_KEYS,
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        GRANITE
        | {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "position_embedding_type": "nope",
            "shared_intermediate_size": 192,
            "mamba_n_heads": 8,
            "mamba_d_state": 16,
            "mamba_chunk_size": 32,
        },
        variants=[
            {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 2, "mamba_conv_bias": False},
            {"mamba_proj_bias": True, "mamba_d_conv": 3, "time_step_limit": [0.4, 0.9], "rms_norm_eps": 0.1},
            {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "num_local_experts": 0},
        ],
        own_keys=("layers_block_type", "mamba_d_head"),
        **GRANITE_FILES,
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        EXPERTS
        | {
            "num_hidden_layers": 5,
            "hybrid_override_pattern": "ME*-M",
            "head_dim": 32,
            "mamba_num_heads": 8,
            "mamba_head_dim": 24,
            "n_groups": 2,
            "ssm_state_size": 16,
            "chunk_size": 32,
            "n_routed_experts": 8,
            "moe_shared_expert_intermediate_size": 160,
            "routed_scaling_factor": 1.5,
        },
        renames={r"^model\.": "backbone."},
        variants=[
            {"layers_block_type": ["mamba", "mamba", "attention", "moe", "mlp"], "moe_latent_size": 64, "n_groups": 8},
            {"use_bias": True, "mlp_bias": True, "n_group": 4, "topk_group": 2, "layer_norm_epsilon": 0.1},
        ],
        own_keys=("hidden_act", "rms_norm_eps", "layers_block_type"),
    ),
}


def gemma4_with_images(model_type, architecture, vision, text, **more):
    marks = {"boi_token_id": VISION_START, "eoi_token_id": VISION_END}
    marks |= {"image_token_id": IMAGE_PAD, "video_token_id": VIDEO_PAD}
    return Family(
        architecture,
        marks | {"model_type": model_type, "vision_config": vision | {"patch_size": 4}},
        GEMMA4 | text,
        processor={"patch_size": 4, "max_soft_tokens": 70},
        placeholders={"image": "<|image_pad|>", "video": "<|video_pad|>"},
        **more,
    )


GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 240}
# Gemma 4's sizes differ in how they see. These are tested only with images, since the decoders are above.
GEMMA4_SIZES = {
    "gemma4_small": gemma4_with_images(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        GEMMA4_TOWER | {"use_clipped_linears": True, "num_key_value_heads": 1},
        {},
    ),
    "gemma4_large": gemma4_with_images(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        GEMMA4_TOWER | {"standardize": True},
        GEMMA4_DENSE | GEMMA4_EXPERTS | {"use_bidirectional_attention": "vision"},
        experts="apart",
    ),
    "gemma4_projected": gemma4_with_images(
        "gemma4_unified",
        "Gemma4UnifiedForConditionalGeneration",
        {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80},
        GEMMA4_DENSE,
        renames={r"embed_vision\.(?=p)": "vision_embedder.", r"multimodal_embedder\.": ""},
    ),
}
# These have another family's layers, so they are compared with transformers and left out of the other combinations.
RELATIVES = {
    "glm4_moe_lite": Family(
        "Glm4MoeLiteForCausalLM",
        DEEPSEEK_V3 | {"num_hidden_layers": 2, "mlp_layer_types": ["sparse", "dense"]},
        own_keys=(*LISTED_MLP_KEYS, "first_k_dense_replace"),
    ),
    "kimi_k25": Family(
        "KimiK25ForConditionalGeneration",
        {"vision_config": KIMI_VISION | {"pos_emb_height": 2, "pos_emb_width": 2}, "projection_hidden_size": 32},
        DEEPSEEK_V3 | {"model_type": "kimi_k2", "num_hidden_layers": 2},
        renames={r"^model\.language_model": "language_model.model", r"^model\.": "", "^lm_": "language_model.lm_"},
        own_keys=DEEPSEEK_KEYS,
    ),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", SPARSE, own_keys=(*LISTED_MLP_KEYS, "indexer_rope_interleave")),
}
MIXTURES = [name for name, family in FAMILIES.items() if family.has_experts]
TEXT_ONLY = [name for name, family in FAMILIES.items() if not family.processor]
QWEN_VISION = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
VISION = (*QWEN_VISION, "idefics3")
OTHER_VISION = ("gemma3", "mistral3", *GEMMA4_SIZES)  # These go through fewer tests, to save time.


def small_step(family, tokens):
    """A --max-num-batched-tokens of about that size, or if an image cannot be cut, just over one image."""
    return max(tokens, {"gemma3": 19, "gemma4_large": 73, "gemma4_projected": 73}.get(family, 0))


def with_variants(names):
    return [(name, config) for name in names for config in ({}, *FAMILIES[name].variants)]
