"""A model that writes at random, under the grammar, can only make calls that jsonschema accepts."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest
from msgspec.structs import replace

from nybble.core.messages import EngineOutput, Request, Sampling
from nybble.core.reasoning import REASONING_PARSERS
from nybble.core.settings import Settings
from nybble.frontend.output_processor import Choice, join_deltas
from nybble.frontend.params import Options, StructuredOutputsParams
from nybble.frontend.structured_output.manager import StructuredOutputManager
from nybble.frontend.tokenizer import load_tokenizer
from nybble.frontend.tool_parsers import tags
from nybble.frontend.tool_parsers.formats import GEMMA4, HARMONY, TOOL_PARSERS
from nybble.frontend.tool_parsers.parser import OutputFormat, merge_content
from nybble.frontend.tool_parsers.tagged_calls import TaggedCalls
from nybble.frontend.tool_parsers.tools import FunctionName, NamedTool, make_tool_set
from nybble.runner.grammar_compiler import GrammarCompiler
from nybble.runner.structured_output import GrammarState
from tests.support.agent import MARKS, add_marks
from tests.support.tiny_tokenizer import TURN_END, write_tokenizer

SIZE = 448
CALL_FORMATS = {f"{name} {n}": each for name, formats in TOOL_PARSERS.items() for n, each in enumerate(formats)}
del CALL_FORMATS["glm45 1"], CALL_FORMATS["glm47 1"], CALL_FORMATS["deepseek_v4 0"]  # Each is much like another.
MARKER_KINDS = "tokens", "special tokens", "spelled out"
OTHER_MARKS = [
    *("<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", tags.PYTHON_START, tags.PYTHON_END),
    *(getattr(tags, name) for name in ("CALLS_BEGIN", "CALL_BEGIN", "SEPARATOR", "CALL_END", "CALLS_END")),
    *(tags.KIMI_CALLS, tags.KIMI_CALL, tags.KIMI_ARGUMENTS, tags.KIMI_CALLS_END, tags.DSML),
    *(tags.GEMMA_CALL, tags.GEMMA_CALL_CLOSE, tags.GEMMA_QUOTE, "<|channel>", "<channel|>"),
    *(tags.START, tags.CHANNEL, tags.CONSTRAIN, tags.MESSAGE, tags.END),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<minimax:tool_call>", "</minimax:tool_call>"),
]
SCHEMAS = {
    "plan": {
        "type": "object",
        "properties": {
            "note": {"type": "string"},
            "unit": {"$ref": "#/$defs/unit"},
            "code": {"type": "string", "pattern": "^[a-c]{2}$"},
            "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
            "why": {"type": ["string", "null"], "readOnly": True},
            "tags": {"const": ["</parameter></function>"]},
            "again": {"$ref": "#/properties/days/items"},
        },
        "required": ["note", "unit", "code", "days", "tags"],
        "$defs": {"unit": {"enum": ["1", "c"]}, "day": {"type": "integer", "minimum": 1, "maximum": 7}},
    },
    "now": None,
}
VALIDATORS = {
    name: jsonschema.Draft202012Validator((schema or {}) | {"additionalProperties": False})
    for name, schema in SCHEMAS.items()
}
TOOLS = [{"function": {"name": name, "parameters": schema, "strict": True}} for name, schema in SCHEMAS.items()]


OWN_CLOSERS = {
    each: [each.arguments.closing, each.tail, each.closing] * 2
    for each in CALL_FORMATS.values()
    if isinstance(each.read_named, TaggedCalls)
} | {GEMMA4: [tags.GEMMA_QUOTE] * 3, HARMONY: [tags.END] * 2}


class Monkey:
    """Prefers to go on with a mark that it has begun, or to close something, so that it ends."""

    def __init__(self, folder):
        self.tokenizer = load_tokenizer(folder, required=True)
        self.grammars, self.compiler = (
            StructuredOutputManager(self.tokenizer, SIZE, [TURN_END], Settings(model="")),
            GrammarCompiler(),
        )

    def write(self, form, seed, habits=(), **options):
        options, chance = Options(**options), np.random.default_rng(seed)
        reply = self.with_grammar(form, options)
        sampling = Sampling(max_tokens=1000, grammar=reply.grammar, end_token_ids=[TURN_END])
        request = self.compiler.prepare(Request(id=0, prompt=[0], sampling=sampling))
        grammar_state, deltas, wish = GrammarState(request), [], []
        choice = Choice(0, request, "", options, self.tokenizer, reply)
        closers = ['"', "}", ")", "\n</parameter>", tags.CALLS_END, "<|im_end|>"]
        closers += OWN_CLOSERS.get(form.call_format, [])
        habits = [self.encode(text) for text in (*habits, *closers) if text]
        while not deltas or not deltas[-1].finish_reason:
            assert len(deltas) < 1000, join_deltas(deltas).text
            mask = grammar_state.mask()
            allowed = np.arange(SIZE) if mask is None else np.unpackbits(mask, bitorder="little").nonzero()[0]
            if len(deltas) == 40:
                habits = habits[-len(closers) :]
            wish = wish or (habits[chance.integers(len(habits))] if chance.random() < 0.7 else [None])
            token, wish = (wish[0], wish[1:]) if wish[0] in allowed else (int(chance.choice(allowed)), [])
            token = TURN_END if len(deltas) > 80 and TURN_END in allowed else token
            grammar_state.advance(token)
            finish = "stop" if token == TURN_END else None
            deltas.append(choice.advance(EngineOutput(request_id=0, token_ids=[token], finish=finish)))
        return join_deltas(deltas)

    def recite(self, form, text, **options):
        """The content that comes of a model's writing `text`, or None if a grammar does not allow it."""
        reply = self.with_grammar(form, options := Options(**options))
        sampling = Sampling(max_tokens=1000, grammar=reply.grammar, end_token_ids=[TURN_END])
        request, tokens = Request(id=0, prompt=[0], sampling=sampling), [*self.encode(text), TURN_END]
        if reply.grammar:
            grammar_state = GrammarState(self.compiler.prepare(request))
            for token in tokens:
                if (mask := grammar_state.mask()) is not None and not np.unpackbits(mask, bitorder="little")[token]:
                    return None
                grammar_state.advance(token)
        choice = Choice(0, request, "", options, self.tokenizer, reply)
        return merge_content(choice.advance(EngineOutput(request_id=0, token_ids=tokens, finish="stop")).content)

    def with_grammar(self, form, options):
        return self.grammars.with_grammars([form], options, "")[0]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, field="")


