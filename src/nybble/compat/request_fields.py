"""The request fields that vLLM, LMDeploy and llama.cpp add to the APIs, and what becomes of each here.

Those that Nybble honours under the same name, such as `top_k`, are in the records of the routes, and not here.
"""

import re
from collections.abc import Callable
from typing import Any

from nybble.compat.field_rules import Alias, Table, Unsupported, aliases_record, no_effect, read, table

_RULED_OUT = -1e9  # Like any bias, it is then clamped to the allowed range.
_SAMPLER_LETTERS = {"top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t"}  # llama.cpp's, in its order.


def _format(kind: str, annotation: Any = dict[str, Any] | str) -> Alias:
    return Alias("structured_outputs", annotation, lambda value: {kind: value})


def _number(test: Callable[[float], bool]) -> Unsupported:
    return Unsupported(test=lambda value: isinstance(value, int | float) and test(value))


def _biases(given: Any) -> object:
    """Converts llama.cpp's forms of `logit_bias`: a list of pairs, and false for a token that is ruled out."""
    is_pairs = isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given)
    if not is_pairs and not (isinstance(given, dict) and bool in map(type, given.values())):
        return given
    return {str(id): _RULED_OUT if bias is False else bias for id, bias in (given if is_pairs else given.items())}


def _is_usual_order(samplers: Any) -> bool:
    """Whether `samplers` has llama.cpp's default order. Its other samplers are either off or refused."""
    if isinstance(samplers, list):
        samplers = "".join(_SAMPLER_LETTERS.get(str(name), "") for name in samplers)
    return isinstance(samplers, str) and re.sub("[^kpmt]", "", samplers) == "kpmt"


def _is_no_adapter(adapters: Any) -> bool:
    return isinstance(adapters, list) and all(isinstance(each, dict) and not each.get("scale") for each in adapters)


