"""Rewrites a conversation that its chat template would refuse, or would render only in part.

A probe of the same outline decides which rewrites are needed, so a conversation that the template supports gets none.
A later turn never changes how earlier ones are rewritten, so their prefix stays in the KV cache. Images and videos keep
their order, which is all that ties them to their placeholders.
"""

import re
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import dropwhile, groupby
from typing import Any, ClassVar

from nybble.core.reasoning import ReasoningFormat
from nybble.frontend.chat_template import probes
from nybble.frontend.chat_template.capabilities import TemplateCapabilities
from nybble.frontend.chat_template.probes import SYSTEM_ROLES, Turn, TurnShape, join_content, split_instructions

_LONGEST_SEARCH = 200  # In turns. A longer probe is not rendered once for each rewrite, nor cached.
_CALL_SENTINEL = secrets.token_hex()  # Marks the name of a call, and is the key of the text that belongs before it.
_MARKED_CALL = re.compile(rf"{_CALL_SENTINEL}(\d+)_")  # With the place of its turn.
_OPENING, _CLOSING = secrets.token_hex(), secrets.token_hex()  # Stand-ins for reasoning tags, which nobody can type.

_Rewrite = Callable[["ConversationRewriter", list[Turn]], Iterator[Turn]]


class _UnplacedTextError(Exception):
    """The template does not write each turn's calls, in the model's format."""


