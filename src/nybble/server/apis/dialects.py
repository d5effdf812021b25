"""The fields that all routes that generate share, as OpenAI, vLLM, LMDeploy and llama.cpp spell them."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct

from nybble.core.errors import RequestError
from nybble.frontend.admission import LARGEST_BIAS
from nybble.frontend.checks import checked
from nybble.frontend.conversation import Conversation
from nybble.frontend.media.parts import Part
from nybble.frontend.options import Options
from nybble.frontend.tools.toolbox import Named, NamedTool, Tool
from nybble.server.apis.fields import fault
from nybble.server.apis.tables import Alias, Only, Table, log_once, no_effect, read, table
from nybble.server.http.wire import Json

# The tools that OpenAI and Anthropic define themselves. A type may end in a version.
_BUILT_IN_TOOL = re.compile(
    "(advisor|apply_patch|bash|browser|clock|code_execution|code_interpreter|computer|file_search|image_generation"
    "|local_shell|mcp|memory|programmatic_tool_calling|shell|text_editor|tool_search|video_read|wait|web_fetch"
    r"|web_search)(_\w{1,40})?"
)
_CUTS = {"top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t"}  # In llama.cpp's order, with its letters.


def _format(kind: str) -> Alias:
    return Alias("structured_outputs", lambda value: {kind: value})


def _number(test: Callable[[float], bool]) -> Only:
    return Only(test=lambda value: isinstance(value, int | float) and test(value))


def _biases(given: Any) -> object:
    """llama.cpp also takes a list of pairs, and false for a token that is ruled out."""
    is_pairs = isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given)
    if not is_pairs and not (isinstance(given, dict) and bool in map(type, given.values())):
        return given
    return {str(id): -LARGEST_BIAS if bias is False else bias for id, bias in (given if is_pairs else given.items())}


def _is_usual_order(samplers: Any) -> bool:
    """Whether it leaves llama.cpp's default as it is. The samplers that it has besides are off, or else are refused."""
    if isinstance(samplers, list):
        samplers = "".join(_CUTS.get(str(name), "") for name in samplers)
    return isinstance(samplers, str) and re.sub("[^kpmt]", "", samplers) == "kpmt"


def _is_no_adapter(adapters: Any) -> bool:
    return isinstance(adapters, list) and all(isinstance(each, dict) and not each.get("scale") for each in adapters)


# These name the client, or tune what another server bills, stores or caches.
BOOKKEEPING = table(
    read("model"),
    no_effect(
        """user session_id request_id metadata store service_tier safety_identifier prompt_cache_key
        prompt_cache_retention cache_control cache_prompt id_slot n_cache_reuse"""
    ),
    {"prompt_cache_options": table(no_effect("mode ttl comparison_response_id"), {"prewarm": Only(False)})},
)
PROMPT: Table = {
    "chat_template": Only(remedy="Start the server with --chat-template."),
    "multi_modal_data": Only({}),
    "media_io_kwargs": Only({}, remedy="Size images and video with `mm_processor_kwargs`."),
    "lora": Only(test=_is_no_adapter, remedy="Choose an adapter by `model`."),
}
_OPENAI = table(
    no_effect("verbosity prediction"),
    {
        "stream_options": no_effect("include_obfuscation"),
        "functions": Only([], remedy="Send them as `tools`."),
        "function_call": Only("none", "auto", remedy="Use `tool_choice`."),
        "suffix": Only(""),
        "modalities": Only(["text"]),
        **dict.fromkeys(("audio", "web_search_options", "moderation"), Only()),
    },
)
_VLLM = table(
    # The first two are for beam search, and the last four for routes and outputs that this server lacks.
    no_effect(
        """length_penalty early_stopping stream_interval guided_decoding_backend
        mm_payload return_mm_kwargs return_token_offsets routed_experts_prompt_start"""
    ),
    {f"guided_{kind}": _format(kind) for kind in ("json", "regex", "choice", "grammar")},
    dict.fromkeys(("use_beam_search", "watermarking", "return_weight_versions"), Only(False)),
    dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params"), Only({})),
    {"structural_tag": _format("structural_tag"), "logits_processors": Only([]), "prompt_embeds": Only()},
)
_LMDEPLOY = table(
    no_effect("repetition_ngram_threshold"),
    {
        "min_new_tokens": Alias("min_tokens", lambda count: count or None),
        "repetition_ngram_size": Only(0, remedy="Use `repetition_detection`."),
        "return_logprob": Only(False, remedy="Use `logprobs`, on /v1/chat/completions or /v1/completions."),
        **dict.fromkeys(("return_routed_experts", "with_cache", "preserve_cache"), Only(False)),
        "migration_request": Only({}),
        "do_preprocess": Only(True, remedy="Send text that needs no chat template to /v1/completions."),
        "input_ids": Only(remedy="Send token ids to /generate, or as the `prompt` of /v1/completions."),
        "image_data": Only([], remedy="Put images in messages, or use /generate."),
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
    dict.fromkeys(("dynatemp_range", "xtc_probability", "mirostat", "dry_multiplier", "n_indent"), Only(0)),
    dict.fromkeys(("typical_p", "typ_p", "tfs_z"), _number(lambda share: share >= 1)),
    dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), _number(lambda limit: limit <= 0)),
    dict.fromkeys(("grammar_lazy", "post_sampling_probs"), Only(False)),
    dict.fromkeys(("response_fields", "preserved_tokens", "reasoning_budget_end_tags"), Only([])),
    {f"reasoning_budget_{name}": Only("") for name in ("message", "start_tag", "end_tag")},
    dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), Alias("thinking_token_budget")),
    {
        "grammar": Alias("structured_outputs", lambda gbnf: None if gbnf == "" else {"grammar": gbnf}),
        "json_schema": _format("json"),
        "logit_bias": Alias("logit_bias", _biases),
        "n_cmpl": Alias("n"),
        "adaptive_target": _number(lambda target: target < 0),
        "min_keep": Only(0, 1),
        "samplers": Only([], "", test=_is_usual_order, remedy="The samplers have a fixed order, so leave it out."),
        "reasoning_format": Only("auto", "deepseek"),
        "n_probs": Only(0, remedy="Use `logprobs`."),
        "return_tokens": Only(False, remedy="Use `return_token_ids`."),
    },
)
GENERATION = table(Options, BOOKKEEPING, PROMPT, _OPENAI, _VLLM, _LMDEPLOY, _LLAMA_CPP)

