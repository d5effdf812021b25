"""Tool calls and thinking in chat completions, through the official client."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.test_structured import HELLO, NO_THINKING, SCHEMA, Stop, chat, token

TOOLS = [
    {"type": "function", "function": {"name": "book", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
BOOK = {"type": "function", "function": {"name": "book"}}


def both_ways(server, **body):
    """The whole reply's choice, once the client has joined the stream to the same."""
    whole = ChatCompletion.model_validate_json(chat(server, **body).text, strict=True)
    events = chat(server, stream=True, **body).text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]
    chunks = [ChatCompletionChunk.model_validate_json(each[6:], strict=True).choices[0] for each in events]
    [choice] = whole.choices
    for field in "content", "reasoning", "reasoning_content":
        streamed = "".join(getattr(chunk.delta, field, None) or "" for chunk in chunks)
        assert streamed == (getattr(choice.message, field, None) or "")
    parts = [part for chunk in chunks for part in chunk.delta.tool_calls or []]
    for index, call in enumerate(choice.message.tool_calls or []):
        first, *rest = (part for part in parts if part.index == index)
        assert first.id and first.function.name == call.function.name
        assert not any(part.id or part.function.name for part in rest)
        assert "".join(part.function.arguments for part in (first, *rest)) == call.function.arguments
    assert chunks[-1].finish_reason == choice.finish_reason
    return choice


def test_a_named_tool_is_called_once_with_valid_arguments(agent):
    choice = both_ways(agent, tools=TOOLS, tool_choice=BOOK)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "book")
    Stop.model_validate_json(call.function.arguments)


def test_a_call_that_a_stop_string_cuts_is_not_offered_as_finished(agent):
    assert both_ways(agent, tools=TOOLS, tool_choice=BOOK, stop="nights").finish_reason == "stop"


def test_calls_come_in_parallel_unless_that_is_turned_off(agent):
    eager = {"tools": TOOLS[1:], "tool_choice": "required", "logit_bias": {token(agent, "\n"): 100}, "max_tokens": 150}
    several = both_ways(agent, **eager)
    assert len({call.id for call in several.message.tool_calls}) > 2 and several.finish_reason == "length"
    one = both_ways(agent, **eager, parallel_tool_calls=False)
    assert [json.loads(call.function.arguments) for call in one.message.tool_calls] == [{}]
    assert one.finish_reason == "tool_calls"


def test_with_auto_only_strict_tools_are_held_and_what_is_no_call_is_text(agent):
    marks = {"logit_bias": {token(agent, "<tool_call>"): 100}, "max_tokens": 90}
    for fields in {}, {"tool_choice": "none"}:
        assert both_ways(agent, tools=TOOLS, **marks, **fields).message.content == "<tool_call>" * 90
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    Stop.model_validate_json(both_ways(agent, tools=strict, **marks).message.tool_calls[0].function.arguments)


def test_the_clients_own_message_and_a_result_can_be_fed_back(agent):
    with agent.client() as client:
        asked = {"model": "tiny", "tools": TOOLS, "extra_body": NO_THINKING}
        with client.chat.completions.stream(
            messages=HELLO, tool_choice=BOOK, **asked | {"tools": [strict(TOOLS[0])]}
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        [call] = message.tool_calls
        history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "Booked"}]
        asked["extra_body"] = NO_THINKING | {"return_token_ids": True}
        reply = client.chat.completions.create(messages=history, max_tokens=1, **asked)
    prompt = agent.post("/detokenize", {"tokens": reply.prompt_token_ids}).json()["prompt"]
    assert json.dumps(json.loads(call.function.arguments), ensure_ascii=False) in prompt and "Booked" in prompt


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


@pytest.mark.parametrize("opener", ["the model", "the template"])
def test_thinking_is_kept_apart_and_within_its_budget(agent, opener):
    likes = {token(agent, "a"): 50, token(agent, "<think>"): 100 if opener == "the model" else -100}
    fields = {"enable_thinking": True, "chat_template_kwargs": {"opens": opener == "the template"}, "logit_bias": likes}
    thought = "<think>" * 4 if opener == "the model" else "aaaa"
    message = both_ways(agent, **fields, thinking_token_budget=4, guided_choice=["yes"]).message
    assert (message.reasoning, message.reasoning_content, message.content) == (thought, thought, "yes")
    message = both_ways(agent, **fields, thinking_token_budget=4, tools=TOOLS, tool_choice=BOOK).message
    assert message.reasoning == thought and len(message.tool_calls) == 1
    message = both_ways(agent, **fields, thinking_token_budget=4, max_tokens=9, include_reasoning=False).message
    assert message.content.startswith(thought[: len(thought) // 4] * 3) and not hasattr(message, "reasoning")


def test_llama_cpps_reasoning_format_of_none_leaves_thinking_in_the_text(agent):
    likes = {token(agent, "<think>"): 100}
    fields = {"enable_thinking": True, "logit_bias": likes, "reasoning_format": "none", "thinking_token_budget": 1}
    message = both_ways(agent, **fields, guided_choice=["yes"]).message
    assert message.content.replace("\n", "") == "<think><think></think>yes" and not hasattr(message, "reasoning")
    reply = agent.post(
        "/v1/chat/completions", fields | {"messages": [{"role": "user", "content": "a"}], "tools": TOOLS}
    )
    assert reply.json()["param"] == "reasoning_format"


def test_with_thinking_off_the_marks_are_text(agent):
    message = both_ways(agent, logit_bias={token(agent, "<think>"): 100}, max_tokens=2).message
    assert message.content == "<think><think>" and not hasattr(message, "reasoning")


def function(**fields):
    return [{"type": "function", "function": {"name": "f"} | fields}]


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("tools", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}),
        ("tools", {"tools": function(name='a"b')}),
        ("tools", {"tools": function() * 2}),
        ("tools", {"tools": function(parameters=[])}),
        ("tools", {"tools": function(parameters={"type": "string"}), "tool_choice": "required"}),
        ("tools", {"tools": function(parameters={"properties": {"a": {"minItems": 10**9}}}, strict=True)}),
        ("tools", {"tools": function(parameters={"properties": {"a": {"type": "text"}}}, strict=True)}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": function(), "tool_choice": BOOK}),
        ("tool_choice", {"tools": function(), "tool_choice": "always"}),
        ("thinking_token_budget", {"thinking_token_budget": -2}),
    ],
)
def test_a_mistake_names_its_field(agent, field, body):
    reply = chat(agent, stream=True, **body)
    assert reply.status_code == 400 and reply.json()["param"] == field and field in reply.json()["message"]