@pytest.fixture(scope="module")
def make_monkey(tmp_path_factory):
    @cache  # Each has a sandbox to start.
    def make(kind):
        write_tokenizer(folder := tmp_path_factory.mktemp("marks"), 384)
        if kind != "spelled out":
            add_marks(folder, [*MARKS, *OTHER_MARKS], "", special=kind == "special tokens")
        return Monkey(folder)

    return make


@pytest.fixture(params=MARKER_KINDS)
def monkey(request, make_monkey):
    return make_monkey(request.param)


def valid_calls(reply):
    calls = [(piece.call.name, json.loads(piece.text)) for piece in reply.content if piece.call]
    for name, arguments in calls:
        VALIDATORS[name].validate(arguments)
    return [name for name, _ in calls]


@pytest.mark.parametrize(
    ("monkey", "name"),
    [
        # Each format with one kind of token for its markers, and each way of building rules with the other kinds.
        *(
            ("tokens" if name.startswith(("hermes", "qwen3", "deepseek")) else "special tokens", name)
            for name in CALL_FORMATS
        ),
        ("special tokens", "qwen3_coder 0"),
        ("spelled out", "hermes 0"),
        ("spelled out", "qwen3_coder 0"),
        ("spelled out", "llama3_json 0"),
        ("spelled out", "lfm2 0"),
        ("special tokens", "deepseek_v32 0"),
        pytest.param("spelled out", "gemma4 0", marks=pytest.mark.slow),
        pytest.param("spelled out", "glm47 0", marks=pytest.mark.slow),
    ],
    indirect=["monkey"],
)
def test_calls_are_held_to_their_schemas(monkey, name):
    call_format = CALL_FORMATS[name]

    def write(choice, seed, parallel=True, **options):
        form = OutputFormat(tool_set=make_tool_set(TOOLS, choice, parallel=parallel), call_format=call_format)
        return monkey.write(
            form, seed, [call_format.separator, *(each.marker for each in call_format.openings)], **options
        )

    required = [write("required", seed) for seed in range(2)]
    assert all(valid_calls(each) and all(piece.call for piece in each.content) for each in required)
    assert valid_calls(write(NamedTool(FunctionName("plan")), 2)) == ["plan"]
    assert len(valid_calls(write("required", 3, parallel=False))) == 1

    free = [write("auto", seed) for seed in range(8)]
    assert {bool(valid_calls(each)) for each in free} == {True, False}
    answers = StructuredOutputsParams(json={"enum": [{"name": "now", "parameters": {"not": "a call"}}, {"age": 1}]})
    for seed in range(4):
        reply = write("auto", seed, structured_outputs=answers)
        assert valid_calls(reply) or json.loads(*(piece.text for piece in reply.content)) in answers.json["enum"]


