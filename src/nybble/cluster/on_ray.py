"""Places ranks on a Ray cluster. An actor starts and keeps each rank's process, and no request passes through Ray."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from nybble.cluster.child import Activity, Child
from nybble.cluster.door import Address, Door, knock
from nybble.cluster.member import Member
from nybble.core.devices import VISIBLE_CARDS, CardKind, holder
from nybble.core.errors import StartupError
from nybble.core.settings import Settings

try:
    import ray
    from ray._private.state import available_resources_per_node
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise StartupError("--distributed-executor-backend ray needs Ray. Run `pip install ray` on every host.") from None

_CONNECTION_SECONDS = 30
_RESOURCES: dict[CardKind, str] = {"cuda": "GPU", "ascend": "NPU"}
_PLACEMENT_SECONDS = 60
_ANSWER_SECONDS = 3
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")  # The ranks download the weights.


class Keeper:
    """The actor. Ray ends it when the server goes, and the rank ends with it."""

    def start(self, server: Address, secret: str, rank: int, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._child = Child(knock(server, secret, rank), secret)

    def cards(self, kind: CardKind) -> list[str]:
        return list(ray.get_runtime_context().get_accelerator_ids()[_RESOURCES[kind]])

    def activity(self) -> Activity:
        return self._child.activity()

    def fate(self) -> str:
        return self._child.fate()


@dataclass(frozen=True)
class _Node:
    id: str
    address: str
    cores: int
    cards: dict[CardKind, int] = field(compare=False)


class _KeptRank:
    def __init__(self, node: _Node, neighbours: int, kind: CardKind | None) -> None:
        share = node.cores // neighbours or node.cores * 1000 // neighbours / 1000  # Ray splits only its first CPU.
        placement = NodeAffinitySchedulingStrategy(node.id, soft=False)
        self.node = node
        card: dict[str, Any] = (
            {"num_gpus": 1} if kind == "cuda" else {"resources": {_RESOURCES[kind]: 1}} if kind else {}
        )
        self.keeper: Any = ray.remote(Keeper).options(num_cpus=share, scheduling_strategy=placement, **card).remote()

    def activity(self) -> Activity:
        try:
            activity: Activity = ray.get(self.keeper.activity.remote(), timeout=_ANSWER_SECONDS)
        except RayError:
            return "stopped"
        return activity

    def fate(self) -> str:
        try:
            return str(ray.get(self.keeper.fate.remote(), timeout=_ANSWER_SECONDS))
        except RayError:
            return "was lost with its Ray actor or node"

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self.keeper)


@contextmanager
def launch_on_ray(settings: Settings, secret: str) -> Iterator[list[Member]]:
    """The ranks of a node reserve all its free CPUs, and a card each if they use one."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect()
            stack.callback(ray.shutdown)
        nodes, kept = _free_nodes(), []
        offered = next((kind for kind in _RESOURCES if any(node.cards[kind] for node in nodes)), None)
        kind, ranks = None if settings.device_kind == "cpu" else settings.device_kind or offered, settings.layout.ranks
        homes = _fill_cards(nodes, ranks, kind) if kind else _spread(nodes, ranks)
        for node in homes:
            kept.append(_KeptRank(node, homes.count(node), kind))
            stack.callback(kept[-1].kill)
        with closing(Door(ray.util.get_node_ip_address(), secret)) as door:
            _await_knocks(kept, door, secret, kind)
        yield [
            Member(each, door.links[n], host=each.node.address, cores=each.node.cores) for n, each in enumerate(kept)
        ]


