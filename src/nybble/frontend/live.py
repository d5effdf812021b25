"""The choices that the engine is working on, and who listens to each."""

import logging
from collections.abc import Callable, Iterable, Sequence

from nybble.core.errors import EngineError, NybbleError
from nybble.core.messages import Cancel, Output, Request
from nybble.frontend.choice import Choice, Delta

log = logging.getLogger(__name__)
Listener = Callable[[Delta], None]


class LiveChoices:
    """Every choice that starts ends exactly once, with a delta that has a `finish_reason`."""

    def __init__(self, send: Callable[[Sequence[Request | Cancel]], None]) -> None:
        self._send = send
        self._live: dict[int, tuple[Choice, Listener]] = {}
        self._unread: dict[int, int] = {}  # The prompt tokens of those that have had no output.
        self.unread_tokens = 0

    def __len__(self) -> int:
        return len(self._live)

    def start(self, choices: Sequence[Choice], listener: Listener, tenant: int | None = None) -> None:
        """`tenant` numbers the API key that the choices came with."""
        self._send([choice.hand_over().isolated(tenant) for choice in choices])
        for choice in choices:
            self._live[choice.request.id] = choice, listener
            self._unread[choice.request.id] = len(choice.request.prompt)
            self.unread_tokens += len(choice.request.prompt)

    def deliver(self, outputs: Iterable[Output]) -> None:
        ended_here = []
        for output in outputs:
            if output.request_id not in self._live:
                continue  # The engine computed this before it saw the Cancel.
            delta = _advance(self._live[output.request_id][0], output)
            if delta.finish_reason and not output.finish:
                ended_here.append(Cancel(output.request_id))
            self._tell(output.request_id, delta)
        if ended_here:
            self._send(ended_here)

    def cancel(self, choices: Iterable[Choice]) -> None:
        """Ends those of `choices` that are still live."""
        if live := [choice for choice in choices if choice.request.id in self._live]:
            for choice in live:
                self._tell(choice.request.id, Delta(index=choice.index, finish_reason="abort"))
            self._send([Cancel(choice.request.id) for choice in live])

    def fail(self, error: NybbleError) -> None:
        """Ends every choice, because no more outputs will come."""
        for request_id, (choice, _) in list(self._live.items()):
            self._tell(request_id, Delta(index=choice.index, finish_reason="error", error=error))

    def _tell(self, request_id: int, delta: Delta) -> None:
        self.unread_tokens -= self._unread.pop(request_id, 0)
        _, listener = self._live.pop(request_id) if delta.finish_reason else self._live[request_id]
        listener(delta)


def _advance(choice: Choice, output: Output) -> Delta:
    """Whatever goes wrong in reading one choice's tokens ends that choice, and no other."""
    try:
        return choice.advance(output)
    except Exception:
        log.exception("Reading a reply failed")
        error = EngineError("The reply could not be read. The server's log has the details.")
        return Delta(index=choice.index, finish_reason="error", error=error)