def recite(monkey, tools, text, choice="required", parser="qwen3_coder", **options):
    """The text and the arguments that come of a model's writing `text`, or None if the grammar does not allow it."""
    form = OutputFormat(tool_set=make_tool_set(tools, choice, parallel=True), call_format=TOOL_PARSERS[parser][0])
    content = monkey.recite(form, text, **options)
    return content and [json.loads(piece.text) if piece.call else piece.text for piece in content]


@pytest.mark.parametrize("monkey", ["tokens"], indirect=True)
@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "lfm2"])
def test_a_tool_may_have_hundreds_of_optional_parameters(monkey, parser):
    properties = {f"p{n}": {"type": "string" if n % 2 else "integer"} for n in range(501)}
    tools = [{"function": {"name": "wide", "strict": True, "parameters": {"properties": properties}}}]
    for arguments, is_valid in ({"p1": "a", "p8": 2, "p500": 3}, True), ({}, True), ({"p8": 2, "p501": 3}, False):
        called = recite(monkey, tools, TOOL_PARSERS[parser][0].write([("wide", arguments)]), "auto", parser)
        assert called == ([arguments] if is_valid else None)


@pytest.mark.parametrize("monkey", ["special tokens"], indirect=True)
def test_pythons_constants_are_allowed_where_their_type_is(monkey):
    properties = {"a b": {"type": "boolean"}, "n": {"type": ["integer", "null"]}, "only": {"const": True}}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}, TOOLS[1]]

    def python(arguments, choice="required"):
        return recite(monkey, tools, f"{tags.PYTHON_START}[f({arguments})]{tags.PYTHON_END}", choice, "lfm2")

    assert python('"a b"=False, n=None, only=true') == [{"a b": False, "n": None, "only": True}]
    assert [python(each) for each in ('"a b"=None', "n=True", "only=False", "n=1, ")] == [None] * 4
    assert python('n=True, other={"a": [1]}', "auto") == [{"n": True, "other": {"a": [1]}}]  # It is not strict.
    tagged = "<tool_call>\n<function=f>\n<parameter=a b>\nTrue\n</parameter>\n</function>\n</tool_call>"
    assert recite(monkey, tools, tagged) == [{"a b": True}]


def test_a_line_break_after_a_required_call_does_not_force_another(monkey):
    call = "<tool_call>\n<function=now>\n</function>\n</tool_call>\n"
    assert [recite(monkey, TOOLS, call * count) for count in (1, 2)] == [[{}], [{}, {}]]


