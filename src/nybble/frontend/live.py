"""The choices that the engine is working on, and who listens to each."""

from collections.abc import Callable, Iterable, Sequence

from nybble.core.errors import NybbleError
from nybble.core.messages import Cancel, Command, Output
from nybble.frontend.choice import Choice, Delta

Listener = Callable[[Delta], None]


class LiveChoices:
    """Every choice that starts ends exactly once, with a delta that has a `finish_reason`."""

    def __init__(self, send: Callable[[Sequence[Command]], None]) -> None:
        self._send = send
        self._live: dict[int, tuple[Choice, Listener]] = {}

    def __len__(self) -> int:
        return len(self._live)

    def start(self, choices: Sequence[Choice], listener: Listener) -> None:
        self._send([choice.hand_over() for choice in choices])
        self._live.update({choice.request.id: (choice, listener) for choice in choices})

    def deliver(self, outputs: Iterable[Output]) -> None:
        stopped_by_text = []
        for output in outputs:
            if output.request_id not in self._live:
                continue  # The engine computed this before it saw the Cancel.
            choice, listener = self._live[output.request_id]
            delta = choice.advance(output)
            if delta.finish_reason:
                del self._live[output.request_id]
                if not output.finish:
                    stopped_by_text.append(Cancel(output.request_id))
            listener(delta)
        if stopped_by_text:
            self._send(stopped_by_text)

    def cancel(self, choices: Iterable[Choice]) -> None:
        """Ends those of `choices` that are still live."""
        cancels = [Cancel(choice.request.id) for choice in choices if choice.request.id in self._live]
        for cancel in cancels:
            choice, listener = self._live.pop(cancel.id)
            listener(Delta(index=choice.index, finish_reason="abort"))
        if cancels:
            self._send(cancels)

    def fail(self, error: NybbleError) -> None:
        """Ends every choice, because no more outputs will come."""
        live, self._live = self._live, {}
        for choice, listener in live.values():
            listener(Delta(index=choice.index, finish_reason="error", error=error))
