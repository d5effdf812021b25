"""Each field of a request is honoured, or cannot change the answer, or is refused."""

import json
import logging
from importlib import import_module
from typing import Literal, get_args, get_origin

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor
from typing_extensions import get_type_hints, is_typeddict

from nybble.compat import field_rules
from nybble.core.errors import RequestError
from nybble.server.apis import lmdeploy, pooling, tokens
from nybble.server.apis.chat import CHAT_FIELDS, is_built_in
from nybble.server.apis.completions import COMPLETION_FIELDS
from nybble.server.apis.messages import MESSAGES_FIELDS
from nybble.server.apis.responses import RESPONSES_FIELDS

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO},
    "/generate": {"prompt": "Hello"},
}
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}
SCHEMAS = {"input_schema"}
# What llama.cpp's clients send when nothing was changed in them.
LLAMA_CPP_DEFAULTS = json.loads(
    """{"n_predict": -1, "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "xtc_probability": 0.0, "xtc_threshold": 0.1,
    "typical_p": 1.0, "typ_p": 1, "tfs_z": 1, "top_n_sigma": -1, "repeat_last_n": 64, "repeat_penalty": 1.0,
    "dry_multiplier": 0.0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1, "mirostat": 0,
    "dry_sequence_breakers": ["\\n", ":"], "mirostat_tau": 5.0, "mirostat_eta": 0.1, "adaptive_target": -1.0,
    "adaptive_decay": 0.9, "n_keep": 0, "n_discard": 0, "n_probs": 0, "min_keep": 0, "grammar": "", "lora": [],
    "grammar_lazy": false, "grammar_triggers": [], "preserved_tokens": [], "logit_bias": [], "cache_prompt": true,
    "id_slot": -1, "timings_per_token": true, "return_progress": true, "reasoning_format": "auto", "seed": -1,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}"""
)


def ask(server, path, **fields):
    return server.post(path, BODIES[path] | {"max_tokens": 12, "temperature": 0} | fields)


def text(server, path, **fields):
    reply = ask(server, path, **fields)
    assert reply.status_code == 200, reply.text
    match reply.json():
        case {"choices": [{"message": {"content": found}} | {"text": found}]} | {"content": [{"text": found}]}:
            return found
        case {"output": [{"content": [{"text": found}]}]} | {"text": str(found)}:
            return found
    raise AssertionError(reply.text)


def chunks(server, path, **fields):
    events = ask(server, path, stream=True, **fields).text.split("\n\n")[:-2]
    return [json.loads(each.removeprefix("data: ")) for each in events]


def within(hint, wanted):
    if wanted(hint):
        return [hint]
    return [found for each in get_args(hint) for found in within(each, wanted)]


def types_of(record):
    literals = within(get_type_hints(record).get("type"), lambda hint: get_origin(hint) is Literal)
    return {value for literal in literals for value in get_args(literal)}


def unclassified(record, rules, path=""):
    """The paths of a client's parameters that a table lacks. Objects of a type that it lacks are refused as a whole."""
    if isinstance(kinds := rules.get("type"), frozenset) and types_of(record) and not types_of(record) & kinds:
        return set()
    missing = set()
    for name, hint in get_type_hints(record).items():
        if (rule := rules.get(name)) is None:
            missing.add(path + name)
        elif (rule == "read" or isinstance(rule, dict)) and name not in SCHEMAS:
            for inner in within(hint, is_typeddict):
                missing |= unclassified(inner, {} if rule == "read" else rule, f"{path}{name}.")
    return missing


def parameters(module):
    return [each for each in vars(import_module(module)).values() if is_typeddict(each) and each.__module__ == module]


