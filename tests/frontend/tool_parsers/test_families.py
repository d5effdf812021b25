"""Each newer family from its template alone: a reply is read, allowed by the grammars, and shown again as written."""

import dataclasses
import json
import random
from pathlib import Path

import pytest

from nybble.core.errors import RequestError
from nybble.core.reasoning import REASONING_PARSERS
from nybble.core.settings import Settings
from nybble.frontend.chat_template.renderer import ChatTemplate, load_chat_template
from nybble.frontend.conversation import Conversation
from nybble.frontend.output_processor import make_parser
from nybble.frontend.params import StructuredOutputsParams, checked
from nybble.frontend.tool_parsers import formats
from nybble.frontend.tool_parsers.cursor import Cursor
from nybble.frontend.tool_parsers.formats import TOOL_PARSERS
from nybble.frontend.tool_parsers.parser import OutputFormat, merge_content
from nybble.frontend.tool_parsers.tools import make_tool_set
from tests.frontend.tool_parsers.test_grammar import Monkey
from tests.frontend.tool_parsers.test_parser import TOOLS as MANY_TYPES
from tests.frontend.tool_parsers.test_parser import decoded, in_parts, read
from tests.support.syntaxes import ARGUMENTS, DSML, SECOND, SYNTAXES, THOUGHT, TOOLS, write_marked_tokenizer

PUBLISHED = Path(__file__).parents[4] / "shared" / "templates"
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it cold?"}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
NEXT, ANALYSIS, FINAL = "<|end|><|start|>assistant", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
BARE = "glm45", "glm47", "minimax_m2", "deepseek_v32", "seed_oss", "gemma4"  # Their strings have no escapes.


@pytest.fixture(scope="module")
def monkey(tmp_path_factory):
    write_marked_tokenizer(folder := tmp_path_factory.mktemp("marks"))
    return Monkey(folder)


def ask(template, messages=QUESTION, **fields):
    """The prompt, and the format of its output."""
    asked = checked({"messages": messages, "tools": TOOLS, "enable_thinking": True} | fields, Conversation)
    prompt = template.render(asked)
    return prompt, template.output_format(asked, prompt, parse_tool_calls=True)


def summary(content):
    return content and [json.loads(each.text) if each.call else (each.kind, each.text) for each in content]


def check_round_trip(monkey, source, reply, expected):
    template = ChatTemplate(monkey.tokenizer, source, Settings(model="any"))
    for fields in {"tool_choice": "required"}, {"tools": STRICT}, {}:
        prompt, output = ask(template, **fields)
        content = monkey.recite(output, reply.lstrip("\n") if "tool_choice" in fields else reply)
        assert summary(content) == expected, fields
    thought = "".join(each.text for each in content if each.kind == "thinking")
    calls = [each for each in content if each.call]
    made = [{"id": each.call.id, "function": {"name": each.call.name, "arguments": each.text}} for each in calls]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": "Snow"} for each in made]
    later, _ = ask(template, [*QUESTION, {"role": "assistant", "reasoning": thought, "tool_calls": made}, *results])
    assert later.count("Snow") == len(calls)
    # Text beside the calls goes before them, and changes nothing else.
    turn = {"role": "assistant", "content": "Wait.", "reasoning": thought, "tool_calls": made}
    with_text, _ = ask(template, [*QUESTION, turn, *results])
    without_text = with_text.replace(output.call_format.text_before.replace("TEXT", "Wait."), "")
    assert without_text.replace("\n", "") == later.replace("\n", "")
    assert len(prompt) <= with_text.index("Wait.") < with_text.index("Oslo")
    return prompt, later


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_reply_is_read_and_comes_back_as_it_was_written(monkey, name):
    syntax = SYNTAXES[name]
    reply, calls = syntax.thought + syntax.calls, ARGUMENTS[:1] if name == "openai" else ARGUMENTS
    prompt, later = check_round_trip(monkey, syntax.template, reply, [("thinking", THOUGHT), *calls])
    assert later.startswith(prompt + reply)
    template = ChatTemplate(monkey.tokenizer, syntax.template, Settings(model="any"))
    assert ask(template)[1].call_format in TOOL_PARSERS[name]
    assert summary(monkey.recite(ask(template, parallel_tool_calls=False)[1], reply))[1:] == calls[:1]
    assert monkey.recite(ask(template, tools=STRICT)[1], reply.replace("true", "7").replace('"7"', '"true"')) is None
    answer = syntax.thought + (FINAL if name == "openai" else "") + SECOND
    as_json = {"structured_outputs": StructuredOutputsParams(json_object=True)}
    assert summary(monkey.recite(ask(template)[1], answer, **as_json)) == [("thinking", THOUGHT), ("text", SECOND)]


