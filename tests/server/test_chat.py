import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello, 世界!"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def chat(client, messages=MESSAGES, extra=None, **fields):
    extra = {"ignore_eos": True, "return_token_ids": True, **(extra or {})}
    return client.chat.completions.create(model="alias", messages=messages, extra_body=extra, **fields)


def test_greedy_text_and_logprobs_are_transformers(client, oracle):
    reply = chat(client, temperature=0, max_tokens=1, max_completion_tokens=8, logprobs=True, top_logprobs=2)
    ChatCompletion.model_validate(reply.to_dict())
    prompt = oracle.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected, (choice,) = oracle.greedy(prompt, 8), reply.choices
    assert (reply.model, reply.prompt_token_ids, choice.token_ids) == ("tiny", prompt, expected)
    assert choice.message.content == oracle.tokenizer.decode(expected, skip_special_tokens=True)
    rows = oracle.logprobs(prompt + expected)[len(prompt) - 1 : -1]
    for row, position in zip(rows, choice.logprobs.content, strict=True):
        assert [top.logprob for top in position.top_logprobs] == pytest.approx(row.topk(2).values.tolist(), abs=2e-3)
        assert (position.token, position.logprob) == (position.top_logprobs[0].token, position.top_logprobs[0].logprob)


def test_a_stream_joins_to_the_unstreamed_reply(client):
    fields = {"n": 2, "seed": 5, "max_tokens": 80}
    whole, chunks = chat(client, **fields), list(chat(client, **fields, stream=True))
    assert len({ChatCompletionChunk.model_validate(chunk.to_dict()).id for chunk in chunks}) == 1
    for choice in whole.choices:
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [delta.role for delta in deltas] == ["assistant"] + [None] * 79
        assert "".join(delta.content for delta in deltas) == choice.message.content


def test_the_bytes_of_logprobs_spell_the_text(client, oracle):
    parts_of_a_character = {"allowed_token_ids": oracle.tokenizer.encode("é")}
    (choice,) = chat(client, extra=parts_of_a_character, seed=1, temperature=2, max_tokens=60, logprobs=True).choices
    spelled = bytes(byte for position in choice.logprobs.content for byte in position.bytes)
    assert "é" in choice.message.content
    assert spelled.decode(errors="replace") == choice.message.content


def test_prompt_logprobs_are_at_the_top_level(client):
    reply = chat(client, extra={"prompt_logprobs": 0}, max_tokens=1)
    assert [entry and int(*entry) for entry in reply.prompt_logprobs] == [None, *reply.prompt_token_ids[1:]]


def test_an_open_message_is_continued_and_echoed(client, oracle):
    begun = [*MESSAGES, {"role": "assistant", "content": "Once upon"}]
    reply = chat(client, begun, {"continue_final_message": True, "echo": True}, max_tokens=2)
    assert oracle.tokenizer.decode(reply.prompt_token_ids).endswith("assistant\nOnce upon")
    assert reply.choices[0].message.content.startswith("Once upon")


def test_tools_that_may_not_be_called_are_accepted(client):
    assert chat(client, tools=TOOLS, tool_choice="none", max_tokens=1).usage.completion_tokens == 1


def test_tokenize_agrees_with_transformers_and_detokenize_undoes_it(server, oracle):
    text = oracle.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    tokens = oracle.tokenizer.encode(text)
    entries = oracle.tokenizer.convert_ids_to_tokens(tokens)
    expected = {"count": len(tokens), "max_model_len": 32768, "tokens": tokens, "token_strs": entries}
    assert server.post("/tokenize", {"messages": MESSAGES, "return_token_strs": True}).json() == expected
    assert server.post("/tokenize", {"prompt": text}).json() == expected | {"token_strs": None}
    assert server.post("/detokenize", {"tokens": tokens}).json() == {"prompt": text}
