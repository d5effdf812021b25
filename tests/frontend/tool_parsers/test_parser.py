"""Replies are written out as each family's model writes them, slips included, and cut into tokens in many ways."""

import ast
import json
import random

import pytest

from nybble.core.reasoning import ReasoningFormat
from nybble.frontend.tool_parsers.cursor import Cursor
from nybble.frontend.tool_parsers.formats import TOOL_PARSERS
from nybble.frontend.tool_parsers.parser import OutputFormat, OutputParser, ToolParser, merge_content
from nybble.frontend.tool_parsers.tools import make_tool_set

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "nested": {"type": "object"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"type": "string", "minLength": 1},
    "unit": {"$ref": "#/$defs/unit"},
    "either": {"type": ["integer", "string"]},
    "choice": {"oneOf": [{"type": "integer"}, {"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
    "mode": {"enum": ["None", None]},
    "size": {"type": "float"},
    "legs": {"type": "array", "items": {"allOf": [{"$ref": "#/$defs/leg"}], "description": "One leg"}},
    "lines": {"type": "array"},
    "any": {},
    "loose": {"anyOf": [{"$ref": "#/$defs/leg"}, {"type": "array", "items": {"type": "integer"}}, {}]},
    "counts": {"type": "object", "additionalProperties": {"type": "integer"}},
}
LEG = {"type": "object", "properties": {"days": {"type": "integer"}, "next": {"$ref": "#/$defs/leg"}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"unit": {"enum": ["1", "c"]}, "leg": LEG}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("write", "now")]
BEGIN, CALL, SEP, END, FINISH = (
    f"<\uff5ctool\u2581{word}\uff5c>"
    for word in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
)
HARD = f'é "}}] \\ </tool_call> </parameter> x</function> ``` [TOOL_CALLS] {END}\n\nend\n'
ARGUMENTS = {"text": HARD, "count": 3, "nested": {"a": [1, {"b": None}]}}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
BOTH = [("write", ARGUMENTS), ("now", {})]
LIST = f'[{{"name": "write", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]'
TAGGED = (
    f"<tool_call>\n<function=write>\n<parameter=text>\n{HARD}\n</parameter>\n<parameter=count>\n3\n</parameter>\n"
    '<parameter=nested>\n{"a": [1, {"b": null}]}\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=now>\n</function>\n</tool_call>"
)

CASES = [
    (
        "hermes",
        f'Sure.\n<tool_call>\n{{"name": "write", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n',
        ["Sure.", *BOTH],
    ),
    ("hermes", f'<tool_call>{{"arguments": {JSON}, "name": "write"}}</tool_call> Done.', [BOTH[0], " Done."]),
    ("hermes", '<tool_call>{"name": "now"}</tool_call><tool_call>{"name":"now","arguments":null}', [BOTH[1]] * 2),
    ("hermes", f'<tool_call>{{"name": "write", "arguments": {json.dumps(JSON)}}}</tool_call>', BOTH[:1]),
    ("hermes", '<tool_call>{"name": "now", "arguments": {}\n</tool_call>', BOTH[1:]),
    ("hermes", 'Use <tool_call> so: <tool_call>{"name": "now", "arguments": {}}', ["Use <tool_call> so:", BOTH[1]]),
    ("qwen3_coder", f"Sure.\n\n{TAGGED}", ["Sure.", *BOTH]),
    (
        "qwen3_coder",
        "<function=write><parameter=text>12</parameter><parameter=flag>True</parameter><parameter=maybe>\nNone\n"
        "</parameter><parameter=unit>1</parameter><parameter=count>many</parameter></function></tool_call>",
        [("write", {"text": "12", "flag": True, "maybe": None, "unit": "1", "count": "many"})],
    ),
    (
        "qwen3_coder",
        "<tool_call>\n<function=write>\n<parameter=text>\n\n</parameter>\n<parameter=maybe>\n12\n</parameter>\n",
        [("write", {"text": "", "maybe": "12"})],
    ),
    (
        "qwen3_coder",
        '<tool_call>\n<function=write>\n<parameter=code>\n "use strict"\n</function>\n</tool_call>',
        [("write", {"code": ' "use strict"'})],
    ),
    ("llama3_json", f'{{"name": "write", "parameters": {JSON}}}; {{"name": "now", "parameters": {{}}}}', BOTH),
    ("llama3_json", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', BOTH[1:]),
    ("mistral", f"[TOOL_CALLS] {LIST}", BOTH),
    ("mistral", '[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "abcdefghi"}]', BOTH[1:]),
    ("mistral", f"Sure.[TOOL_CALLS]write[ARGS]{JSON}[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{{}}", ["Sure.", *BOTH]),
    (
        "deepseek_v3",
        f"Sure.{BEGIN}{CALL}function{SEP}write\n```json\n{JSON}\n```{END}\n{CALL}function{SEP}now\n```json\n{{}}\n```"
        f"{END}{FINISH}",
        ["Sure.", *BOTH],
    ),
    ("deepseek_v31", f"{BEGIN}{CALL}write{SEP}{JSON}{END}{CALL}now{SEP}{{}}{END}{FINISH}", BOTH),
    ("granite", f"<|tool_call|>{LIST}", BOTH),
    ("granite", f"<tool_call>{LIST}", BOTH),
    ("granite", f" {LIST}", BOTH),
    ("nemotron_json", f"Sure.\n<TOOLCALL>{LIST}</TOOLCALL>\n", ["Sure.", *BOTH]),
    (
        "nemotron_json",  # With the doubled braces of its template's example.
        '<TOOLCALL>[{{"name": "now", "arguments": {}}}, {{"name": "now", "arguments": "{}"}}]</TOOLCALL>',
        BOTH[1:] * 2,
    ),
    (
        "lfm2",
        f"<|tool_call_start|>[write(text={HARD!r}, count=3, nested={ARGUMENTS['nested']}), now()]<|tool_call_end|>So.",
        [*BOTH, "So."],
    ),
    ("lfm2", f"Sure.<|tool_call_start|>{LIST}<|tool_call_end|>", ["Sure.", *BOTH]),
]


def hermes(arguments, name="write"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def pythonic(calls):
    return f"<|tool_call_start|>{calls}<|tool_call_end|>"


def tagged(parameters, name="write"):
    return f"<tool_call>\n<function={name}>\n{parameters}\n</function>\n</tool_call>"


# What a model wrote as its arguments, and what it meant. Each is tried in every format that has JSON.
SLIPS_IN_JSON = [
    (
        "{'text': 'a \"b\" \\'c\\' \\x41', 'flag': True, 'maybe': None}",
        {"text": "a \"b\" 'c' A", "flag": True, "maybe": None},
    ),
    (
        "{'any': [(1, -2.5), (), ('a',), {'b', 'c'}, {1: False}]}",
        {"any": [[1, -2.5], [], ["a"], ["b", "c"], {"1": False}]},
    ),
    ("{'any': [1_000, .5, +3, 0x10, 007, NaN]}", {"any": [1000, 0.5, 3, 16, 7, "NaN"]}),
    (r"""{'text': r'\d\n\'', 'code': r"\\"}""", {"text": r"\d\n\'", "code": r"\\"}),
    (r'{"text": "C:\x64\Users"}', {"text": r"C:\x64\Users"}),
    ('{"any": [{"a": 1}{"b": [2]"c": 3}]}', {"any": [{"a": 1}, {"b": [2], "c": 3}]}),
    ('{"loose": {"days": "2"}, "counts": {"a": "2"}}', {"loose": {"days": "2"}, "counts": {"a": 2}}),
    ('{"loose": ["2"]}', {"loose": ["2"]}),
    ('{"text": """a "b"\nc"""}', {"text": 'a "b"\nc'}),
    ("{'text': 'it's here', 'count': 1}", {"text": "it's here", "count": 1}),
    ('{"any": [1, 2,], "count": 3,}', {"any": [1, 2], "count": 3}),
    (
        '{"text": "a"\n"count": 3 "flag": true,, "any": ["b" "c"]}',
        {"text": "a", "count": 3, "flag": True, "any": ["b", "c"]},
    ),
    ('{text: "a", count=3, code: ls -l}', {"text": "a", "count": 3, "code": "ls -l"}),
    ('{ // first\n"text": "a", # it, too\n"count": 3 /* a * b */}', {"text": "a", "count": 3}),
    (
        r'{"count": "\ud800", "any": ["\udc00\ud83d\ud83d\ude00", "\ud800\u0041"], "\udfff": 1}',
        {"count": "\ufffd", "any": ["\ufffd\ufffd\U0001f600", "\ufffdA"], "\ufffd": 1},
    ),
    ('{"text": "one\n\ttwo"}', {"text": "one\n\ttwo"}),
    (r'{"text": "\d+\. C:\users \u00e9"}', {"text": r"\d+\. C:\users é"}),
    (
        '{"text": "f("a", b["c"], {"d": "e"}).strip("}")", "count": 1}',
        {"text": 'f("a", b["c"], {"d": "e"}).strip("}")', "count": 1},
    ),
    (
        '{"nested": {"a": [1, {"b": 2]}, "any": [3]], "count": 4}',
        {"nested": {"a": [1, {"b": 2}]}, "any": [3], "count": 4},
    ),
    ('{"count": "3", "flag": "False", "text": 12, "unit": 1}', {"count": 3, "flag": False, "text": "12", "unit": "1"}),
    (
        '{"count": "many", "maybe": "null", "text": null, "either": "3"}',
        {"count": "many", "maybe": "null", "text": None, "either": "3"},
    ),
    ('{"legs": "[{\'days\': \'2\'}]", "nested": "{}"}', {"legs": [{"days": 2}], "nested": {}}),
    (json.dumps("{'count': '3'}"), {"count": 3}),
    (json.dumps(json.dumps('{"count": 3}')), {"count": 3}),
    ('"{"text": "a"}"', {"text": "a"}),
    *((nothing, {}) for nothing in ('""', "None", "[]")),
]
# A parameter, the text between its tags, and its value.
BARE_VALUES = [
    *(("flag", text, True) for text in ("true", "True", " TRUE ", "1")),
    *(("count", text, 3) for text in ("3", " 3\n", "+3", "03", '"3"', "3.0")),
    *(("count", text, text) for text in ("inf", "1e999", "3 days", "")),
    *(("text", text, text) for text in ("None", "null", "true", '"quoted"', "[1]", "    indented\n", "a < b")),
    *(("any", text, text) for text in ("007", "[WIP]", "(see above)", "{a} b", "1, 2", "none", "[1")),
    *(("either", text, value) for text, value in [("3", 3), ("3.10", "3.10"), ("None", "None"), ("[3]", "[3]")]),
    *(("choice", text, value) for text, value in [("3", 3), ("None", None), ("['a']", ["a"]), ("[1]", ["1"])]),
    ("any", "{'a': (True, None)}", {"a": [True, None]}),
    ("unit", "'c' ", "c"),
    ("count", r'"\ud800"', "\ufffd"),
    ("nested", r"{'a': '\ud800', 'b': '\U0000dc00'}", {"a": "\ufffd", "b": "\ufffd"}),
    ("mode", "None", "None"),
    ("size", "2.5", 2.5),
    ("nested", "{'a': 'it\\'s', 'b': (1,),}", {"a": "it's", "b": [1]}),
    ("nested", '```json\n{"a": true}\n```', {"a": True}),
    ("nested", '{"a": [1', {"a": [1]}),
    ("legs", "({'days': '2'},)", [{"days": 2}]),
    ("legs", repr([{"days": 2, "rest": True}] * 9), [{"days": 2, "rest": True}] * 9),
    ("legs", f"{[1] * 50} or so", f"{[1] * 50} or so"),
    ("maybe", "x" * 200, "x" * 200),
    ("maybe", "NULL", "NULL"),
    ("text", "Write <parameter=count> here.", "Write <parameter=count> here."),
    ("text", "a\n<parameter=text>\n<parameter=other>\nb", "a\n<parameter=text>\n<parameter=other>\nb"),
    ("text", "<function>\n</function>\n<text>a</text>.", "<function>\n</function>\n<text>a</text>."),
    ("text", f"So:\n{tagged('<parameter=count>1</parameter>')}", f"So:\n{tagged('<parameter=count>1</parameter>')}"),
]
TWO, ONE, NOW = ("write", {"text": "Oban", "count": 2}), ("write", {"count": 2}), ("now", {})
OBJECT, PARAMETER = '{"name": "write", "arguments": {"count": 2}}', "<parameter=count>\n2\n</parameter>"
SLIPS = [
    *(("hermes", hermes(written), [("write", meant)]) for written, meant in SLIPS_IN_JSON),
    *(
        ("qwen3_coder", tagged(f"<parameter={n}>\n{text}\n</parameter>"), [("write", {n: v})])
        for n, text, v in BARE_VALUES
    ),
    *(
        ("lfm2", pythonic(calls), meant)
        for calls, meant in [
            ('[\n  write(text = "Oban",\n  count="2",),\n  now( ),\n]', [TWO, NOW]),
            ("write(text=Oban, count=02)", [TWO]),
            ('[write(text="Oban" count=2]', [TWO]),
            ('[functions.write({"count": 2}), now()]', [ONE, NOW]),
            ('[other(from="a", x-y=true, "a b"=null)]', [("other", {"from": "a", "x-y": True, "a b": None})]),
            (
                "[write(text='print('a', f('b'))\nit's', count=2)]",
                [("write", {"text": "print('a', f('b'))\nit's", "count": 2})],
            ),
            ("[write(text='ls 'a b''), now()]", [("write", {"text": "ls 'a b'"}), NOW]),
            ("[now()]<|tool_call_end|>[now()]", [NOW]),
            ("[now()]<|tool_call_end|><|tool_call_start|>[now()]", [NOW, NOW]),
        ]
    ),
    # Files whose own elements are like the call's tags.
    *(
        (
            "qwen3_coder",
            tagged(form.format(f"<parameter=text>\n{xml}\n</parameter>")),
            [("write", {"text": xml} | more)],
        )
        for form, more in [("{}", {}), (f"{{}}\n{PARAMETER}", ONE[1])]
        for xml in (
            "<parameters>\n  <a/>\n</parameters>",
            "  <a/>\n</parameterMap>",
            '<bean>\n  <parameter name="count">1</parameter>\n  <parameter name="b">2</parameter>\n</bean>',
            '<suite>\n<parameter name="a" value="b"/>\n</suite>',
            '<parameter name="count">1</parameter>',
            "<function>\n<parameter>x</parameter>\n</function>\n<b/>",
            "Each <parameter> has a name.",
            f"{hermes('{}')}\n{hermes('{}')}",
        )
    ),
    # Closing tags that are missing, doubled or misspelled.
    *(
        ("qwen3_coder", tagged(f"<parameter=text>\nOban\n{closing}{PARAMETER}"), [TWO])
        for closing in (
            "",
            "</parameter>\n</parameter>\n",
            "</parameter\n",
            "</parameter1>\n",
            "</parameter>,\n",
            "</text>\n",
            "</parameter>\nand then\n",
        )
    ),
    ("qwen3_coder", tagged("<parameter=text>Oban<parameter=count>2") + "\nDone.", [TWO, "\nDone."]),
    *(
        ("qwen3_coder", f"<tool_call>\n<function=write>\n<parameter=count>\n2\n{closing}{then}", [ONE, *more])
        for closing in ("", "</parameter>\n", "</function>\n", "</tool_call>\n", "</parameter>\n</tool_call>\n")
        for then, more in [("", []), (tagged(PARAMETER), [ONE])]
    ),
    ("qwen3_coder", tagged(f"{PARAMETER}\nThat is all."), [ONE]),
    ("qwen3_coder", tagged("<parameter=text=Oban</parameter>\n<parameter=count=2\n</parameter>"), [TWO]),
    ("qwen3_coder", tagged('<parameter name="text">Oban\n<parameter name="count">2</parameter>'), [TWO]),
    ("qwen3_coder", tagged(PARAMETER).replace("</function>", "</invoke>"), [ONE]),
    ("qwen3_coder", f"<tool_call>\n<function=write>\n{PARAMETER}\nDone.", [ONE, "Done."]),
    ("qwen3_coder", tagged(f"{PARAMETER}\n</function>") + "\n</tool_call>", [ONE]),
    (
        "qwen3_coder",
        f"<tool_call><function=now></function><function=write>{PARAMETER}</function></tool_call>",
        [NOW, ONE],
    ),
    ("qwen3_coder", "<tool_call>\n<function=now>\n</tool_call>\n<tool_call>\n<function=now>", [NOW, NOW]),
    *(
        ("hermes", f'<tool_call>{{"name": "write", "arguments": {{"count": 2{closing}{then}', [ONE, *more])
        for closing in ("", "}", "\n</tool_call>", "}}}\n</tool_call></tool_call>", "}}<tool_call>\n")
        for then, more in [("", []), (hermes("{}", "now"), [NOW])]
    ),
    ("hermes", hermes('{"count": 2, "text": "Oban}') * 2, [TWO, TWO]),
    ("deepseek_v31", f'{BEGIN}{CALL}write{SEP}{{"count": 2, "text": "Oban}}{END}{FINISH}', [TWO]),
    ("qwen3_coder", tagged("<parameter=text>\nOban\n<parameter=days>\n2"), [("write", {"text": "Oban", "days": 2})]),
    ("llama3_json", f"{OBJECT};\n{OBJECT}\n{OBJECT};", [ONE] * 3),
    ("mistral", f"[TOOL_CALLS][{OBJECT[:-1]}, {OBJECT},]", [ONE, ONE]),
    ("mistral", '[TOOL_CALLS]write[ARGS]{"count": 2[TOOL_CALLS]now[ARGS][TOOL_CALLS]now', [ONE, NOW, NOW]),
    ("deepseek_v3", f'{BEGIN}{CALL}function{SEP}write\n```json\n{{"count": 2\n```{END}{FINISH}So.', [ONE, "So."]),
    ("deepseek_v31", f'{BEGIN}{CALL}write{SEP}{{"count": 2}}{CALL}now{SEP}{END}', [ONE, NOW]),
    # Opening marks that are missing, doubled, misspelled or another family's.
    *(
        ("qwen3_coder", f"<tool_call>\n{opening}\n{PARAMETER}\n</function>", [ONE])
        for opening in ("<function=write", '<function="write">', '<function name="write">', "<write>", "write")
    ),
    *(
        ("qwen3_coder", tagged(f"{opening}\n2\n</parameter>"), [ONE])
        for opening in ("<parameter=count", '<parameter="count">', '<parameter name="count">', "<parameter= count >")
    ),
    *(
        (parser, reply, [ONE])
        for parser in ("hermes", "qwen3_coder", "llama3_json", "mistral", "granite", "deepseek_v3")
        for reply in (OBJECT, f"[{OBJECT}]\n", f"```json\n{OBJECT}\n```", f"<tools>\n{OBJECT}\n</tools>")
    ),
    ("hermes", f"```json\n{OBJECT}\n```\n```json\n{OBJECT}\n```", [ONE, ONE]),
    ("hermes", f"Sure.\n{OBJECT}\n</tool_call>", ["Sure.", ONE]),
    ("hermes", f"<tool_call><tool_call>\n```json\n{OBJECT}\n```\n</tool_call>\n```a```", [ONE, "\n```a```"]),
    ("hermes", f"```xml\n<tool_call>{OBJECT}\n{OBJECT}</tool_call>", [ONE, ONE]),
    ("hermes", f"<tool_call>{{{OBJECT}}}</tool_call>", [ONE]),
    ("hermes", '<tool_call>write\n{"count": 2}</tool_call>', [ONE]),
    ("hermes", tagged(PARAMETER), [ONE]),
    ("qwen3_coder", hermes('{"count": 2}'), [ONE]),
    ("llama3_json", 'Sure. <function=write>{"count": 2}</function>', ["Sure.", ONE]),
    ("mistral", f"[TOOL_CALLS] [TOOL_CALLS] {OBJECT}", [ONE]),
    ("deepseek_v3", f'{BEGIN}function{SEP}write\n```\n{{"count": 2}}\n```{FINISH}', [ONE]),
    ("deepseek_v31", f'{CALL}function{SEP}write{SEP}{{"count": 2}}{END}', [ONE]),
    # Other keys.
    *(
        ("hermes", f"<tool_call>{written}</tool_call>", [ONE])
        for written in (
            "{'name': 'write', 'parameters': {'count': 2},}",
            '{"id": 1, "args": {"count": "2"}, "function": "functions.write"}',
            '{"name": "write", "why": "to see", "arguments": {"count": 2}, "id": 1, "note": [1]}',
            '{"type": "function", "function": {"name": "write", "arguments": "{\\"count\\": 2}"}, "id": "a"}',
            '{"name": "write", "count": 2}',
            '{"type": "tool_use", "name": "write", "input": {"count": 2}}',
        )
    ),
    ("hermes", '<tool_call>{"name": "write", "nested": {"a": 2}}', [("write", {"nested": {"a": 2}})]),
    # Tools that were not offered.
    *(
        (
            parser,
            TOOL_PARSERS[parser][-1].write([("look_up", {"a": "b", "c": [1]})] * 2),
            [("look_up", {"a": "b", "c": [1]})] * 2,
        )
        for parser in ("hermes", "qwen3_coder", "llama3_json", "mistral", "granite", "deepseek_v3", "deepseek_v31")
    ),
    ("qwen3_coder", tagged(f"<parameter=text>\nOban\n{PARAMETER}", "Sail"), [("Sail", TWO[1])]),
    ("llama3_json", '<|python_tag|>{"name": "Ada", "parameters": {}}', [("Ada", {})]),
]
LOOKALIKES = [
    ("hermes", "Write <tool_call> and then </tool_call>. \n"),
    ("hermes", '{"name": "unknown", "arguments": {}}'),
    ("hermes", '{"name": "now", "arguments": {}} is how I would call it.'),
    ("hermes", '```json\n{"name": "now", "arguments": {}}\n```\nThat is the form.'),
    ("hermes", 'The form is {"name": "now", "arguments": {}}'),
    ("hermes", "```python\nnow({})\n```"),
    ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "two words", "arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "write", "arguments": {no object}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "write", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "wri'),
    ("hermes", "a <tool_c"),
    ("qwen3_coder", "It begins with <function=now>"),
    ("qwen3_coder", "The tag <function=write> begins a call."),
    ("llama3_json", '{"name": "Ada", "parameters": {}}'),
    ("llama3_json", '{"name": "write", "age": 3}'),
    ("llama3_json", '{"name": "tiny", "parameters": {"layers": 2}, "size": 3}'),
    ("llama3_json", '{"name": "tiny", "parameters": 7000}'),
    ("llama3_json", '{"name": "now", "description": "The time", "parameters": {}}'),
    ("llama3_json", "{'city': 'Oslo', 'rain': True,}"),
    ("llama3_json", 'For example {"name": "now", "parameters": {}}'),
    ("mistral", "[TOOL_CALLS] is a mark, and [TOOL_CALLS][] has no calls"),
    ("deepseek_v3", f"{BEGIN}{FINISH} and {BEGIN}{CALL}function{SEP}now is no call"),
    ("lfm2", "[now()] is how I would call it, after <|tool_call_start|>[a mark]"),
    ("nemotron_json", "<TOOLCALL>[]</TOOLCALL> has no calls"),
    ("granite", '[{"name": "now"}] is my only tool'),
    ("granite", " [a link](here) <|tool_call|>[1, 2]"),
]
FAMILIES = sorted({parser for parser, _, _ in CASES})


def make_reader(parser, parallel=True):
    call_format = TOOL_PARSERS[parser][0]
    return ToolParser(call_format, make_tool_set(TOOLS, "auto", parallel=parallel), call_format.openings)


def read(parser, parts, is_truncated=False):
    reader = make_reader(parser)
    pieces = [piece for part in parts for piece in reader.add(part)]
    return summary([*pieces, *reader.add("", is_last=True, is_truncated=is_truncated)])


def decoded(read):
    return [each if isinstance(each, str) else (each[0], json.loads(each[1])) for each in read]


def summary(pieces):
    pieces = merge_content(pieces)
    calls = [piece.call for piece in pieces if piece.call]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls}) == len(calls)
    return [(piece.call.name, piece.text) if piece.call else piece.text for piece in pieces]


@pytest.mark.parametrize(("parser", "reply", "expected"), [*CASES, *SLIPS, *((*each, each[1:]) for each in LOOKALIKES)])
def test_a_reply_is_read_alike_wherever_it_is_cut(parser, reply, expected):
    whole = read(parser, [reply])
    assert decoded(whole) == list(expected)
    for size in 1, 2, 3, 7, 20:
        assert read(parser, in_parts(reply, size)) == whole, size


def in_parts(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


@pytest.mark.parametrize("parser", sorted(set(FAMILIES) - {"qwen3_coder", "lfm2"}))
def test_every_syntax_mends_its_json(parser):
    call_format = TOOL_PARSERS[parser][-1]
    for written, meant in SLIPS_IN_JSON:
        reply = call_format.write([("write", {"@": 0}), NOW]).replace('{"@": 0}', written)
        assert decoded(read(parser, reply)) == [("write", meant), NOW], reply


def test_json_passes_unchanged_and_python_is_read_as_python_reads_it():
    chance = random.Random(0)
    bits = [*"\"'\\{}[](),: \n#aé\x00\U000e0001", '", "', '": ', "</tool_call>", "```", "//", "True"]

    def text():
        return "".join(chance.choices(bits, k=chance.randrange(6)))

    def value(depth):
        items = [value(depth - 1) for _ in range(chance.randrange(3) if depth else 0)]
        number = chance.choice([0, -7, 2.5, 1e-9, 10**30, None, True, False])
        return chance.choice([text(), text(), number, items, {text(): item for item in items}])

    for _ in range(200):
        arguments = {"any": value(3), text(): value(1)}
        written = json.dumps(arguments, indent=chance.choice([None, 1]), ensure_ascii=chance.random() < 0.5)
        assert read("hermes", in_parts(hermes(written), 3)) == [("write", written)]
        assert decoded(read("hermes", [hermes(repr(arguments))])) == [("write", arguments)]
        keywords = {"any": arguments, "text": text()}
        by_python = pythonic(f"[write(any={arguments!r}, text={keywords['text']!r}), now()]")
        assert decoded(read("lfm2", in_parts(by_python, 3))) == [("write", keywords), NOW]
        ours = TOOL_PARSERS["lfm2"][0].write([("write", keywords)])
        assert decoded(read("lfm2", [ours])) == [("write", keywords)]
        [call] = (
            ast.parse(ours.removeprefix("<|tool_call_start|>").removesuffix("<|tool_call_end|>")).body[0].value.elts
        )
        assert {each.arg: ast.literal_eval(each.value) for each in call.keywords} == keywords


@pytest.mark.parametrize("parser", FAMILIES)
def test_arguments_come_out_as_they_are_written(parser):
    long = "one " * 40
    for name, value in ("text", "one two three"), ("maybe", f"{long} two three"), ("lines", [long, "two three"]):
        written = TOOL_PARSERS[parser][0].write([("write", {name: value})])
        [piece] = make_reader(parser).add(written.partition(" three")[0])
        assert (piece.call.name, piece.text) == ("write", json.dumps({name: value}).partition(" three")[0])


@pytest.mark.parametrize("parser", FAMILIES)
def test_a_call_that_is_cut_short_is_never_completed(parser):
    arguments = {"text": "rm -r /tmp/x", "count": 25, "nested": {"a": [True]}}
    reply, results = TOOL_PARSERS[parser][-1].write([("write", arguments)]), []

    def spelled(text):
        """Half a keyword or half of `True` goes out as it was written."""
        return text.replace('"', "").lower() if parser == "lfm2" else text

    for length in range(1, len(reply) + 1):
        [result] = read(parser, [reply[:length]], is_truncated=True)
        assert result == reply[:length] or spelled(json.dumps(arguments)).startswith(spelled(result[1]))
        results.append(isinstance(result, str))
    assert results == sorted(results, reverse=True) and decoded([result]) == [("write", arguments)]


@pytest.mark.parametrize(
    "written",
    ['{"text": "rm -r /tm', '{"text": "a", "count":', '{"count": max(1, 2), "a": 1}', '{"nested": {{"only": "a"}}}'],
)
def test_arguments_with_no_likely_meaning_are_not_guessed_at(written):
    [(_, arguments)] = read("mistral", f"[TOOL_CALLS]write[ARGS]{written}")
    assert arguments.replace('"', "") == written.replace('"', "")
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize("written", ['"Oban", 2', "count=max(1, 2)", 'text="rm -r /tm', "count=", "**options"])
def test_python_arguments_with_no_likely_meaning_are_not_guessed_at(written):
    [(_, arguments)] = read("lfm2", pythonic(f"[write({written})]"))
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


def test_json_in_strings_that_nests_past_the_stack_stays_a_string():
    value = "1"
    for _ in range(6):
        value = json.dumps('{"next": ' * 120 + value + "}" * 120)
    [(name, arguments)] = read("hermes", [hermes(f'{{"legs": [{value}]}}')])
    assert name == "write" and arguments.count("next") == 6 * 120 and json.loads(arguments)["legs"]


@pytest.mark.parametrize(
    ("parser", "start", "repeated"),
    [
        ("hermes", "", "<tool_call>"),
        ("hermes", "", "<tool_call>{'arguments': {'a': \""),
        ("hermes", "a", " \n"),
        *(("hermes", hermes('{"text": "').partition("}")[0], each) for each in ("} ", '", ', "a ")),
        ("hermes", '<tool_call>{"arguments": {"any": ', "["),
        *(("lfm2", "<|tool_call_start|>[write(text='", each) for each in ("'), a", "', '", "')]")),
        *(
            ("qwen3_coder", "<function=write><parameter=any>", each)
            for each in (
                "\n",
                "</parameter>",
                "</parameter>a\n",
                "<parameter></parameter>",
                "<function=a><parameter=b>",
            )
        ),
    ],
)
def test_a_model_that_repeats_itself_is_read_in_linear_time(monkeypatch, parser, start, repeated):
    def counted(cursor, start, end):
        looks.append(1)
        return between(cursor, start, end)

    between, looks, counts = Cursor.between, [], []
    monkeypatch.setattr(Cursor, "between", counted)
    for length in 1500, 3000:
        read(parser, in_parts(start + repeated * (length // len(repeated)), 5))
        counts.append(len(looks) - sum(counts))
    assert counts[1] < 2.5 * counts[0]


def test_damaged_replies_are_read_alike_however_they_are_cut_and_lose_no_text():
    chance = random.Random(0)
    for _ in range(400):
        parser, reply, _ = chance.choice(chance.choice([CASES, SLIPS]))
        at = chance.randrange(len(reply))
        reply = reply[:at] + chance.choice(["", "§", reply[at + chance.randrange(1, 9) :], "§" + reply[at:]])
        whole = read(parser, [reply])
        assert read(parser, reply) == whole, reply
        if all(isinstance(each, str) for each in whole):
            assert "".join(whole) == reply


def test_without_parallel_calls_the_reply_is_over_after_one():
    reader = make_reader("granite", parallel=False)
    assert [piece.call.name for piece in merge_content(reader.add(f"<|tool_call|>{LIST}"))] == ["write"]
    assert reader.is_done


CALLED, LONG = hermes('{"count": 2}'), " Let me see." * 50


def make_thinking_reader(parser="hermes", parallel=True):
    call_format, thinking = TOOL_PARSERS[parser][-1], ReasoningFormat(opening="<think>", closing="</think>")
    tools, openings = make_tool_set(TOOLS, "auto", parallel=parallel), call_format.openings
    return OutputParser(OutputFormat(reasoning=thinking, tool_set=tools, call_format=call_format, openings=openings))


def read_after_thinking(reply, is_truncated=False, **options):
    """The thought, and what follows it."""
    results = []
    for size in 1, 7, len(reply):
        reader = make_thinking_reader(**options)
        pieces = [piece for part in in_parts(f"<think>\n{reply}", size) for piece in reader.add(part)]
        pieces = merge_content([*pieces, *reader.add("", is_last=True, is_truncated=is_truncated)])
        thought = pieces.pop(0).text if pieces[0].kind == "thinking" else ""
        assert all(piece.kind != "thinking" for piece in pieces)
        results.append((thought, decoded(summary(pieces))))
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize("parser", sorted(set(FAMILIES) - {"llama3_json"}))
def test_calls_in_a_thought_count_only_if_it_never_ends(parser):
    calls = TOOL_PARSERS[parser][-1].write([TWO, NOW])
    assert read_after_thinking(f"So.\n\n{calls}\n", parser=parser) == ("So.", [TWO, NOW])
    assert read_after_thinking(f"So.\n\n{calls}", parser=parser, parallel=False) == ("So.", [TWO])
    assert read_after_thinking(f"So.\n\n{calls}\n</think>\n\nNo.", parser=parser) == (f"So.\n\n{calls}", ["No."])
    half = calls.partition("an")[0]
    assert read_after_thinking(half, parser=parser) == (half, [])


@pytest.mark.parametrize(
    ("reply", "is_truncated", "thought", "answer"),
    [
        (CALLED, True, "", [ONE]),
        (f"{CALLED} I will wait.", False, "", [ONE, " I will wait."]),
        (f"{CALLED} Or rather", True, f"{CALLED} Or rather", []),
        (f'{CALLED}\n<tool_call>{{"na', True, "", [ONE, '\n<tool_call>{"na']),
        (CALLED + LONG, False, CALLED + LONG, [ONE]),
        (CALLED + LONG, True, CALLED + LONG, []),
        (hermes("{}", "now") + LONG + CALLED, False, hermes("{}", "now") + LONG, [ONE]),
        (f"Like {CALLED}, yes.</think>{CALLED}", False, f"Like {CALLED}, yes.", [ONE]),
        (f"{CALLED}</think>", False, CALLED, []),
        ("Use <tool_call> here ", False, "Use <tool_call> here ", []),
    ],
)
def test_a_call_that_was_meant_is_told_from_one_that_was_mused_about(reply, is_truncated, thought, answer):
    assert read_after_thinking(reply, is_truncated) == (thought, answer)


@pytest.mark.parametrize("thought", ["I could write <tool_call> at once.", CALLED + LONG])
def test_thinking_about_calls_still_streams(thought):
    assert summary(make_thinking_reader().add(f"<think>{thought}")) == [thought]