def test_a_newline_before_the_thought_does_not_rule_it_out_under_a_grammar(monkey):
    syntax = SYNTAXES["glm45"]
    _, output = ask(ChatTemplate(monkey.tokenizer, syntax.template, Settings(model="any")), tools=STRICT)
    assert summary(monkey.recite(output, f"\n{syntax.thought}\n{syntax.calls}")) == [("thinking", THOUGHT), *ARGUMENTS]


def test_kimis_ids_count_through_the_conversation(monkey):
    call = {"role": "assistant", "tool_calls": [{"id": "x", "function": {"name": "weather", "arguments": "{}"}}]}
    step = [call, {"role": "tool", "tool_call_id": "x", "content": "Snow"}]
    prompt, _ = ask(
        ChatTemplate(monkey.tokenizer, SYNTAXES["kimi_k2"].template, Settings(model="any")), QUESTION + step * 2
    )
    assert [prompt.count(f"functions.weather:{number}") for number in range(3)] == [2, 2, 0]


def written(name, calls):
    return TOOL_PARSERS[name][0].write(calls)


@pytest.mark.parametrize("name", [*BARE, "kimi_k2", "functionary"])
def test_values_keep_their_text_and_take_their_types_wherever_the_reply_is_cut(name):
    text = ' é "q" \\n <b> </arg_value> x </parameter> y </invoke> <tool_call|> {a:1}\n\n'
    arguments = {"text": text, "count": 3, "maybe": "12", "nested": {"a b": [1, {"@c": None}], "d": "<"}, "size": 2.5}
    reply = "Sure.\n" + written(name, [("write", arguments), ("now", {}), ("other", {"text": ""})])
    for size in 1, 5, len(reply):
        assert decoded(read(name, in_parts(reply, size))) == [
            "Sure.",
            ("write", arguments),
            ("now", {}),
            ("other", {"text": ""}),
        ]
    assert decoded(read(name, [written(name, [("write", {"count": "3", "text": "4"})])])) == [
        ("write", {"count": 3, "text": "4"})
    ]


@pytest.mark.parametrize("name", [*BARE, "kimi_k2"])
def test_arguments_stream_and_are_never_completed_by_guessing(name):
    arguments = {"count": 25, "text": "rm -r /tmp/x"}
    reply = written(name, [("write", arguments)])
    for length in range(1, len(reply) + 1):
        [result] = read(name, [reply[:length]], is_truncated=True)
        if not isinstance(result, str) and result[1].endswith("}"):
            assert json.loads(result[1]) == arguments
    output = OutputFormat(tool_set=make_tool_set(MANY_TYPES, "auto", parallel=True), call_format=TOOL_PARSERS[name][0])
    parser = make_parser(dataclasses.replace(output, openings=output.call_format.openings))
    assert parser.add(reply.partition("/x")[0])[-1].text.endswith('"rm -r /tmp')


@pytest.mark.parametrize("name", [*BARE, "kimi_k2"])
def test_a_damaged_reply_is_read_alike_however_it_is_cut_and_loses_no_text(name):
    chance, whole = random.Random(0), "So. " + written(name, [("write", {"text": "a", "lines": [1]}), ("now", {})])
    for _ in range(40):
        at = chance.randrange(len(whole))
        reply = whole[:at] + chance.choice(["", "§" + whole[at:], whole[at + chance.randrange(1, 9) :]])
        assert (result := read(name, [reply])) == read(name, reply), reply
        assert not all(isinstance(each, str) for each in result) or "".join(result) == reply


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("glm47", "Use <tool_call> and </tool_call>.", ["Use <tool_call> and </tool_call>."]),
        ("glm47", "<tool_call>write<arg_key>text</arg_key><arg_value>a</tool_call>", [("write", {"text": "a"})]),
        ("glm45", '<tool_call>{"name": "now", "arguments": {}}</tool_call>', [("now", {})]),
        ("minimax_m2", '<invoke name="now">\n</invoke>', [("now", {})]),
        (
            "deepseek_v32",
            written("deepseek_v32", [("write", {"any": "1", "either": 2})]),
            [("write", {"any": "1", "either": 2})],
        ),
        (
            "gemma4",
            '<|tool_call>call:write{<|"|>a:b<|"|>:None, c d: "e"}<tool_call|>',
            [("write", {"a:b": None, "c d": "e"})],
        ),
        ("kimi_k2", "<|tool_call_begin|> now:12 <|tool_call_argument_begin|> {} <|tool_call_end|>", [("now", {})]),
    ],
)
def test_slips_with_one_likely_meaning_are_repaired(name, reply, expected):
    assert decoded(read(name, reply)) == expected


