"""Trial conversations, which find out by rendering what a chat template can show.

A template may drop a message or refuse an order of roles, and none says so beforehand. So each text of a trial is a
marker, and the template has shown the trial if every marker is in the result.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import count, takewhile
from typing import Any, NamedTuple

Turn = dict[str, Any]  # A message, as a template takes it.
Tools = list[dict[str, Any]]

ROLES = ("system", "user", "assistant", "tool")
INSTRUCTING = ("system", "developer")
LONGEST_ROLE = 100
MOST_ROLES = 64  # In one conversation.

_TOOL_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
TRIAL_TOOL = {"name": "a_tool", "description": "A tool", "parameters": _TOOL_SCHEMA}
TRIAL_TOOLS = [{"type": "function", "function": TRIAL_TOOL}]
_MARKER = re.compile(r"trial\d+x")
_NO_ROLE = "qzxrole"


class Shape(NamedTuple):
    """What a template may tell a turn by, apart from its words."""

    role: str
    parts: tuple[str, ...] = ("text",)  # The types of its content, with at most two of each.
    calls: int = 0  # Two stands for several.
    thinks: bool = False
    answers: bool = False  # It is the result of a call in the assistant's turn just before.

    @property
    def pictures(self) -> int:
        return len(self.parts) - self.parts.count("text")


SYSTEM, USER, ASSISTANT = Shape("system"), Shape("user"), Shape("assistant")
CALL, RESULT = Shape("assistant", (), calls=1, thinks=True), Shape("tool", answers=True)


def shapes_of(turns: Iterable[Turn]) -> list[Shape]:
    shapes: list[Shape] = []
    call_ids: set[str | None] = set()
    for turn in turns:
        role, content, calls = turn["role"], turn["content"], turn.get("tool_calls", ())
        if isinstance(content, str):
            parts: tuple[str, ...] = ("text",) if content and not content.isspace() else ()
        else:
            parts = tuple(_at_most_twice(part["type"] for part in content))
        if role != "tool":
            call_ids = {call["id"] for call in calls}
        answers = role == "tool" and turn.get("tool_call_id") in call_ids
        shapes.append(Shape(role, parts, min(len(calls), 2), "reasoning" in turn, answers))
    return shapes


def outline(shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    """A conversation without its repeats. It stops growing with the conversation, so its trial is rendered just once.

    An exchange runs from one user's turn to the next. It is made of steps: a turn, or calls with what follows them.
    """
    exchanges: list[list[tuple[Shape, ...]]] = [[]]
    earlier: set[tuple[Shape, ...]] = set()
    for step in _steps(shapes):
        steps = exchanges[-1]
        if step[0].role == "user":
            exchanges.append(steps := [])
        elif steps[-2:] == [step, step]:
            continue
        elif step[0].calls and steps and (before := steps[-1])[0].calls:
            if before in earlier:
                steps.pop()
            earlier.add(before)
        steps.append(step)
    *past, last = map(tuple, exchanges)
    kept = *past[:2], *sorted(set(past[2:])), last  # The opening, the first exchange, each other kind, and the last.
    return tuple(shape for exchange in kept for step in exchange for shape in step)


def _steps(shapes: Sequence[Shape]) -> Iterator[tuple[Shape, ...]]:
    step: tuple[Shape, ...] = ()
    for shape in shapes:
        if not (step and step[0].calls and (shape.role == "tool" or shape.role in INSTRUCTING)):
            if step:
                yield step
            step = (shape,)
        elif step[-2:] != (shape, shape):
            step += (shape,)
        if len(step) > 16:  # No real step is so varied, and a tuple grows slowly.
            yield step
            step = ()
    if step:
        yield step


def _at_most_twice(kinds: Iterable[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for kind in kinds:
        seen[kind] += 1
        if seen[kind] <= 2:
            yield kind


def trial_of(shapes: Iterable[Shape]) -> list[Turn]:
    """Turns of those shapes, with a marker for each text, and for each call's name and argument."""
    markers, ids = (f"trial{number}x" for number in count()), (f"{number:09}" for number in count())
    turns: list[Turn] = []
    unanswered: list[str] = []
    for shape in shapes:
        parts = [{"type": kind, "text": next(markers)} if kind == "text" else {"type": kind} for kind in shape.parts]
        turn: Turn = {
            "role": shape.role,
            "content": parts if shape.pictures else "".join(part["text"] for part in parts),
        }
        if shape.thinks:
            turn["reasoning"] = turn["reasoning_content"] = "a thought"  # Templates drop old thoughts on purpose.
        if shape.calls:
            unanswered = [next(ids) for _ in range(shape.calls)]
            turn["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": next(markers), "arguments": {"key": next(markers)}}}
                for id in unanswered
            ]
        elif shape.answers and unanswered:
            turn["tool_call_id"] = unanswered.pop(0) if len(unanswered) > 1 else unanswered[0]
        elif shape.role not in (*INSTRUCTING, "user", "assistant"):
            turn["tool_call_id"] = next(ids)
        turns.append(turn)
    return turns


def shows(text: str, trial: Sequence[Turn]) -> bool:
    return bool(text) and set(_MARKER.findall(repr(trial))) <= set(_MARKER.findall(text))


