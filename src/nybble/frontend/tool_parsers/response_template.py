"""Parses output by a checkpoint's `response_template`: its own description of its replies, which transformers reads.

The template's regular expressions come from a download, and run on the server's event loop. So each search has a time
limit, and an expression that backtracks without end fails only the request that set it off.
"""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import regex

from nybble.core.errors import EngineError, first_line
from nybble.core.reasoning import ReasoningFormat
from nybble.frontend.tool_parsers.cursor import NotACallError
from nybble.frontend.tool_parsers.formats import HERMES
from nybble.frontend.tool_parsers.json_repair import repair_json, to_json
from nybble.frontend.tool_parsers.parser import ContentDelta, OutputFormat, ToolParser, merge_content
from nybble.frontend.tool_parsers.tools import ToolSet

log = logging.getLogger(__name__)

MAX_SECONDS = 0.25  # Of searching, in one go.
_SECONDS_PER_TOKEN = 0.001  # And on average.
_MAX_COPIED = 2**29  # Characters, which take about as long.
_THINKING_FIELDS = "reasoning_content", "reasoning", "thinking"
_CALLS_FIELD = "tool_calls"


class ResponseTemplate:
    """A checkpoint's response template, compiled."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.compiled = load_response_template(dict(declared))
        _timed_parser(self.compiled, "", [])  # An older library fails here, and not in a request.
        self.stripped = {name for name, each in self.compiled.fields.items() if each.content_args.get("strip", True)}
        for each in self.compiled.fields.values():  # The library compiles these only when it meets the field.
            _try_content_patterns(each.content_args, "", _TimeLimit())
        self.has_calls = _CALLS_FIELD in self.compiled.fields
        self._words = set(re.findall(r"\w+", re.sub(r"\\+\w", " ", to_json(declared))))
        thinking = next((each for name, each in self.compiled.fields.items() if name in _THINKING_FIELDS), None)
        self.has_thinking = thinking is not None
        self.reasoning = None  # The sampler can follow a thought only between two plain tags.
        match thinking and (thinking.open_literals, thinking.close_literals):
            case [opening], [closing] if opening.strip() and closing.strip():
                self.reasoning = ReasoningFormat(opening=opening.strip(), closing=closing.strip())

    @classmethod
    def load(cls, declared: Any) -> Self | None:
        """Returns None, with a warning, for a template that the installed transformers cannot read."""
        try:
            return cls(declared) if declared else None
        except (ImportError, ValueError, TypeError, AttributeError, EngineError, regex.error) as error:
            log.warning("The response_template is ignored (%s). Upgrading transformers may help.", first_line(error))
            return None

    def may_mention(self, token: str) -> bool:
        """Whether a special token may be part of a delimiter. A regex can spell it in pieces, so its words decide."""
        return self._words.issuperset(re.findall(r"\w+", token))

    def begun_in(self, prompt: str) -> str:
        """Returns the part of the reply that the prompt holds."""
        with _TimeLimit().running() as limit:
            anchors = self.compiled.start_anchor_re.finditer(prompt, timeout=limit, concurrent=True)
            return prompt[max((each.end() for each in anchors), default=len(prompt)) :]


class ResponseTemplateParser(ToolParser):
    """Splits one choice's text in place of the `OutputParser`. Text and thinking stream, and a call comes whole.

    Its base class finds calls in the text, if the prompt has asked for a syntax that Nybble knows.
    """

    def __init__(self, output: OutputFormat) -> None:
        assert output.response_template
        super().__init__(output.call_format or HERMES, output.tool_set or ToolSet({}), output.openings)
        tools = [{"name": tool.name, "parameters": tool.parameters} for tool in self.tool_set.tools.values()]
        self._stripped = output.response_template.stripped
        self._parser = _timed_parser(output.response_template.compiled, output.begun, tools)
        self._field = ""  # The one that is open.
        self._held = ""  # A call's text, or else the whitespace that may end a field.
        self._has_text = False
        for event in self._parser.initial_events:
            self._follow(event)

    @property
    def is_thinking(self) -> bool:
        return self._field in _THINKING_FIELDS

    def add(self, text: str, *, is_last: bool = False, is_truncated: bool = False) -> list[ContentDelta]:
        deltas = self._read_events(self._parser.feed(text), may_call=True)
        if is_last:  # The library closes a call that was cut off, and a client would run half a command.
            deltas += self._read_events(self._parser.finalize()[1], may_call=not is_truncated)
            deltas += [] if self.is_done else super().add("", is_last=True, is_truncated=is_truncated)
        return merge_content(deltas)

    def _read_events(self, events: list[dict[str, Any]], *, may_call: bool) -> list[ContentDelta]:
        deltas: list[ContentDelta] = []
        for event in events:
            text = self._follow(event)
            if self.is_done:
                break
            if may_call and event["field"] == _CALLS_FIELD and (calls := self._calls_in(event.get("value"))):
                deltas += calls
            elif text and event["field"] in _THINKING_FIELDS:
                deltas.append(ContentDelta("thinking", text))
            elif text:
                deltas += super().add(text)
        return deltas

    def _follow(self, event: dict[str, Any]) -> str:
        """Returns the text that an event settles. A field's is stripped, as the library strips its value."""
        if event["type"] != "region_chunk":
            held = self._held if event["type"] == "region_close" and self._field == _CALLS_FIELD else ""
            self._field = event["field"] if event["type"] == "region_open" else ""
            self._held, self._has_text = "", False
            return held
        text, self._held = self._held + str(event["text"]), ""
        if self._field == _CALLS_FIELD:
            self._held = text
            return ""
        if self._field in self._stripped:
            text = text if self._has_text else text.lstrip()
            text, self._held = text.rstrip(), text[len(text.rstrip()) :]
        self._has_text |= bool(text)
        return text

    def _calls_in(self, value: Any) -> list[ContentDelta]:
        """Returns the calls in a field's value, or none if any is malformed or no tool may be called."""
        calls = []
        try:
            for each in value if isinstance(value, list) else [value]:
                function = each.get("function", each) if isinstance(each, dict) else {}
                match function:
                    case {"name": str(name)} if self.tool_set.tools:
                        tool, arguments = self.tool_set.find(name), function.get("arguments") or {}
                        written = arguments if isinstance(arguments, str) else to_json(arguments)
                        written = repair_json(written.encode(errors="replace").decode(), tool.argument_type)
                        calls.append((tool, written))
                    case _:
                        return []
        except NotACallError:
            return []
        deltas = []
        for tool, written in calls[:1] if self.tool_set.single_call else calls:
            self.begin(tool)
            deltas.append(ContentDelta("call", written, self._calls[-1]))
            self.is_done = self.tool_set.single_call
        return deltas


