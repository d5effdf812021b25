"""`nybble bench`."""

from dataclasses import replace
from typing import Literal

from msgspec import Struct

from nybble.bench.workloads import NAMED, WARM_UP, Workload, custom
from nybble.cli.parser import parser_of
from nybble.core.errors import UsageError
from nybble.core.settings import Count, CountOrZero

DEFAULT_WORKLOADS = ("decode", "prefill", "crowd")
DEFAULT_TOKEN_IDS = (1000, 30000)
_NAMES = tuple(workload.name for workload in NAMED)
_CUSTOM_SHAPE = "input_len", "output_len", "concurrency", "num_prompts"


class _Arguments(Struct, frozen=True):
    """Any flag of a custom workload replaces the default workloads."""

    url: list[str]
    """An OpenAI-compatible server; more are compared with the first"""
    workload: list[Literal[_NAMES]] = []  # type: ignore[valid-type]
    """What to run (default: decode prefill crowd)"""
    model: str | None = None
    """The model to ask for (default: each server's first)"""
    api_key: str | None = None
    """A bearer token, sent to every server"""
    repeat: Count = 3
    """Rounds of each workload"""
    token_ids: tuple[CountOrZero, CountOrZero] = DEFAULT_TOKEN_IDS
    """Prompts use the ids from the first up to, and without, the second (default: 1000 30000)"""
    json: bool = False
    """Print JSON instead of a table"""
    input_len: Count | None = None
    """Tokens in each prompt of a custom workload (default: 128)"""
    output_len: Count | None = None
    """Tokens in each of its answers (default: 128)"""
    concurrency: Count | None = None
    """Its streams at once (default: 1)"""
    num_prompts: Count | None = None
    """Its prompts in a round (default: one per stream)"""


parse = parser_of(_Arguments)


def run(arguments: _Arguments) -> None:
    from nybble.bench.results import measure, print_json, print_table
    from nybble.bench.rounds import MeasuredServer, run_round
    from nybble.client import connect

    if not (token_ids := range(*arguments.token_ids)):
        raise UsageError(f"--token-ids needs FROM < TO, but got {token_ids.start} and {token_ids.stop}")
    with connect(arguments.api_key) as http:
        servers = [MeasuredServer(http, url, arguments.model) for url in arguments.url]
        chosen = _chosen_workloads(arguments)
        for server in servers:
            run_round(server, replace(WARM_UP, image_size=chosen[0].image_size), token_ids)
        results = [measure(servers, workload, token_ids, arguments.repeat) for workload in chosen]
    (print_json if arguments.json else print_table)(results)


def _chosen_workloads(arguments: _Arguments) -> list[Workload]:
    shape = {name: value for name in _CUSTOM_SHAPE if (value := getattr(arguments, name))}
    names = arguments.workload or (() if shape else DEFAULT_WORKLOADS)
    named = [workload for workload in NAMED if workload.name in names]
    return [*named, custom(**shape)] if shape else named