class Trials:
    """What one template does with roles and content. Each fact is found when it is first needed."""

    def __init__(self, apply: Callable[..., str], content_format: str) -> None:
        """`apply` takes turns, tools, whether to open a reply, and any `documents`. It gives nothing if it fails."""
        self._apply = apply
        self._content_format = content_format
        self.knows = lru_cache(maxsize=MOST_ROLES)(self._knows)
        self._needs_parts = lru_cache(maxsize=MOST_ROLES)(self._find_format)

    def render(self, turns: list[Turn], tools: Tools | None = None, *, opens_a_reply: bool = False) -> str:
        return self._apply(self.in_its_format(turns), tools or self.no_tools, opens_a_reply)

    def in_its_format(self, turns: list[Turn]) -> list[Turn]:
        return [self._formatted(turn) for turn in turns]

    def _formatted(self, turn: Turn) -> Turn:
        if "reasoning" in turn and turn["role"] == "assistant" and self._needs_thinking_parts:
            return turn | {"content": [{"type": "thinking", "thinking": turn["reasoning"]}, *as_parts(turn["content"])]}
        return turn | {"content": as_parts(turn["content"])} if self._needs_parts(turn["role"]) else turn

    @cached_property
    def no_tools(self) -> Tools | None:
        """What stands for having none. A template that is made for tools loops over them unasked."""
        question = trial_of([USER])
        return [] if not self._apply(question, None, False) and self._apply(question, [], False) else None

    @cached_property
    def drops_documents(self) -> bool:
        documents = [{"title": "a document", "text": "a document"}]
        text = self._apply(self.in_its_format(trial_of([USER])), self.no_tools, False, documents=documents)
        return bool(text) and "a document" not in text

    @cached_property
    def shows_later_system(self) -> bool:
        """Wherever it stands. Gemma's lets one pass in the assistant's place, only to refuse the next reply."""
        trials = trial_of([USER, SYSTEM, ASSISTANT, USER]), trial_of([USER, ASSISTANT, SYSTEM, USER])
        return all(shows(self.render(trial), trial) for trial in trials)

    @cached_property
    def moves_system(self) -> bool:
        """Whether it shows a system message anywhere but in its place."""
        trials = trial_of([SYSTEM, USER, ASSISTANT, USER]), trial_of([USER, ASSISTANT, SYSTEM, USER])
        return any((found := _MARKER.findall(self.render(trial))) != sorted(found) for trial in trials)

    @cached_property
    def puts_system_last(self) -> bool:
        """Older Mistral templates move the system prompt into the last user's turn."""
        system, _, answer, _ = trial = trial_of([SYSTEM, USER, ASSISTANT, USER])
        text = self.render(trial)
        return text.find(system["content"]) > text.find(answer["content"]) >= 0

    @cached_property
    def _needs_thinking_parts(self) -> bool:
        """Mistral's templates look for a thought in the content, and not beside it."""
        question, answer = trial_of([USER, ASSISTANT._replace(thinks=True)])
        if answer["reasoning"] in self._apply([question, answer], self.no_tools, False):
            return False
        parts = [{"type": "thinking", "thinking": "a part"}, *as_parts(answer["content"])]
        text = self._apply([question, answer | {"content": parts}], self.no_tools, False)
        return "a part" in text and not _dumps_parts(text)

    def _find_format(self, role: str) -> bool:
        """Whether text must come as parts. Some vision models' templates find none in a string, for some roles."""
        if self._content_format != "auto":
            return self._content_format == "openai"
        usual = role != "user" and self._needs_parts("user")
        others = {"user": [USER], "system": [SYSTEM, USER], "assistant": [USER, ASSISTANT]}
        trial = trial_of(others.get(role) or [USER, ASSISTANT, Shape(role)])

        def works(in_parts: bool) -> bool:
            turns = [
                turn | {"content": as_parts(turn["content"])} if (in_parts if turn["role"] == role else usual) else turn
                for turn in trial
            ]
            text = self._apply(turns, self.no_tools, False)
            return shows(text, [turn for turn in trial if turn["role"] == role]) and not _dumps_parts(text)

        return not usual if not works(usual) and works(not usual) else usual

    def _knows(self, role: str) -> bool:
        """Whether the template has a place for a role. One that just writes out any role, as ChatML does, has not."""
        for before, after in ([], [USER]), ([USER], [USER]), ([USER, ASSISTANT], []), ([USER, CALL], []), ([], []):
            trial, place = self.in_its_format(trial_of([*before, USER, *after])), len(before)
            turn = trial[place] | {"tool_call_id": "0" * 9}
            own, senseless, *usual = (
                self._apply([*trial[:place], turn | {"role": each}, *trial[place + 1 :]], self.no_tools, False)
                for each in (role, _NO_ROLE, *ROLES)
            )
            is_echo = own.lower() == senseless.lower().replace(_NO_ROLE, role.lower())
            if shows(own, [turn]) and own != senseless and (not is_echo or own in usual):  # Gemma's "model" is usual.
                return True
        return False


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _dumps_parts(text: str) -> bool:
    return "{'type': 't" in text or '{"type": "t' in text


def opening_of(turns: Iterable[Turn]) -> list[Turn]:
    """The instructions before anyone speaks."""
    return list(takewhile(lambda turn: turn["role"] in INSTRUCTING, turns))


def with_instruction(turns: list[Turn], instruction: str) -> list[Turn]:
    """It joins the opening ones into one system message. Later ones stay where they are."""
    said = [turn["content"] for turn in opening_of(turns)]
    return [{"role": "system", "content": joined("\n\n", [*said, instruction])}, *turns[len(said) :]]


def joined(separator: str, contents: Iterable[Any]) -> Any:
    """Each is text or a list of parts."""
    contents = [each for content in contents for each in (separator, content)][1:]
    if all(isinstance(each, str) for each in contents):
        return "".join(contents)
    return [part for each in contents if each for part in as_parts(each)]