def test_gemmas_grammar_follows_a_nested_schema_in_its_own_notation(monkey):
    stop = {"type": "object", "properties": {"town": {"enum": ["a"]}, "next": {"$ref": "#/$defs/stop"}}}
    properties = {"stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}}, "by": {"type": ["string", "null"]}}
    tools = [{"function": {"name": "go", "parameters": {"properties": properties, "$defs": {"stop": stop}}}}, *STRICT]

    def recite(arguments, choice="required"):
        output = OutputFormat(tool_set=make_tool_set(tools, choice, parallel=True), call_format=formats.GEMMA4)
        return summary(monkey.recite(output, written("gemma4", [("go", arguments)])))

    valid, invalid = ({"by": None, "stops": [{"town": "a", "next": {"town": town}}, {}]} for town in "ab")
    assert (recite(valid), recite(invalid), recite(invalid, "auto")) == ([valid], None, [invalid])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c", [("thinking", "a\n\nb"), ("text", "c")]),
        (f"{FINAL}Use <|end|> or <|channel|>.<|end|>", [("text", "Use <|end|> or <|channel|>.")]),
        ("No header, <|end|> though", [("text", "No header, <|end|> though")]),
        ("<|channel|>final Forgot the rest", [("text", " Forgot the rest")]),
        ('<|channel|>analysis to=functions.write<|channel|>commentary<|message|>{"count": "2"}', [{"count": 2}]),
        (f"<|channel|>commentary to=functions.now json{{}}{NEXT}{FINAL}So.", [{}, ("text", "So.")]),
        ("<|channel|>commentary to=functions.now<|message|><|call|>", [{}]),
        ("<|channel|>commentary to=functions.now<|call|>", [{}]),
        ("<|channel|>commentary<|constrain|>functions.now<|message|>{}", [{}]),
        ("<|channel|>commentary to= functions.now<|message|>{}", [{}]),
        ("<|channel|>final Use {x} here", [("text", " Use {x} here")]),
        ("<|channel|>final <|constrain|>json{}", [("text", "{}")]),
        ("<|channel|>final to=user<|message|>{}", [("text", "{}")]),
        (f"<|channel|>commentary to=assistant{ANALYSIS}a{NEXT}{FINAL}b", [("thinking", "a"), ("text", "b")]),
        *(
            (f"{ANALYSIS}a{end}{FINAL}b", [("thinking", "a"), ("text", "b")])
            for end in ("", "<|start|>assistant", "<|end|>assistant")
        ),
        (f"{ANALYSIS}a<|start|>assistant to=functions.now<|message|>{{}}", [("thinking", "a"), {}]),
        ("<|channel|>commentary to=assistant<|message|>Hi", [("text", "Hi")]),
    ],
)
def test_harmony_is_read_alike_wherever_it_is_cut(reply, expected):
    output = OutputFormat(
        reasoning=REASONING_PARSERS["openai_gptoss"], tool_set=make_tool_set(MANY_TYPES, "auto", parallel=True)
    )
    for size in 1, 4, len(reply):
        parser = make_parser(output)
        pieces = [piece for part in in_parts(reply, size) for piece in parser.add(part)]
        assert summary(merge_content([*pieces, *parser.add("", is_last=True)])) == expected


@pytest.mark.parametrize(
    ("recipient", "body"),
    [("functions.write", "*** Begin Patch\n+a < b\n"), ("python", "print(1)"), ("container.exec", '"ls" -l')],
)
def test_a_message_to_a_tool_is_a_call_even_if_it_is_not_json(recipient, body):
    reply = f"<|channel|>analysis to={recipient} code<|message|>{body}<|call|>"
    tags = REASONING_PARSERS["openai_gptoss"]
    for size in 1, len(reply):
        parser = make_parser(OutputFormat(reasoning=tags, tool_set=make_tool_set(MANY_TYPES, "auto", parallel=True)))
        pieces = [piece for part in in_parts(reply, size) for piece in parser.add(part)]
        [call] = merge_content([*pieces, *parser.add("", is_last=True)])
        assert (call.call.name, call.text) == (recipient.removeprefix("functions."), body)
    [unasked] = make_parser(OutputFormat(reasoning=tags)).add(reply, is_last=True)
    assert (unasked.kind, unasked.text) == ("text" if "functions" in recipient else "thinking", body)


