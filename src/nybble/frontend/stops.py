"""Finds what ends a choice early: stop strings in text that arrives in pieces, and tokens that repeat in a loop."""

import numpy as np

from nybble.frontend.options import RepetitionDetectionParams


class StopScanner:
    """Passes text on as soon as it cannot be the start of a stop string, and none after one is complete."""

    def __init__(self, stops: list[str], *, keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.found: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        if may_stop and (match := self._first_match(text)):
            end, start, self.found = match
            self._held = ""
            return text[: end if self._keep_stop else start]
        safe = next(start for start in range(len(text) + 1) if self._may_become_stop(text[start:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Ends the text: what was held turned out to be no stop string."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int, str] | None:
        """Of the stops that end in the new piece, the first to end, so that it does not matter how text is cut."""
        starts = {stop: text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops}
        return min(((start + len(stop), start, stop) for stop, start in starts.items() if start >= 0), default=None)

    def _may_become_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)


class RepetitionDetector:
    """A pattern of p tokens has come n times in a row once p * (n - 1) tokens in a row equal the one p before them."""

    def __init__(self, asked: RepetitionDetectionParams, max_tokens: int) -> None:
        self._repeats = asked.min_count - 1
        self._smallest = max(1, asked.min_pattern_size)
        self._largest = min(asked.max_pattern_size, max_tokens // asked.min_count)
        self._recent = np.zeros(0, np.int32)  # The newest first.
        self._runs = np.zeros(0, np.int32)  # For each size of pattern, from 1 on.

    def add(self, token_id: int) -> bool:
        """Whether the tokens now end in a loop."""
        runs = np.where(self._recent == token_id, self._runs + 1, 0)
        self._recent = np.concatenate(([token_id], self._recent), dtype=np.int32)[: self._largest]
        self._runs = np.concatenate((runs, [0]), dtype=np.int32)[: self._largest]
        sizes = np.arange(self._smallest, len(runs) + 1)
        return bool((runs[self._smallest - 1 :] >= sizes * self._repeats).any())
