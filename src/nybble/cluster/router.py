"""Chooses a replica for each request, by load and by the prompts that each has probably cached."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import astuple, replace

from nybble.core.messages import Command, Load, Report, Request
from nybble.core.pictures import overlapping
from nybble.core.plan import Limits

_RUN_TOKENS = 32  # Prompts are compared in runs of at least so many tokens.
_REQUEST_TOKENS = 256  # A live request weighs as much as a prompt of this length.


@dataclass
class _Replica:
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)  # Least recently sent first.
    live: set[int] = field(default_factory=set)
    unread: dict[int, int] = field(default_factory=dict)  # The prompt tokens of requests that have no output yet.
    load: Load = field(default_factory=Load)
    last_turn: int = 0

    def forget(self, request_id: int) -> None:
        self.live.discard(request_id)
        self.unread.pop(request_id, None)


class Router:
    """It only guesses at the caches, from what it has sent. A wrong guess costs time, and never changes an answer."""

    def __init__(self, replicas: int, limits: Limits) -> None:
        self._replicas = [_Replica() for _ in range(replicas)]
        self._run = -(-_RUN_TOKENS // limits.block_size) * limits.block_size
        has_choice = limits.prefix_caching and replicas > 1
        self._capacity = limits.cache_blocks * limits.block_size // self._run if has_choice else 0
        self._turn = 0

    @property
    def live(self) -> list[int]:
        return [request_id for replica in self._replicas for request_id in replica.live]

    @property
    def busy_replicas(self) -> set[int]:
        return {number for number, replica in enumerate(self._replicas) if replica.live}

    def route(self, commands: Sequence[Command]) -> dict[int, list[Command]]:
        """Each replica's commands. One for a live request goes where that request is."""
        routed: defaultdict[int, list[Command]] = defaultdict(list)
        for command in commands:
            number = next((n for n, replica in enumerate(self._replicas) if command.id in replica.live), None)
            if isinstance(command, Request):
                routed[self._assign(command, number)].append(command)
            elif number is not None:
                self._replicas[number].forget(command.id)
                routed[number].append(command)
        return routed

    def merge(self, number: int, report: Report) -> Report:
        """One replica's report, with the load of all."""
        replica = self._replicas[number]
        for output in report.outputs:
            replica.unread.pop(output.request_id, None)
            if output.finish:
                replica.forget(output.request_id)
        replica.load = report.load
        sums = map(sum, zip(*(astuple(each.load) for each in self._replicas), strict=True))
        total = Load(**dict(zip(Load.__struct_fields__, sums, strict=True)))
        usage = total.cache_usage / len(self._replicas)
        return Report(report.outputs, replace(total, cache_usage=usage, step_tokens=report.load.step_tokens))

    def _assign(self, request: Request, number: int | None) -> int:
        keys = list(self._keys(request)) if self._capacity else []

        def unread(replica: _Replica) -> int:
            cached = next((runs for runs, key in enumerate(keys) if key not in replica.prefixes), len(keys))
            return len(request.prompt) - cached * self._run

        def cost(number: int) -> tuple[int, int]:
            """The request's own tokens count twice: it waits for them, and so does whatever comes after it."""
            replica = self._replicas[number]
            return 2 * unread(replica) + sum(replica.unread.values()) + _REQUEST_TOKENS * len(
                replica.live
            ), replica.last_turn

        if number is None:
            number = min(range(len(self._replicas)), key=cost) if len(self._replicas) > 1 else 0
        replica, self._turn = self._replicas[number], self._turn + 1
        replica.live.add(request.id)
        replica.unread[request.id], replica.last_turn = unread(replica), self._turn
        for key in reversed(keys):  # So that tails are forgotten first, as the cache evicts them.
            replica.prefixes[key] = None
            replica.prefixes.move_to_end(key)
        while len(replica.prefixes) > self._capacity:
            replica.prefixes.popitem(last=False)
        return number

    def _keys(self, request: Request) -> Iterator[int]:
        key = hash(request.cache_salt)
        for stop in range(self._run, len(request.prompt) + 1, self._run):
            pictures = overlapping(request.pictures, stop - self._run, stop)
            key = hash((key, *request.prompt[stop - self._run : stop], *(picture.key for picture in pictures)))
            yield key
