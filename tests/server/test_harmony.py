"""gpt-oss's Harmony on the three chat APIs, through the official clients."""

import json
from types import SimpleNamespace

import openai
import pytest

from nybble.frontend.conversation import Conversation, Message
from nybble.frontend.output_processor import join_deltas
from nybble.frontend.params import Options, StructuredOutputsParams
from tests.support.scripted import frontend_for, scripted_server
from tests.support.syntaxes import SECOND, SYNTAXES, THOUGHT, TOOLS, VOCABULARY_SIZE, WEATHER, write_marked_tokenizer

NEXT, ANALYSIS, FINAL = "<|end|><|start|>assistant", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THINKS, PREAMBLE = ANALYSIS + THOUGHT + NEXT, f"<|channel|>commentary<|message|>One moment.{NEXT}"
ANSWER = f"{FINAL}Cold.<|return|>"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{SECOND}<|call|>"
QUESTION = [{"role": "user", "content": "Is Lima cold?"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Lima"]}}, "required": ["city"]}
CALLED = ("weather", {"city": "Lima"})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    write_marked_tokenizer(folder := tmp_path_factory.mktemp("harmony"), SYNTAXES["openai"].template)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    end = frontend_for(folder, VOCABULARY_SIZE, 64).tokenizer.encode("<|end|>", add_special_tokens=False, field="")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))  # As some GGUF files have it.
    frontend = frontend_for(folder, VOCABULARY_SIZE, 4096)
    with scripted_server(frontend) as (engine, http):
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http, max_retries=0)
        yield SimpleNamespace(engine=engine, http=http, client=client, frontend=frontend)


def chat(served, is_streamed, tools=False, **fields):
    """The thought, the text, the calls and the count of thinking tokens."""
    fields = {"model": "tiny", "messages": QUESTION, "tools": TOOLS if tools else openai.omit} | fields
    if is_streamed:
        chunks = list(
            served.client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
        )
        messages, usage = [chunk.choices[0].delta for chunk in chunks[:-1]], chunks[-1].usage
    else:
        reply = served.client.chat.completions.create(**fields)
        messages, usage = [reply.choices[0].message], reply.usage
    thought, text = ("".join(getattr(each, key, "") or "" for each in messages) for key in ("reasoning", "content"))
    parts = [call.function for each in messages for call in each.tool_calls or []]
    calls = [(parts[0].name, json.loads("".join(each.arguments for each in parts)))] if parts else []
    return thought, text, calls, usage.completion_tokens_details.reasoning_tokens if thought else 0


def responses(served, is_streamed, tools=False, **fields):
    fields = {"model": "tiny", "input": QUESTION, "tools": [{"type": "function", **WEATHER}] * tools} | fields
    reply = served.client.responses.create(**fields, stream=is_streamed)
    served.reply = reply = list(reply)[-1].response if is_streamed else reply
    thought = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
    return thought, reply.output_text, calls, reply.usage.output_tokens_details.reasoning_tokens


def messages(served, is_streamed, tools=False, **fields):
    import anthropic  # Takes seconds.

    client = anthropic.Anthropic(base_url=str(served.http.base_url), api_key="none", http_client=served.http)
    offered = [{"name": "weather", "input_schema": WEATHER["parameters"]}] * tools
    fields = {"messages": QUESTION, "tools": offered, "thinking": {"type": "adaptive"}} | fields
    if is_streamed:
        with client.messages.stream(model="tiny", max_tokens=200, **fields) as stream:
            served.reply = stream.get_final_message()
    else:
        served.reply = client.messages.create(model="tiny", max_tokens=200, **fields)
    blocks = served.reply.content
    thought, text = ("".join(getattr(each, key) for each in blocks if each.type == key) for key in ("thinking", "text"))
    calls = [(each.name, each.input) for each in blocks if each.type == "tool_use"]
    assert (served.reply.stop_reason == "tool_use") == bool(calls)
    return thought, text, calls, served.reply.usage.to_dict()["output_tokens_details"]["thinking_tokens"]


APIS = [chat, responses, messages]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_channels_become_thinking_text_and_calls(served, api, is_streamed):
    count = len(served.frontend.tokenizer.encode(THOUGHT, add_special_tokens=False, field=""))
    for script, tools, expected in [
        (THINKS + ANSWER, False, (THOUGHT, "Cold.", [], count)),
        (ANSWER, True, ("", "Cold.", [], 0)),
        (THINKS + PREAMBLE + CALL + "never read", True, (THOUGHT, "One moment.", [CALLED], count)),
        (f" to=functions.weather<|channel|>commentary json<|message|>{SECOND}<|call|>", True, ("", "", [CALLED], 0)),
    ]:
        served.engine.script = script
        assert api(served, is_streamed, tools) == expected


@pytest.mark.parametrize(
    ("api", "fields", "effort"),
    [
        (chat, {}, "medium"),
        (chat, {"reasoning_effort": "high"}, "high"),
        (chat, {"reasoning_effort": "minimal"}, "low"),
        (responses, {"reasoning": {"effort": "xhigh"}}, "high"),
        (messages, {"output_config": {"effort": "low"}}, "low"),
    ],
)
def test_each_api_sets_an_effort_that_the_model_knows(served, api, fields, effort):
    served.engine.script = ANSWER
    api(served, False, **fields)
    assert f"Reasoning: {effort}<" in served.engine.prompt and served.engine.prompt.endswith("?" + NEXT)


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (chat, {"reasoning_effort": "none"}),
        (responses, {"reasoning": {"effort": "none"}}),
        (messages, {"thinking": {"type": "disabled"}}),
    ],
)
def test_thinking_is_turned_off_by_an_empty_thought(served, api, fields):
    served.engine.script = ANSWER
    assert api(served, False, **fields) == ("", "Cold.", [], 0)
    assert "Reasoning: low" in served.engine.prompt and served.engine.prompt.endswith(ANALYSIS + NEXT)


