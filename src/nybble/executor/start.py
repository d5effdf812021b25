"""One rank's start: find the devices, make the plan, load the weights, allocate the KV cache, and warm up.

Every rank makes the whole plan for itself, and they compare hashes of it.
"""

import errno
import hashlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec import msgpack
from msgspec.structs import replace

from nybble.backends import host
from nybble.backends.base import Backend
from nybble.backends.collectives import GlooCommunicator, GpuCommunicator, RendezvousStore
from nybble.backends.registry import create_backend
from nybble.checkpoint.files import fetch_weights, lacks_weights, on_this_host
from nybble.core import heap
from nybble.core.devices import Device
from nybble.core.errors import EngineError, StartupError, first_line
from nybble.core.messages import ModelFiles
from nybble.core.plan import Plan
from nybble.core.settings import Settings
from nybble.core.version import VERSION
from nybble.executor.ipc import Phase, WorkerContext
from nybble.planning.devices import assign_devices, detect_host, measure_free_memory
from nybble.planning.drafts import about_drafter, add_drafter, locate_draft_model, without_drafter
from nybble.planning.inventory import Inventory, take_inventory
from nybble.planning.planner import make_plan
from nybble.runner.drafter import Drafter
from nybble.runner.model_loader import load_weights
from nybble.runner.model_runner import ModelRunner

_DOWNLOAD = Phase("download", depends_on="the hub")
_FILES_CHANGED = "The model's files have changed since the first start. Put them back, or start the server again."


class LoadedModel(NamedTuple):
    """One rank's part of a model, ready to run steps."""

    plan: Plan
    backend: Backend
    runner: ModelRunner


def load_model(
    settings: Settings, files: ModelFiles, context: WorkerContext, first_plan: Plan | None = None
) -> LoadedModel:
    """Starts a rank, or raises StartupError. After a crash, it must arrive at the `first_plan` again."""
    heap.spare_address_space()
    try:
        return _load(settings, *_prepare(settings, files, context, first_plan), context)
    except torch.OutOfMemoryError:
        raise StartupError(
            "The accelerator ran out of memory while starting: the model needs more than was planned, or another "
            "program took some. Lower --gpu-memory-utilization or --max-num-batched-tokens."
        ) from None
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise StartupError(
            "The system gave no more memory while starting. Lower --gpu-memory-utilization, or use a smaller model."
            + host.limit_advice()
        ) from None
    except RuntimeError as error:  # PyTorch's allocator raises nothing narrower, nor does a thread that cannot start.
        if not isinstance(error, EngineError) and (advice := host.limit_advice()):
            raise StartupError(f"The start failed, perhaps for lack of memory ({first_line(error)}).{advice}") from None
        raise


def _prepare(
    settings: Settings, files: ModelFiles, context: WorkerContext, first_plan: Plan | None
) -> tuple[Plan, Inventory]:
    """Plans and downloads. What the config alone rules out is refused before the download."""
    # After a crash, the memory that is free says little of the devices.
    devices = [each.device for each in first_plan.ranks] if first_plan else _find_devices(settings, context)
    context.send(_DOWNLOAD)
    files = on_this_host(files, settings.download_dir)
    draft_files, dummy = locate_draft_model(settings), settings.load_format == "dummy"

    def plan_model(from_config: bool) -> tuple[Plan, Inventory]:
        with context.phase(Phase("plan")):
            inventory = take_inventory(settings, Path(files.folder), from_config=from_config)
            add_drafter(settings, inventory, Path(draft_files.folder) if draft_files else None, from_config=from_config)
            plan = make_plan(settings, inventory, devices)
        if plan.shortfall:
            raise StartupError(plan.shortfall.message + host.limit_advice())
        return plan, inventory

    if not dummy and (lacking := [each for each in (files, draft_files) if each and lacks_weights(each)]):
        plan_model(from_config=True)
        with context.phase(_DOWNLOAD):
            for each in lacking:
                fetch_weights(each, settings.download_dir)  # Ranks that share a cache take turns, by its locks.
    plan, inventory = plan_model(from_config=dummy)
    if first_plan is None:
        _compare_plans(plan, context)
        return plan, inventory
    plan = replace(plan, digests=first_plan.digests, notes=first_plan.notes)
    if first_plan not in (plan, without_drafter(plan)):
        raise StartupError(_FILES_CHANGED)
    return first_plan, inventory