@pytest.mark.parametrize("is_closed", [False, True])
def test_gemmas_stray_thoughts_stay_out_of_the_answer(monkey, is_closed):
    empty = "<|channel>thought\n<channel|>"
    source = SYNTAXES["gemma4"].template + (empty if is_closed else "")
    _, output = ask(ChatTemplate(monkey.tokenizer, source, Settings(model="any")), enable_thinking=False)
    for reply in "Hi", f"{empty}Hi", "Hi<channel|>", f"Hi{empty}", f"{empty}Hi{empty}<channel|>":
        for size in 1, len(reply):
            parser = make_parser(output)
            pieces = [piece for part in in_parts(reply, size) for piece in parser.add(part)]
            assert summary(merge_content([*pieces, *parser.add("", is_last=True)])) == [("text", "Hi")], reply
    assert summary(make_parser(output).add("<|channel>thought\nSo.<channel|>A <channel|> b", is_last=True)) == [
        ("thinking", "So."),
        ("text", "A <channel|> b"),
    ]


@pytest.mark.parametrize(
    "call",
    [
        "<calls><tool_call>{{ f | tojson }}</tool_call></calls>",
        "<tool_call>{{ f.name }}{{ f.arguments | tojson }}</tool_call>",
        '<tool_call>{"tool": "{{ f.name }}", "args": {{ f.arguments | tojson }}}</tool_call>',
        "<my:tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}"
        "</parameter>{% endfor %}</function></my:tool_call>",
        ">>>{{ f.name }} {{ f.arguments | tojson }}{# <|start_header_id|> parameters <|python_tag|> #}",
    ],
)
def test_a_syntax_that_only_resembles_a_known_one_is_refused(monkey, call):
    source = SYNTAXES["functionary"].template.replace(
        "<function={{ f.name }}>{{ f.arguments | tojson }}</function>", call
    )
    # An instruction that mentions another syntax's tags, and tools in Python's spelling, do not mislead.
    misleading = "Put a name and arguments in <tool_call>.{{ tools }}"
    for each in source, misleading + source:
        with pytest.raises(RequestError, match="--tool-call-parser"):
            ask(ChatTemplate(monkey.tokenizer, each, Settings(model="any")))


@pytest.mark.parametrize(
    ("syntax", "tool_parser", "reasoning_parser"),
    [
        ("glm45", "glm45", "glm45"),
        ("glm47", "glm45", "glm45"),
        ("glm47", "glm47", "default"),
        ("minimax_m2", "minimax_m2", "minimax_m2"),
        ("deepseek_v32", "deepseek_v32", "deepseek_v3"),
        ("deepseek_v32", "deepseek-v32", "deepseek-v3.2"),
        ("kimi_k2", "kimi-k2", "kimi_k2"),
        ("gemma4", "gemma4", "gemma4"),
        ("seed_oss", "seed_oss", "seed_oss"),
        ("openai", "openai", "openai_gptoss"),
        ("openai", "gpt-oss", None),
    ],
)
def test_the_flags_that_other_engines_need_agree_with_detection(monkey, syntax, tool_parser, reasoning_parser):
    named = Settings(model="any", tool_call_parser=tool_parser, reasoning_parser=reasoning_parser)
    source = SYNTAXES[syntax].template
    assert ask(ChatTemplate(monkey.tokenizer, source, named)) == ask(
        ChatTemplate(monkey.tokenizer, source, Settings(model="any"))
    )


