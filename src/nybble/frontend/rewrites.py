"""Rewrites a conversation that its chat template would refuse, or would show only in part.

A trial of the same outline decides which rewrites are needed, so a conversation that the template can show gets none.
They work in place: a later turn leaves the earlier ones as they were, so their prefix stays in the cache. Images and
videos keep their order, which is all that ties them to their places in the prompt.
"""

import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import dropwhile, groupby
from typing import Any, NamedTuple

from nybble.core.thinking import Thinking
from nybble.frontend.tools.showing import Showing, Speller
from nybble.frontend.tools.syntax import Syntax
from nybble.frontend.trials import (
    ASSISTANT,
    CALL,
    INSTRUCTING,
    RESULT,
    TRIAL_TOOLS,
    USER,
    Shape,
    Trials,
    Turn,
    joined,
    opening_of,
    outline,
    shapes_of,
    shows,
    trial_of,
)

_LONGEST_SEARCH = 200  # In turns. A longer trial is not rendered once for each rewrite, nor remembered.
_CALL_MARK = secrets.token_hex()  # Before the name of a call whose turn has text to be placed. Nobody can type it.
_OPENING, _CLOSING = secrets.token_hex(), secrets.token_hex()  # They stand in for the marks of thinking.


class _UnplacedTextError(Exception):
    """The template does not write each turn's calls once, in the model's syntax."""


class Setting(NamedTuple):
    """What matters to a trial, beside the turns."""

    has_tools: bool
    opens_a_reply: bool
    continues: bool  # The last turn is left open.
    placeholders: tuple[str, ...]  # The model's, for an image and a video.


class Rewriter:
    """Chooses and applies the rewrites for one template."""

    def __init__(self, trials: Trials, syntax: Syntax | None) -> None:
        self.trials = trials
        self.speller = Speller(trials)
        self._syntax = syntax
        self._remembered = lru_cache(maxsize=1024)(self._choose)

    @cached_property
    def showing(self) -> Showing:
        return Showing.find_out(self.trials, self._syntax)

    @cached_property
    def keeps_results_before_user(self) -> bool:
        """Whether calls and results stay as they were when a user speaks. Their thoughts may go, or the tools move."""
        before, *later = (
            self.trials.render(self.showing.adapt(trial_of([USER, CALL, RESULT, *more]), []), TRIAL_TOOLS)
            for more in ([], [USER], [ASSISTANT, USER])
        )
        return any(text.startswith(before) for text in later) and not self.trials.puts_system_last

    def render(
        self, turns: list[Turn], setting: Setting, apply: Callable[[list[Turn]], str], *, in_outline: bool = True
    ) -> str:
        shapes = shapes_of(turns)
        if setting.continues and not shapes[-1].parts:
            shapes[-1] = shapes[-1]._replace(parts=("text",))
        tried = outline(shapes) if in_outline else tuple(shapes)
        choose = self._remembered if len(tried) <= _LONGEST_SEARCH else self._choose
        return self._through(choose(tried, setting), turns, setting, apply)

    def _choose(self, shapes: Sequence[Shape], setting: Setting) -> frozenset["_Rewrite"]:
        """Adds ever more drastic rewrites until the trial is shown, and then takes back each that was not needed."""
        trial = trial_of(shapes)
        if any(shape.calls for shape in shapes):
            trial = self.showing.adapt(trial, [])
        tools = TRIAL_TOOLS if setting.has_tools else None
        pictures = sum(shape.pictures for shape in shapes)

        needed = set(self._needed_anyway(shapes))

        def apply(turns: list[Turn]) -> str:
            return self.trials.render(turns, tools, opens_a_reply=setting.opens_a_reply)

        def works(rewrites: frozenset[_Rewrite]) -> bool:
            if not needed <= rewrites:
                return False
            try:
                text = self._through(rewrites, trial, setting, apply)
            except _UnplacedTextError:
                return False
            has_tools = not (tools and self.showing.tools) or "a_tool" in text
            return shows(text, trial) and has_tools and sum(map(text.count, setting.placeholders)) == pictures

        levels = (frozenset(each for each, cost in _COSTS.items() if cost <= most) for most in range(5))
        chosen = next(filter(works, levels), frozenset())  # If none works, the template is left to itself.
        if len(shapes) <= _LONGEST_SEARCH:
            for rewrite in sorted(_COSTS, key=_COSTS.__getitem__, reverse=True):
                if rewrite in chosen and works(chosen - {rewrite}):
                    chosen -= {rewrite}
        return chosen

    def _needed_anyway(self, shapes: Sequence[Shape]) -> Iterator["_Rewrite"]:
        """Even if the trial is shown: the next reply would be refused, or two pictures would change places."""
        later = dropwhile(lambda shape: shape.role in INSTRUCTING, shapes)
        if any(shape.role == "system" for shape in later) and not self.trials.shows_later_system:
            yield _later_instructions_in_place
        if any(shape.role in INSTRUCTING and shape.pictures for shape in shapes) and self.trials.moves_system:
            yield _pictures_from_user

    def _through(
        self, rewrites: frozenset["_Rewrite"], turns: list[Turn], setting: Setting, apply: Callable[[list[Turn]], str]
    ) -> str:
        if not rewrites:
            return apply(turns)
        work = _Work(self, setting.continues, [])
        for rewrite in _COSTS:
            if rewrite in rewrites:
                turns = list(rewrite(turns, work))
        return work.with_texts_placed(apply(turns))


