"""The output processor: turns the engine's sampled tokens into the text, thinking and tool calls that a caller sees.

`OutputProcessor` tracks each live request's text. It hands each output to its `Choice`:

    token ids -> Detokenizer -> StopChecker -> OutputParser (reasoning, tool calls) -> Delta
"""

import codecs
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from nybble.core.errors import EngineError, NybbleError, RequestError
from nybble.core.messages import Cancel, EngineOutput, Request, TokenLogprobs
from nybble.frontend.params import Options, RepetitionDetectionParams
from nybble.frontend.tokenizer import Tokenizer
from nybble.frontend.tool_parsers.harmony import HarmonyParser
from nybble.frontend.tool_parsers.parser import PLAIN_TEXT, ContentDelta, OutputFormat, OutputParser, merge_content
from nybble.frontend.tool_parsers.response_template import ResponseTemplateParser

log = logging.getLogger(__name__)

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]
VECTOR_BYTES_PER_TOKEN = 64


class Delta(Struct, kw_only=True):
    """What one step added to one choice. Every API serializes these, one by one or after `join_deltas`."""

    index: int
    text: str = ""
    content: list[ContentDelta] = []  # The text, parsed into thinking, answer and tool calls.
    token_ids: list[int] = []
    thinking_tokens: int = 0
    logprobs: list[TokenLogprobs] = []

    # Set only in a choice's first delta:
    is_first: bool = False
    pooled: bytes = b""
    prompt_logprobs: list[TokenLogprobs] = []
    cached_tokens: int = 0
    queued_seconds: float = 0.0

    # Set only in its last:
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: NybbleError | None = None

    @property
    def size(self) -> int:
        """An estimate of its memory, in which a token or a logprob counts 1."""
        size = len(self.token_ids) + len(self.pooled) // VECTOR_BYTES_PER_TOKEN
        for each in (*self.logprobs, *self.prompt_logprobs):
            size += 1 + len(each.top_ids)
        return size


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Returns a choice's whole output as one delta."""
    return replace(
        deltas[0],
        text="".join(delta.text for delta in deltas),
        content=merge_content(part for delta in deltas for part in delta.content),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        thinking_tokens=sum(delta.thinking_tokens for delta in deltas),
        logprobs=[scores for delta in deltas for scores in delta.logprobs],
        finish_reason=deltas[-1].finish_reason,
        stop_reason=deltas[-1].stop_reason,
    )


class OutputProcessor:
    """The table of live requests. Each one ends exactly once, with a delta that has a `finish_reason`."""

    def __init__(self, send_to_engine: Callable[[Sequence[Request | Cancel]], None]) -> None:
        self._send = send_to_engine
        self._live: dict[int, tuple[Choice, Callable[[Delta], None]]] = {}
        self.queued_prompt_tokens = 0  # Of the requests that have had no output yet.

    def __len__(self) -> int:
        return len(self._live)

    def add_requests(
        self, choices: Sequence["Choice"], on_delta: Callable[[Delta], None], tenant: int | None = None
    ) -> None:
        """Submits the choices to the engine. `tenant` numbers the API key that they came with."""
        self._send([choice.take_request().isolated(tenant) for choice in choices])
        for choice in choices:
            self._live[choice.request.id] = choice, on_delta
            self.queued_prompt_tokens += len(choice.request.prompt)

    def process_outputs(self, outputs: Iterable[EngineOutput]) -> None:
        """Emits a delta for each output of a step, and cancels the requests that ended here, as at a stop string."""
        cancels = []
        for output in outputs:
            if output.request_id not in self._live:
                continue  # The engine computed this before it saw the Cancel.
            choice, _ = self._live[output.request_id]
            try:
                delta = choice.advance(output)
            except EngineError as error:
                delta = choice.failure(error)
            except Exception:  # A bug in parsing one choice's output must not end the others.
                log.exception("Reading a reply failed")
                delta = choice.failure(EngineError("The reply could not be read. The server's log has the details."))
            if delta.finish_reason and not output.finish:
                cancels.append(Cancel(output.request_id))
            self._emit(choice, delta)
        if cancels:
            self._send(cancels)

    def abort(self, choices: Iterable["Choice"]) -> None:
        """Ends those of `choices` that are still live."""
        if live := [choice for choice in choices if choice.request.id in self._live]:
            for choice in live:
                self._emit(choice, Delta(index=choice.index, finish_reason="abort"))
            self._send([Cancel(choice.request.id) for choice in live])

    def fail_all(self, error: NybbleError) -> None:
        """Ends every request with an error, because the engine has stopped."""
        for choice, _ in list(self._live.values()):
            self._emit(choice, choice.failure(error))

    def _emit(self, choice: "Choice", delta: Delta) -> None:
        if choice.is_queued:
            choice.is_queued = False
            self.queued_prompt_tokens -= len(choice.request.prompt)
        _, on_delta = self._live.pop(choice.request.id) if delta.finish_reason else self._live[choice.request.id]
        on_delta(delta)