def test_a_budget_ends_the_thought_and_no_other_can_follow(served):
    served.engine.script = f"{ANALYSIS}1234<|start|>assistant{ANSWER}"
    assert chat(served, False, extra_body={"thinking_token_budget": 4}) == ("1234", "Cold.", [], 4)
    served.engine.script = f"{ANALYSIS}1234<|start|>assistant{THINKS}{ANSWER}"
    assert chat(served, False, extra_body={"thinking_token_budget": 4})[0] == "1234" and served.engine.was_blocked


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (chat, {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}}),
        (responses, {"text": {"format": {"type": "json_schema", "name": "city", "schema": SCHEMA}}}),
        (messages, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ],
)
def test_a_format_holds_the_final_channel_and_leaves_calls_possible(served, api, fields):
    for header in THINKS + FINAL, FINAL, THINKS + "<|channel|>final <|constrain|>json<|message|>":
        served.engine.script = f"{header}{SECOND}<|return|>"
        assert api(served, False, **fields)[1] == SECOND and not served.engine.was_blocked
    served.engine.script = THINKS + CALL
    assert api(served, False, True, **fields)[2] == [CALLED]
    served.engine.script = THINKS + ANSWER
    assert "Cold" not in api(served, False, **fields)[1] and served.engine.was_blocked


def test_a_required_call_leaves_no_way_to_answer(served):
    served.engine.script = THINKS + CALL
    assert chat(served, True, True, tool_choice="required")[:3] == (THOUGHT, "", [CALLED])
    served.engine.script = THINKS + ANSWER
    assert chat(served, True, True, tool_choice="required")[1] == "" and served.engine.was_blocked


@pytest.mark.parametrize("api", APIS)
def test_the_thought_and_the_preamble_are_carried_across_a_call(served, api):
    served.engine.script = THINKS + PREAMBLE + CALL
    if api is chat:
        reply = served.client.chat.completions.create(model="tiny", messages=QUESTION, tools=TOOLS).choices[0]
        result = {"role": "tool", "tool_call_id": reply.message.tool_calls[0].id, "content": "Mild"}
        assert reply.finish_reason == "tool_calls"
        later = {"messages": [{"role": "developer", "content": "Be brief."}, *QUESTION, reply.message, result]}
    elif api(served, False, True) and api is responses:
        result = {"type": "function_call_output", "call_id": served.reply.output[-1].call_id, "output": "Mild"}
        later = {"instructions": "Be brief.", "input": [*QUESTION, *served.reply.output, result]}
    else:
        result = {"type": "tool_result", "tool_use_id": served.reply.content[-1].id, "content": "Mild"}
        turns = {"role": "assistant", "content": served.reply.content}, {"role": "user", "content": [result]}
        later = {"system": "Be brief.", "messages": [*QUESTION, *turns]}
    api(served, False, True, **later)
    assert served.engine.prompt.partition("<|end|>")[2] == (
        f"<|start|>developer<|message|>Be brief.<|end|><|start|>user<|message|>Is Lima cold?{NEXT}{THINKS}{PREAMBLE}"
        f" to=functions.weather<|channel|>commentary json<|message|>{SECOND}<|call|>"
        f"<|start|>functions.weather<|message|>Mild{NEXT}"
    )


def test_a_custom_tool_gets_the_text_that_the_model_wrote_in_place_of_json(served):
    served.engine.script = f"{THINKS}<|channel|>commentary to=functions.patch<|message|>*** Begin Patch<|call|>"
    reply = served.client.responses.create(model="tiny", input=QUESTION, tools=[{"type": "custom", "name": "patch"}])
    assert (reply.output[-1].type, reply.output[-1].input) == ("custom_tool_call", "*** Begin Patch")


def test_a_prefilled_answer_goes_on_in_the_final_channel(served):
    served.engine.script = " cold.<|return|>"
    assert messages(served, True, messages=[*QUESTION, {"role": "assistant", "content": "It is"}])[1] == " cold."
    assert served.engine.prompt.endswith(FINAL + "It is")


def test_an_unparsed_chat_keeps_its_headers_and_can_be_sent_back(served):
    """As `LLM.chat` asks for it."""

    def ask(*history, **options):
        prompt = served.frontend.render_chat(Conversation(messages=[Message("user", "Hi"), *history]))
        [choice] = served.frontend.process([prompt], Options(max_tokens=99, **options))
        return join_deltas(list(map(choice.advance, served.engine.outputs(choice.request)))).text

    served.engine.script = THINKS + ANSWER
    text = ask()
    assert text == f"{THINKS}{FINAL}Cold."
    served.engine.script = SECOND + "<|return|>"
    history = Message("assistant", text), Message("user", "Where?")
    assert ask(*history, structured_outputs=StructuredOutputsParams(json=SCHEMA)) == SECOND
    assert served.engine.prompt.endswith(f"Hi{NEXT}{FINAL}Cold.<|end|><|start|>user<|message|>Where?{NEXT}{FINAL}")