def _connect() -> None:
    """Joins the cluster of $RAY_ADDRESS or of this host. Starting one here would put every rank on this host."""
    outcome: SimpleQueue[str] = SimpleQueue()

    def join() -> None:
        try:
            ray.init("auto", logging_level=logging.ERROR)
            outcome.put("")
        except Exception as error:
            outcome.put(str(error).partition(". ")[0] or type(error).__name__)

    # On the main thread, Ray would take over SIGTERM, and could not be stopped from trying a dead address for minutes.
    threading.Thread(target=join, daemon=True).start()
    try:
        cause = outcome.get(timeout=_CONNECTION_SECONDS)
    except Empty:
        cause = f"no answer in {_CONNECTION_SECONDS} s"
    if cause:
        raise StartupError(
            f"No Ray cluster could be joined ({cause}). Check that `ray status` works here, with the cluster's token. "
            "To make one, run `ray start --head` on this host and `ray start --address=HOST:6379` on the others."
        )


def _free_nodes() -> list[_Node]:
    free = available_resources_per_node()
    nodes = [
        _Node(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            cores=cores,
            cards={kind: int(free[node["NodeID"]].get(name, 0)) for kind, name in _RESOURCES.items()},
        )
        for node in ray.nodes()
        if node["Alive"] and (cores := int(free.get(node["NodeID"], {}).get("CPU", 0)))
    ]
    if not nodes:
        raise StartupError("No node of the Ray cluster has a free CPU. Add a node, or end what `ray status` shows.")
    return sorted(nodes, key=lambda node: (-node.cores, node.address, node.id))


def _spread(nodes: list[_Node], ranks: int) -> list[_Node]:
    """Each node gets an even run of the ranks."""
    return [nodes[holder(rank, ranks, min(ranks, len(nodes)))[0]] for rank in range(ranks)]


def _fill_cards(nodes: list[_Node], ranks: int, kind: CardKind) -> list[_Node]:
    """As few nodes as will do, since the links within one are the fastest."""
    homes = [node for node in sorted(nodes, key=lambda node: -node.cards[kind]) for _ in range(node.cards[kind])]
    if len(homes) < ranks:
        raise StartupError(
            f"{ranks} ranks need a card each, and the Ray cluster has {len(homes)} free. Lower the parallel sizes, end "
            "what `ray status` shows, or use --device cpu."
        )
    return homes[:ranks]


def _visible_cards(kept: list[_KeptRank], kind: CardKind) -> dict[_Node, dict[str, str]]:
    """Ray shows an actor only its own card, and the collectives must see a rank's neighbours too."""
    try:
        cards = ray.get([each.keeper.cards.remote(kind) for each in kept], timeout=_PLACEMENT_SECONDS)
    except RayError:
        raise StartupError(
            "Ray has not placed the ranks on its cards. Check `ray status`, and that Nybble is installed on every host."
        ) from None
    by_node: defaultdict[_Node, list[str]] = defaultdict(list)
    for each, own in zip(kept, cards, strict=True):
        by_node[each.node] += own
    return {
        node: {VISIBLE_CARDS[kind]: ",".join(sorted(own, key=lambda card: (len(card), card)))}
        for node, own in by_node.items()
    }


def _await_knocks(kept: list[_KeptRank], door: Door, secret: str, kind: CardKind | None) -> None:
    variables = {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}
    variables |= dict.fromkeys(VISIBLE_CARDS.values(), "")
    cards = _visible_cards(kept, kind) if kind else {}
    starts = [
        each.keeper.start.remote(door.address, secret, rank, variables | cards.get(each.node, {}))
        for rank, each in enumerate(kept)
    ]
    deadline, are_in = time.monotonic() + _PLACEMENT_SECONDS, False
    while not are_in:
        are_in = door.admit(range(len(kept)), 0.2)
        for rank, start in enumerate(starts):
            cause = (
                "Ray has not placed it in a minute" if rank not in door.links and time.monotonic() > deadline else ""
            )
            try:
                with suppress(ray.exceptions.GetTimeoutError):
                    ray.get(start, timeout=_PLACEMENT_SECONDS if are_in else 0)
            except RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
            if cause:
                raise StartupError(
                    f"Rank {rank} on {kept[rank].node.address} did not start: {cause}. Check `ray status`, that Nybble "
                    f"is installed there, and that it can reach {door.address[0]} on all ports."
                )
