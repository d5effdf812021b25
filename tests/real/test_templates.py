"""The chat templates of the real models show every message, through their own tokenizers, and carry calls."""

import json
from pathlib import Path

import pytest

from nybble.checkpoint.config import read_json
from nybble.checkpoint.files import locate
from nybble.core.settings import Settings
from nybble.frontend.chat_template.renderer import ChatTemplate
from nybble.frontend.conversation import Conversation
from nybble.frontend.params import checked
from nybble.frontend.tokenizer import load_tokenizer
from tests.frontend.tool_parsers.test_grammar import Monkey
from tests.support.agent import MARKS, add_marks
from tests.support.conversations import Subject
from tests.support.hub import GRANITE, SMOLLM, SMOLVLM
from tests.support.tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.slow

PUBLISHED = Path(__file__).parents[3] / "shared" / "templates"
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "array"}, "metric": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = [{"city": "Oslo", "days": [1, 2], "metric": True}, {"city": "Lima"}]
THOUGHT = "Two cities."
TAGGED = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
    "<parameter=metric>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=weather>\n<parameter=city>\nLima\n</parameter>\n</function>\n</tool_call>"
)
PYTHON = '<|tool_call_start|>[weather(city="Oslo", days=[1, 2], metric=True), weather(city="Lima")]<|tool_call_end|>'


@pytest.mark.parametrize(
    ("model", "file", "image"),
    [
        (SMOLLM, "tokenizer_config.json", None),
        (SMOLVLM, "chat_template.json", "<image>"),
        (GRANITE, "tokenizer_config.json", None),
    ],
    ids=["SmolLM2", "SmolVLM", "Granite"],
)
def test_every_message_is_shown(model, file, image):
    folder = Path(locate(model).folder)
    subject = Subject(load_tokenizer(folder, required=True), read_json(folder / file)["chat_template"], image)
    subject.check_all_is_shown(seed=0, number=100)
    subject.check_what_it_shows_is_unchanged(seed=1, number=100, letters_it_knows="SUAE")
    subject.check_later_instructions_keep_the_prefix()
    subject.check_any_tool_is_shown()


@pytest.fixture(scope="module")
def monkey(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("marks"), 384)
    add_marks(folder, [*MARKS, "\n\n"], "")
    add_marks(folder, ["<|tool_call_start|>", "<|tool_call_end|>"], "", special=True)
    return Monkey(folder)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "thinks", "reply"),
    [
        ("Qwen3.5-4B", None, f"{THOUGHT}\n</think>\n\n{TAGGED}"),
        ("Qwen3.5-4B", False, TAGGED),
        ("Qwen3-Coder", None, TAGGED),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", None, f"{THOUGHT}\n</think>\n{TAGGED}\n"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", False, f"\n{TAGGED}\n"),
        ("LFM2-8B-A1B", None, PYTHON),
        ("LFM2.5-Instruct", None, PYTHON),
    ],
    ids=["Qwen3.5", "Qwen3.5 plain", "Coder", "Nemotron 3", "Nemotron 3 plain", "LFM2", "LFM2.5"],
)
def test_a_reply_with_calls_is_read_and_comes_back_in_the_next_prompt_as_written(monkey, name, thinks, reply, choice):
    """So the reply is what the template has a model write, and the next turn finds it in the prefix cache."""
    if not (path := PUBLISHED / f"{name}.jinja").exists():
        pytest.skip("needs the published templates")
    template = ChatTemplate(monkey.tokenizer, path.read_text(), Settings(model="any"))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it cold?"}]
    fields = {"tools": TOOLS, "tool_choice": choice, "enable_thinking": thinks}
    prompt = template.render(asked := checked({"messages": messages, **fields}, Conversation))

    written = reply.lstrip() if choice == "required" else reply  # A required call begins at once.
    content = monkey.recite(template.output_format(asked, prompt, parse_tool_calls=True), written)
    thought, calls = "".join(each.text for each in content if each.kind == "thinking"), content[-2:]
    assert [each.kind for each in content] == ["thinking"] * (THOUGHT in reply) + ["call"] * 2
    assert thought in ("", THOUGHT) and [json.loads(each.text) for each in calls] == ARGUMENTS

    made = [{"id": each.call.id, "function": {"name": each.call.name, "arguments": each.text}} for each in calls]
    messages.append({"role": "assistant", "reasoning_content": thought, "tool_calls": made})
    messages += ({"role": "tool", "tool_call_id": each["id"], "content": "Snow"} for each in made)
    later = template.render(checked({"messages": messages, **fields}, Conversation))
    assert later.startswith(f"{prompt}{reply}<|im_end|>") and later.count("Snow") == 2
