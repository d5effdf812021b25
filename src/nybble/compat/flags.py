"""The flags of vLLM and LMDeploy that are not fields of the settings. Each is an alias, translated, ignored or refused.

The tables name a flag as `LLM` does a keyword: `swap_space` is `--swap-space`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta

from nybble.compat.environment import ssl_files
from nybble.core.errors import StartupError
from nybble.core.settings import CountOrZero, RankCount, flag_name

ALIASES = {
    "quantization": "-q",
    "pooler_config": "--override-pooler-config",
    "max_model_len": "--session-len",
    "max_num_seqs": "--max-batch-size",
    "max_num_batched_tokens": "--max-prefill-token-num",
    "speculative_config": "-sc",
    "speculative_model": "--speculative-draft-model",
    "num_speculative_tokens": "--speculative-num-draft-tokens",
    "block_size": "--cache-block-seq-len",
    "gpu_memory_utilization": "--device-memory-utilization",
    "num_gpu_blocks_override": "--num-gpu-blocks",
    "tensor_parallel_size": "-tp --tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp --dp",
    "enable_expert_parallel": "-ep",
    "enforce_eager": "--eager-mode",
    "language_model_only": "--disable-vision-encoder",
    "lora_modules": "--adapters",
    "host": "--server-name",
    "port": "--server-port",
    "served_model_name": "--model-name",
    "api_key": "--api-keys",
    "allowed_origins": "--allow-origins",
    "allowed_methods": "--allow-methods",
    "allowed_headers": "--allow-headers",
    "compilation_config": "-O -cc",
    "cudagraph_capture_sizes": "--cuda-graph-sizes",
}
# Values that stand for a flag's default.
MEANS_DEFAULT: dict[str, tuple[object, ...]] = {
    "max_model_len": ("auto", "-1", -1),
    "device": ("auto",),
    "tokenizer_mode": ("auto",),
}

# Flags of older vLLM and of LMDeploy that each set one key of --speculative-config.
SPECULATION_KEYS = {
    "speculative_algorithm": "method",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
}
_KV_CACHE_DTYPES = {
    "kv_cache_dtype": {"auto": "auto", "int8": "int8"},
    "quant_policy": {"0": "auto", "8": "int8", "none": "auto", "int8": "int8"},
}
# The type and help of each flag that `translate` turns into fields of the settings.
ENGINE_FORMS: dict[str, tuple[Any, str]] = {
    "kv_cache_dtype": (str, "int8 holds nearly twice the tokens in the same memory, less precisely (default: auto)"),
    "quant_policy": (str, "8 is --kv-cache-dtype int8, and 0 is auto"),
    **{
        name: (str if key in ("method", "model") else CountOrZero, f"Sets {key} in --speculative-config")
        for name, key in SPECULATION_KEYS.items()
    },
    "cache_max_entry_count": (
        Annotated[float, Meta(gt=0, le=2**31 - 1)],
        "The KV cache's share of the memory that weights and activations leave; above 1, its size in blocks",
    ),
    "model_format": (str, "Like --quantization; hf leaves it to the checkpoint"),
    "ep": (RankCount, "Above 1: --enable-expert-parallel, on so many devices in all"),
    "rope_scaling": (dict[str, Any], "Sets rope_scaling in --hf-overrides"),
    "rope_theta": (float, "Sets rope_theta in --hf-overrides"),
}
SERVER_FORMS = {
    "disable_uvicorn_access_log": (bool, "The same as --no-enable-log-requests"),
    "ssl": (bool, "Serve HTTPS with the files that $SSL_CERTFILE and $SSL_KEYFILE name"),
}


def _types(*, switches: str = "", values: str = "", lists: str = "") -> dict[str, Any]:
    """The type of each flag, by its name. A value that is never read may be anything."""
    by_type = (bool, switches), (Any, values), (list[str], lists)
    return {name: kind for kind, names in by_type for name in names.split()}


# These only tune the other engine. Commands and scripts that have them run here too, with a warning.
NO_EFFECT = {"backend": Literal["turbomind", "pytorch"]} | _types(
    switches="""calculate_kv_scales disable_async_output_proc disable_cascade_attn disable_custom_all_reduce
    disable_frontend_multiprocessing disable_hybrid_kv_cache_manager disable_mm_preprocessor_cache
    enable_auto_tool_choice enable_eplb enable_microbatch enable_reasoning enable_prompt_tokens_details
    enable_server_load_tracking enable_sleep_mode fully_sharded_loras multi_step_stream_outputs ray_workers_use_nsight
    skip_mm_profiling use_tqdm_on_load use_v2_block_manager enable_mamba_cache_stochastic_rounding
    enable_mamba_shared_prefix_checkpoint use_replayssm""",
    values="""all2all_backend api_server_count attention_backend code_revision communicator compilation_config
    cpu_offload_gb guided_decoding_backend lora_dtype lora_extra_vocab_size max_cpu_loras long_prefill_token_threshold
    max_context_len_to_capture max_cudagraph_capture_size max_log_len max_long_partial_prefills max_num_partial_prefills
    max_parallel_loading_workers max_prefill_iters max_seq_len_to_capture mm_encoder_tp_mode mm_processor_cache_gb
    mm_processor_cache_type moe_backend num_lookahead_slots num_scheduler_steps num_tokens_per_iter preemption_mode
    prefix_caching_hash_algo safetensors_load_strategy scheduler_delay_factor stream_interval swap_space
    tokenizer_pool_size tokenizer_pool_type vision_max_batch_size gdn_prefill_backend kernel_config
    kv_offloading_backend kv_offloading_size linear_backend mamba_backend mamba_block_size mamba_cache_dtype
    mamba_cache_mode mamba_cache_philox_rounds mamba_ssm_cache_dtype model_loader_extra_config prefix_match_unit""",
    lists="cudagraph_capture_sizes",
)
NO_EFFECT_SPECULATION_KEYS = (
    *("acceptance_method", "attention_backend", "code_revision", "disable_logprobs", "disable_mqa_scorer"),
    *("disable_padded_drafter_batch", "draft_sample_method", "draft_tensor_parallel_size", "enforce_eager"),
    *("index_share_for_mtp_iteration", "moe_backend", "rejection_sample_method", "use_local_argmax_reduction"),
)


class MissingFeature:
    """A feature that Nybble lacks, and the flags that ask for it."""

    def __init__(self, name: str, remedy: str = "Leave it out", **flags: str) -> None:
        self.name, self.remedy, self.flags = name, remedy, _types(**flags)


MISSING_FEATURES = (
    MissingFeature(
        "another kind of adapter",
        switches="enable_prompt_adapter enable_lora_bias enable_tower_connector_lora",
        values="default_mm_loras",
    ),
    MissingFeature("dynamic RoPE scaling", "Give a yarn rope_scaling in --hf-overrides", values="rope_scaling_factor"),
    MissingFeature(
        "another way to read the model",
        "Leave it out, or give --tokenizer or --hf-overrides",
        switches="skip_tokenizer_init disable_sliding_window",
        values="tokenizer_mode tokenizer_revision config_format hf_config_path",
    ),
    MissingFeature("a hub token as a flag", "Set HF_TOKEN instead", values="hf_token"),
    MissingFeature(
        "other replies",
        switches="return_tokens_as_token_ids enable_force_include_usage enable_request_id_headers",
        values="response_role logprobs_mode",
    ),
    MissingFeature("plug-in code", values="middleware worker_cls", lists="logits_processors"),
    MissingFeature(
        "a plug-in parser",
        "Leave it out: the chat template shows how the model thinks and calls tools, and Nemotron's ways are built in",
        values="tool_parser_plugin reasoning_parser_plugin",
    ),
    MissingFeature("pruning of video tokens", values="video_pruning_rate"),
    MissingFeature(
        "another kind of access",
        "Put a proxy in front of the server for that",
        values="uds ssl_ca_certs ssl_cert_reqs proxy_url",
    ),
    MissingFeature(
        "a second queue",
        "--max-num-seqs sets how many run at once, and --max-num-queued-reqs how many are taken",
        values="max_concurrent_requests",
    ),
    MissingFeature(
        "another way to span hosts",
        "Use --distributed-executor-backend ray",
        values="""nnodes node_rank master_addr master_port data_parallel_size_local data_parallel_address
        data_parallel_rank data_parallel_rpc_port kv_transfer_config""",
    ),
)
REFUSED = {name: feature for feature in MISSING_FEATURES for name in feature.flags}
# The values with which one of those flags asks for nothing. So does a switch that is off.
_HARMLESS = {
    **dict.fromkeys(("rope_scaling_factor", "video_pruning_rate"), ("0", "0.0")),
    "response_role": ("assistant",),
    "logprobs_mode": ("raw_logprobs",),
    "nnodes": ("1",),
    **dict.fromkeys(("tokenizer_mode", "config_format"), ("auto", "hf")),
    "worker_cls": ("auto",),
    **dict.fromkeys(("ssl_cert_reqs", "node_rank"), ("0",)),
}


def translate(name: str, value: Any) -> dict[str, Any]:
    """The options that one flag sets. Raises StartupError for a flag that cannot be honoured."""
    match name:
        case "kv_cache_dtype" | "quant_policy":
            return {"kv_cache_dtype": _kv_cache_dtype(name, value)}
        case "model_format":
            return {} if value == "hf" else {"quantization": value}
        case "rope_scaling" | "rope_theta":
            return {"hf_overrides": {name: value}}
        case "disable_uvicorn_access_log":
            return {"enable_log_requests": not value}
        case "ssl":
            return ssl_files(value)
    if name in SPECULATION_KEYS:
        return {"speculative_config": {SPECULATION_KEYS[name]: value}}
    feature = REFUSED.get(name)
    if feature and value is not False and str(value).lower() not in _HARMLESS.get(name, ()):
        asked = flag_name(name) + (f" {value}" if name in _HARMLESS else "")  # Another value may be a secret.
        raise StartupError(f"{asked} asks for {feature.name}, which Nybble does not have yet. {feature.remedy}.")
    return {} if feature or name in NO_EFFECT else {name: value}


def _kv_cache_dtype(name: str, value: str) -> str:
    """The dtype that a flag's value names. Other engines have more, so an unknown one gets a remedy."""
    flag, dtypes = flag_name(name), _KV_CACHE_DTYPES[name]
    if value.lower() not in dtypes:
        usual, small, *_ = dtypes
        raise StartupError(
            f"{flag} {value} asks for a type of KV cache that Nybble does not have. Use {flag} {small}, which has 8 "
            f"bits and needs no FP8 hardware, or {usual}, which follows --dtype."
        )
    return dtypes[value.lower()]
