"""Every message reaches the model, whatever the template's quirk. Each small template here has one of a real one."""

import json
from pathlib import Path

import pytest

from nybble.core.errors import RequestError
from nybble.server.apis import messages as messages_api
from nybble.server.apis import responses as responses_api
from tests.support.conversations import MARKER, TOOLS, Subject, conversation, missing, text, tool

PUBLISHED = Path(__file__).parents[4] / "shared" / "templates"

CONTENT = (
    "{% macro content(m) %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'IMAGE' if p.type == 'image' else 'VIDEO' }}{% endfor %}{% endif %}"
    "{% endmacro %}"
)
CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
TURN = "[{{ m.role }}]{{ content(m) }}" + CALLS + "[end]"
LIST_TOOLS = "{{ tools | tojson if tools }}"
IS_LATER_SYSTEM = "m.role == 'system' and not loop.first"
ALTERNATION = (
    "{% set at = namespace(n=0) %}{% for m in messages[(messages[0].role == 'system') | int :] if COUNTED %}"
    "{{ raise_exception('Alternate') if (m.role == 'user') != (at.n is even) }}{% set at.n = at.n + 1 %}{% endfor %}"
)
AROUND_CALLS = ALTERNATION.replace("COUNTED", "m.role != 'tool' and not m.tool_calls")
TYPE_NAME = (
    "{% macro name(s) %}{% if s.type in ['string', 'integer', 'number', 'object', 'array'] %}{{ s.type }}"
    "{% else %}{% for each in s.type %}{{ name({'type': each}) }}{% endfor %}{% endif %}{% endmacro %}"
)


def template(turn=TURN, *, before=LIST_TOOLS):
    reply = "{{ '[assistant]' if add_generation_prompt }}"
    return f"{CONTENT}{before}{{% for m in messages %}}{turn}{{% endfor %}}{reply}"


def unless(condition, instead="", turn=TURN):
    return f"{{% if {condition} %}}{instead}{{% else %}}{turn}{{% endif %}}"


def refusing(condition):
    return template(unless(condition, "{{ raise_exception('No') }}"))


def listing(each_parameter):
    return (
        "{% for t in tools %}{% if t.type == 'function' %}{% set f = t.function %}{{ f.name + ': ' + f.description }}"
        f"{{% for key, s in f.parameters.properties.items() %}}{{{{ key }}}}{each_parameter}{{% endfor %}}"
        "{% endif %}{% endfor %}"
    )