@dataclass(frozen=True)
class _Work:
    """What the rewrites of one conversation share."""

    template: Rewriter
    continues: bool
    texts_before_calls: list[str]

    def with_texts_placed(self, prompt: str) -> str:
        """Puts each text that `_text_before_calls` took out before the mark that opens its calls."""
        if not self.texts_before_calls or not (syntax := self.template.showing.syntax):
            return prompt
        *pieces, rest = prompt.split(_CALL_MARK)
        cuts = [piece.rpartition(syntax.openings[0].mark) for piece in pieces]
        if len(cuts) != len(self.texts_before_calls) or not all(mark for _, mark, _ in cuts):
            raise _UnplacedTextError
        placed = zip(cuts, self.texts_before_calls, strict=True)
        return "".join(before + text + mark + after for (before, mark, after), text in placed) + rest


_Rewrite = Callable[[list[Turn], _Work], Iterator[Turn]]


def _pictures_from_user(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    """The pictures of other roles go in a user's turn: before the assistant's, and after instructions or results."""
    for role, run in groupby(turns, lambda turn: "system" if turn["role"] in INSTRUCTING else turn["role"]):
        if role == "user":
            yield from run
            continue
        texts, pictures = [], []
        for turn in run:
            text, own = _parted(turn["content"])
            texts.append(turn | {"content": text})
            pictures += own
        shown = [_user(pictures)] if pictures else []
        yield from (*shown, *texts) if role == "assistant" else (*texts, *shown)


def _one_system_prompt(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    if opening := opening_of(turns):
        yield _merged(opening)
    yield from turns[len(opening) :]


def _later_instructions_in_place(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    """They become the user's. Where that would change earlier turns, they join the tool's result before them."""
    opening = opening_of(turns)
    yield from opening
    runs: list[list[Turn]] = []
    for turn in turns[len(opening) :]:
        if turn["role"] not in INSTRUCTING:
            runs.append([turn])
        elif runs[-1][0]["role"] == "tool" and not work.template.keeps_results_before_user:
            runs[-1].append(_quoted(turn))
        else:
            runs.append([_quoted(turn)])
    yield from map(_merged, runs)


def _system_prompt_from_user(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    """It opens the first user's turn, or the last if that is where the template puts it when it does show it."""
    opening = opening_of(turns)
    rest = turns[len(opening) :]
    if opening:
        prompt = _user(_merged(opening)["content"])
        users = [place for place, turn in enumerate(rest) if turn["role"] == "user"]
        place = users[-1] if users and work.template.trials.puts_system_last else 0
        if place in users:
            rest[place] = _merged([prompt, rest[place]])
        else:
            yield prompt
    yield from rest


def _strays_from_user(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    """For results that follow no call, and for a template's own roles in places where it does not expect them."""
    has_calls = False
    for turn in turns:
        if turn["role"] == "tool":
            yield turn if has_calls or not work.template.showing.calls else _quoted(turn)
        else:
            has_calls = "tool_calls" in turn
            yield turn if turn["role"] in (*INSTRUCTING, "user", "assistant") else _quoted(turn)


def _plain_calls(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    yield from replace(work.template.showing, calls=False, results=False).adapt(turns, [])


def _runs_merged(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        yield from [_merged(run)] if role in ("user", "assistant") else run


def _one_call_a_turn(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    """Each call is followed by its result. Results keep their order, and calls that have none come first."""
    waiting = deque(turns)
    while waiting:
        turn = waiting.popleft()
        if len(turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        calls: defaultdict[str | None, deque[dict[str, Any]]] = defaultdict(deque)
        for call in turn["tool_calls"]:
            calls[call["id"]].append(call)
        answered = []
        while waiting and waiting[0]["role"] == "tool":
            result = waiting.popleft()
            same_id = calls[result.get("tool_call_id")]
            answered.append((same_id.popleft() if same_id else None, [result]))
        for call, results in [*((call, []) for same_id in calls.values() for call in same_id), *answered]:
            if call:
                yield turn | {"tool_calls": [call]}
                turn = {"role": turn["role"], "content": ""}
            yield from results


def _text_before_calls(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    """It is put into the rendered prompt, where the model wrote it. Without a known syntax, it gets its own turn."""
    for turn in turns:
        if not ("tool_calls" in turn and turn["content"] and isinstance(turn["content"], str)):
            yield turn
        elif work.template.showing.syntax:
            first, *others = turn["tool_calls"]
            marked = first | {"function": first["function"] | {"name": _CALL_MARK + first["function"]["name"]}}
            work.texts_before_calls.append(turn["content"])
            yield turn | {"content": "", "tool_calls": [marked, *others]}
        else:
            yield {"role": turn["role"], "content": turn["content"]}
            yield turn | {"content": ""}


def _user_first(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    opening = opening_of(turns)
    rest = turns[len(opening) :]
    yield from opening
    if rest[0]["role"] != "user" if rest else not work.continues:
        yield _user("")
    yield from rest


def _reply_before_user(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    """Mistral's templates let the user speak again only when the assistant has answered in words."""
    for before, turn in zip([{"role": ""}, *turns], turns, strict=False):
        if turn["role"] == "user" and (before["role"] == "tool" or "tool_calls" in before):
            yield {"role": "assistant", "content": "OK."}
        yield turn


def _no_empty_turn(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    for turn in turns:
        is_empty = not turn["content"] and "tool_calls" not in turn and not (work.continues and turn is turns[-1])
        yield turn | {"content": " "} if is_empty else turn


def _one_text_a_turn(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    for turn in turns:
        text, pictures = _parted(turn["content"])
        yield turn | {"content": [{"type": "text", "text": text}, *pictures]} if pictures else turn


def _one_turn(turns: list[Turn], work: _Work) -> Iterator[Turn]:
    """For a template that has no place for a history."""
    history = turns[:-1] if work.continues else turns
    if history:
        yield _merged([_quoted(turn) for turn in history])
    yield from turns[len(history) :]


# In the order in which they are applied. The higher the cost, the further from what the model was trained on.
_COSTS: dict[_Rewrite, int] = {
    _pictures_from_user: 1,
    _one_system_prompt: 1,
    _later_instructions_in_place: 1,
    _strays_from_user: 1,
    _plain_calls: 3,
    _runs_merged: 1,
    _system_prompt_from_user: 2,
    _one_call_a_turn: 1,
    _text_before_calls: 1,
    _user_first: 1,
    _reply_before_user: 1,
    _no_empty_turn: 1,
    _one_turn: 4,
    _one_text_a_turn: 1,
}


def with_mentions_hidden(turn: Turn, marks: Thinking) -> Turn:
    """Hides the marks of thinking that an answer only mentions, or the template would drop the text before them."""
    text = turn["content"]
    if turn["role"] != "assistant" or not isinstance(text, str):
        return turn
    if marks.opening not in text and marks.closing not in text:
        return turn
    thought, closing, answer = text.partition(marks.closing)
    # If the prompt opened a thought, the reply has only its closing mark.
    is_quoted = marks.opening in thought or thought.endswith(("`", '"', "'"))
    if not text.lstrip().startswith(marks.opening) and (is_quoted or "reasoning" in turn):
        thought, closing, answer = "", "", text
    hidden = answer.replace(marks.opening, _OPENING).replace(marks.closing, _CLOSING)
    return turn | {"content": thought + closing + hidden}


def with_mentions_shown(prompt: str, marks: Thinking) -> str:
    return prompt.replace(_OPENING, marks.opening).replace(_CLOSING, marks.closing)


def _user(content: Any) -> Turn:
    return {"role": "user", "content": content}


def _quoted(turn: Turn) -> Turn:
    """A user's turn that says whose words these are."""
    return _user(joined("", [f"<{turn['role']}>\n", turn["content"], f"\n</{turn['role']}>"]))


def _merged(run: list[Turn]) -> Turn:
    """One turn, with the role of the first."""
    merged = run[0] | {"content": joined("\n\n", [turn["content"] for turn in run if turn["content"]])}
    if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if thoughts := [turn["reasoning"] for turn in run if "reasoning" in turn]:
        merged["reasoning"] = merged["reasoning_content"] = "\n".join(thoughts)
    return merged


def _parted(content: Any) -> tuple[str, list[dict[str, Any]]]:
    """The text and the pictures."""
    if isinstance(content, str):
        return content, []
    text = "\n".join(part["text"] for part in content if part["type"] == "text")
    return text, [part for part in content if part["type"] != "text"]