@dataclass
class ConversationRewriter:
    """Chooses and applies the rewrites for one template. Its fields and the turns decide what a probe renders."""

    capabilities: TemplateCapabilities
    has_tools: bool
    add_generation_prompt: bool
    continues: bool  # The last turn is left open.
    placeholders: tuple[str, ...]  # The model's, for an image and a video.

    def __post_init__(self) -> None:
        self._cached_choose = lru_cache(maxsize=256)(self._choose)

    def render(self, turns: list[Turn], apply: Callable[[list[Turn]], str], *, in_outline: bool = True) -> str:
        """Rewrites the turns as far as a probe of their outline (or of all of them) needs, and renders them."""
        shapes = probes.shapes_of(turns)
        if self.continues and not shapes[-1].parts:
            shapes[-1] = shapes[-1]._replace(parts=("text",))
        tried = probes.outline(shapes) if in_outline else tuple(shapes)
        choose = self._cached_choose if len(tried) <= _LONGEST_SEARCH else self._choose
        return self._render_with(choose(tried), turns, apply)

    def _choose(self, shapes: Sequence[TurnShape]) -> set[_Rewrite]:
        """Adds ever more drastic rewrites until the probe renders in full, then takes back each that was not needed."""
        probe = probes.make_probe(shapes)
        if any(shape.calls for shape in shapes):
            probe = self.capabilities.tool_support.adapt(probe, [])
        tools = probes.PROBE_TOOLS if self.has_tools else None
        apply = partial(self.capabilities.render, tools=tools, add_generation_prompt=self.add_generation_prompt)
        media, needed = sum(shape.media for shape in shapes), set(self._needed_anyway(shapes))

        def works(rewrites: set[_Rewrite]) -> bool:
            try:
                text = self._render_with(rewrites, probe, apply) if needed <= rewrites else ""
            except _UnplacedTextError:
                return False
            has_tools = not (tools and self.capabilities.tool_support.tools) or "a_tool" in text
            return probes.shows_all(text, probe) and has_tools and sum(map(text.count, self.placeholders)) == media

        levels = ({each for each, cost in self._COSTS.items() if cost <= most} for most in range(5))
        chosen = next(filter(works, levels), set())  # If none works, the conversation is left as it is.
        if len(shapes) <= _LONGEST_SEARCH:
            for rewrite in sorted(self._COSTS, key=self._COSTS.__getitem__, reverse=True):
                if rewrite in chosen and works(chosen - {rewrite}):
                    chosen.remove(rewrite)
        return chosen

    def _needed_anyway(self, shapes: Sequence[TurnShape]) -> Iterator[_Rewrite]:
        """Yields the rewrites that no probe can call for: the next reply would be refused, or the order changed."""
        later = dropwhile(lambda shape: shape.role in SYSTEM_ROLES, shapes)
        if any(shape.role == "system" for shape in later) and not self.capabilities.supports_later_system:
            yield ConversationRewriter._later_instructions_in_place
        if any(shape.role in SYSTEM_ROLES and shape.media for shape in shapes) and self.capabilities.moves_system:
            yield ConversationRewriter._media_from_user
        if any(shape.calls and shape.parts for shape in shapes) and self.capabilities.puts_text_after_results:
            yield ConversationRewriter._text_before_calls
            if any(shape.calls and shape.media for shape in shapes):
                yield ConversationRewriter._media_from_user

    def _render_with(self, rewrites: set[_Rewrite], turns: list[Turn], apply: Callable[[list[Turn]], str]) -> str:
        """Rewrites and renders. Each text that `_text_before_calls` took out goes before the marker of its calls."""
        for rewrite in self._COSTS:
            if rewrite in rewrites:
                turns = list(rewrite(self, turns))
        texts = dict(turn.pop(_CALL_SENTINEL) for turn in turns if _CALL_SENTINEL in turn)
        if not texts or not (call_format := self.capabilities.tool_support.call_format):
            return apply(turns)
        *marked, rest = _MARKED_CALL.split(apply(turns))
        pieces = []
        for piece, place in zip(marked[::2], marked[1::2], strict=True):
            if text := texts.pop(int(place), ""):  # Gemma 4's and gpt-oss's templates name a call again in its result.
                before, marker, after = piece.rpartition(call_format.openings[0].marker)
                if not marker:
                    raise _UnplacedTextError
                piece = before + call_format.text_before.replace("TEXT", text) + marker + after
            pieces.append(piece)
        if texts:
            raise _UnplacedTextError
        return "".join(pieces) + rest

    def _media_from_user(self, turns: list[Turn]) -> Iterator[Turn]:
        """Moves other roles' images into a user's turn: before the assistant's, and after instructions or results."""
        for role, run in groupby(turns, lambda turn: "system" if turn["role"] in SYSTEM_ROLES else turn["role"]):
            if role == "user":
                yield from run
                continue
            texts, media = [], []
            for turn in run:
                text, own = _text_and_media(turn["content"])
                texts.append(turn | {"content": text})
                media += own
            shown = [_user(media)] if media else []
            yield from (*shown, *texts) if role == "assistant" else (*texts, *shown)

    def _one_system_prompt(self, turns: list[Turn]) -> Iterator[Turn]:
        instructions, rest = split_instructions(turns)
        yield from [_merged(instructions), *rest] if instructions else rest

    def _later_instructions_in_place(self, turns: list[Turn]) -> Iterator[Turn]:
        """Gives later instructions to the user, or to the tool result before them if earlier turns would change."""
        instructions, rest = split_instructions(turns)
        yield from instructions
        runs: list[list[Turn]] = []
        for turn in rest:
            if turn["role"] not in SYSTEM_ROLES:
                runs.append([turn])
            elif runs[-1][0]["role"] == "tool" and not self.capabilities.keeps_results_before_user:
                runs[-1].append(_quoted(turn))
            else:
                runs.append([_quoted(turn)])
        yield from map(_merged, runs)

    def _system_prompt_from_user(self, turns: list[Turn]) -> Iterator[Turn]:
        """Puts the system prompt in the first user's turn, or in the last if that is where the template would."""
        instructions, rest = split_instructions(turns)
        if instructions:
            prompt = _user(_merged(instructions)["content"])
            users = [place for place, turn in enumerate(rest) if turn["role"] == "user"]
            place = users[-1] if users and self.capabilities.puts_system_last else 0
            if place in users:
                rest[place] = _merged([prompt, rest[place]])
            else:
                yield prompt
        yield from rest

    def _stray_roles_from_user(self, turns: list[Turn]) -> Iterator[Turn]:
        """Gives the user any result that follows no call, and any turn in one of the template's own roles."""
        has_calls = False
        for turn in turns:
            if turn["role"] == "tool":
                yield turn if has_calls or not self.capabilities.tool_support.calls else _quoted(turn)
            else:
                has_calls = "tool_calls" in turn
                yield turn if turn["role"] in (*SYSTEM_ROLES, "user", "assistant") else _quoted(turn)

    def _plain_calls(self, turns: list[Turn]) -> Iterator[Turn]:
        """Writes calls and results as plain text."""
        yield from replace(self.capabilities.tool_support, calls=False, results=False).adapt(turns, [])

    def _runs_merged(self, turns: list[Turn]) -> Iterator[Turn]:
        for role, group in groupby(turns, lambda turn: turn["role"]):
            run = list(group)
            yield from [_merged(run)] if role in ("user", "assistant") else run

    def _one_call_a_turn(self, turns: list[Turn]) -> Iterator[Turn]:
        """Splits parallel calls, each with its result. Results keep their order, and calls without one come first."""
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

    def _text_before_calls(self, turns: list[Turn]) -> Iterator[Turn]:
        """Takes out the text beside a turn's calls, to be placed after rendering or else given a turn of its own."""
        for place, turn in enumerate(turns):
            if not ("tool_calls" in turn and turn["content"] and isinstance(turn["content"], str)):
                yield turn
            elif self.capabilities.tool_support.call_format:
                first, *others = turn["tool_calls"]
                name = f"{_CALL_SENTINEL}{place}_{first['function']['name']}"
                marked = first | {"function": first["function"] | {"name": name}}
                yield turn | {"content": "", "tool_calls": [marked, *others], _CALL_SENTINEL: (place, turn["content"])}
            else:
                yield {"role": turn["role"], "content": turn["content"]}
                yield turn | {"content": ""}

    def _user_first(self, turns: list[Turn]) -> Iterator[Turn]:
        instructions, rest = split_instructions(turns)
        yield from instructions
        if rest[0]["role"] != "user" if rest else not self.continues:
            yield _user("")
        yield from rest

    def _reply_before_user(self, turns: list[Turn]) -> Iterator[Turn]:
        """Adds an answer between a tool's result and the user's next turn, which Mistral's templates insist on."""
        for before, turn in zip([{"role": ""}, *turns], turns, strict=False):
            if turn["role"] == "user" and (before["role"] == "tool" or "tool_calls" in before):
                yield {"role": "assistant", "content": "OK."}
            yield turn

    def _no_empty_turn(self, turns: list[Turn]) -> Iterator[Turn]:
        for turn in turns:
            is_empty = not turn["content"] and "tool_calls" not in turn and not (self.continues and turn is turns[-1])
            yield turn | {"content": " "} if is_empty else turn

    def _one_text_a_turn(self, turns: list[Turn]) -> Iterator[Turn]:
        for turn in turns:
            text, media = _text_and_media(turn["content"])
            yield turn | {"content": [{"type": "text", "text": text}, *media]} if media else turn

    def _one_turn(self, turns: list[Turn]) -> Iterator[Turn]:
        """Quotes the whole history in one turn, for a template that takes only one."""
        history = turns[:-1] if self.continues else turns
        if history:
            yield _merged([_quoted(turn) for turn in history])
        yield from turns[len(history) :]

    # In the order in which they are applied. The higher the cost, the further from what the model was trained on.
    _COSTS: ClassVar[dict[_Rewrite, int]] = {
        _media_from_user: 1,
        _one_system_prompt: 1,
        _later_instructions_in_place: 1,
        _stray_roles_from_user: 1,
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


def escape_reasoning_tags(turn: Turn, tags: ReasoningFormat) -> Turn:
    """Hides the reasoning tags that an answer only mentions, or the template would drop the text before them."""
    text = turn["content"]
    if turn["role"] != "assistant" or not isinstance(text, str) or not (tags.opening in text or tags.closing in text):
        return turn
    thinking, closing, answer = text.partition(tags.closing)
    # If the prompt opened the thinking, the reply has only its closing tag.
    is_quoted = tags.opening in thinking or thinking.endswith(("`", '"', "'"))
    if not text.lstrip().startswith(tags.opening) and (is_quoted or "reasoning" in turn):
        thinking, closing, answer = "", "", text
    hidden = answer.replace(tags.opening, _OPENING).replace(tags.closing, _CLOSING)
    return turn | {"content": thinking + closing + hidden}


def unescape_reasoning_tags(prompt: str, tags: ReasoningFormat) -> str:
    return prompt.replace(_OPENING, tags.opening).replace(_CLOSING, tags.closing)


def _user(content: Any) -> Turn:
    return {"role": "user", "content": content}


def _quoted(turn: Turn) -> Turn:
    """Returns a user's turn that says whose words these are."""
    return _user(probes.in_tag(turn["role"], turn["content"]))


def _merged(run: list[Turn]) -> Turn:
    """Merges turns into one, with the role of the first."""
    merged = run[0] | {"content": join_content("\n\n", [turn["content"] for turn in run if turn["content"]])}
    if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if thoughts := [turn["reasoning"] for turn in run if "reasoning" in turn]:
        merged["reasoning"] = merged["reasoning_content"] = "\n".join(thoughts)
    return merged


def _text_and_media(content: Any) -> tuple[str, list[dict[str, Any]]]:
    if isinstance(content, str):
        return content, []
    text = "\n".join(part["text"] for part in content if part["type"] == "text")
    return text, [part for part in content if part["type"] != "text"]
