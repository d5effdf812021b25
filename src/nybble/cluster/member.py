"""What the server knows of one rank."""

import socket
from contextlib import suppress

from nybble.cluster.child import RankProcess
from nybble.cluster.link import Inbox, Outbox
from nybble.cluster.wire import Failure, Phase, ToServer


class Member:
    def __init__(self, process: RankProcess, link: socket.socket, *, host: str = "", cores: int | None = None) -> None:
        """`host` and `cores` are for a rank that Ray has placed."""
        self.process, self.link, self.host, self.cores = process, link, host, cores
        self.inbox, self.outbox = Inbox(link, ToServer), Outbox(link)
        self.name = "The engine"
        self.enter(Phase("launch"))

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self.seconds_in_phase = self.seconds_idle = self.seconds_stopped = 0.0

    def observe(self, seconds: float) -> None:
        activity = self.process.activity()
        self.seconds_in_phase += seconds
        self.seconds_idle = 0 if activity == "working" else self.seconds_idle + seconds
        self.seconds_stopped = self.seconds_stopped + seconds if activity == "stopped" else 0

    def read(self) -> list[ToServer]:
        """What has arrived. The end of the link reads as a failure."""
        try:
            return self.inbox.arrived()
        except (EOFError, OSError):
            return [Failure(self.process.fate(), is_refusal=False)]

    def end(self) -> None:
        self.process.kill()
        self.outbox.close()
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)
