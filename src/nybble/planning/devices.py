"""Divides each host's cores and memory among the ranks that run on it."""

from collections import defaultdict
from collections.abc import Sequence

from nybble.core.devices import Device, Host, deal, holder
from nybble.core.errors import StartupError
from nybble.core.settings import Settings

MOST_THREADS = 1024


def divide_hosts(settings: Settings, hosts: Sequence[Host]) -> list[Device]:
    """Takes what each rank found of its host, and returns each rank's device."""
    if (settings.threads or 0) > MOST_THREADS:
        raise StartupError(f"--threads is {settings.threads}, and the most is {MOST_THREADS}. Leave it out.")
    kernels = _common_kernels(settings, hosts)
    neighbours = defaultdict(list)
    for rank, host in enumerate(hosts):
        neighbours[host.name, host.boot].append(rank)
    devices = []
    for rank, host in enumerate(hosts):
        ranks = neighbours[host.name, host.boot]
        hand, hands = ranks.index(rank), len(ranks)
        cores, allowed = _cores_for(host, hand, hands), len(range(*deal(host.cores, hand, hands)))
        is_rationed = host.cores < sum(map(len, host.nodes))
        threads = settings.threads or max(1, min(len(cores), allowed) if is_rationed else len(cores))
        is_pinned = hands > 1 and threads <= len(cores)
        device = Device(
            kernels=kernels,
            threads=threads,
            processors=[processor for core in cores for processor in core] if is_pinned else [],
            host=host.name,
            free_bytes=min(hosts[other].free_bytes for other in ranks) // hands,
        )
        devices.append(device)
    return devices


def _cores_for(host: Host, hand: int, hands: int) -> list[list[int]]:
    """Whole NUMA nodes, or a part of exactly one. With fewer cores than ranks there, none: the system shares them."""
    if hands <= len(host.nodes):
        return [core for node in host.nodes[slice(*deal(len(host.nodes), hand, hands))] for core in node]
    node, (first, stop) = holder(hand, hands, len(host.nodes))
    cores = host.nodes[node]
    return cores[slice(*deal(len(cores), hand - first, stop - first))] if len(cores) >= stop - first else []


def _common_kernels(settings: Settings, hosts: Sequence[Host]) -> str:
    """Each shard routes tokens to experts by itself, so all must compute the same bits."""
    offered = [name for name in hosts[0].instruction_sets if all(name in host.instruction_sets for host in hosts)]
    offered.append("reference")
    if settings.kernels == "auto":
        return offered[0]
    if settings.kernels not in offered:
        raise StartupError(
            f"A processor here cannot run --kernels {settings.kernels}. Leave the flag out, or choose from: "
            f"{', '.join(offered)}."
        )
    return settings.kernels
