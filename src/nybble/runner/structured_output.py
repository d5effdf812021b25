"""Structured output (guided decoding): the token bitmasks that hold a request to its grammar and thinking budget."""

import codecs
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from nybble.core.messages import Request
from nybble.core.reasoning import ReasoningParser, ReasoningState
from nybble.runner.grammar_compiler import CompiledGrammar, GrammarError, may_be_ambiguous, next_mask

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = np.ndarray  # Of bytes, with a bit for each token, lowest first, which is set if the token may come next.
MASK_SECONDS = 1  # Of the processor, for one token under a grammar that the caller wrote. Every request waits for it.


class GrammarState:
    """One request's grammar matcher, which gives each next token's bitmask.

    Each mask is begun on a thread once the token before it is known, so it overlaps the step.
    """

    def __init__(self, request: Request) -> None:
        grammar = request.sampling.grammar
        assert grammar
        if isinstance(grammar.compiled, Exception):
            raise grammar.compiled
        self._compiled: CompiledGrammar = grammar.compiled
        self._grammar = grammar
        self._tokenizer: LLTokenizer = self._compiled.tokenizer
        self._mask_bytes = math.ceil(self._compiled.vocabulary_size / 8)
        self._matcher = self._compiled.start()
        self._mask_seconds = MASK_SECONDS if may_be_ambiguous(grammar.source) else math.inf
        self._answer: list[int] = []  # What the matcher has consumed.
        self._reasoning_parser = grammar.thinking and ReasoningParser(grammar.thinking)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._thought_tokens = 0
        # The tokens still to come of the thought's opening mark, which are allowed beside those of the grammar.
        self._opening = self._spell(grammar.thinking.opening) if grammar.thinking and grammar.allows_thinking else []
        self._line_breaks: list[int] = []  # Allowed beside the answer's first token, straight after a thought.
        self._in_thought: dict[str, Mask] = {}  # By what is missing of the closing mark.
        self._mask: Future[Mask | None] = self._compiled.threads.submit(self._follow, request.output)

    def mask(self) -> Mask | None:
        """Waits for the next token's mask. None allows every token. Raises GrammarError at a dead end."""
        return self._mask.result()

    def advance(self, token_id: int) -> None:
        self._mask = self._compiled.threads.submit(self._follow, [token_id])

    @property
    def _state(self) -> ReasoningState:
        return self._reasoning_parser.state if self._reasoning_parser else "over"

    def _follow(self, token_ids: Sequence[int]) -> Mask | None:
        """On a mask thread: takes in the tokens, and returns the mask for the one after them."""
        for token_id in token_ids:
            self._consume(token_id)
        if self._reasoning_parser and self._state == "open":
            return self._mask_in_thought(self._reasoning_parser)
        if self._matcher is None:
            return None
        beside = self._opening[:1] if self._state == "possible" else self._line_breaks
        if beside and self._matcher.is_error():  # Part of the opening mark is out, and no answer begins so.
            return self._only(beside)
        mask: Mask = self._allowed_in_answer(self._matcher) | self._only(beside)
        return mask

    def _allowed_in_answer(self, matcher: "LLMatcher", restarts: int = 2) -> Mask:
        began = time.thread_time()
        try:
            allowed = self._allowed_by(matcher)
        except GrammarError:  # Its lexer may be full, and this answer may fill the next. A dead end is reached again.
            if not restarts:
                raise
            self._matcher = self._compiled.restart()
            self._matcher.consume_tokens(self._answer)
            return self._allowed_in_answer(self._matcher, restarts - 1)
        if time.thread_time() - began > self._mask_seconds:
            raise GrammarError(f"it is so ambiguous that one token takes more than {self._mask_seconds} s")
        return allowed

    def _consume(self, token_id: int) -> None:
        before, is_line_break, self._line_breaks = self._state, token_id in self._line_breaks, []
        if self._reasoning_parser and before != "over" and token_id not in self._grammar.hidden_token_ids:
            self._reasoning_parser.add(self._decoder.decode(self._tokenizer.decode_bytes([token_id])))
        if self._opening[:1] == [token_id]:
            self._opening = self._opening[1:]
        elif self._opening and not self._tokenizer.decode_bytes([token_id]).isspace():  # GLM-4.5 begins with a newline.
            self._opening = []
        self._thought_tokens += before == "open"
        if before == "open" and self._state == "over":
            self._matcher = self._compiled.start()  # Afresh, since it may have been given part of the opening mark.
            self._answer.clear()
            self._line_breaks = [self._tokenizer.greedy_tokenize(text)[0] for text in ("\n", "\n\n")]
        elif self._matcher and self._state != "open" and not is_line_break:
            self._matcher.consume_token(token_id)
            self._answer.append(token_id)

    def _mask_in_thought(self, parser: ReasoningParser) -> Mask | None:
        budget = self._grammar.thinking_budget
        if budget is not None and self._thought_tokens >= budget:  # The closing mark is forced, a token at a time.
            closing = self._spell(parser.closing)
            return self._only([closing[(self._thought_tokens - budget) % len(closing)]])
        if self._matcher is None:
            return None
        if (missing := parser.missing) not in self._in_thought:
            # An answer is still owed. So the reply may not end, and no token may run on past the mark and begin it.
            longer, exact = (self._compiled.spelling(missing, rest) for rest in ("(?s:.*)", r"\n*"))
            overshoots = self._allowed_by(longer) & ~self._allowed_by(exact)
            self._in_thought[missing] = ~(overshoots | self._only(self._tokenizer.eos_tokens))
        return self._in_thought[missing]

    def _spell(self, mark: str) -> list[int]:
        return self._tokenizer.tokenize_str(mark, parse_special=True)

    def _allowed_by(self, matcher: "LLMatcher") -> Mask:
        return np.frombuffer(next_mask(matcher), np.uint8, self._mask_bytes)

    def _only(self, token_ids: Sequence[int]) -> Mask:
        mask = np.zeros(self._mask_bytes, np.uint8)
        for token_id in token_ids:
            mask[token_id // 8] |= 1 << token_id % 8
        return mask
