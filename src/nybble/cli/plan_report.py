"""What `nybble plan` prints: the plan that `serve` would run, and if it does not fit, flags with which it would."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from nybble.backends import host
from nybble.backends.registry import GPU_PLATFORMS, create_backend, detect_device_kind, platform_of
from nybble.checkpoint.files import has_weights, locate
from nybble.checkpoint.gguf.origin import read_origin
from nybble.cli.invocation import PlanArguments
from nybble.core.devices import Device
from nybble.core.errors import StartupError
from nybble.core.plan import Plan, RankPlan
from nybble.core.settings import Settings, flag_name
from nybble.core.text import size_text
from nybble.core.weights import FloatWeight
from nybble.executor.process import WORKER_BYTES
from nybble.frontend.lora import LoRARegistry
from nybble.planning.advice import Adviser, Changes
from nybble.planning.devices import assign_devices, detect_host, measure_free_memory
from nybble.planning.drafts import add_drafter, locate_draft_model
from nybble.planning.inventory import Inventory, take_inventory
from nybble.planning.planner import make_plan
from nybble.planning.summary import device_text, overview, share_text, title

_LEAST_FIGURE = 2**20


@dataclass(frozen=True)
class _Findings:
    plan: Plan
    notes: list[str]
    suggestions: list[str]
    bandwidth: float  # Bytes a second, of each rank.
    bandwidth_source: str


def print_plan(settings: Settings, notes: list[str], own: PlanArguments) -> int:
    """Prints the plan, for this host or for devices of the given memory. Returns the exit code."""
    findings = _find(settings, _Machine(settings, own.device_memory, own.device_bandwidth), notes)
    if own.json:
        print(msgspec.json.format(msgspec.json.encode(_as_data(findings))).decode())
    else:
        print(*_as_lines(findings), sep="\n")
    return 1 if findings.plan.shortfall else 0


class _Machine:
    """The devices to plan for: this host's, or ones that are only described."""

    def __init__(self, settings: Settings, memory: int | None, bandwidth: int | None) -> None:
        self.memory, self._bandwidth = memory, bandwidth
        for flag, figure in ("--device-memory", self.memory), ("--device-bandwidth", self._bandwidth):
            if figure and figure < _LEAST_FIGURE:
                raise StartupError(f"{flag} is only {figure} bytes. Give it a unit, as in {figure}GiB.")
        self._kind = kind = settings.device_kind or detect_device_kind()
        is_absent = kind != "cpu" and not memory and not GPU_PLATFORMS[kind].driver.count_gpus()
        if is_absent or (settings.distributed_executor_backend == "ray" and not memory):
            raise StartupError(
                "To plan for accelerators that are not here, or for other hosts, give each rank's memory, as in "
                "--device-memory 80GiB."
            )
        self._here = host.describe() if self.memory else detect_host(settings)

    def devices(self, settings: Settings) -> list[Device]:
        if not self.memory:
            ranks = settings.layout.ranks  # Each worker process takes some memory before it plans.
            here = replace(self._here, free_bytes=max(0, self._here.free_bytes - ranks * WORKER_BYTES))
            return [measure_free_memory(device) for device in assign_devices(settings, [here] * ranks)]
        kernels = platform_of(self._kind).select_kernels(settings, [self._here], [])
        return [Device(kind=self._kind, kernels=kernels, free_bytes=self.memory)] * settings.layout.ranks

    def bandwidth(self, settings: Settings) -> tuple[float, str]:
        if self._bandwidth:
            return self._bandwidth, "as given"
        if self._kind != "cpu":
            platform = GPU_PLATFORMS[self._kind]
            return platform.typical_bandwidth, f"as on {platform.typical_device}; --device-bandwidth sets another"
        bandwidth = _measure_bandwidth(assign_devices(settings, [self._here])[0])
        return bandwidth / (1 if self.memory else settings.tensor_parallel_size), "going by a measurement of this host"


def _measure_bandwidth(device: Device) -> int:
    """A CPU's memory bandwidth in bytes a second, by one token's product with a table that outgrows most caches."""
    backend, weight, x, seconds = create_backend(device), FloatWeight(torch.ones(16384, 4096)), torch.ones(1, 4096), []
    with backend.stepping():
        table = backend.pack_table(weight)
        for _ in range(4):
            start = time.perf_counter()
            backend.linear(x, table)
            seconds.append(time.perf_counter() - start)
    return int(weight.values.nbytes / min(seconds))


def _find(settings: Settings, machine: _Machine, notes: list[str]) -> _Findings:
    """Makes the plan without downloading weights."""
    files = locate(settings.model, settings.revision, settings.download_dir)
    settings, folder = LoRARegistry(settings, files, downloads=False).settings, Path(files.folder)
    only_config, draft_files = _only_config(settings, folder), locate_draft_model(settings)

    def inventory_for(settings: Settings) -> Inventory:
        inventory = take_inventory(settings, folder, from_config=only_config)
        draft_folder = Path(draft_files.folder) if draft_files else None
        add_drafter(settings, inventory, draft_folder, from_config=_only_config(settings, draft_folder or folder))
        return inventory

    inventory = inventory_for(settings)
    plan = make_plan(settings, inventory, machine.devices(settings))
    notes = [*notes, *plan.notes]
    if only_config:
        notes.append("This is from the config alone. With the weights at hand, each tensor's header is checked too.")
    changes = []
    if plan.shortfall:
        adviser = Adviser(settings, inventory, machine.devices, inventory_for)
        changes = [
            *adviser.on_these_devices(),
            *(adviser.on_more_devices(plan) if machine.memory else adviser.on_fewer_ranks()),
        ]
    return _Findings(plan, notes, [_as_flags(each) for each in changes], *machine.bandwidth(settings))