@pytest.mark.parametrize(
    ("module", "rules"),
    [
        ("openai.types.chat.completion_create_params", CHAT_FIELDS),
        ("openai.types.completion_create_params", COMPLETION_FIELDS),
        ("openai.types.embedding_create_params", pooling.VECTOR_FIELDS),
        ("openai.types.responses.response_create_params", RESPONSES_FIELDS),
        ("openai.types.responses.input_token_count_params", RESPONSES_FIELDS),
        ("anthropic.types.message_create_params", MESSAGES_FIELDS),
        ("anthropic.types.message_count_tokens_params", MESSAGES_FIELDS),
        ("anthropic.types.beta.message_create_params", MESSAGES_FIELDS),
        ("anthropic.types.beta.message_count_tokens_params", MESSAGES_FIELDS),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_every_parameter_of_the_official_clients_is_classified(module, rules):
    bodies = [each for each in parameters(module) if "model" in each.__annotations__ and "Params" in each.__name__]
    assert bodies
    assert set().union(*(unclassified(body, rules) for body in bodies)) - SENT_AS_HEADERS == set()
    assert "model" in unclassified(bodies[0], {})


@pytest.mark.parametrize("module", ["openai.types.responses.tool_param", "anthropic.types.beta.beta_tool_union_param"])
def test_every_tool_of_the_official_clients_is_the_users_own_or_known_as_built_in(module):
    union = getattr(import_module(module), "ToolParam" if "openai" in module else "BetaToolUnionParam")
    kinds = set().union(*map(types_of, within(union, is_typeddict)))
    assert len(kinds) > 10
    assert {kind for kind in kinds if not is_built_in({"type": kind})} <= {"function", "namespace", "custom"}


@pytest.mark.parametrize("path", BODIES)
def test_neutral_values_and_hints_change_nothing(server, path):
    expected = text(server, path)
    hints = {"verbosity": "low", "user": "a", "store": True, "watermarking": False, "repetition_ngram_size": 0}
    assert text(server, path, **LLAMA_CPP_DEFAULTS, **hints) == expected
    assert text(server, path, temperature=2, top_p=0) == expected
    assert not [name for name in LLAMA_CPP_DEFAULTS | hints if f"'{name}'" in server.log]


@pytest.mark.parametrize(
    "rules", [CHAT_FIELDS, COMPLETION_FIELDS, RESPONSES_FIELDS, MESSAGES_FIELDS, lmdeploy.GENERATE_FIELDS]
)
def test_what_would_change_the_answer_is_refused_by_name(rules):
    samplers = {"mirostat": 2, "dry_multiplier": 0.8, "typical_p": 0.9, "xtc_probability": 0.5, "top_n_sigma": 1}
    others = {"samplers": "tk", "lora": [{"id": 0, "scale": 1}], "n_probs": 3, "repetition_ngram_size": 3}
    others |= {"do_preprocess": False, "with_cache": True}
    for name, value in (samplers | others | {"vllm_xargs": {"a": 1}, "moderation": {"model": "a"}}).items():
        with (
            pytest.raises(RequestError, match=f"`{name}` is not supported") as raised,
            field_rules.applied(rules, {name: value}),
        ):
            pass
        assert raised.value.field == name


@pytest.mark.parametrize(
    ("rules", "body", "place"),
    [
        (CHAT_FIELDS, {"messages": [*HELLO, {"role": "assistant", "audio": {"id": "a"}}]}, "messages[1].audio"),
        (RESPONSES_FIELDS, {"tools": [{"type": "function", "allowed_callers": []}]}, "tools[0].allowed_callers"),
        (pooling.VECTOR_FIELDS, {"padding": "max_length"}, "padding"),
        (pooling.RERANK_FIELDS, {"max_tokens_per_doc": 5}, "max_tokens_per_doc"),
        (tokens.TOKENIZE_FIELDS, {"parse_special": False}, "parse_special"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_the_place(rules, body, place):
    with pytest.raises(RequestError) as raised, field_rules.applied(rules, body):
        pass
    assert str(raised.value).startswith(f"`{place}` is not supported")


@pytest.mark.parametrize(
    ("path", "tool", "forced", "more"),
    [
        (CHAT, {"type": "web_search"}, ["required"], {}),
        (RESPONSES, {"type": "web_search"}, ["required", {"type": "web_search"}], {"text": {"verbosity": "low"}}),
        (
            MESSAGES,
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
            [{"type": "any"}, {"type": "tool", "name": "web_search"}],
            {},
        ),
    ],
)
def test_a_built_in_tool_is_left_out_unless_it_is_forced(server, path, tool, forced, more):
    assert text(server, path, tools=[tool], **more) == text(server, path)
    for choice in forced:
        assert "forces a built-in tool" in ask(server, path, tools=[tool], tool_choice=choice).text
    assert ask(server, path, tools=[{"type": "funtcion", "name": "a"}]).status_code == 400


def test_allowed_tools_are_the_only_ones_that_a_chat_shows(agent):
    tools = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    prompt = ask(agent, CHAT, tools=tools, tool_choice=choice, return_prompt_text=True).json()["prompt_text"]
    assert "second" in prompt and "first" not in prompt
    assert "allows 'second'" in ask(agent, CHAT, tools=tools[:1], tool_choice=choice).text


@pytest.mark.parametrize("path", BODIES)
def test_llama_cpps_grammar_and_schema_hold_the_answer(server, path):
    assert text(server, path, grammar='root ::= "yes" | "no"') in ("yes", "no")
    assert text(server, path, json_schema={"enum": [7, 8]}).strip() in ("7", "8")
    assert "`grammar` is not valid GBNF" in ask(server, path, grammar="root ::= missing").text
    assert "`grammar` or `json_schema`, not both" in ask(server, path, grammar='root ::= "a"', json_schema={}).text


def test_a_schema_with_501_optional_properties_is_streamed_to_its_end(server):
    properties = {f"p{number}": {"const": number} for number in range(501)}
    schema = {"type": "object", "properties": properties, "required": ["p500"], "additionalProperties": False}
    choices = [chunk["choices"][0] for chunk in chunks(server, TEXT, json_schema=schema, max_tokens=20_000)]
    assert json.loads("".join(choice["text"] for choice in choices))["p500"] == 500


def test_other_spellings_are_honoured(server):
    schema = {"const": {"a": 1}}
    for fields in (
        {"response_format": {"type": "json_object", "schema": schema}},
        {"response_format": {"type": "json_object"}, "json_schema": schema},
    ):
        assert json.loads(text(server, CHAT, max_tokens=99, **fields)) == {"a": 1}
    for name in "n_predict", "max_completion_tokens":
        assert ask(server, TEXT, ignore_eos=True, **{name: 3}).json()["usage"]["completion_tokens"] == 3
    reply = ask(server, TEXT, logit_bias=[[70, 100], [71, False]], return_token_ids=True).json()
    assert set(reply["choices"][0]["token_ids"]) == {70}


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_a_limit_of_minus_one_is_none(server, path, name):
    ends = {"allowed_token_ids": [70], "repetition_detection": {"max_pattern_size": 1, "min_count": 20}}
    reply = ask(server, path, **{"max_tokens": None, name: -1}, **ends, truncate_prompt_tokens=-1)
    assert reply.json()["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize("window", [None, 3])
def test_repeat_penalty_counts_the_last_tokens_as_llama_cpp_does(server, oracle, window):
    prompt = list(range(5, 395, 2))
    expected = list(prompt)
    for _ in range(5):
        logits = oracle.model(torch.tensor([expected])).logits[:, -1]
        recent = torch.tensor([expected[-(window or 64) :]])
        expected.append(int(RepetitionPenaltyLogitsProcessor(0.4)(recent, logits).argmax()))
    fields = {"repeat_penalty": 0.4, "repeat_last_n": window, "max_tokens": 5, "return_token_ids": True}
    assert ask(server, TEXT, prompt=prompt, **fields).json()["choices"][0]["token_ids"] == expected[len(prompt) :]


def test_named_tokens_get_their_logprobs_and_the_prompt_comes_back(server, oracle):
    named, prompt = (
        list(range(300, 330)),
        oracle.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False),
    )
    fields = {"logprob_token_ids": named, "return_tokens_as_token_ids": True, "return_prompt_text": True}
    row = oracle.logprobs(oracle.tokenizer.encode(prompt))[-1]
    expected = {f"token_id:{id}": pytest.approx(row[id].item(), abs=1e-3) for id in [int(row.argmax()), *named]}
    streamed = chunks(server, CHAT, logprobs=True, **fields)
    for reply in ask(server, CHAT, logprobs=True, top_logprobs=2, **fields).json(), streamed[0]:
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        assert [(each["token"], each["logprob"]) for each in top] == list(expected.items())
        assert reply["prompt_text"] == prompt
    assert not any("prompt_text" in chunk for chunk in streamed[1:])
    assert (
        ask(server, TEXT, prompt=prompt, logprobs=1, **fields).json()["choices"][0]["logprobs"]["top_logprobs"][0]
        == expected
    )


def test_a_loop_ends_the_reply_on_every_api(server):
    loop = {"allowed_token_ids": [70], "repetition_detection": {"max_pattern_size": 2, "min_count": 4}}
    before = server.metric("request_success_total", finished_reason="repetition")
    whole, streamed = ask(server, CHAT, **loop).json(), chunks(server, TEXT, **loop)
    assert whole["usage"]["completion_tokens"] == len(streamed) == 4
    for [choice] in whole["choices"], streamed[-1]["choices"]:
        assert (choice["finish_reason"], choice["stop_reason"]) == ("repetition", "repetition_detected")
    assert ask(server, RESPONSES, **loop).json()["status"] == "incomplete"
    assert ask(server, MESSAGES, **loop).json()["stop_reason"] == "max_tokens"
    assert server.metric("request_success_total", finished_reason="repetition") == before + 4


def test_an_unknown_field_is_logged_once_on_every_route_and_never_its_value(agent):
    server = agent  # Another test sends the usual one more unknown names than are logged.
    others = {
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
        "/v1/encode": {"input": "a"},
        "/v1/embeddings": {"input": "a"},
        "/rerank": {"query": "a", "documents": ["b"]},
        "/v1/messages/count_tokens": {"messages": HELLO},
    }
    for path, body in [*(BODIES | others).items()] * 2:
        server.post(path, body | {"max_tokens": 1, f"odd{path}": "secret value"})
    assert [server.log.count(f"'odd{path}'") for path in BODIES | others] == [1] * len(BODIES | others)
    assert "secret value" not in server.log


def test_unknown_names_cannot_forge_lines_or_fill_memory(monkeypatch, caplog):
    monkeypatch.setattr(field_rules, "_logged", set())
    body = {"a\nERROR \x1b[0m\u2028": 1, "b" * 10**6: 1, "messages": [{"role": "user", "odd": 1}] * 2}
    with caplog.at_level(logging.WARNING), field_rules.applied(CHAT_FIELDS, body | {str(n): n for n in range(5000)}):
        lines = caplog.messages
    assert len(lines) == field_rules.MAX_LOGGED_NAMES + 1 and "'messages[].odd'" in lines[2]
    assert all(line.isprintable() and len(line) < 200 for line in lines)
