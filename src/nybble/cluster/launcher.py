"""Makes the processes of ranks, at the start and again after a crash."""

import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Protocol

from nybble.backends import host
from nybble.cluster.child import RANK_BYTES, Child
from nybble.cluster.member import Member
from nybble.cluster.wire import Launch
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles
from nybble.core.plan import Plan
from nybble.core.settings import Settings
from nybble.core.sizes import size_text

_IMPORT_BYTES = 640 * 2**20  # Of address space, for a CPU build. Below that, its libraries end the process unexplained.


class Placement(Protocol):
    """Where ranks run."""

    def spawn(self, ranks: range, secret: str) -> Iterator[Member]: ...

    def close(self) -> None: ...


class OnThisHost:
    def __init__(self, ranks: int) -> None:
        if any(limit.left < _IMPORT_BYTES for limit in host.mapping_limits()):
            raise StartupError(f"Loading PyTorch takes at least {size_text(_IMPORT_BYTES)}.{host.limit_advice()}")
        if ranks > 1 and ranks * RANK_BYTES > (free := host.free_bytes()):
            raise StartupError(
                f"{ranks} ranks need {size_text(ranks * RANK_BYTES)} for their processes alone, and {size_text(free)} "
                "is free. Lower the parallel sizes, or add hosts with --distributed-executor-backend ray."
            )

    def spawn(self, ranks: range, secret: str) -> Iterator[Member]:
        for rank in ranks:
            ours, theirs = socket.socketpair()
            yield Member(rank, Child(theirs, secret), ours)

    def close(self) -> None:
        """Nothing is reserved."""


class Launcher:
    def __init__(self, settings: Settings, files: ModelFiles) -> None:
        self.settings, self._files = settings, files
        self.closing = threading.Event()  # Whoever waits for a rank gives up when this is set.
        self._placement: Placement
        if settings.distributed_executor_backend == "ray":
            from nybble.cluster.on_ray import OnRay

            self._placement = OnRay(settings, self.closing)
        else:
            self._placement = OnThisHost(settings.layout.ranks)

    def launch(self, ranks: range, plan: Plan | None = None) -> list[Member]:
        """At first all the ranks. After a crash, one replica's, with the `plan` of the first start."""
        members = []
        with ExitStack() as unless_launched:
            try:
                for member in self._placement.spawn(ranks, secrets.token_hex()):
                    unless_launched.callback(member.close)
                    if self.settings.layout.ranks > 1 or member.host:
                        member.name = f"Rank {member.rank}" + (f" on {member.host}" if member.host else "")
                    member.outbox.send(Launch(self.settings, self._files, member.rank, list(ranks), member.cores, plan))
                    members.append(member)
            except OSError as error:
                raise StartupError(
                    f"A rank's process could not be started: {error}. Check the host's limits."
                ) from None
            unless_launched.pop_all()
        return members

    def close(self) -> None:
        self._placement.close()