def test_llama_calls_without_a_mark_beside_a_format(monkey):
    def write(text):
        return recite(
            monkey, TOOLS, text, "auto", "llama3_json", structured_outputs=StructuredOutputsParams(json=person)
        )

    person = {"properties": {"name": {"type": "string"}, "age": {}}, "type": "object", "additionalProperties": False}
    plan = {"note": "a", "unit": "c", "code": "ab", "days": [1], "tags": ["</parameter></function>"], "again": 2}
    assert write(TOOL_PARSERS["llama3_json"][0].write([("plan", plan), ("now", {})])) == [plan, {}]
    assert write('{"name": "plan", "parameters": {}}') is None
    for answer in '{"name": "now", "age": 3}', '{\n  "name": "Ada"\n}', '{"name":"now"}', '{"age": {"a": 1}}', "{}":
        assert write(answer) == [answer]


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_free_text_may_lack_its_closing_tag_under_a_grammar_too(monkey, choice):
    properties = {"port": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": "string"}}
    tools = [{"function": {"name": "sail", "parameters": {"properties": properties}}}, TOOLS[1]]
    text = "<parameter=port>\nOban\n<parameter=days>\n2\n</parameter>\n<parameter=note>\na\n<parameter=port>\nb\n"
    called = recite(monkey, tools, f"<tool_call>\n<function=sail>\n{text}</function>\n</tool_call>", choice)
    assert called == [{"port": "Oban", "days": 2, "note": "a\n<parameter=port>\nb"}]


@pytest.mark.parametrize(
    ("finish", "stop", "arguments"),
    [
        ("stop", [], '{"note": "rm -r /tmp"}'),
        ("length", [], '{"note": "rm -r /tmp'),
        ("stop", ["tmp"], '{"note": "rm -r /'),
    ],
)
def test_only_the_models_own_end_closes_a_call(monkey, finish, stop, arguments):
    tools = [{"function": {"name": "plan", "parameters": SCHEMAS["plan"]}}]
    form = OutputFormat(
        tool_set=make_tool_set(tools, "auto", parallel=True), call_format=TOOL_PARSERS["qwen3_coder"][0]
    )
    options, request = Options(stop=stop), Request(id=0, prompt=[0], sampling=Sampling(max_tokens=1000))
    choice = Choice(0, request, "", options, monkey.tokenizer, monkey.with_grammar(form, options))
    tokens = [*monkey.encode("<tool_call>\n<function=plan>\n<parameter=note>\nrm -r /tmp"), TURN_END]
    [piece] = choice.advance(EngineOutput(request_id=0, token_ids=tokens, finish=finish)).content
    assert piece.text == arguments


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_grammar_starts_where_thinking_ends_and_that_is_within_the_budget(monkey, budget):
    options = {"structured_outputs": StructuredOutputsParams(regex="[0-9]{3}"), "thinking_token_budget": budget}
    replies = [
        monkey.write(
            OutputFormat(reasoning=REASONING_PARSERS["think"], enable_thinking=True), seed, MARKS[:2], **options
        )
        for seed in range(24)
    ]
    assert {each.text.startswith("<think>") for each in replies} == {True, False}
    opening, closing = map(monkey.encode, MARKS[:2])
    for reply in replies:
        assert (
            reply.content[-1].kind == "text" and reply.content[-1].text.isdecimal() and len(reply.content[-1].text) == 3
        )
        assert reply.thinking_tokens <= budget + (len(closing) > 1)
        assert len(reply.token_ids) <= len(opening) + budget + len(closing) + 5
    assert any(len(each.token_ids) >= len(opening) + budget + len(closing) + 4 for each in replies)


def test_a_thought_is_invited_only_by_a_mark_that_cannot_be_mistaken_or_by_the_request(monkey):
    def may_think(asked):
        replies = (
            monkey.write(
                OutputFormat(reasoning=REASONING_PARSERS["think"], enable_thinking=asked), seed, MARKS[:2], **options
            )
            for seed in range(24)
        )
        return any(each.text.startswith("<") for each in replies)

    options = {"structured_outputs": StructuredOutputsParams(choice=["yes"]), "thinking_token_budget": 0}
    assert [may_think(asked) for asked in (True, None, False)] == [True, len(monkey.encode("<think>")) == 1, False]


def test_a_hidden_token_before_the_thought_does_not_lift_the_budget(monkey):
    habits = ["<|im_start|><think>" + "a " * 9]
    replies = [
        monkey.write(OutputFormat(reasoning=REASONING_PARSERS["think"]), seed, habits, thinking_token_budget=2)
        for seed in range(24)
    ]
    assert max(each.thinking_tokens for each in replies) in (2, 3)  # The third may be the start of a spelled mark.


def test_no_token_runs_on_past_the_closing_mark_into_the_answer(tmp_path):
    write_tokenizer(tmp_path, 384)
    add_marks(tmp_path, [">>x"], "")
    monkey, options = Monkey(tmp_path), {"structured_outputs": StructuredOutputsParams(choice=["yes"])}
    form = OutputFormat(reasoning=replace(REASONING_PARSERS["think"], state="open"))
    for seed in range(4):
        assert monkey.write(form, seed, ["</think>>x", "</think>"] * 8, **options).content[-1].text == "yes"
