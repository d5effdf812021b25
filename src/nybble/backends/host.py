"""How much of this machine the process may really use: its affinity and its control groups count."""

import math
import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import psutil

from nybble.core.devices import Host

_PROCESSOR = "nybble.backends.cpu._processor"
_MEMORY_FILES = (  # The limit, the usage, and the part of the usage that can be reclaimed, in versions 2 and 1.
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def describe(root: Path = Path("/")) -> Host:
    nodes = _numa_nodes(root)
    return Host(
        name=socket.gethostname(),
        boot="".join(_words(root / "proc/sys/kernel/random/boot_id")),
        instruction_sets=instruction_sets(),
        nodes=nodes,
        cores=min([sum(map(len, nodes)), *_core_quotas(root)]),
        free_bytes=free_bytes(root),
    )


def instruction_sets() -> list[str]:
    """Those that this processor has and that we have kernels for, best first. A bare source tree has none."""
    return list(import_module(_PROCESSOR).instruction_sets()) if find_spec(_PROCESSOR) else []


def pin(processors: list[int]) -> None:
    """Threads that start later stay there too, and the memory that they touch first comes from that NUMA node."""
    if processors and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, processors)


def free_bytes(root: Path = Path("/")) -> int:
    free: int = psutil.virtual_memory().available
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit != ["max"]:
                words = _words(group / "memory.stat")
                statistics = dict(zip(words[::2], words[1::2], strict=True))
                cached = sum(int(statistics.get(name, 0)) for name in reclaimable)
                free = min(free, int(limit[0]) - int(usage[0]) + cached)
    return max(0, free)


def _numa_nodes(root: Path) -> list[list[list[int]]]:
    """A core's hardware threads stay together, and count as one, since they share its vector units."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(psutil.cpu_count(False) or 1)
    nodes: defaultdict[str, defaultdict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for processor in sorted(allowed):
        folder = root / f"sys/devices/system/cpu/cpu{processor}"
        node = next((link.name for link in folder.glob("node[0-9]*")), "")
        nodes[node][tuple(_words(folder / "topology/thread_siblings_list")) or processor].append(processor)
    return [list(cores.values()) for cores in nodes.values()]


def _core_quotas(root: Path) -> Iterator[int]:
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0] not in ("max", "-1"):
            yield math.ceil(int(quota[0]) / int(quota[1]))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors. In a container, only the topmost may be visible."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            yield from (mount / path for path in (group, *group.parents))


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if os.access(path, os.R_OK) else []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
