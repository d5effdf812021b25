"""The models in this folder: our tiny families, smaller still, and with only such settings as a GGUF can record."""

from pathlib import Path

from tests.support import scaled_recipes
from tests.support.families import (
    DEEPSEEK_YARN,
    FAMILIES,
    GEMMA,
    GEMMA4_DENSE,
    GEMMA4_EXPERTS,
    GEMMA4_SIZES,
    LLAMA3,
    PIXTRAL,
    QWEN3_5_TEXT,
    QWEN3_VL_TEXT,
    RELATIVES,
    TUNED_YARN,
    YARN,
    longrope,
)
from tests.support.tiny_tokenizer import END_OF_TEXT
from tests.support.vision import noise, user

FOLDER = Path(__file__).parent
TOKENS = [3 + 7 * n * n % 29 for n in range(24)]
IMAGE = noise(170, 95)
MESSAGES = [user("What is", IMAGE)]

SMALL = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1, "rope_theta": 50.0}
TWO = SMALL | {"num_hidden_layers": 2}
EXPERTS = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
HEADS = {"head_dim": 16}
HYBRID = TWO | HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
NARROW_HEADS = {"linear_value_head_dim": 4}
MROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
QWEN3_5 = HYBRID | {"rope_parameters": MROPE}
DEEPSEEK = TWO | {"moe_intermediate_size": 8, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
DEEPSEEK |= {"kv_lora_rank": 32, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 16}
NARROW = TWO | {"intermediate_size": 8, "moe_intermediate_size": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
NARROW |= {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 8, "kv_lora_rank": 8}
NARROW |= {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 6}
SPARSE = NARROW | {"index_head_dim": 6, "scoring_func": "sigmoid"}
KIMI_YARN = DEEPSEEK_YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
KIMI = RELATIVES["kimi_k25"].text_config | NARROW | {"rope_scaling": KIMI_YARN, "scoring_func": "sigmoid"}
KIMI |= {"max_position_embeddings": 2560, "rms_norm_eps": 1e-5, "n_shared_experts": 1, "norm_topk_prob": True}
KIMI |= {"routed_scaling_factor": 2.827, "architectures": ["DeepseekV3ForCausalLM"]}
GRANITE = {"intermediate_size": 8, "num_local_experts": 4}
GRANITE_4 = TWO | GRANITE | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16, "mamba_d_state": 4}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
LFM2 = TWO | {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": True, "norm_eps": 0.01}
NEMOTRON = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 32, "head_dim": 8, "layer_norm_epsilon": 0.01}
NEMOTRON |= {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*-", "mamba_head_dim": 8, "ssm_state_size": 4}
NEMOTRON |= {"moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 24, "moe_latent_size": 16}
TUNED_SOON = {"original_max_position_embeddings": 8, "mscale_all_dim": 0.5, "rope_theta": 50.0}
GPT_OSS = SMALL | {"head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2, "swiglu_limit": 7.0}
GPT_OSS |= {"rope_scaling": {"rope_type": "yarn", "truncate": False, **YARN}}
GLM = {"head_dim": 8, "moe_intermediate_size": 8, "intermediate_size": 16, "num_experts_per_tok": 2}
MINIMAX = {"head_dim": 8, "rotary_dim": 4, "intermediate_size": 8, "num_local_experts": 4}
GEMMA2 = {"tie_word_embeddings": True, "rope_theta": 1e4}  # A GGUF of it can say nothing else.
GEMMA4 = {"hidden_size": 32, "intermediate_size": 8, "vocab_size": 32, "head_dim": 4, "global_head_dim": 8}
GEMMA4["rope_parameters"] = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_STACKS = GEMMA4_EXPERTS | {"moe_intermediate_size": 8, "experts": "stacked"}
PER_LAYER = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 32, "tie_word_embeddings": True}
PER_LAYER |= {"attention_k_eq_v": False, "num_global_key_value_heads": None}


def yarn(strength):
    return {"rope_scaling": DEEPSEEK_YARN | {"mscale": strength, "mscale_all_dim": strength}}


# Each one's family, its config, and the converter's options.
DECODERS = {
    "llama": ("llama", SMALL | HEADS | {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, {}),
    "llama-fused": (
        "llama",
        SMALL | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"fuse_qkv": True},
    ),
    "mixtral": ("mixtral", SMALL | {"intermediate_size": 8}, {}),
    "qwen2": ("qwen2", SMALL | {"rope_scaling": {"type": "yarn", "beta_fast": 8.0, **YARN}}, {}),
    "qwen2moe": ("qwen2_moe", SMALL | EXPERTS | SHARED_EXPERT, {}),
    "qwen3": ("qwen3", SMALL | HEADS | {"rope_scaling": {"type": "yarn", "attention_factor": 1.3, **YARN}}, {}),
    "qwen3moe": ("qwen3_moe", SMALL | HEADS | EXPERTS, {}),
    "qwen3next": ("qwen3_next", HYBRID | NARROW_HEADS | EXPERTS | SHARED_EXPERT, {"fuse_gate_up_exps": True}),
    "qwen35": ("qwen3_5_text", QWEN3_5, {"mtp": True}),
    "gemma2": ("gemma2", TWO | {"head_dim": 4, "query_pre_attn_scalar": 4, "intermediate_size": 8} | GEMMA2, {}),
    "gemma4-dense": ("gemma4_text", GEMMA4 | GEMMA4_DENSE | TWO_KINDS, {}),
    "gemma4-moe": ("gemma4_text", GEMMA4 | GEMMA4_DENSE | TWO_KINDS | GEMMA4_STACKS, {}),
    "gemma4-per-layer": ("gemma4_text", GEMMA4 | PER_LAYER, {"fuse_qkv": True}),
    "gemma3": (
        "gemma3_text",
        SMALL
        | GEMMA
        | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "head_dim": 4, "query_pre_attn_scalar": 4}
        | {"intermediate_size": 8, "rope_theta": 500.0, "tie_word_embeddings": True},
        {},
    ),
    "phi3": ("phi3", SMALL | longrope(3) | {"sliding_window": 9}, {}),
    "deepseek2": (
        "deepseek_v2",
        DEEPSEEK | yarn(0.707) | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
        {},
    ),
    "deepseek3": ("deepseek_v3", DEEPSEEK | yarn(1.0) | {"q_lora_rank": 16}, {}),
    "glm4-flash": ("glm4_moe_lite", NARROW | {"mlp_layer_types": ["dense", "sparse"]}, {"mtp": True}),
    "kimi-k2.5": ("kimi_k25", {"text_config": KIMI}, {}),
    "deepseek32": ("deepseek_v32", SPARSE | yarn(1.0) | {"n_group": 2, "topk_group": 1}, {"mtp": True}),
    "glm-dsa": (
        "glm_moe_dsa",
        SPARSE | {"num_hidden_layers": 4, "first_k_dense_replace": 3, "indexer_types": [*["full"] * 3, "shared"]},
        {},
    ),
    "granite": (
        "granitemoehybrid",
        GRANITE_4 | NO_EXPERTS | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
        {},
    ),
    "granite-dense": ("granite", SMALL, {}),
    "mistral3": ("ministral3", SMALL | {"head_dim": 8, "rope_parameters": TUNED_YARN | TUNED_SOON}, {}),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"num_hidden_layers": 2, "intermediate_size": 8}, {}),
    "gpt-oss-mxfp4": ("gpt_oss", GPT_OSS | {"weight_format": scaled_recipes.GPT_OSS}, {}),
    "glm4moe": ("glm4_moe", TWO | GLM | {"use_qk_norm": True, "n_group": 2, "topk_group": 1}, {}),
    "minimax-m2": ("minimax_m2", SMALL | MINIMAX | {"scoring_func": "sigmoid"}, {}),
    "granitemoe": ("granitemoe", SMALL | GRANITE, {}),
    "granitehybrid": ("granitemoehybrid", GRANITE_4 | {"mamba_n_groups": 2}, {}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 8}, {}),
    "lfm2moe": ("lfm2_moe", LFM2 | EXPERTS | {"rms_norm_eps": 0.01}, {}),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON | {"n_group": 4, "topk_group": 2}, {}),
}

