"""Finds stop strings in text that arrives in pieces."""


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
