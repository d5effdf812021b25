"""Random conversations with a marker in each text, and what must hold when a chat template renders them."""

import json
import random
import re
from functools import cached_property
from itertools import count, cycle, islice

from nybble.core.settings import Settings
from nybble.frontend.chat_template.renderer import ChatTemplate
from nybble.frontend.conversation import Conversation
from nybble.frontend.params import checked

MARKER = re.compile(r"mark\d+z")
_INNER = {"type": "object", "properties": {"size": {"type": ["integer", "null"]}}}
PARAMETERS = [
    {"type": "string", "description": "Where"},
    {"type": ["string", "null"]},
    {"type": ["string", "integer", "null"], "default": None},
    {"type": "null"},
    {"anyOf": [{"type": "string"}, {"type": "null"}]},
    {"oneOf": [{"type": "integer"}, _INNER], "default": 1},
    {"$ref": "#/$defs/inner"},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": _INNER},
    {"type": "array", "prefixItems": [{"const": 1}], "items": False},
    {"type": "object", "additionalProperties": {"type": ["number", "null"]}},
    {"type": "object", "additionalProperties": False},
    {},
    True,
    False,
]


def tool(name="mark900z", **details):
    return {"type": "function", "function": {"name": name} | details}


TOOLS = [tool(description="Looks", parameters={"type": "object", "properties": {"at": PARAMETERS[0]}, "required": []})]


def odd_tools():
    """Valid tools, with a marker in each name that the model needs."""
    listed = {"type": "object", "properties": {"mark901z": PARAMETERS[0]}}
    schemas = [
        *({"type": "object", "properties": {"mark901z": each}, "$defs": {"inner": _INNER}} for each in PARAMETERS),
        {"properties": listed["properties"]},
        {"$ref": "#/$defs/all", "$defs": {"all": listed}},
        {"type": "object", "anyOf": [listed, _INNER]},
        {"type": "object"},
        {},
        None,
    ]
    yield from (tool(description="mark902z", parameters=schema) for schema in schemas)
    yield from (tool(), tool(description=None), tool(parameters=listed), {"function": {"name": "mark900z"}})


def conversation(letters, rng=None, kinds=("image",)):
    """System, Developer, User, Assistant and Tool; Empty reply; Call, call With text, and Parallel calls.

    A small letter adds an image, of the `kinds` in turn. With an `rng`, some texts are parts, and some replies think.
    """
    markers, ids = (f"mark{number}z" for number in count()), (f"call{number:05}" for number in count())
    messages, unanswered, images = [], [], cycle(kinds)
    for letter in letters:
        kind = letter.upper()
        role = {"S": "system", "D": "developer", "U": "user", "T": "tool"}.get(kind, "assistant")
        message = {"role": role, "content": "" if kind in "ECP" else next(markers)}
        if letter.islower():
            message["content"] = [text(next(markers)), {"type": next(images)}, text(next(markers))]
        elif rng and message["content"] and rng.random() < 0.2:
            message["content"] = [text(message["content"]), text(next(markers))]
        if kind in "CWP":
            unanswered = [next(ids) for _ in range(3 if kind == "P" else 1)]
            functions = ({"name": next(markers), "arguments": json.dumps({"at": next(markers)})} for _ in unanswered)
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": each} for id, each in zip(unanswered, functions, strict=True)
            ]
        elif kind == "T":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else next(ids)
        if rng and role == "assistant" and rng.random() < 0.3:
            message["reasoning_content"] = "Hmm."
        messages.append(message)
    return messages


def text(words):
    return {"type": "text", "text": words}