WITH_TOKENIZER = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 272, "num_hidden_layers": 1}
ENCODER = WITH_TOKENIZER | {"max_position_embeddings": 34}
QWEN3 = WITH_TOKENIZER | {"head_dim": 8, "tie_word_embeddings": True}
MODERN = ENCODER | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "hidden_activation": "silu"}
MODERN |= {"global_rope_theta": 500.0, "local_rope_theta": 20.0}
RANKER = {"id2label": {0: "score"}, "classifier_pooling": "cls", "classifier_activation": "silu"}
EMBEDDING_GEMMA = DECODERS["gemma3"][1] | {"hidden_size": 16, "vocab_size": 272, "use_bidirectional_attention": True}
# Each one's class, its config, and how it pools.
POOLERS = {
    "bert": ("BertModel", ENCODER, "mean"),
    "bert-classifier": ("BertForSequenceClassification", ENCODER | {"id2label": {0: "score"}}, "classifier"),
    "roberta": ("RobertaForSequenceClassification", ENCODER | {"id2label": dict(enumerate("abc"))}, "classifier"),
    "xlm-roberta": ("XLMRobertaModel", ENCODER | {"type_vocab_size": 1}, "cls"),
    "modern-bert": ("ModernBertModel", MODERN, "mean"),
    "modern-bert-classifier": ("ModernBertForSequenceClassification", MODERN | RANKER, "classifier"),
    "gemma-embedding": ("Gemma3TextModel", EMBEDDING_GEMMA, "mean"),
    "qwen3-embedding": ("Qwen3Model", QWEN3, "lasttoken"),
    "qwen3-reranker": ("Qwen3ForCausalLM", QWEN3, "yes"),
}

