"""A checkpoint's `response_template`, streamed, beside transformers' own parser of a whole reply."""

import json

import pytest
from transformers.utils.chat_parsing import parse_response

from nybble.core.errors import EngineError, RequestError, StartupError
from nybble.core.messages import EngineOutput
from nybble.frontend.conversation import Conversation
from nybble.frontend.output_processor import join_deltas, make_parser
from nybble.frontend.params import Options, StructuredOutputsParams, checked
from nybble.frontend.tool_parsers import formats, response_template
from nybble.frontend.tool_parsers.parser import merge_content
from tests.frontend.tool_parsers.test_parser import in_parts
from tests.support.agent import add_marks
from tests.support.scripted import frontend_for
from tests.support.syntaxes import SYNTAXES, TOOLS, VOCABULARY_SIZE

AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
CALLS = {
    "open_pattern": r"\s*<\|(?:run|do)\|>(?P<name>\w+)",
    "close": "<|ran|>",
    "repeats": True,
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"\((?P<key>\w+) (?P<value>.*?)\)"},
    "transform": AS_CALL,
}
FIELDS = {"thinking": {"open": "<|muse|>", "close": "<|mused|>"}, "tool_calls": CALLS, "content": {}}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}<|run|>"
    "{{ c.function.name }}{% for k, v in c.function.arguments.items() %}({{ k }} {{ v }}){% endfor %}<|ran|>"
    "{% endfor %}{% endfor %}[assistant]{{ '<|muse|>' if opens }}"
)
CALLED = "<|run|>weather(city Oslo)(days [1, 2])(metric true)(zip 150)<|ran|>"


@pytest.fixture
def load(folder):
    def load(template=TEMPLATE, fields=FIELDS, **options):
        add_marks(folder, ["<|muse|>", "<|mused|>", "<|run|>", "<|ran|>"], template, special=True)
        config = json.loads((folder / "tokenizer_config.json").read_text())
        declared = {"start_anchor": "[assistant]", "fields": fields}
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"response_template": declared}))
        return frontend_for(folder, VOCABULARY_SIZE, 1024, **options)

    return load


def prompt_of(frontend, **fields):
    messages = [{"role": "user", "content": "Is [assistant]<|muse|> cold?"}]
    return frontend.render_chat(
        checked({"messages": messages, "tools": TOOLS} | fields, Conversation), parse_output=True
    )


def as_message(content):
    message = {kind: "".join(each.text for each in content if each.kind == kind) for kind in ("thinking", "text")}
    calls = [{"name": each.call.name, "arguments": json.loads(each.text)} for each in content if each.call]
    message |= {"content": message.pop("text"), "tool_calls": [{"type": "function", "function": f} for f in calls]}
    return {key: value for key, value in message.items() if value}


def stream(output, reply, size=1, is_truncated=False):
    parser = make_parser(output)
    pieces = [piece for part in in_parts(reply, size) for piece in parser.add(part)]
    return merge_content([*pieces, *parser.add("", is_last=True, is_truncated=is_truncated)])


def test_a_reply_is_read_as_transformers_reads_it(load):
    frontend = load()
    for opens, reply in [
        (False, f"<|muse|>\nSo  then.\n<|mused|> Let me <|look. \n{CALLED}\n<|run|>now<|ran|>"),
        (True, "So.<|mused|>Cold."),
        (True, "Cut sh"),
        (False, CALLED),
    ]:
        prompt = prompt_of(frontend, chat_template_kwargs={"opens": opens})
        expected = parse_response(
            reply, {"start_anchor": "[assistant]", "fields": FIELDS}, prefix=prompt.content, tools=TOOLS
        )
        for size in 1, 3, len(reply):
            assert as_message(stream(prompt.chat_format, reply, size)) == expected
        [choice] = frontend.process([prompt], Options(max_tokens=200))  # Its special tokens must reach the parser.
        tokens = frontend.tokenizer.encode(f"<|im_start|>{reply}<|im_end|>", add_special_tokens=False, field="")
        steps = (
            EngineOutput(request_id=0, token_ids=[each], finish="stop" if each == tokens[-1] else None)
            for each in tokens
        )
        assert as_message(join_deltas(list(map(choice.advance, steps))).content) == expected


def test_text_streams_and_a_call_that_is_cut_off_or_malformed_is_text(load):
    output = prompt_of(load()).chat_format
    assert [each.text for each in make_parser(output).add("<|muse|>So.<|mused|>It is")] == ["So.", "It is"]
    assert as_message(stream(output, CALLED.partition("(days")[0], is_truncated=True)) == {"content": "(city Oslo)"}
    frontend = load(fields=FIELDS | {"tool_calls": CALLS | {"content": "json", "content_args": {}}})
    assert as_message(stream(prompt_of(frontend).chat_format, "<|run|>now{oops<|ran|>")) == {"content": "{oops"}
    single = prompt_of(frontend, parallel_tool_calls=False).chat_format
    assert len(stream(single, "<|run|>now{}<|ran|>" * 2)) == 1