QUIRKS = {
    "none": template(),
    "drops a later system": template(unless(IS_LATER_SYSTEM)),
    "refuses a later system": refusing(IS_LATER_SYSTEM),
    "drops any system": template(unless("m.role == 'system'")),
    "refuses any system": refusing("m.role == 'system'"),
    "developer only first": template(
        unless("m.role == 'developer'", "{{ '# ' + content(m) if loop.first }}", unless(IS_LATER_SYSTEM))
    ),
    "roles alternate, and no tools": template(
        "[{{ m.role }}]{{ content(m) }}[end]", before=ALTERNATION.replace("COUNTED", "true")
    ),
    "roles alternate around calls, which hide their text": template(
        unless("m.tool_calls", "[assistant]" + CALLS),
        before=LIST_TOOLS + AROUND_CALLS,
    ),
    "calls hide their text, in an unknown call_format": template(
        unless("m.tool_calls", CALLS, "[{{ m.role }}]{{ content(m) }}").replace("tool_call>", "call>")
    ),
    "system only in a last user's turn": template(
        "{{ content(messages[0]) if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        + unless("m.role == 'system'"),
        before=LIST_TOOLS + AROUND_CALLS,
    ),
    "text after the results": template(
        unless("m.tool_calls", "[assistant]" + CALLS)
        + "{% set before = messages[:loop.index] | rejectattr('role', 'eq', 'tool') | list %}"
        "{{ content(before[-1]) if before and before[-1].tool_calls and (loop.last or loop.nextitem.role != 'tool') }}"
    ),
    "drops a parameter named like a keyword": template(
        before=unless("not tools", "", listing("{{ s.description }}").replace(".items()", ".items() if key != 'type'"))
    ),
    "refuses several calls": refusing("m.tool_calls | length > 1"),
    "shows the first call": template(TURN.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    "drops a result with no call": template(
        unless("m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))")
    ),
    "refuses an empty reply": refusing("m.role == 'assistant' and not m.content and not m.tool_calls"),
    "needs a user": refusing("not messages | selectattr('role', 'eq', 'user') | list"),
    "forgets thoughts at a user's turn": template(
        "{{ m.reasoning_content if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list }}"
        + unless(IS_LATER_SYSTEM)
    ),
    "images only from the user": template(unless("m.role != 'user' and m.content is not string")),
    "one text beside images": template().replace("p.text if p.type", "(p.text if loop.first) if p.type"),
    "replies only as parts": template(
        unless("m.role == 'assistant' and m.content is string", TURN.replace("content(m)", "''"))
    ),
    "fails on a list of types, and without tools": template(before=TYPE_NAME + listing("{{ name(s) }}")),
    "fails on most schemas": template(before=unless("not tools", "", listing("{{ s.type + s.description }}"))),
}


@pytest.fixture(scope="module", params=QUIRKS)
def quirky(request, byte_level):
    return Subject(byte_level, QUIRKS[request.param], "IMAGE", "VIDEO")


@pytest.fixture
def subject(byte_level):
    return lambda source: Subject(byte_level, QUIRKS.get(source, source))


@pytest.fixture
def renders(byte_level, monkeypatch):
    """The options of each rendering."""
    kind, seen = type(byte_level.require("messages")), []
    apply = kind.apply_chat_template
    monkeypatch.setattr(kind, "apply_chat_template", lambda *a, **options: seen.append(options) or apply(*a, **options))
    return seen


def test_every_text_and_image_reaches_the_model_in_any_order(quirky):
    quirky.check_all_is_shown(seed=0, number=24)


def test_what_the_template_can_show_is_as_transformers_renders_it(quirky):
    quirky.check_what_it_shows_is_unchanged(seed=1, number=12)


def test_a_later_instruction_leaves_the_earlier_turns_as_they_were(quirky):
    quirky.check_later_instructions_keep_the_prefix()


@pytest.mark.parametrize("quirk", [name for name in QUIRKS if name.startswith(("fails", "none", "roles"))])
def test_any_valid_tool_is_shown(subject, quirk):
    subject(quirk).check_any_tool_is_shown()


@pytest.mark.parametrize(
    ("quirk", "letters", "expected"),
    [
        ("drops a later system", "SDU", "[system]0\n\n1[end][user]2[end]"),
        ("drops a later system", "US", "[user]0[end][user]<system>\n1\n</system>[end]"),
        ("refuses any system", "SUAU", "[user]0\n\n1[end][assistant]2[end][user]3[end]"),
        (
            "system only in a last user's turn",
            "SUAUA",
            "[user]1[end][assistant]2[end][user]0\n\n3[end][assistant]4[end]",
        ),
        ("roles alternate, and no tools", "AUU", "[user][end][assistant]0[end][user]1\n\n2[end]"),
        (
            "roles alternate around calls, which hide their text",
            "UWTU",
            '[user]0[end][assistant]1<tool_call>{"name": "2", "arguments": {"at": "3"}}</tool_call>[tool]4[end]'
            "[assistant]OK.[end][user]5[end]",
        ),
    ],
)
def test_a_rewrite_is_the_least_that_will_do(subject, quirk, letters, expected):
    prompt = subject(quirk).render(conversation(letters), add_generation_prompt=False)
    assert prompt.replace("mark", "").replace("z", "") == expected


def test_each_of_several_calls_is_followed_by_its_own_result(subject):
    question, calls, *results = conversation("UPTTT")
    prompt = subject("refuses several calls").render([question, calls, *reversed(results)])
    for call, result in zip(calls["tool_calls"], results, strict=True):
        assert f"{call['function']['arguments']}}}</tool_call>[end][tool]{result['content']}" in prompt


def test_a_call_that_the_template_takes_only_with_its_result_becomes_text(subject):
    prompt = subject(refusing("m.tool_calls and loop.nextitem.role != 'tool'")).render(conversation("UCU"))
    assert '[assistant]<tool_call>\n{"name": "mark1z", "arguments": {"at": "mark2z"}}\n</tool_call>[end]' in prompt


def test_only_the_tool_that_a_template_fails_on_is_respelled(subject):
    schema = {"type": "object", "properties": {"port": {"type": ["string", "null"]}}}
    source = template(before=TYPE_NAME + listing("{{ name(s) }}") + LIST_TOOLS)
    prompt = subject(source).render(conversation("U"), [*TOOLS, tool("sail", description="Sails", parameters=schema)])
    assert json.dumps(TOOLS[0]) in prompt and '"port": {"type": "string", "nullable": true' in prompt


def test_many_such_tools_cost_few_failures_and_then_none(subject, renders):
    schema = {"type": "object", "properties": {"port": {"type": ["string", "null"]}}}
    tools = [tool(f"mark{number}z", description="Sails", parameters=schema) for number in range(1, 51)]
    fragile = subject("fails on a list of types, and without tools")
    assert not missing(first := fragile.render(conversation("U"), tools), tools)
    assert sum('"null"' in json.dumps(options.get("tools")) for options in renders) == 4
    renders.clear()
    assert fragile.render(conversation("U"), tools) == first and len(renders) == 1


@pytest.mark.parametrize("source", ["none", "refuses any system", template(before="{{ documents }}")])
def test_documents_are_shown_once(subject, source):
    prompt = subject(source).render(conversation("SU"), documents=[{"title": "mark8z", "text": "mark9z"}])
    assert sorted(MARKER.findall(prompt)) == ["mark0z", "mark1z", "mark8z", "mark9z"]


def test_a_template_with_no_place_for_a_history_gets_it_in_one_turn(subject):
    assert not missing(subject("Q: {{ messages[-1].content }}").render(messages := conversation("SUCTAU")), messages)


def test_a_repeat_that_the_outline_leaves_out_is_still_rewritten(subject):
    source = refusing("m.role == 'user' and messages[loop.index0 :][:5] | map(attribute='role') | list == ['user'] * 5")
    assert not missing(subject(source).render(messages := conversation("UUUUUU")), messages)


def test_a_rewritten_conversation_can_be_continued(subject):
    strict = subject("roles alternate, and no tools")
    assert strict.render(conversation("USA"), continue_final_message=True).endswith("[end][assistant]mark2z")
    assert subject("refuses an empty reply").render(conversation("UEUE"), continue_final_message=True).endswith("ant]")


@pytest.mark.parametrize("quirk", ["none", "drops a later system"])
def test_a_growing_conversation_is_soon_rendered_just_once(subject, renders, quirk):
    growing = subject(quirk)
    exchange = "UCTSWTPTTTCTCTA"
    for times in range(1, 5):
        growing.render(conversation("S" + exchange * times + "UCT"), TOOLS)
    renders.clear()
    growing.render(conversation("S" + exchange * 30 + "UCT"), TOOLS)
    assert len(renders) == 1


NAMES_CRITIC = template(unless("m.role == 'critic'", "Review: {{ m.content }}"))


@pytest.mark.parametrize(
    "source",
    [
        NAMES_CRITIC,
        template(unless("m.role not in ['user', 'assistant', 'critic']")),
        refusing("m.role not in ['user', 'assistant', 'critic']"),
        NAMES_CRITIC.replace("{{ m.role }}", "{{ m.role | capitalize }}"),
        NAMES_CRITIC.replace("{{ m.role }}", "{{ 'Q' if m.role == 'user' else 'A' }}"),
    ],
    ids=["echoes others", "drops others", "refuses others", "capitalizes others", "takes others for the assistant"],
)
def test_a_role_is_refused_unless_the_template_knows_it(subject, source):
    def render(role):
        return subject(source).render([*conversation("U"), {"role": role, "content": "Too long"}])

    assert render("critic") == subject(source).alone([*conversation("U"), {"role": "critic", "content": "Too long"}])
    for role in "usr", "x" * 1000:
        with pytest.raises(RequestError, match=r"`messages\[1\].role` is '(usr|xx).*Send system, developer, user"):
            render(role)


def test_roles_cost_few_renderings_however_many_messages_have_them(subject, renders):
    lenient = subject(template(unless("m.role.startswith('critic')", "Review: {{ m.content }}")))
    with pytest.raises(RequestError, match="more than 64 different roles"):
        lenient.render([{"role": f"critic{number}", "content": "Too long"} for number in range(2000)])
    assert len(renders) < 500


def test_a_developer_is_known_by_what_is_rendered_and_not_by_the_source(subject):
    assert subject("{# developer #}" + template()).render(conversation("DU")).startswith("[system]")
    assert subject("developer only first").render(conversation("DU")).startswith("# mark0z")


def test_a_templates_own_name_for_the_assistant_is_known(subject):
    renaming = subject(template().replace("{{ m.role }}", "{{ 'model' if m.role == 'assistant' else m.role }}"))
    assert "[model]Hi" in renaming.render([*conversation("U"), {"role": "model", "content": "Hi"}])


THINKS_BESIDE = template("{{ '[THINK]' + m.reasoning_content + '[/THINK]' if m.reasoning_content }}" + TURN)
THINKS_IN_PARTS = template().replace(
    "{{ p.text if", "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text if"
)


def reply(*thoughts):
    return {"content": [*thoughts, text("Yes")]}


@pytest.mark.parametrize(
    "source",
    [THINKS_BESIDE, THINKS_BESIDE.replace("reasoning_content", "thinking"), THINKS_IN_PARTS],
    ids=["beside the content", "under another name", "in parts"],
)
@pytest.mark.parametrize(
    "fields",
    [
        reply({"type": "thinking", "thinking": "Let me see.", "closed": True}),
        reply({"type": "thinking", "thinking": "Let me see.", "signature": "a"}),
        reply({"type": "thinking", "thinking": [text("Let me "), {"type": "reference"}, text("see.")]}),
        reply({"type": "redacted_thinking", "data": "a"}, {"type": "reasoning", "text": "Let me see."}),
        reply({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me see."}]}),
        {"content": "Yes", "thinking": {"content": "Let me see.", "signature": "a"}},
        *({"content": "Yes", name: "Let me see."} for name in ("reasoning", "reasoning_content", "thinking")),
    ],
    ids=["vLLM", "Anthropic", "Mistral", "part", "summary", "signed", "reasoning", "reasoning_content", "thinking"],
)
def test_a_thought_reaches_the_template_in_the_form_that_it_reads(subject, source, fields):
    prompt = subject(source).render([*conversation("U"), {"role": "assistant"} | fields, *conversation("U")])
    assert "[THINK]Let me see.[/THINK]" in prompt and prompt.count("Let me see.") == prompt.count("Yes") == 1


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"content": "Put <think> and </think> around it."}, "Put <think> and </think> around it."),
        ({"content": "Split at `</think>` first."}, "Split at `</think>` first."),
        ({"content": "End with </think> always.", "reasoning": "Hmm."}, "End with </think> always."),
        ({"content": "<think>Hmm.</think>End with </think> always."}, "End with </think> always."),
        ({"content": "Hmm.\n</think>Yes"}, "Yes"),
    ],
)
def test_a_mark_of_thinking_that_an_answer_mentions_is_text(subject, fields, kept):
    splitting = subject("{# <think> #}" + template("[{{ m.role }}]{{ m.content.split('</think>')[-1] }}[end]"))
    prompt = splitting.render([*conversation("U"), {"role": "assistant"} | fields, *conversation("U")])
    assert f"[assistant]{kept}[end]" in prompt