@pytest.mark.parametrize("name", ["glm47", "minimax_m2", "deepseek_v32", "gemma4", "kimi_k2", "openai"])
def test_a_model_that_repeats_itself_is_read_in_linear_time(monkeypatch, name):
    def steps(reply):
        looks.clear()
        parser = make_parser(output)
        for part in in_parts(reply, 7):
            parser.add(part)
        parser.add("x", is_last=True)
        return len(looks)

    between, looks, call_format = Cursor.between, [], TOOL_PARSERS[name][0]
    monkeypatch.setattr(Cursor, "between", lambda *given: looks.append(1) or between(*given))
    tool_set = make_tool_set(MANY_TYPES, "auto", parallel=True)
    output = OutputFormat(tool_set=tool_set, call_format=call_format, openings=call_format.openings)
    whole = written(name, [("write", {"any": "@"})])
    before, after = whole.split("@")
    for start, repeated in ("", before), (before, after), (before, "<"), (before, " "), (whole, " "):
        short, long = (steps(start + repeated * (length // len(repeated))) for length in (1000, 2000))
        assert long < 2.5 * short, (start, repeated)


def test_deepseek_v32_gets_a_template_if_it_has_none(monkey, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    template = load_chat_template(Settings(model="any"), monkey.tokenizer, tmp_path)
    reply = f"{THOUGHT}</think>\n\n{SYNTAXES['deepseek_v32'].calls}"
    prompt, later = check_round_trip(monkey, template.source, reply, [("thinking", THOUGHT), *ARGUMENTS])
    user, assistant, end = (f"<\uff5c{name}\uff5c>" for name in ("User", "Assistant", "end\u2581of\u2581sentence"))
    results = "<function_results>\n<result>Snow</result>\n<result>Snow</result>\n</function_results>"
    assert later == f"{prompt}{reply}{end}\n\n{results}\n\n<think>" and f"<{DSML}invoke" in prompt
    history = [*QUESTION, {"role": "assistant", "content": "No.", "reasoning": THOUGHT}, QUESTION[1]]
    plain, output = ask(template, history, tools=[], enable_thinking=None)
    assert plain == f"Be brief.{user}Is it cold?{assistant}</think>No.{end}{user}Is it cold?{assistant}</think>"
    assert output.reasoning.state == "over"


# Each published template's format, and what its model writes before its calls, if the reply is in `SYNTAXES`.
FORMATS = {
    "ByteDance-Seed-OSS": (formats.SEED_OSS, "seed_oss", f"<seed:think>{THOUGHT}</seed:think>\n"),
    "GLM-4.6": (formats.GLM45, "glm45", f"\n<think>{THOUGHT}</think>\n"),
    "GLM-4.7-Flash": (formats.GLM47, "glm47", f"{THOUGHT}</think>"),
    "GLM-5.2": (formats.GLM47, "glm47", f"{THOUGHT}</think>"),
    "Kimi-K2-Instruct": (formats.KIMI_K2, "kimi_k2", ""),
    "Kimi-K2-Thinking": (formats.KIMI_K2, "kimi_k2", SYNTAXES["kimi_k2"].thought),
    "deepseek-ai-DeepSeek-V3.2": (formats.DEEPSEEK_V32, "deepseek_v32", f"{THOUGHT}</think>\n\n"),
    "google-gemma-4-31B-it": (formats.GEMMA4, "gemma4", SYNTAXES["gemma4"].thought),
    "meetkai-functionary-medium-v3.1": (formats.FUNCTIONARY, "functionary", ""),
    "mistralai-Ministral-3-14B-Reasoning-2512": (formats.MISTRAL, "mistral", SYNTAXES["mistral"].thought),
    "openai-gpt-oss-120b": (formats.HARMONY, "openai", SYNTAXES["openai"].thought),
    "Mistral-Small-3.2-24B-Instruct-2506": (formats.MISTRAL,),
    "mistralai-Mistral-Nemo-Instruct-2407": (formats.MISTRAL_LIST,),
    "deepseek-ai-DeepSeek-V3.1": (formats.DEEPSEEK_V31,),
    "meta-llama-Llama-3.3-70B-Instruct": (formats.LLAMA3,),
    **dict.fromkeys(("LFM2-8B-A1B", "LFM2.5-Instruct"), (formats.LFM2,)),
    **dict.fromkeys(("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen3-Coder", "Qwen3.5-4B"), (formats.QWEN3_CODER,)),
    **dict.fromkeys(("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "Qwen-Qwen3-0.6B"), (formats.HERMES,)),
    **dict.fromkeys(("gemma3", "qwen3_vl"), (formats.HERMES,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_published_template_has_its_format_and_shows_a_reply_as_it_was_written(monkey, name):
    if not (path := PUBLISHED / f"{name}.jinja").exists():
        pytest.skip("needs the published templates")
    pretrained = monkey.tokenizer.require("messages")
    pretrained.bos_token = pretrained.pad_token
    call_format, *written_reply = FORMATS[name]
    assert ask(ChatTemplate(monkey.tokenizer, path.read_text(), Settings(model="any")))[1].call_format is call_format
    if written_reply:
        syntax, thought = written_reply
        reply, calls = thought + SYNTAXES[syntax].calls, ARGUMENTS[:1] if syntax == "openai" else ARGUMENTS
        expected = [("thinking", THOUGHT)] * bool(thought) + calls
        prompt, later = check_round_trip(monkey, path.read_text(), reply, expected)
        assert later.startswith(prompt + (reply.replace("true", "True") if syntax == "seed_oss" else reply))