class Choice:
    """One completion of one prompt: its engine request, and the state that turns the outputs into deltas."""

    def __init__(
        self,
        index: int,
        request: Request,
        prompt_text: str | None,
        options: Options,
        tokenizer: Tokenizer,
        output_format: OutputFormat = PLAIN_TEXT,
    ) -> None:
        self.index = index  # Counts through a call's prompts and, within each, through its `n` choices.
        self.request = request
        self.prompt_text = prompt_text  # None if the prompt came as ids, or was truncated.
        self.options = options
        self.is_queued = True  # No delta has been emitted.
        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=options.skip_special_tokens,
            kept=output_format.marker_token_ids,
            # A grammar fixes the answer from its first byte, so a leading space that it asks for stays.
            begins_text=output_format.begins_text and options.structured_outputs is None,
        )
        self._stops = StopChecker(options.stop_strings, keep_stop=options.include_stop_str_in_output)
        self._parser = make_parser(output_format)
        self._repetitions = None
        if (asked := options.repetition_detection) and asked.max_pattern_size:
            self._repetitions = RepetitionDetector(asked, request.sampling.max_tokens)
        self._generated = 0
        self._pending_thinking_tokens = 0  # Held back by the parser, since they may be the closing tag.

    @property
    def is_first_of_prompt(self) -> bool:
        """Whether this is the choice with which its prompt is counted in usage and metrics."""
        return self.index % self.options.n == 0

    def take_request(self) -> Request:
        """Returns the request for the engine, and keeps a copy without pixels so that they can be freed."""
        request, self.request = self.request, replace(self.request, mm_items=[])
        return request

    def failure(self, error: NybbleError) -> Delta:
        return Delta(index=self.index, finish_reason="error", error=error)

    def advance(self, output: EngineOutput) -> Delta:
        """Returns an output's delta, which also finishes at a stop string, a loop, or the only tool call allowed."""
        if fault := output.fault:
            return self.failure(RequestError(fault.message) if fault.is_client_error else EngineError(fault.message))
        sampling, options = self.request.sampling, self.options
        delta = Delta(
            index=self.index,
            is_first=self._generated == 0,
            pooled=output.pooled,
            prompt_logprobs=output.prompt_logprobs,
            cached_tokens=output.cached_tokens,
            queued_seconds=output.queued_seconds,
            finish_reason=output.finish,
        )
        for count, token in enumerate(output.token_ids, start=1):
            self._generated += 1
            delta.token_ids.append(token)
            finish = output.finish if count == len(output.token_ids) else None
            if finish == "stop" and (sampling.ignore_eos or token not in sampling.end_token_ids):
                delta.stop_reason = token
            if options.detokenize and (finish != "stop" or options.include_stop_str_in_output):
                self._pending_thinking_tokens += self._parser.is_thinking
                text = self._detokenizer.add(token)
                self._add_text(delta, self._stops.add(text, may_stop=self._generated > sampling.min_tokens))
            if self._stops.found or self._parser.is_done:
                delta.finish_reason, delta.stop_reason = "stop", self._stops.found
                break
            is_looping = self._repetitions and self._repetitions.add(token)
            if is_looping and self._generated >= sampling.min_tokens and not finish:
                delta.finish_reason, delta.stop_reason = "repetition", "repetition_detected"
                break
        delta.logprobs = output.logprobs[: len(delta.token_ids)]
        if delta.finish_reason and not self._parser.is_done:
            rest = "" if self._stops.found else self._stops.flush() + self._detokenizer.flush()
            self._add_text(delta, rest, is_last=True)
        return delta

    def _add_text(self, delta: Delta, text: str, *, is_last: bool = False) -> None:
        is_truncated = is_last and (delta.finish_reason != "stop" or isinstance(delta.stop_reason, str))
        content = self._parser.add(text, is_last=is_last, is_truncated=is_truncated)
        delta.text += text
        delta.content += content
        if len(delta.content) > 1:
            delta.content = merge_content(delta.content)
        if content and content[0].kind == "thinking":
            is_closing_tag = not (is_last or self._parser.is_thinking)  # It can release the end of the thought.
            delta.thinking_tokens += max(0, self._pending_thinking_tokens - is_closing_tag)
            self._pending_thinking_tokens = 0


