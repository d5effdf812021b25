"""Makes the plan without downloading weights, and if it does not fit, looks for flags with which it would."""

from dataclasses import dataclass
from pathlib import Path

from nybble.checkpoint.files import locate
from nybble.checkpoint.shards import has_weights
from nybble.cli.dialects import Invocation
from nybble.cli.flags import flag_name
from nybble.cli.plan.machine import Machine
from nybble.core.plan import Plan
from nybble.core.settings import Settings
from nybble.frontend.adapters import Adapters
from nybble.planning.advice import Adviser, Changes
from nybble.planning.drafts import add_draft_model, locate_draft_model
from nybble.planning.inventory import Inventory, take_inventory
from nybble.planning.planner import make_plan


@dataclass(frozen=True)
class Findings:
    plan: Plan
    notes: list[str]
    suggestions: list[str]
    bandwidth: float  # Of each rank.
    bandwidth_source: str


def find(invocation: Invocation) -> Findings:
    settings, machine = invocation.settings, Machine(invocation)
    files = locate(settings.model, settings.revision, settings.download_dir)
    settings, folder = Adapters(settings, files, downloads=False).settings, Path(files.folder)
    only_config, draft_files = _only_config(settings, folder), locate_draft_model(settings)

    def inventory_for(settings: Settings) -> Inventory:
        inventory = take_inventory(settings, folder, from_config=only_config)
        if draft_files:
            draft_folder = Path(draft_files.folder)
            add_draft_model(settings, inventory, draft_folder, from_config=_only_config(settings, draft_folder))
        return inventory

    inventory = inventory_for(settings)
    plan = make_plan(settings, inventory, machine.devices(settings))
    notes = [*invocation.notes, *plan.notes]
    if only_config:
        notes.append("This is from the config alone. With the weights at hand, each tensor's header is checked too.")
    changes = []
    if plan.shortfall:
        adviser = Adviser(settings, inventory, machine.devices, inventory_for)
        changes = [
            *adviser.on_these_devices(),
            *(adviser.on_more_devices(plan) if machine.memory else adviser.on_fewer_ranks()),
        ]
    return Findings(plan, notes, [_as_flags(each) for each in changes], *machine.bandwidth(settings))


def _only_config(settings: Settings, folder: Path) -> bool:
    return settings.load_format == "dummy" or not has_weights(folder)


def _as_flags(changes: Changes) -> str:
    given = [flag_name(name) + ("" if value is True else f" {value}") for name, value in changes.items() if value]
    return " ".join([*given, *(f"(without {flag_name(name)})" for name, value in changes.items() if value is None)])