def test_an_open_thought_is_not_closed_behind_the_callers_back(subject):
    begun = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Let me", "closed": False}]}
    with pytest.raises(RequestError, match="Send it as text"):
        subject(THINKS_IN_PARTS).render([*conversation("U"), begun], continue_final_message=True)


def test_a_thinking_part_in_a_system_prompt_stays_in_its_sentence(subject):
    parts = [text("Think "), {"type": "thinking", "thinking": "like this"}, text(" first.")]
    messages = [{"role": "system", "content": parts}, *conversation("U")]
    assert subject(THINKS_IN_PARTS).render(messages) == subject(THINKS_IN_PARTS).alone(messages)
    assert "like this" in subject("none").render(messages)


def test_refusals_and_the_older_spelling_of_a_call_are_shown(subject):
    messages = [
        {"role": "user", "content": [{"type": "input_text", "text": "mark0z"}]},
        {"role": "assistant", "content": None, "refusal": "mark1z"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "mark2z"}]},
        {"role": "assistant", "function_call": {"name": "mark3z", "arguments": '{"at": "mark4z"}'}},
        {"role": "function", "name": "mark3z", "content": "mark5z"},
    ]
    assert not missing(prompt := subject("none").render(messages), messages) and "[tool]mark5z" in prompt


def test_an_empty_function_call_is_no_call(subject):
    plain, messages = subject("none"), conversation("UAU")
    assert plain.render([each | {"function_call": {"name": ""}} for each in messages]) == plain.render(messages)