TEXT = WITH_TOKENIZER | {"vocab_size": 280, "num_attention_heads": 2, "num_key_value_heads": 1}
TEXT |= {"max_position_embeddings": 2048, "tie_word_embeddings": True, "rope_theta": 50.0, "rms_norm_eps": 1e-5}
QWEN2_TEXT = TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
QWEN3_ROPE = {"rope_scaling": QWEN3_VL_TEXT["rope_scaling"] | {"mrope_section": [2, 1, 1]}}
QWEN3_TEXT = TEXT | QWEN3_ROPE | {"head_dim": 8, "num_hidden_layers": 2}
QWEN3_5_MOE_TEXT = QWEN3_5_TEXT | QWEN3_5 | NARROW_HEADS | EXPERTS | SHARED_EXPERT | TEXT | {"num_hidden_layers": 2}
TOWER = {"depth": 3, "hidden_size": 16, "out_hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "patch_size": 8}
QWEN3_TOWER = TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [1]}
SIGLIP = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
LEVELS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.4, 0.3]}
QWEN2_IMAGES = LEVELS | {"patch_size": 8, "max_pixels": 16384 * 28 * 28}
QWEN3_IMAGES = LEVELS | {"patch_size": 8, "size": {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}}
GEMMA3_TEXT = DECODERS["gemma3"][1] | TEXT | {"num_hidden_layers": 6, "intermediate_size": 4}
GEMMA3_IMAGES = LEVELS | {"image_seq_length": 16}
GEMMA4_TEXT = GEMMA4_SIZES["gemma4_small"].text_config | GEMMA4 | TEXT | {"intermediate_size": 8}
GEMMA4_TEXT |= {"num_hidden_layers": 2, "num_kv_shared_layers": 0} | TWO_KINDS
GEMMA4_LARGE = GEMMA4_TEXT | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
GEMMA4_TOWER = SIGLIP | {"patch_size": 2, "num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 210}
GEMMA4_TOWER |= {"hidden_size": 12}
GEMMA4_IMAGES = {"patch_size": 2, "max_soft_tokens": 280, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
UNIFIED_TOWER = {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 70}
MINISTRAL_TEXT = FAMILIES["mistral3"].text_config | TEXT | {"head_dim": 8, "rope_parameters": TUNED_YARN | TUNED_SOON}
PIXTRAL_TOWER = PIXTRAL | SIGLIP | {"head_dim": 8, "image_size": 128, "rope_theta": 1e4}
PIXTRAL_TOWER |= {"num_hidden_layers": 3}  # With fewer, the converter has no name for the projector's second layer.


def nested(text, vision):
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": True}


# Each family's config, and its image processor's.
VISION = {
    "qwen2_vl": (QWEN2_TEXT | {"vision_config": TOWER | {"embed_dim": 16, "mlp_ratio": 2}}, QWEN2_IMAGES),
    "qwen2_5_vl": (QWEN2_TEXT | {"vision_config": TOWER | {"fullatt_block_indexes": [1]}}, QWEN2_IMAGES),
    "qwen3_vl": (nested(QWEN3_TEXT, QWEN3_TOWER), QWEN3_IMAGES),
    "qwen3_vl_moe": (nested(QWEN3_TEXT | EXPERTS, QWEN3_TOWER), QWEN3_IMAGES),
    "qwen3_5_moe": (nested(QWEN3_5_MOE_TEXT, QWEN3_TOWER | {"deepstack_visual_indexes": []}), QWEN3_IMAGES),
    "idefics3": (
        nested(
            TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "pad_token_id": END_OF_TEXT},
            SIGLIP | {"image_size": 64},
        ),
        LEVELS,
    ),
    "gemma3": (nested(GEMMA3_TEXT, SIGLIP | {"image_size": 48, "patch_size": 4}), GEMMA3_IMAGES),
    "gemma4_small": (
        nested(
            GEMMA4_TEXT | PER_LAYER | {"vocab_size_per_layer_input": 280},
            GEMMA4_TOWER | {"use_clipped_linears": True, "num_key_value_heads": 1},
        ),
        GEMMA4_IMAGES,
    ),
    "gemma4_large": (nested(GEMMA4_LARGE, GEMMA4_TOWER | {"standardize": True}), GEMMA4_IMAGES),
    "gemma4_projected": (
        nested(GEMMA4_LARGE, UNIFIED_TOWER) | {"audio_config": {"audio_embed_dim": 8, "output_proj_dims": 8}},
        GEMMA4_IMAGES,
    ),
    "mistral3": (
        nested(MINISTRAL_TEXT, PIXTRAL_TOWER) | {"spatial_merge_size": 2},
        LEVELS | {"size": {"longest_edge": 128}},
    ),
}
# A GGUF does not record the ids of these tokens, so the tiny tokenizer's get the names that the published ones have.
MARKS = {
    "gemma3": {"vision_start": "<start_of_image>", "vision_end": "<end_of_image>", "image_pad": "<image_soft_token>"},
    "gemma4": {
        "vision_start": "<|image>",
        "vision_end": "<image|>",
        "image_pad": "<|image|>",
        "video_pad": "<|video|>",
    },
}
