import json

import openai
import pytest

JSON = {"content-type": "application/json"}
HELLO = [{"role": "user", "content": "Hello"}]
NAN, INFINITY, HUGE = float("nan"), float("inf"), 10**400
NO_SECOND_TOKEN = {"structured_outputs": {"regex": "a"}, "min_tokens": 2}

BAD_ANYWHERE = [
    *({"temperature": value} for value in (-1, 2.5, NAN, INFINITY, HUGE, "hot")),
    *({"n": value} for value in (0, 10**6)),
    *({"max_tokens": value} for value in (0, -2, 40_000, HUGE, 1.5)),
    *({"logit_bias": value} for value in ({"400": 1}, {"-1": 1}, {"a": 1}, {"1": NAN})),
    *({"allowed_token_ids": value} for value in ([], [400], [HUGE])),
    *({"stop": value} for value in ("", [""], ["x"] * 65, "\ud800", 5)),
    {"n": 2, "temperature": 0},
    {"min_tokens": 5, "max_tokens": 4},
    {"top_p": -0.1},
    {"repeat_penalty": 0},
    {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
    {"repetition_detection": {"max_pattern_size": 2}},
    {"repetition_detection": {"max_pattern_size": 2, "min_pattern_size": 3, "min_count": 2}},
    {"logprob_token_ids": [1]},
    {"truncation_side": "middle"},
    {"top_k": -2},
    {"min_p": 2},
    {"repetition_penalty": 0},
    {"repetition_penalty": INFINITY},
    {"frequency_penalty": 3},
    {"presence_penalty": NAN},
    {"stop_token_ids": [-1]},
    {"bad_words": [""]},
    {"prompt_logprobs": 21},
    {"priority": 2**63},
    {"cache_salt": "\udfff"},
    {"truncate_prompt_tokens": 0},
    {"best_of": 3},
    {"response_format": {"type": "json"}},
    {"structured_outputs": {"regex": "a("}},
    {"guided_choice": [1]},
    {"use_beam_search": True},
]
BAD_COMPLETIONS = [
    *({"prompt": value} for value in (None, "", [], [[]], [-1], [400], [HUGE], [1, "a"], "\ud800", ["a"] * 100_000)),
    {"logprobs": 21},
    {"suffix": "the end"},
]
BAD_CHATS = [
    *({"messages": value} for value in (None, [], "Hello", [{"content": "Hello"}], [{"role": "user"}])),
    {"messages": [{"role": "user", "content": "\ud800"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    {"max_completion_tokens": 40_000},
    {"top_logprobs": 2},
    {"top_logprobs": 21, "logprobs": True},
    {"tools": [{"type": "function", "function": {}}]},
    {"tool_choice": "required"},
    {"chat_template": "{{ 1 }}"},
    {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    {"continue_final_message": True, "add_generation_prompt": True},
]
CASES = [
    *(("/v1/completions", {"prompt": "Hello"}, bad) for bad in BAD_ANYWHERE + BAD_COMPLETIONS),
    *(("/v1/chat/completions", {"messages": HELLO}, bad) for bad in BAD_ANYWHERE + BAD_CHATS),
    ("/tokenize", {}, {"prompt": [1]}),
    ("/tokenize", {}, {"prompt": "x" * 5_000_000}),
    ("/detokenize", {}, {"tokens": [-1]}),
]


@pytest.mark.parametrize(("path", "good", "bad"), CASES, ids=[f"{path} {bad!a:.50}" for path, _, bad in CASES])
def test_a_bad_field_is_a_400_that_names_it_before_any_stream(server, path, good, bad):
    reply = server.post(path, content=json.dumps({"stream": True} | good | bad), headers=JSON)
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert (error["param"], error["type"], error["code"]) == (next(iter(bad)), "BadRequestError", 400)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000], ids=lambda body: body[:20])
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    reply = server.post("/v1/completions", content=body, headers=JSON)
    assert (reply.status_code, "JSON" in reply.json()["error"]["message"]) == (400, True)


def test_other_mistakes_have_the_same_shape(server):
    replies = [
        server.post("/v1/completions", content=b'{"prompt": "Hello"}', headers={"content-type": "text/plain"}),
        server.post("/v1/completions", {"prompt": "Hello", "model": "other"}),
        server.get("/nowhere"),
        server.get("/v1/completions"),
        server.post("/v1/completions", content=b" " * (32 * 2**20 + 1), headers=JSON),
    ]
    assert [reply.status_code for reply in replies] == [400, 404, 404, 405, 413]
    assert ["/v1" in reply.json()["message"] for reply in replies[1:3]].count(True) == 1
    assert all(reply.json()["error"]["code"] == reply.status_code for reply in replies)


def test_too_long_a_prompt_gives_the_true_counts(client):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 32768 tokens.* 33000 tokens"):
        client.completions.create(model="tiny", prompt="~" * 33_000, stream=True)


def test_constraints_that_leave_no_later_token_are_the_callers_fault(server):
    body = {"prompt": "Hello"} | NO_SECOND_TOKEN
    assert server.post("/v1/completions", body).status_code == 400
    _, error, done = server.post("/v1/completions", body | {"stream": True}).text.split("\n\n")[:-1]
    assert (json.loads(error.removeprefix("data: "))["error"]["code"], done) == (400, "data: [DONE]")