def test_text_stays_before_its_calls_and_every_parameter_is_shown(subject):
    assert MARKER.findall(subject("text after the results").render(conversation("UWT"))) == [
        f"mark{n}z" for n in range(5)
    ]
    typed = tool(description="Sorts", parameters={"properties": {"type": {"description": "mark9z"}}})
    assert "mark9z" in subject("drops a parameter named like a keyword").render(conversation("U"), [typed])


STRICT = "roles alternate around calls, which hide their text"


def test_a_history_of_the_messages_api_is_shown_whole(subject):
    thoughts = [{"type": "redacted_thinking", "data": "a"}, {"type": "thinking", "thinking": "Hmm."}]
    call = {"type": "tool_use", "id": "1", "name": "mark4z", "input": {"at": "mark5z"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "mark6z", "status": "failed"}
    turns = [
        messages_api.MessageParam("user", "mark2z"),
        messages_api.MessageParam("system", "Only for now", clear_at="next_user_message"),
        messages_api.MessageParam("assistant", [*thoughts, text("mark3z"), call]),
        messages_api.MessageParam("user", [result, text("mark7z")]),
        messages_api.MessageParam("system", "mark8z", clear_at="next_user_message"),
    ]
    prompt = subject(STRICT).render(messages_api.read_history([text("mark0z"), text("mark1z")], turns).messages)
    assert MARKER.findall(prompt) == [f"mark{number}z" for number in range(9)]
    assert "Error:\nmark6z" in prompt and "Only for now" not in prompt


def test_a_history_of_the_responses_api_is_shown_whole(subject):
    items = [
        {"role": "developer", "content": "mark1z"},
        {"role": "user", "content": "mark2z"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "a"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "mark3z"}]},
        {"type": "function_call", "call_id": "1", "name": "mark4z", "arguments": '{"at": "mark5z"}'},
        {"type": "function_call_output", "call_id": "1", "output": "mark6z"},
        {"role": "developer", "content": "mark7z"},
        {"role": "user", "content": "mark8z"},
    ]
    prompt = subject(STRICT).render(responses_api.read_history("mark0z", items).messages)
    assert MARKER.findall(prompt) == [f"mark{number}z" for number in range(9)]


PLACEHOLDERS = {
    "qwen3_vl": ("<|image_pad|>", "<|video_pad|>"),
    "Qwen3.5": ("<|image_pad|>", "<|video_pad|>"),
    "gemma3": ("<start_of_image>",),
    "gemma-4": ("<|image|>", "<|video|>"),
    "Ministral": ("[IMG]",),
    "Mistral-Small": ("[IMG]",),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(PUBLISHED.glob("*.jinja")), ids=lambda path: path.stem)
def test_a_published_template_shows_every_message(sentencepiece, path):
    placeholders = next((each for name, each in PLACEHOLDERS.items() if name in path.name), ())
    published = Subject(sentencepiece, path.read_text(), *placeholders)
    published.check_all_is_shown(seed=0, number=24)
    published.check_what_it_shows_is_unchanged(seed=1, number=12)
    published.check_any_tool_is_shown()
    if "DeepSeek" not in path.name:  # Its maker gathers all system messages at the start, and so shows them.
        published.check_later_instructions_keep_the_prefix()
    with pytest.raises(RequestError, match="does not know"):
        published.render([{"role": "usr", "content": "Hello"}])
