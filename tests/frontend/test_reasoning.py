import pytest

from nybble.compat.parser_names import REASONING_PARSER_NAMES, TOOL_PARSER_NAMES
from nybble.core.errors import StartupError
from nybble.core.reasoning import REASONING_PARSERS, ReasoningFormat, ReasoningParser, detect_reasoning_format
from nybble.frontend.conversation import Conversation, Message
from nybble.frontend.input_processor import Prompt
from nybble.frontend.params import Options, StructuredOutputsParams
from nybble.frontend.tool_parsers.formats import TOOL_PARSERS
from tests.support.agent import TEMPLATE


@pytest.mark.parametrize(
    ("state", "reply", "thought", "answer"),
    [
        ("possible", "<think>\nOne\n\ntwo </thin\n</think>\n\n  Yes\n", "One\n\ntwo </thin", "  Yes\n"),
        ("possible", "\n<think>\n\n</think>\n\nYes", "", "Yes"),
        ("possible", "<think>Cut short </th", "Cut short </th", ""),
        ("possible", " <thin", "", " <thin"),
        ("possible", "Write <think>this</think>", "", "Write <think>this</think>"),
        ("open", "So.</think>Yes </think> <think>", "So.", "Yes </think> <think>"),
        ("open", "<think>\nSo.</think>\n</think>\n\nYes", "So.", "Yes"),
        ("open", "<thing></think></thing>", "<thing>", "</thing>"),
        ("possible", "</think>\n\nYes", "", "Yes"),
        ("over", "\n</think>Yes", "", "Yes"),
        ("over", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_a_thought_is_found_wherever_the_reply_is_cut(state, reply, thought, answer):
    for parts in [reply, *([reply[:offset], reply[offset:]] for offset in range(len(reply)))]:
        reader = ReasoningParser(ReasoningFormat(opening="<think>", closing="</think>", state=state))
        read = [*map(reader.add, parts), reader.add("", is_last=True)]
        assert tuple(map("".join, zip(*read, strict=True))) == (thought, answer)


@pytest.mark.parametrize(
    ("state", "begun", "fields"),
    [
        ("possible", None, {}),
        ("over", None, {"enable_thinking": False}),
        ("over", None, {"reasoning_effort": "none"}),
        ("open", None, {"chat_template_kwargs": {"opens": True}}),
        ("open", "<think>Let me", {}),
        ("over", "<think>Done.</think>It is", {}),
        ("over", "It is", {}),
    ],
)
def test_the_first_state_comes_from_the_rendered_prompt_and_not_from_the_users_text(
    make_frontend, state, begun, fields
):
    messages = [Message("user", "What is <think>"), *([Message("assistant", begun)] if begun else [])]
    conversation = Conversation(messages=messages, continue_final_message=bool(begun), **fields)
    assert make_frontend(chat_template=TEMPLATE).render_chat(conversation).chat_format.reasoning.state == state


@pytest.mark.parametrize(
    ("template", "reply", "answer"),
    [
        ("<think></think> <response></response>", "<think>So.</think>\n<response>Yes </re</response>", "Yes </re"),
        ("<think></think> <response></response>", "<think>So.</think>Yes</response>", "Yes</response>"),
        (
            "Here is my thought process: Here is my response:",
            "Here is my thought process:\nSo.\nHere is my response:\nYes",
            "Yes",
        ),
    ],
)
def test_granites_thoughts_are_detected_and_its_answer_loses_its_tags(template, reply, answer):
    for parts in [reply], reply:
        reader = ReasoningParser(detect_reasoning_format(template))
        read = [*map(reader.add, parts), reader.add("", is_last=True)]
        assert tuple(map("".join, zip(*read, strict=True))) == ("So.", answer)


def test_every_parser_name_means_a_format():
    assert set(REASONING_PARSER_NAMES.values()) == set(REASONING_PARSERS)
    assert set(TOOL_PARSER_NAMES.values()) == set(TOOL_PARSERS)


def test_a_parsers_name_overrides_the_template(make_frontend):
    def marks(**options):
        prompt = make_frontend(**options).render_chat(Conversation(messages=[Message("user", "Hi")]))
        return prompt.chat_format.reasoning and prompt.chat_format.reasoning.closing

    assert marks() is None
    assert marks(reasoning_parser="deepseek-r1") == "</think>"
    assert marks(structured_outputs_config={"reasoning_parser": "mistral"}, chat_template=TEMPLATE) == "[/THINK]"
    assert marks(reasoning_parser="none", chat_template=TEMPLATE) is None
    with pytest.raises(StartupError, match=r"no --reasoning-parser 'r2'.*deepseek_r1"):
        marks(reasoning_parser="r2")


def test_a_reply_that_is_returned_whole_matches_its_grammar_whole_unless_thinking_was_asked_for(make_frontend):
    def thinking(frontend, **options):
        [choice] = frontend.process([Prompt("Hi <think>")], Options(structured_outputs=digits, **options))
        return choice.request.sampling.grammar.thinking

    digits, frontend = StructuredOutputsParams(regex="[0-9]+"), make_frontend(chat_template=TEMPLATE)
    assert thinking(frontend) is None
    assert thinking(frontend, thinking_token_budget=5).state == "open"
    assert thinking(make_frontend(reasoning_parser="qwen3")).state == "open"


def test_a_users_mark_opens_no_thought_in_a_chat_that_is_returned_whole(make_frontend):
    frontend = make_frontend(reasoning_parser="qwen3")
    prompt = frontend.render_chat(Conversation(messages=[Message("user", "<think>")]))
    [choice] = frontend.process([prompt], Options(structured_outputs=StructuredOutputsParams(choice=["yes"])))
    assert choice.request.sampling.grammar.thinking.state == "possible"