# On every route. These name the client, or tune what another server bills, stores or caches.
BOOKKEEPING = table(
    read("model"),
    no_effect(
        """user session_id request_id metadata store service_tier safety_identifier prompt_cache_key
        prompt_cache_retention cache_control cache_prompt id_slot n_cache_reuse"""
    ),
    {"prompt_cache_options": table(no_effect("mode ttl comparison_response_id"), {"prewarm": Unsupported(False)})},
)
# On every route that takes a prompt.
PROMPT: Table = {
    "chat_template": Unsupported(remedy="Start the server with --chat-template."),
    "multi_modal_data": Unsupported({}),
    "media_io_kwargs": Unsupported({}, remedy="Size images and video with `mm_processor_kwargs`."),
    "lora": Unsupported(test=_is_no_adapter, remedy="Choose an adapter by `model`."),
}
_VLLM = table(
    # The first two are for beam search, and the last four for routes and outputs that this server lacks.
    no_effect(
        """length_penalty early_stopping stream_interval guided_decoding_backend
        mm_payload return_mm_kwargs return_token_offsets routed_experts_prompt_start"""
    ),
    {"guided_json": _format("json"), "guided_choice": _format("choice", list[str])},
    {"guided_regex": _format("regex", str), "guided_grammar": _format("grammar", str)},
    dict.fromkeys(("use_beam_search", "watermarking", "return_weight_versions"), Unsupported(False)),
    dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params"), Unsupported({})),
    {"structural_tag": _format("structural_tag"), "logits_processors": Unsupported([]), "prompt_embeds": Unsupported()},
)
_LMDEPLOY = table(
    no_effect("repetition_ngram_threshold"),
    {
        "min_new_tokens": Alias("min_tokens", int, lambda count: count or None),
        "repetition_ngram_size": Unsupported(0, remedy="Use `repetition_detection`."),
        "return_logprob": Unsupported(False, remedy="Use `logprobs`, on /v1/chat/completions or /v1/completions."),
        **dict.fromkeys(("return_routed_experts", "with_cache", "preserve_cache"), Unsupported(False)),
        "migration_request": Unsupported({}),
        "do_preprocess": Unsupported(True, remedy="Send text that needs no chat template to /v1/completions."),
        "input_ids": Unsupported(remedy="Send token ids to /generate, or as the `prompt` of /v1/completions."),
        "image_data": Unsupported([], remedy="Put images in messages, or use /generate."),
    },
)
_LLAMA_CPP = table(
    no_effect("verbose timings_per_token return_progress sse_ping_interval backend_sampling reasoning_control"),
    no_effect("n_keep n_discard t_max_prompt_ms grammar_type grammar_triggers"),  # For what never happens here.
    {f"speculative.{name}": "no effect" for name in ("n_max", "n_min", "p_min", "type")},
    {f"speculative.ngram_{name}": "no effect" for name in ("size_n", "size_m", "min_hits")},
    # These tune samplers that must be off.
    no_effect(
        """dynatemp_exponent xtc_threshold mirostat_tau mirostat_eta adaptive_decay
        dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers"""
    ),
    dict.fromkeys(("dynatemp_range", "xtc_probability", "mirostat", "dry_multiplier", "n_indent"), Unsupported(0)),
    dict.fromkeys(("typical_p", "typ_p", "tfs_z"), _number(lambda share: share >= 1)),
    dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), _number(lambda limit: limit <= 0)),
    dict.fromkeys(("grammar_lazy", "post_sampling_probs"), Unsupported(False)),
    dict.fromkeys(("response_fields", "preserved_tokens", "reasoning_budget_end_tags"), Unsupported([])),
    {f"reasoning_budget_{name}": Unsupported("") for name in ("message", "start_tag", "end_tag")},
    dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), Alias("thinking_token_budget", int)),
    {
        "grammar": Alias("structured_outputs", str, lambda gbnf: None if gbnf == "" else {"grammar": gbnf}),
        "json_schema": _format("json"),
        "logit_bias": Alias("logit_bias", Any, _biases),
        "n_cmpl": Alias("n", int),
        "adaptive_target": _number(lambda target: target < 0),
        "min_keep": Unsupported(0, 1),
        "samplers": Unsupported(
            [], "", test=_is_usual_order, remedy="The samplers have a fixed order, so leave it out."
        ),
        "reasoning_format": Unsupported("auto", "deepseek"),
        "n_probs": Unsupported(0, remedy="Use `logprobs`."),
        "return_tokens": Unsupported(False, remedy="Use `return_token_ids`."),
    },
)
GENERATION = table(BOOKKEEPING, PROMPT, _VLLM, _LMDEPLOY, _LLAMA_CPP)
GenerationAliases = aliases_record("GenerationAliases", GENERATION)

POOLING = table(
    BOOKKEEPING,
    PROMPT,
    no_effect("mm_processor_kwargs"),  # Unless there are `messages`.
    dict.fromkeys(
        ("max_tokens_per_doc", "max_tokens_per_query", "max_chunks_per_doc"),
        Unsupported(0, remedy="Use `truncate_prompt_tokens`."),
    ),
    {
        "stream": Unsupported(False),
        "padding": Unsupported("do_not_pad"),
        "rank_fields": Unsupported([], ["text"]),
        "embd_normalize": Unsupported(2, remedy="For vectors that are not normalized, set `use_activation` to false."),
    },
)
TOKENIZE: Table = {  # All are llama.cpp's.
    "content": Unsupported(remedy="Send it as `prompt`."),
    "add_special": Alias("add_special_tokens", bool),
    "parse_special": Unsupported(True),
    "with_pieces": Unsupported(False, remedy="Use `return_token_strs`."),
}
GENERATE: Table = {  # For LMDeploy's route, which SGLang's clients also call.
    "top_logprobs_num": Unsupported(0, remedy="Use `logprobs` on /v1/completions."),
    "logprob_start_len": Unsupported(-1, remedy="Use `prompt_logprobs` on /v1/completions."),
    "sampling_params": Unsupported({}, remedy="Put its fields at the top of the body."),
    "lora_path": Unsupported(remedy="Choose an adapter by `model`."),
}
LOAD_LORA = table(BOOKKEEPING, no_effect("is_3d_lora_weight"))  # Adapters of experts are refused anyway.
UNLOAD_LORA = table(BOOKKEEPING, no_effect("lora_int_id"))