def random_orders(seed, number, *, images=False):
    """Half are in any order at all, and half are an agent's, with instructions dropped in."""
    rng = random.Random(seed)
    for index in range(number):
        if index % 2:
            letters = "".join(rng.choices("SDUUUAAETTCWP", k=rng.randint(1, 8)))
        else:
            steps = ["CT", "WT", "PTTT", "CTS", "U", "AU", "AU", "AUS", "ASU", "AUD"]
            letters = rng.choice(["", "S", "SS", "SD"]) + "U" + "".join(rng.choices(steps, k=rng.randint(0, 6)))
        yield "".join(each.lower() if images and rng.random() < 0.15 else each for each in letters), rng


class Subject:
    """One template, through Nybble and through transformers alone."""

    def __init__(self, tokenizer, source, image=None, video=None):
        """`image` and `video` are its placeholders."""
        self._pretrained, self._source = tokenizer.require("messages"), source
        self._template = ChatTemplate(tokenizer, source, Settings(model="any"))
        self._marks = {text: f"<a {kind}>" for kind, text in (("image", image), ("video", video)) if text}

    def render(self, messages, tools=None, **fields):
        given = checked({"messages": messages, "tools": tools, **fields}, Conversation)
        return self._template.render(given, sentinels=self._marks)

    def alone(self, messages, tools=None):
        """Nothing if the template fails."""
        messages = json.loads(json.dumps(messages))
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        try:
            return self._pretrained.apply_chat_template(
                messages, tools, chat_template=self._source, add_generation_prompt=True, tokenize=False
            )
        except Exception:
            return ""

    @cached_property
    def _takes_later_system(self):
        return all(not missing(self.alone(each, TOOLS), each) for each in map(conversation, ("USAU", "UASU")))

    @cached_property
    def _puts_text_after_results(self):
        return MARKER.findall(self.alone(conversation("UWT")))[-1:] == ["mark1z"]

    def check_all_is_shown(self, seed, number):
        kinds = ("image", "video")[: len(self._marks)]
        for letters, rng in random_orders(seed, number, images=bool(kinds)):
            messages, tools = conversation(letters, rng, kinds), rng.choice([None, TOOLS])
            prompt = self.render(messages, tools)
            assert not missing(prompt, messages, tools), (letters, prompt)
            in_order = list(islice(cycle(kinds), sum(map(str.islower, letters))))
            assert re.findall("<a (image|video)>", prompt) == in_order, (letters, prompt)

    def check_what_it_shows_is_unchanged(self, seed, number, letters_it_knows="SUAECWPT"):
        shown = 0
        usual = "U", "SU", "UAU", "SUAUAU", "SUCTAU", "UWTPTTT"
        for letters in (*usual, *(letters for letters, _ in random_orders(seed, number))):
            messages = conversation(letters := "".join(filter(letters_it_knows.__contains__, letters)) or "U")
            if re.search("[^S]S", letters) and not self._takes_later_system:
                continue
            if "W" in letters and self._puts_text_after_results:
                continue
            for tools in None, TOOLS:
                if (expected := self.alone(messages, tools)) and not missing(expected, messages, tools):
                    assert self.render(messages, tools) == expected, letters
                    shown += 1
        assert shown

    def check_later_instructions_keep_the_prefix(self):
        for letters in "U", "SU", "SUAU", "SUCT", "SUWTPTTT", "SSUCTSCT", "SUASU", "SUSAUAU", "SUCTU":
            for later in "S", "D":
                messages = conversation(letters + later)
                for message in messages:
                    message |= {"reasoning_content": "Hmm."} if message["role"] == "assistant" else {}
                before, after = self.render(messages[:-1], TOOLS), self.render(messages, TOOLS)
                end = list(MARKER.finditer(before))[-1].end()
                assert after.startswith(before[:end]), (letters + later, before, after)

    def check_any_tool_is_shown(self):
        messages = conversation("SU")
        for odd in odd_tools():
            prompt = self.render(messages, [odd, tool("mark903z", description="Waits")])
            assert not missing(prompt, messages, odd, "mark903z"), (odd, prompt)


def missing(prompt, *given):
    return set(MARKER.findall(json.dumps(given))) - set(MARKER.findall(prompt))