ENDLESS = r"(a|aa)+(?=\1\1b)"


@pytest.mark.parametrize(
    "calls",
    [
        CALLS | {"close_pattern": ENDLESS},
        CALLS | {"content_args": {"tag_pattern": f"{ENDLESS}(?P<key>b)"}},
        CALLS
        | {
            "content": "kv-lines",
            "content_args": {"value_parser": {"name": "xml-inline", "args": {"tag_pattern": ENDLESS}}},
        },
    ],
)
def test_a_regex_that_backtracks_without_end_fails_its_request(load, monkeypatch, calls):
    calls = {key: value for key, value in calls.items() if key != "close" or "close_pattern" not in calls}
    output = prompt_of(load(fields=FIELDS | {"tool_calls": calls})).chat_format
    monkeypatch.setattr(response_template, "MAX_SECONDS", 0.02)
    with pytest.raises(EngineError, match="takes too long"):
        stream(output, f"<|run|>now :{'a' * 200}!<|ran|>", 1000)


def test_a_prefill_cannot_make_the_library_take_quadratic_time(load, monkeypatch):
    def read(prefill):
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "<|run|>now{" + prefill}]
        return stream(prompt_of(frontend, messages=messages, continue_final_message=True).chat_format, "}<|ran|>")

    dialect = {"unquoted_keys": True, "string_delims": [["(", ")"]]}
    frontend = load(fields=FIELDS | {"tool_calls": CALLS | {"content": "json", "content_args": dialect}})
    monkeypatch.setattr(response_template, "MAX_SECONDS", 0.05)
    assert json.loads(read('a:(b"),c:"d"')[0].text) == {"a": 'b"', "c": "d"}
    for endless in '"' + '\\"' * 20_000, "(" * 100_000:
        with pytest.raises(EngineError, match="takes too long"):
            read(endless)
    monkeypatch.setattr(response_template, "_MAX_COPIED", 1000)
    assert [bool(read(f"a:[{'(),' * count}1]")[0].call) for count in (2, 100)] == [True, False]


@pytest.mark.parametrize("arguments", [{"tag_pattern": "("}, 3])
def test_a_template_with_a_fault_inside_a_field_is_ignored_at_the_start(load, caplog, arguments):
    frontend = load(fields={"content": {"content": "xml-inline", "content_args": arguments}})
    assert not prompt_of(frontend, tools=[]).chat_format.response_template
    assert "response_template is ignored" in caplog.text


def test_what_a_grammar_can_enforce_is_and_the_rest_is_refused(load):
    def grammar(frontend, options=None, **fields):
        return frontend.process([prompt_of(frontend, **fields)], options or Options())[0].request.sampling.grammar

    frontend, as_json = load(), Options(structured_outputs=StructuredOutputsParams(json_object=True))
    assert grammar(frontend, as_json, tools=[]).thinking.closing == "<|mused|>"
    assert "<tool_call>" in grammar(frontend, tool_choice="required").source
    with pytest.raises(RequestError, match="Leave out `strict`"):
        grammar(frontend, tools=[{"function": TOOLS[0]["function"] | {"strict": True}}])
    with pytest.raises(RequestError, match="thinking_token_budget"):
        grammar(
            load(fields={"thinking": {"open_pattern": "<a+>", "close": "</a>"}}),
            Options(thinking_token_budget=5),
            tools=[],
        )


def test_a_known_format_keeps_its_own_parser_only_if_the_template_agrees(load, caplog):
    quotes = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
    calls = CALLS | {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>"}
    thought = {"open": "<|channel>thought\n", "close": "<channel|>"}
    gemma = {"thinking": thought, "tool_calls": calls | {"content": "json", "content_args": quotes}, "content": {}}
    source = SYNTAXES["gemma4"].template
    output = prompt_of(load(source, gemma)).chat_format
    assert output.call_format is formats.GEMMA4 and not output.response_template
    assert prompt_of(load(source, gemma | {"content": {"open": "<say>"}})).chat_format.response_template
    assert not prompt_of(load(source, tool_call_parser="hermes")).chat_format.response_template
    assert not prompt_of(load(source, {"content": {"opens": 1}})).chat_format.response_template
    assert "response_template is ignored" in caplog.text


def test_a_template_of_bare_values_agrees_once_they_have_their_types(load):
    argument = {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key><arg_value>(?P<value>.*?)</arg_value>"}
    calls = CALLS | {"open_pattern": r"<tool_call>(?P<name>\w+)", "close": "</tool_call>", "content_args": argument}
    output = prompt_of(load(SYNTAXES["glm47"].template, {"tool_calls": calls, "content": {}})).chat_format
    assert output.call_format is formats.GLM47 and not output.response_template


def test_vllms_name_for_it_needs_a_checkpoint_that_has_one(folder, load):
    with pytest.raises(StartupError, match="has none"):
        frontend_for(folder, VOCABULARY_SIZE, 1024, reasoning_parser="hf")
    assert prompt_of(load(tool_call_parser="hf", reasoning_parser="hf")).chat_format.response_template