def _find_devices(settings: Settings, context: WorkerContext) -> list[Device]:
    here = detect_host(settings)
    hosts = context.all_gather("host", replace(here, cores=min(here.cores, context.cores or here.cores)))
    return context.all_gather("device", measure_free_memory(assign_devices(settings, hosts)[context.rank]))


def _load(settings: Settings, plan: Plan, inventory: Inventory, context: WorkerContext) -> LoadedModel:
    """Joins the other ranks, loads this rank's weights and any drafter's, and makes the runner."""
    rank, model, own = context.rank, inventory.model, plan.ranks[context.rank]
    eager, timeout = settings.enforce_eager, settings.distributed_timeout_seconds
    host.pin(own.device.processors)
    backend = create_backend(own.device, plan.dtype)
    connect = partial(GpuCommunicator, own.device.gpu) if own.device.gpu else GlooCommunicator
    store = RendezvousStore(context.set, context.get)

    def on_layer(path: str) -> None:
        context.send(Phase("weights", path))

    context.send(Phase("connecting to other ranks", depends_on="other ranks"))
    with backend.stepping():
        communicator = connect(backend, plan.layout, own.place, store, context.address, timeout)
        with context.phase(Phase("weights")):
            digest = load_weights(model, inventory.checkpoint, plan, rank, backend, communicator, on_layer)
        drafter, hosts = None, plan.layout.drafting_ranks(plan.draft.layout.shards) if plan.draft else []
        if plan.draft and (draft := inventory.draft) and rank in hosts:
            layout, its_rank = plan.draft.layout, hosts.index(rank)
            place, is_sharded = layout.place(its_rank), layout.shards > 1
            peers = communicator if is_sharded else connect(backend, layout, place, store, context.address, timeout)
            phase = Phase("draft model", depends_on="other ranks") if is_sharded else Phase("draft model")
            try:
                with context.phase(phase), about_drafter(settings):
                    load_weights(draft.model, draft.checkpoint, plan.draft, its_rank, backend, peers, on_layer)
                    drafter = Drafter(draft.model, model, plan, its_rank, backend, peers, eager=eager)
                    drafter.check()
            except StartupError as error:
                if settings.speculation.is_asked:
                    raise
                # A default head is only on the leader, which is the one rank that has to know.
                drafter, plan = None, replace(without_drafter(plan), notes=[*plan.notes, str(error)])
        backend.memory.return_freed()
        plan = _with_digests(plan, digest, context)
        with context.phase(Phase("capture and check", depends_on="other ranks")):
            runner = ModelRunner(model, plan, rank, backend, communicator, drafter, eager=eager)
            runner.check()
        heap.return_freed_memory()
    return LoadedModel(plan, backend, runner)


def _compare_plans(plan: Plan, context: WorkerContext) -> None:
    encoded = msgpack.encode((VERSION, plan))
    digests = context.all_gather("plan", hashlib.sha256(encoded).digest())
    if digests[context.rank] != digests[0]:
        raise StartupError(
            f"Its plan is not rank 0's, which is on {plan.ranks[0].device.host}. Give every host the same version of "
            "Nybble and the same model files."
        )


def _with_digests(plan: Plan, digest: bytes, context: WorkerContext) -> Plan:
    """Checks that all replicas, at every start, have loaded the same weights, since any may continue a request."""
    if plan.digests and digest != plan.digests[context.rank]:
        raise StartupError(_FILES_CHANGED)
    digests = context.all_gather("loaded", digest)
    if plan.digests:
        return plan
    if digest != digests[twin := context.rank % len(plan.layout.ranks_of(0))]:
        raise StartupError(
            f"Rank {context.rank} has other weights than rank {twin}, which is on {plan.ranks[twin].device.host}. Give "
            "every host the same model files."
        )
    return replace(plan, digests=digests)