CACHE_MARKS = no_effect("cache_control prompt_cache_breakpoint")  # The prefix cache needs none.
DIRECT_CALLS: Table = {"allowed_callers": Only(test=lambda callers: isinstance(callers, list) and "direct" in callers)}
_PART = table(
    CACHE_MARKS,
    no_effect("id uuid signature closed data annotations"),
    dict.fromkeys(("image_url", "video_url"), table(Part)),
    {"input_audio": Only(remedy="Send text, images or video."), "file": Only(remedy="Send its text.")},
)
_CALL = table(no_effect("index"), {"function": no_effect("id parsed_arguments"), "custom": Only()})
_MESSAGE = table(
    CACHE_MARKS,
    no_effect("annotations parsed"),  # Clients send back all that a reply's message had.
    {"thinking": no_effect("signature")},
    {"content": _PART, "tool_calls": _CALL, "audio": Only(), "tools": Only([]), "task": Only()},
)
_TOOL = table(
    CACHE_MARKS,
    no_effect("defer_loading"),  # Every tool is shown.
    {"type": frozenset(["function"]), "function": table(Tool, no_effect("defer_loading"))},
)
_TOOL_CHOICE: Table = {"allowed_tools": read("mode tools"), "custom": Only()}
CONVERSATION = table(Conversation, {"messages": _MESSAGE, "tools": _TOOL, "tool_choice": _TOOL_CHOICE})


def is_built_in(tool: object) -> bool:
    """Clients offer such tools unasked. The model is not shown them, and so does not use them."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    if not isinstance(kind, str) or not _BUILT_IN_TOOL.fullmatch(kind):
        return False
    log_once("Requests offer the built-in tool %s, which the model is not shown.", kind)
    return True


def built_in_is_forced() -> RequestError:
    return fault("tool_choice", "forces a built-in tool, and this server has none. Offer a function in its place.")


def read_conversation(values: Json) -> Conversation:
    """That of a chat's body, with only those tools that the model may call."""
    tools, choice = values.get("tools"), values.get("tool_choice")
    if isinstance(tools, list) and tools:
        tools = [tool for tool in tools if not is_built_in(tool)]
        if is_built_in(choice) or (choice == "required" and not tools):
            raise built_in_is_forced()
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        narrowed = checked({"tools": tools, "tool_choice": choice}, _Narrowed)
        allowed, offered = narrowed.tool_choice.allowed_tools, [tool.function.name for tool in narrowed.tools]
        names = {tool.function.name for tool in allowed.tools if tool.function}
        check_allowed(names, offered)
        tools, choice = [tool for tool, name in zip(tools or (), offered, strict=True) if name in names], allowed.mode
    return checked(values | {"tools": tools, "tool_choice": choice}, Conversation)


def check_allowed(names: set[str], offered: Iterable[str]) -> None:
    if unknown := names.difference(offered):
        raise fault("tool_choice", f"allows {min(unknown)!r:.100}, which is not in `tools`. Add it, or leave it out.")


class _MaybeFunction(Struct):
    function: Named | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_MaybeFunction]


class _AllowedChoice(Struct):
    allowed_tools: _AllowedTools


class _Narrowed(Struct):
    tool_choice: _AllowedChoice
    tools: list[NamedTool] = []
