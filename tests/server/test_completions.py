import pytest
from openai.types import Completion

PROMPT = "The quick brown fox"


def complete(client, prompt=PROMPT, **fields):
    """Any field may be given: those that OpenAI lacks go in the body too."""
    body = {"ignore_eos": True, "return_token_ids": True, **fields}
    return client.completions.create(model="tiny", prompt=prompt, stream=body.pop("stream", False), extra_body=body)


@pytest.fixture
def letters(oracle):
    """Options that make the model write a repeatable text with one letter a token."""
    return {"allowed_token_ids": oracle.tokenizer.convert_tokens_to_ids(list("abcdefgh")), "seed": 1, "temperature": 2}


def test_greedy_text_and_logprobs_are_transformers(client, oracle):
    reply = complete(client, temperature=0, logprobs=3, return_tokens_as_token_ids=True)
    Completion.model_validate(reply.to_dict())
    prompt = oracle.tokenizer.encode(PROMPT)
    expected, (choice,) = oracle.greedy(prompt, 16), reply.choices
    assert (choice.prompt_token_ids, choice.token_ids, choice.finish_reason) == (prompt, expected, "length")
    assert choice.text == oracle.tokenizer.decode(expected, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 16)
    rows = oracle.logprobs(prompt + expected)[len(prompt) - 1 : -1]
    for row, top in zip(rows, choice.logprobs.top_logprobs, strict=True):
        best = {f"token_id:{token}": float(row[token]) for token in row.topk(3).indices}
        assert top == pytest.approx(best, abs=2e-3)


def test_echo_scores_a_prompt_without_generating(client, oracle):
    (choice,) = complete(client, echo=True, max_tokens=0, logprobs=1, prompt_logprobs=2).choices
    prompt = oracle.tokenizer.encode(PROMPT)
    rows = oracle.logprobs(prompt)
    expected = [float(rows[at, token]) for at, token in enumerate(prompt[1:])]
    assert choice.text == "".join(choice.logprobs.tokens) == PROMPT
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=2e-3)
    assert choice.prompt_logprobs[0] is None
    for row, token, entries in zip(rows, prompt[1:], choice.prompt_logprobs[1:], strict=False):
        assert set(map(int, entries)) == {token, *row.topk(2).indices.tolist()}
        assert entries[str(token)]["rank"] == 1 + (row > row[token]).sum()


def test_offsets_point_at_their_tokens(client, letters):
    (choice,) = complete(client, "你好 fox", echo=True, logprobs=0, **letters).choices
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert offsets[:6] == [0, 0, 0, 1, 1, 1]
    assert all(choice.text.startswith(token, at) for token, at in zip(tokens[6:], offsets[6:], strict=True))


def test_a_stream_joins_to_the_unstreamed_reply(client):
    fields = {"prompt": [PROMPT, [7, 8, 9]], "n": 2, "seed": 3, "max_tokens": 60, "logprobs": 2, "echo": True}
    whole = complete(client, **fields)
    *chunks, last = complete(client, **fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({choice.text for choice in whole.choices}) == 4
    assert whole.usage.prompt_tokens == len(whole.choices[0].prompt_token_ids) + 3
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * 59 + ["length"]
        for name in ("tokens", "text_offset"):
            assert [x for part in parts for x in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_ends_the_text_across_tokens(client, letters, keep):
    text = complete(client, **letters).choices[0].text
    stop = text[7:11]
    end = text.index(stop) + 4
    fields = {**letters, "stop": ["zz", stop], "include_stop_str_in_output": keep, "max_tokens": 30_000}
    reply = complete(client, **fields)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text[: end if keep else end - 4], "stop", stop)
    assert reply.usage.completion_tokens == end
    assert "".join(chunk.choices[0].text for chunk in complete(client, **fields, stream=True)) == choice.text


def test_a_stop_token_is_counted_but_not_shown(client, letters):
    (free,) = complete(client, **letters).choices
    stop = free.token_ids[5]
    at = free.token_ids.index(stop)
    (choice,) = complete(client, **letters, stop_token_ids=[stop]).choices
    assert (choice.text, choice.token_ids, choice.stop_reason) == (free.text[:at], free.token_ids[: at + 1], stop)


@pytest.mark.parametrize("end_token", [0, 2])
def test_every_end_token_stops_but_not_before_min_tokens(client, end_token):
    (choice,) = complete(client, logit_bias={end_token: 100}, min_tokens=3, ignore_eos=False).choices
    assert (choice.token_ids[3:], choice.finish_reason, choice.stop_reason) == ([end_token], "stop", None)


def test_special_tokens_are_shown_on_request(client):
    fields = {"allowed_token_ids": [1], "max_tokens": 2}
    assert complete(client, **fields).choices[0].text == ""
    assert complete(client, **fields, skip_special_tokens=False).choices[0].text == "<|im_start|>" * 2


def test_ids_that_the_tokenizer_lacks_have_no_text(client):
    (choice,) = complete(client, [399], allowed_token_ids=[398], max_tokens=1, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("", ["token_id:399", "token_id:398"])


def test_a_bad_word_never_appears(client, letters):
    word = complete(client, **letters).choices[0].text[0]
    assert word not in complete(client, **letters, bad_words=[word], max_tokens=50).choices[0].text


def test_usage_reports_cached_tokens_within_one_salt(client):
    def cached(salt):
        return complete(client, list(range(100, 140)), max_tokens=1, cache_salt=salt).usage.prompt_tokens_details

    assert [cached(salt).cached_tokens for salt in ("a", "a", "b")] == [0, 32, 0]


def test_usage_can_come_with_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(client, max_tokens=3, stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


def test_nulls_unknown_fields_and_a_missing_model_are_accepted(server):
    harmless = {"n": None, "stop": None, "stream": None, "user": "me", "best_of": 1, "suffix": "", "request_id": "7"}
    reply = server.post("/v1/completions", {"prompt": PROMPT, "response_format": {"type": "text"}, **harmless})
    assert (reply.json()["id"], reply.json()["model"]) == ("cmpl-7", "tiny")