class _TimeLimit:
    """The time that one reply's searches may still take: a token bucket."""

    def __init__(self) -> None:
        self._left = MAX_SECONDS

    def refill(self) -> None:
        self._left = min(self._left + _SECONDS_PER_TOKEN, MAX_SECONDS)

    @contextmanager
    def running(self) -> Iterator[float]:
        """Yields the timeout for the search in the block."""
        began = time.thread_time()
        with suppress(TimeoutError):
            yield max(self._left, _SECONDS_PER_TOKEN)
            self._left -= time.thread_time() - began
            if self._left > 0:
                return
        raise EngineError(
            "Reading this reply by the model's response_template takes too long. If that happens often, correct its "
            "regular expressions in tokenizer_config.json, or start with --tool-call-parser or --reasoning-parser."
        )


class _TimedPattern:
    """Stands in for a compiled delimiter, with the two methods that the library calls."""

    def __init__(self, pattern: Any, limit: _TimeLimit) -> None:
        self._pattern, self._limit = pattern, limit

    def search(self, text: str, start: int, *, partial: bool = False) -> Any:
        with self._limit.running() as timeout:
            return self._pattern.search(text, start, partial=partial, timeout=timeout)

    def match(self, text: str, start: int) -> Any:
        with self._limit.running() as timeout:
            return self._pattern.match(text, start, timeout=timeout)


def _timed_parser(template: Any, begun: str, tools: list[dict[str, Any]]) -> Any:
    """Returns transformers' streaming parser, under a time limit, and with a malformed field's value as None."""
    from transformers.utils.chat_parsing import ResponseParser

    limit = _TimeLimit()

    class Parser(ResponseParser):
        def feed(self, text: Any) -> list[dict[str, Any]]:
            limit.refill()
            return super().feed(text)

        def _close_current(self, events: list[dict[str, Any]]) -> None:
            try:
                if self._current:
                    _try_content_patterns(template.fields[self._current].content_args, self._body, limit)
                super()._close_current(events)
            except (ValueError, KeyError, RecursionError):
                events.append({"type": "region_close", "field": self._current, "value": None})
                self._reset_to_implicit()

    def timed(pattern: Any) -> Any:
        return pattern and _TimedPattern(pattern, limit)

    fields = {
        name: replace(each, open_re=timed(each.open_re), close_re=timed(each.close_re), optional=True)
        for name, each in template.fields.items()
    }
    anchored = replace(template, fields=fields, start_anchor_re=regex.compile(r"\A"))  # `begun` is already cut.
    return Parser(anchored, prefix=begun, tools=list(tools))


def _try_content_patterns(arguments: Any, text: str, limit: _TimeLimit) -> None:
    """Runs the searches that the library is about to make in a field's text, since there they have no timeout."""
    if not isinstance(arguments, dict):
        return
    parsers = [arguments.get("value_parser"), *(arguments.get("value_parser_by") or {}).get("parsers", {}).values()]
    if pattern := arguments.get("tag_pattern"):
        with limit.running() as timeout:
            found = regex.finditer(pattern, text, flags=regex.DOTALL, timeout=timeout)
            values = [each.groupdict().get("value") or "" for each in found]
    else:  # Lines of a key and a value.
        lines = text.split(arguments.get("line_sep", "\n")) if any(parsers) else []
        values = [line.partition(arguments.get("kv_sep", ":"))[2] for line in lines]
        values = [each.strip() for each in values] if arguments.get("strip", True) else values
    for parser in filter(None, parsers):
        for value in values:
            _try_content_patterns(parser.get("args"), value, limit)
    _try_json_patterns(arguments, text, limit)


def _try_json_patterns(arguments: dict[str, Any], text: str, limit: _TimeLimit) -> None:
    """Does so for a dialect of JSON, which takes quadratic time if it has many strings, or one that never ends."""
    length, strings = len(text), 0
    for opening, closing in arguments.get("string_delims", ()):
        with limit.running() as timeout:
            pattern = f"(?s){regex.escape(opening)}.*?{regex.escape(closing)}"
            text, found = regex.subn(pattern, "\0", text, timeout=timeout)
            strings += found
    if strings * length > _MAX_COPIED:
        raise ValueError("The library would copy the text once for each of too many strings.")
    if arguments.get("unquoted_keys"):
        with limit.running() as timeout:
            regex.sub(r'"([^"\\]|\\.)*"', "", text, timeout=timeout)