def make_parser(output: OutputFormat) -> OutputParser | HarmonyParser | ResponseTemplateParser:
    if output.response_template:
        return ResponseTemplateParser(output)
    return HarmonyParser(output) if output.is_harmony else OutputParser(output)


class Detokenizer:
    """Incremental detokenization. A token is some bytes, and a split character waits in the UTF-8 decoder.

    tokenizers' `DecodeStream` would give the text, but logprobs need each token's bytes anyway.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool,
        kept: frozenset[int] = frozenset(),  # Special tokens that are never skipped.
        begins_text: bool = False,  # The tokens continue no other text, as in a chat's reply.
    ) -> None:
        self._tokenizer, self._begins_text = tokenizer, begins_text
        self._skipped = tokenizer.special_ids - kept if skip_special_tokens else set()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        if self._begins_text:
            self._begins_text = False
            return self._decoder.decode(self._tokenizer.first_bytes(token_id))
        return self._decoder.decode(self._tokenizer.token_bytes(token_id))

    def flush(self) -> str:
        """Ends the text. An unfinished character becomes U+FFFD."""
        return self._decoder.decode(b"", final=True)


class StopChecker:
    """Finds stop strings in streamed text. It holds text back only while that may be the start of one."""

    def __init__(self, stops: list[str], *, keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._buffer = ""
        self.found: str | None = None

    def add(self, new_text: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return new_text
        text = self._buffer + new_text
        if may_stop and (match := self._first_match(text)):
            end, start, self.found = match
            self._buffer = ""
            return text[: end if self._keep_stop else start]
        safe = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in self._stops))
        self._buffer = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Ends the text, and returns what was held back."""
        rest, self._buffer = self._buffer, ""
        return rest

    def _first_match(self, text: str) -> tuple[int, int, str] | None:
        """Returns the stop that ends first in the new text, so that token boundaries cannot change the result."""
        starts = {stop: text.find(stop, max(0, len(self._buffer) - len(stop) + 1)) for stop in self._stops}
        return min(((start + len(stop), start, stop) for stop, start in starts.items() if start >= 0), default=None)


class RepetitionDetector:
    """Detects an output that has fallen into a loop.

    A pattern of p tokens has come n times in a row once p * (n - 1) tokens in a row equal the one p before them.
    """

    def __init__(self, asked: RepetitionDetectionParams, max_tokens: int) -> None:
        self._repeats = asked.min_count - 1
        self._smallest = max(1, asked.min_pattern_size)
        self._largest = min(asked.max_pattern_size, max_tokens // asked.min_count)
        self._recent = np.zeros(0, np.int32)  # The newest token first.
        self._runs = np.zeros(0, np.int32)  # For each size of pattern, from 1 on.

    def add(self, token_id: int) -> bool:
        """Returns whether the output ends in a loop with this token."""
        runs = np.where(self._recent == token_id, self._runs + 1, 0)
        self._recent = np.concatenate(([token_id], self._recent), dtype=np.int32)[: self._largest]
        self._runs = np.concatenate((runs, [0]), dtype=np.int32)[: self._largest]
        sizes = np.arange(self._smallest, len(runs) + 1)
        return bool((runs[self._smallest - 1 :] >= sizes * self._repeats).any())
