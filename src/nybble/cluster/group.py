"""All the ranks of a model, each a process, as one engine."""

import secrets
import selectors
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from nybble.cluster.child import Child, check_can_start
from nybble.cluster.member import Member
from nybble.cluster.router import Router
from nybble.cluster.stalls import find_stall
from nybble.cluster.wire import Commands, Failure, Launch, Note, Phase, ToServer
from nybble.core.errors import EngineError, StartupError
from nybble.core.messages import Cancel, Command, ModelFiles, Ready, Report
from nybble.core.settings import Settings

_LOOK_SECONDS = 0.5


class RankGroup:
    def __init__(self, settings: Settings, files: ModelFiles) -> None:
        """Returns once the ranks are launched, so that the caller can read the tokenizer while they load."""
        check_can_start(settings)
        self._settings, self._layout = settings, settings.layout
        self._members: list[Member] = []
        self._reports: deque[Report] = deque()
        self._failure: EngineError | None = None
        with ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            for rank, member in enumerate(self._launch(stack)):
                self._enrol(rank, member)
                member.outbox.send(Launch(settings, files, rank, member.cores))
            watcher = stack.enter_context(ThreadPoolExecutor(1))
            stack.callback(self._end_all)  # Which also ends the watch, before it is waited for.
            self._start = watcher.submit(self._watch_start)
            self._stack = stack.pop_all()

    @property
    def ready(self) -> Ready:
        """Waits for the start, and raises StartupError if it failed. The methods below come after this."""
        return self._start.result()

    def send(self, commands: Sequence[Command]) -> None:
        """Commands to a rank that has gone are dropped; reading reports that."""
        for replica, own in self._router.route(commands).items():
            self._members[self._layout.leader(replica)].outbox.send(Commands.pack(own))

    def fileno(self) -> int:
        """Readable when `poll` has something to read."""
        return self._selector.fileno()  # type: ignore[attr-defined, no-any-return, unused-ignore]

    def poll(self, seconds: float | None = 0) -> Iterator[Report]:
        """The reports that have arrived. Raises EngineError once any rank has gone."""
        if self._failure:
            raise self._failure
        for rank, message in self._read(seconds):
            if isinstance(message, Failure):
                self._failure = EngineError(f"{self._members[rank].name} {message.message}.")
                raise self._failure
            if isinstance(message, Report):
                yield self._router.merge(self._layout.place(rank).replica, message)

    def step(self) -> Report:
        """Waits for the next report."""
        while not self._reports:
            self._reports.extend(self.poll(None))
        return self._reports.popleft()

    def reset(self) -> None:
        """Drops every request."""
        self.send([Cancel(request_id) for request_id in self._router.live])

    def close(self) -> None:
        self._stack.close()

    def _launch(self, stack: ExitStack) -> Iterator[Member]:
        secret = secrets.token_hex()
        if self._settings.distributed_executor_backend == "ray":
            from nybble.cluster.on_ray import launch_on_ray

            members = iter(stack.enter_context(launch_on_ray(self._layout.ranks, secret)))
        else:
            pairs = (socket.socketpair() for _ in range(self._layout.ranks))
            members = (Member(Child(theirs, secret), ours) for ours, theirs in pairs)
        for member in members:
            stack.enter_context(member.link)
            stack.callback(member.end)
            yield member

    def _enrol(self, rank: int, member: Member) -> None:
        if self._layout.ranks > 1 or member.host:
            member.name = f"Rank {rank} on {member.host}" if member.host else f"Rank {rank}"
        self._members.append(member)
        self._selector.register(member.link, selectors.EVENT_READ, rank)

    def _end_all(self) -> None:
        for member in self._members:
            member.end()

    def _read(self, seconds: float | None) -> list[tuple[int, ToServer]]:
        readable = [key.data for key, _ in self._selector.select(seconds)]
        return [(rank, message) for rank in readable for message in self._members[rank].read()]

    def _watch_start(self) -> Ready:
        readies: list[Ready] = []
        next_look = time.monotonic()
        while len(readies) < self._layout.replicas:
            for rank, message in self._read(_LOOK_SECONDS):
                self._hear(self._members[rank], message, readies)
            # Time is counted in looks, so that a server that was itself suspended blames nobody.
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _LOOK_SECONDS
                for member in self._members:
                    member.observe(_LOOK_SECONDS)
                if stall := find_stall(self._members, self._settings):
                    raise StartupError(stall)
        self._router = Router(self._layout.replicas, readies[0].plan.limits)
        return readies[0]

    def _hear(self, member: Member, message: ToServer, readies: list[Ready]) -> None:
        match message:
            case Note():
                for each in self._members:
                    each.outbox.send(message)
            case Phase():
                member.enter(message)
            case Ready():
                member.enter(Phase("ready", depends_on="other ranks"))
                readies.append(message)
            case Failure(is_refusal=False):
                raise StartupError(f"{member.name} {message.message} while starting (phase: {member.phase}).")
            case Failure():
                # On one host, what is refused before loading is refused by every rank alike.
                is_own = member.host or (self._layout.ranks > 1 and member.phase.name == "weights")
                raise StartupError(
                    f"{member.name} (phase: {member.phase}): {message.message}" if is_own else message.message
                )
