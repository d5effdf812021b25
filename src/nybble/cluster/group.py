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
from nybble.cluster.stalls import find_stall, find_stalled_step
from nybble.cluster.wire import Commands, Failure, Launch, Note, Phase, ToServer
from nybble.core.errors import EngineError, StartupError
from nybble.core.messages import Cancel, Command, ModelFiles, Ready, Report
from nybble.core.settings import Settings

LOOK_SECONDS = 0.5
_SERVING = Phase("serving", depends_on="other ranks")


class RankGroup:
    def __init__(self, settings: Settings, files: ModelFiles) -> None:
        """Returns once the ranks are launched, so that the caller can read the tokenizer while they load."""
        check_can_start(settings)
        self._settings, self._layout = settings, settings.layout
        self._members: list[Member] = []
        self._reports: deque[Report] = deque()
        self._failure: EngineError | None = None
        self._next_look = time.monotonic()
        self._owing: set[int] = set()  # Replicas that had work at the last look, and have not reported since.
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

    def poll(self, seconds: float = 0) -> Iterator[Report]:
        """The reports that have arrived. Raises EngineError once a rank has gone or stalled.

        To notice a stall, it must be called every LOOK_SECONDS, whether or not anything has arrived.
        """
        for rank, message in [] if self._failure else self._read(seconds):
            if isinstance(message, Failure):
                self._failure = self._failure or EngineError(f"{self._members[rank].name} {message.message}.")
            elif isinstance(message, Report):
                replica = self._layout.place(rank).replica
                self._owing.discard(replica)
                yield self._router.merge(replica, message)
        if not self._failure and self._is_time_to_look():
            self._look_at_replicas()
        if self._failure:
            raise self._failure

    def step(self) -> Report:
        """Waits for the next report."""
        while not self._reports:
            self._reports.extend(self.poll(LOOK_SECONDS))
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

            members = iter(stack.enter_context(launch_on_ray(self._settings, secret)))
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

    def _read(self, seconds: float) -> list[tuple[int, ToServer]]:
        readable = [key.data for key, _ in self._selector.select(seconds)]
        return [(rank, message) for rank in readable for message in self._members[rank].read()]

    def _is_time_to_look(self) -> bool:
        """Time is counted in looks, so that a server that was itself suspended blames nobody."""
        now = time.monotonic()
        if now < self._next_look:
            return False
        self._next_look = max(self._next_look + LOOK_SECONDS, now + LOOK_SECONDS / 2)
        return True

    def _look_at_replicas(self) -> None:
        size = self._layout.ranks // self._layout.replicas
        for replica in range(self._layout.replicas):
            members = self._members[replica * size : (replica + 1) * size]
            for member in members:
                if replica in self._owing:
                    member.observe(LOOK_SECONDS)
                else:
                    member.enter(_SERVING)
            if stall := find_stalled_step(members, self._settings):
                self._failure = EngineError(stall)
        self._owing = self._router.busy_replicas

    def _watch_start(self) -> Ready:
        readies: list[Ready] = []
        while len(readies) < self._layout.replicas:
            for rank, message in self._read(LOOK_SECONDS):
                self._hear(self._members[rank], message, readies)
            if self._is_time_to_look():
                for member in self._members:
                    member.observe(LOOK_SECONDS)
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
                member.enter(_SERVING)
                readies.append(message)
            case Failure(is_refusal=False):
                raise StartupError(f"{member.name} {message.message} while starting (phase: {member.phase}).")
            case Failure():
                # On one host, what is refused before loading is refused by every rank alike.
                is_own = member.host or (self._layout.ranks > 1 and member.phase.name == "weights")
                raise StartupError(
                    f"{member.name} (phase: {member.phase}): {message.message}" if is_own else message.message
                )
