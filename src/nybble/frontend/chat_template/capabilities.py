"""Chat template capabilities: what one template does with roles, content and tools, found by rendering probes."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal

from nybble.frontend.chat_template import probes
from nybble.frontend.chat_template.probes import ASSISTANT, CALL, SYSTEM, USER, Tools, Turn, as_parts, make_probe
from nybble.frontend.chat_template.tools import SchemaSimplifier, ToolSupport

MAX_ROLES = 64  # In one conversation, since each takes several probes.
_NO_ROLE = "qzxrole"


class TemplateCapabilities:
    """The capabilities of one template. Each is probed when it is first needed."""

    def __init__(self, apply: Callable[..., str], source: str, content_format: str, parser: str | None) -> None:
        """`apply` is transformers' `apply_chat_template`, bound to the template. `parser` names a call format."""
        self._apply, self._source, self._content_format, self._parser = apply, source, content_format, parser
        self.schemas = SchemaSimplifier(self.render)
        self.supports_role = lru_cache(maxsize=MAX_ROLES)(self._supports_role)
        self._needs_parts = lru_cache(maxsize=MAX_ROLES)(self._probe_content_format)

    def render(self, turns: list[Turn], tools: Tools | None = None, **options: Any) -> str:
        """Renders a probe. Returns "" if the template fails on it."""
        return self._try(self.format_content(turns), tools=tools or self.no_tools, **options)

    def _try(self, turns: list[Turn], **options: Any) -> str:
        """Renders turns whose content is left as it is."""
        with suppress(Exception):  # If the template cannot render at all, the renderer says why.
            return self._apply(turns, **options)
        return ""

    def format_content(self, turns: list[Turn]) -> list[Turn]:
        """Gives each turn's content the form that the template reads: a string, or a list of parts."""
        return [self._formatted(turn) for turn in turns]

    def _formatted(self, turn: Turn) -> Turn:
        if "reasoning" in turn and turn["role"] == "assistant":
            if self._place_of_thinking == "part":
                thought = {"type": "thinking", "thinking": turn["reasoning"]}
                return turn | {"content": [thought, *as_parts(turn["content"])]}
            turn = turn | {self._place_of_thinking: turn["reasoning"]}
        return turn | {"content": as_parts(turn["content"])} if self._needs_parts(turn["role"]) else turn

    @cached_property
    def tool_support(self) -> ToolSupport:
        return ToolSupport.probe(self.render, self._source, self._parser)

    @cached_property
    def puts_text_after_results(self) -> bool:
        """Whether the text beside calls comes after their results. Gemma 4's template then ends the model's turn."""
        _, call, result = probe = make_probe([USER, CALL._replace(parts=("text",)), probes.RESULT])
        text = self.render(self.tool_support.adapt(probe, []), probes.PROBE_TOOLS)
        return text.find(call["content"]) > text.find(result["content"]) >= 0

    @cached_property
    def keeps_results_before_user(self) -> bool:
        """Whether calls and results render the same after a user speaks. Thinking may go, or tools move."""
        chats = (make_probe([USER, CALL, probes.RESULT, *more]) for more in ([], [USER], [ASSISTANT, USER]))
        before, *later = (self.render(self.tool_support.adapt(chat, []), probes.PROBE_TOOLS) for chat in chats)
        return any(text.startswith(before) for text in later) and not self.puts_system_last

    @cached_property
    def no_tools(self) -> Tools | None:
        """The value of `tools` that means none. A template that is made for tools may loop over them unasked."""
        question = make_probe([USER])
        return [] if not self._try(question) and self._try(question, tools=[]) else None

    @cached_property
    def drops_documents(self) -> bool:
        text = self.render(make_probe([USER]), documents=[{"title": "a document", "text": "a document"}])
        return bool(text) and "a document" not in text

    @cached_property
    def supports_later_system(self) -> bool:
        """Whether a system message may stand anywhere. Gemma's takes one in the assistant's place, then fails."""
        both = make_probe([USER, SYSTEM, ASSISTANT, USER]), make_probe([USER, ASSISTANT, SYSTEM, USER])
        return all(probes.shows_all(self.render(probe), probe) for probe in both)

    @cached_property
    def moves_system(self) -> bool:
        """Whether the template renders a system message anywhere but in its place."""
        both = make_probe([SYSTEM, USER, ASSISTANT, USER]), make_probe([USER, ASSISTANT, SYSTEM, USER])
        return any((found := probes.PROBE_MARKER.findall(self.render(probe))) != sorted(found) for probe in both)

    @cached_property
    def puts_system_last(self) -> bool:
        """Whether the system prompt moves into the last user's turn, as in older Mistral templates."""
        system, _, answer, _ = probe = make_probe([SYSTEM, USER, ASSISTANT, USER])
        text = self.render(probe)
        return text.find(system["content"]) > text.find(answer["content"]) >= 0

    @cached_property
    def _place_of_thinking(self) -> Literal["reasoning", "thinking", "part"]:
        """Where the template looks for a thought: the usual fields, LFM2.5's, or Mistral's content part."""
        question, answer = make_probe([USER, ASSISTANT._replace(thinks=True)])
        for field in "reasoning", "thinking":
            if answer["reasoning"] in self._try([question, answer | {field: answer["reasoning"]}], tools=self.no_tools):
                return field
        parts = [{"type": "thinking", "thinking": "a part"}, *as_parts(answer["content"])]
        text = self._try([question, answer | {"content": parts}], tools=self.no_tools)
        return "part" if "a part" in text and not _dumps_parts(text) else "reasoning"

    def _probe_content_format(self, role: str) -> bool:
        """Whether text must come as parts. Some vision models' templates find none in a string, for some roles."""
        if self._content_format != "auto":
            return self._content_format == "openai"
        usual = role != "user" and self._needs_parts("user")
        others = {"user": [USER], "system": [SYSTEM, USER], "assistant": [USER, ASSISTANT]}
        probe = make_probe(others.get(role) or [USER, ASSISTANT, probes.TurnShape(role)])

        def works(in_parts: bool) -> bool:
            turns = [
                turn | {"content": as_parts(turn["content"])} if (in_parts if turn["role"] == role else usual) else turn
                for turn in probe
            ]
            text = self._try(turns, tools=self.no_tools)
            return probes.shows_all(text, [turn for turn in probe if turn["role"] == role]) and not _dumps_parts(text)

        return not usual if not works(usual) and works(not usual) else usual

    def _supports_role(self, role: str) -> bool:
        """Whether the template has a place for a role. One that just writes out any role, as ChatML does, has not."""
        for before, after in ([], [USER]), ([USER], [USER]), ([USER, ASSISTANT], []), ([USER, CALL], []), ([], []):
            probe, place = self.format_content(make_probe([*before, USER, *after])), len(before)
            turn = probe[place] | {"tool_call_id": "0" * 9}
            own, nonsense, *usual = (
                self._try([*probe[:place], turn | {"role": each}, *probe[place + 1 :]], tools=self.no_tools)
                for each in (role, _NO_ROLE, *probes.ROLES)
            )
            is_echo = own.lower() == nonsense.lower().replace(_NO_ROLE, role.lower())
            is_meant = not is_echo or own in usual  # Gemma's "model" is echoed, but renders like "assistant".
            if probes.shows_all(own, [turn]) and own != nonsense and is_meant:
                return True
        return False


def _dumps_parts(text: str) -> bool:
    """Whether a template has printed a list of parts as it is, having expected a string."""
    return "{'type': 't" in text or '{"type": "t' in text