def _only_config(settings: Settings, folder: Path) -> bool:
    return settings.load_format == "dummy" or not (has_weights(folder) or read_origin(folder))


def _as_flags(changes: Changes) -> str:
    given = [flag_name(name) + ("" if value is True else f" {value}") for name, value in changes.items() if value]
    return " ".join([*given, *(f"(without {flag_name(name)})" for name, value in changes.items() if value is None)])


def _as_lines(findings: _Findings) -> Iterator[str]:
    plan = findings.plan
    model, *limits = overview(plan)
    yield model
    for number, rank in enumerate(plan.ranks):
        device = rank.device
        yield f"\n{title(number, plan)}: {device.kind}" + (f", {device_text(device)}" if device.host else "")
        yield f"  Share: {share_text(rank)}"
        yield from (f"  Kernel {kernel}: {', '.join(roles)}" for kernel, roles in _roles_by_kernel(rank).items())
        sizes = {
            "weights": rank.weight_bytes,
            "activations": rank.step_bytes,
            "encoder": rank.encoder_bytes,
            "adapters": rank.adapter_bytes,
            "draft model": plan.draft_bytes(number),
            "KV cache": rank.cache_bytes,
            "libraries": rank.reserved_bytes,
        }
        uses = ", ".join(f"{name} {size_text(size)}" for name, size in sizes.items() if size or name == "weights")
        yield f"  Memory: {uses}; {size_text(sum(sizes.values()))} of {size_text(device.free_bytes)}"
    yield ""
    if not plan.shortfall:
        yield from limits
    if not plan.shortfall and not plan.pooling:
        yield f"Concurrency: {plan.whole_contexts:,} at the whole context, and more requests if they are shorter"
        yield (
            f"Decode bound: at most {plan.decode_bound(findings.bandwidth):,.1f} tokens/s for one stream, if each rank "
            f"reads {findings.bandwidth / 1e9:,.4g} GB/s ({findings.bandwidth_source})"
        )
    yield from findings.notes
    if not plan.shortfall:
        yield "It fits."
        return
    yield f"It does not fit, by {size_text(plan.shortfall.size)} on the fullest device. {plan.shortfall.message}"
    yield from (f"It would fit with: {suggestion}" for suggestion in findings.suggestions)


def _roles_by_kernel(rank: RankPlan) -> dict[str, dict[str, None]]:
    roles: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for shard in rank.weights:
        role = "vision encoder" if shard.role.startswith("visual.") else shard.role.removeprefix("model.")
        roles[shard.kernel][re.sub(r"^self_attn\.|\.(gate|up|down)_proj$", "", role)] = None
    if rank.shortlist:
        roles[rank.shortlist.kernel]["lm_head's shortlist"] = None
    return roles


def _as_data(findings: _Findings) -> dict[str, Any]:
    plan, limits, fits = findings.plan, findings.plan.limits, not findings.plan.shortfall
    return {
        "fits": fits,
        "missing_bytes": plan.shortfall.size if plan.shortfall else 0,
        "reason": plan.shortfall and plan.shortfall.message,
        "suggestions": findings.suggestions,
        "family": plan.family,
        "task": plan.task,
        "weight_format": plan.weight_format,
        "context_length": limits.context_length if fits else 0,
        "cache_tokens": limits.num_kv_blocks * limits.block_size if fits and not plan.is_encoder else 0,
        "window_tokens": {str(size): each * limits.block_size for size, each in limits.window_blocks.items() if fits},
        "state_slots": limits.state_slots if fits else 0,
        "concurrency": plan.whole_contexts if fits else 0,
        "decode_bound": None if plan.pooling else round(plan.decode_bound(findings.bandwidth), 2),
        "notes": findings.notes,
        "ranks": [_rank_as_data(rank, plan.draft_bytes(number)) for number, rank in enumerate(plan.ranks)],
    }


def _rank_as_data(rank: RankPlan, draft_bytes: int) -> dict[str, Any]:
    return rank.place._asdict() | {
        "device": rank.device.kind,
        "memory_bytes": rank.device.free_bytes,
        "weight_bytes": rank.weight_bytes,
        "activation_bytes": rank.step_bytes,
        "encoder_bytes": rank.encoder_bytes,
        "adapter_bytes": rank.adapter_bytes,
        "draft_bytes": draft_bytes,
        "cache_bytes": rank.cache_bytes,
        "state_bytes": rank.state_bytes,
        "reserved_bytes": rank.reserved_bytes,
        "layers": rank.layers,
        "matrices": [
            {
                "role": shard.role,
                "count": len(shard.names),
                **shard.part._asdict(),
                "element": shard.spec.element,
                "group_size": shard.spec.group_size,
                "kernel": shard.kernel,
            }
            for shard in rank.weights
        ],
    }
