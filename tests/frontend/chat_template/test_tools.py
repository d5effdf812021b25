"""Each template here has one family's marks, and the demands that its published template makes of a history."""

import pytest

from nybble.core.errors import RequestError, StartupError
from nybble.frontend.conversation import Conversation
from nybble.frontend.params import checked
from nybble.frontend.tool_parsers import formats
from nybble.frontend.tool_parsers.tags import CALL_BEGIN, CALL_END, CALLS_BEGIN, SEPARATOR
from tests.support.agent import TEMPLATE
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Says the weather"}}]
CALLS = [{"id": f"call_{city}", "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}} for city in "AB"]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Well?"},
    {"role": "assistant", "content": None, "reasoning": "Look it up.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_A", "content": "Rain"},
    {"role": "tool", "tool_call_id": "call_B", "content": [{"type": "text", "text": "Sun"}]},
    {"role": "assistant", "content": "Mixed.", "tool_calls": []},
    {"role": "user", "content": "And now?"},
]
SHOWS_TOOLS = "{{ tools | tojson }}"


def template(call, *, before=SHOWS_TOOLS, other="{{ m.content + '|' }}"):
    calls = f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}"
    message = f"{{% if 'tool_calls' in m %}}{calls}{{% else %}}{other}{{% endif %}}"
    return f"{before}{{% for m in messages %}}{message}{{% endfor %}}"


NINE = "{% if (ID) | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}{{ ID }}"
MISTRAL_RESULT = "{% if m.role == 'tool' %}" + NINE.replace("ID", "m.tool_call_id") + "{% endif %}{{ m.content }}"
TEMPLATES = {
    "hermes": (TEMPLATE, formats.HERMES, 'Look it up.</think><tool_call>{"name": "weather", "arguments": {"c'),
    "qwen3_coder": (
        template(
            "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}"
            "</parameter>{% endfor %}</function></tool_call>"
        ),
        formats.QWEN3_CODER,
        "<parameter=city>B",
    ),
    "llama3": (
        template(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            before="<|start_header_id|>" + SHOWS_TOOLS,
        ),
        formats.LLAMA3,
        '"parameters": {"city": "B"}}Rain|Sun|Mixed.|',
    ),
    "mistral_list": (
        template("[TOOL_CALLS]{{ f | tojson }}" + NINE.replace("ID", "c.id"), other=MISTRAL_RESULT),
        formats.MISTRAL_LIST,
        '{"city": "B"}',
    ),
    "mistral": (
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        formats.MISTRAL,
        'weather[ARGS]{"city": "B"}',
    ),
    "deepseek_v3": (
        template(
            f"{CALLS_BEGIN}{CALL_BEGIN}function{SEPARATOR}{{{{ f.name + '```json' + f.arguments }}}}```{CALL_END}",
            before="",
        ),
        formats.DEEPSEEK_V3,
        'weather```json{"city": "B"}',
    ),
    "deepseek_v31": (
        template(f"{CALLS_BEGIN}{CALL_BEGIN}{{{{ f.name }}}}{SEPARATOR}{{{{ f.arguments }}}}{CALL_END}", before=""),
        formats.DEEPSEEK_V31,
        f'weather{SEPARATOR}{{"city": "B"}}',
    ),
    "granite": (
        f"Answer with <|tool_call|> {SHOWS_TOOLS}{CHAT_TEMPLATE}",
        formats.GRANITE,
        '<|tool_call|>[{"name": "weather", "arguments": {"city": "A"}}, {"name": "weather", ',
    ),
    "nemotron": (template("<TOOLCALL>[{{ f | tojson }}]</TOOLCALL>"), formats.NEMOTRON, '{"city": "B"}}]</TOOLCALL>'),
    "nemotron, with no tools": (f"<SPECIAL_10>System {CHAT_TEMPLATE}", formats.NEMOTRON, '"B"}}]</TOOLCALL><|im_end|>'),
    "lfm2": (
        template(
            "<|tool_call_start|>[{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | pprint }}"
            "{{ ', ' if not loop.last }}{% endfor %})]<|tool_call_end|>"
        ),
        formats.LFM2,
        "weather(city='B')",
    ),
    "lfm2, with no calls": (
        f"List of tools: {SHOWS_TOOLS}{CHAT_TEMPLATE}",
        formats.LFM2,
        '<|tool_call_start|>[weather(city="A"), weather(city="B")]<|tool_call_end|><|im_end|>\n<|im_start|>tool\nRain',
    ),
    "no tools at all": (
        CHAT_TEMPLATE,
        formats.HERMES,
        "user\n<tool_response>\nRain\n</tool_response>\n<tool_response>\nSun\n</tool_response><|im_end|>",
    ),
}


def prompt_of(frontend, **fields):
    conversation = checked({"messages": HISTORY, "tools": TOOLS} | fields, Conversation)
    return frontend.render_chat(conversation, parse_output=True)


@pytest.mark.parametrize(("source", "call_format", "shown"), TEMPLATES.values(), ids=TEMPLATES)
def test_the_model_is_shown_its_tools_its_calls_and_their_results(make_frontend, source, call_format, shown):
    prompt = prompt_of(make_frontend(chat_template=source))
    assert prompt.chat_format.call_format is call_format
    assert shown in prompt.content
    assert [prompt.content.count(text) for text in ("Says the weather", "Be brief.", "Rain", "Sun", "Mixed.")] == [
        1
    ] * 5


def test_a_parsers_name_overrides_the_template(make_frontend):
    assert (
        prompt_of(make_frontend(chat_template=TEMPLATE, tool_call_parser="granite")).chat_format.call_format
        is formats.GRANITE
    )
    newer = make_frontend(chat_template=TEMPLATES["mistral"][0], tool_call_parser="mistral")
    assert prompt_of(newer).chat_format.call_format is formats.MISTRAL
    with pytest.raises(StartupError, match=r"no --tool-call-parser 'pythonic'.*hermes"):
        make_frontend(tool_call_parser="pythonic")


def test_calls_in_an_unknown_syntax_are_refused_unless_a_grammar_decides_it(make_frontend):
    frontend = make_frontend(chat_template=template("{{ f.name }}({{ f.arguments | tojson }})"))
    with pytest.raises(RequestError, match="--tool-call-parser"):
        prompt_of(frontend)
    assert prompt_of(frontend, tool_choice="required").chat_format.call_format is formats.HERMES
    assert prompt_of(frontend, tool_choice="none").chat_format.tool_set is None


@pytest.mark.parametrize(
    "source",
    [
        "{{ (messages | selectattr('role', 'eq', 'system') | list)[-1:] | tojson }}{{ messages[-1].content }}",
        "{% for m in messages %}{{ raise_exception('No system') if m.role == 'system' else m.content }}{% endfor %}",
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{{ t.function.parameters.properties | length }}{% endfor %}"
        + template("<tool_call>{{ f | tojson }}</tool_call>", before=""),
    ],
    ids=["one system message", "no system message", "whole tools"],
)
def test_a_particular_template_still_gets_the_tools_and_the_instructions(make_frontend, source):
    messages = [HISTORY[0], {"role": "developer", "content": "Be kind."}, HISTORY[1]]
    text = prompt_of(
        make_frontend(chat_template=source), messages=messages, tools=[{"function": {"name": "ping"}}]
    ).content
    assert all(words in text for words in ("ping", "Be brief.", "Be kind.", "Well?"))


@pytest.mark.parametrize("source", [source for source, _, _ in TEMPLATES.values()], ids=TEMPLATES)
def test_a_call_that_was_cut_short_can_be_sent_back(make_frontend, source):
    cut = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": '{"city": "Osl'}}],
    }
    assert "Osl" in prompt_of(make_frontend(chat_template=source), messages=[HISTORY[1], cut]).content


@pytest.mark.parametrize("source", [source for source, _, _ in TEMPLATES.values()], ids=TEMPLATES)
def test_results_are_shown_in_the_order_of_their_calls(make_frontend, source):
    frontend, swapped = make_frontend(chat_template=source), [*HISTORY[:3], HISTORY[4], HISTORY[3], *HISTORY[5:]]
    assert prompt_of(frontend, messages=swapped).content == prompt_of(frontend).content


def test_a_nested_parameter_that_is_named_like_a_keyword_reaches_the_model(make_frontend):
    tools_as_in_gemma4 = (
        "{% macro show(schema) %}{{ schema.description }}{% for k, v in (schema.properties or {}).items() %}"
        "{{ show(v) if k not in ('type', 'description') }}{% endfor %}{% endmacro %}"
        "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.description }}{{ show(t.function.parameters) }}"
        "{% endfor %}"
    )
    frontend = make_frontend(
        chat_template=template("<tool_call>{{ f | tojson }}</tool_call>", before=tools_as_in_gemma4)
    )
    option = {"properties": {"description": {"description": "What it means"}}}
    tools = [{"function": {"name": "ask", "parameters": {"properties": {"option": option}}}}]
    assert "What it means" in prompt_of(frontend, tools=tools).content
