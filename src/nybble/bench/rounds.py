"""Runs a workload on several servers by turns, and sums up each one's rounds."""

import sys
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool

from msgspec import Struct

from nybble.bench.client import Server
from nybble.bench.figures import Stream, first_token_times, inter_token_times, percentiles_ms
from nybble.bench.prompts import draw_prompt
from nybble.bench.workloads import Workload


class Figure(Struct, frozen=True, kw_only=True):
    tokens_per_second: float  # The best round's: whatever else the machine does can only slow a round down.
    ratio: float  # To the first server's.
    rounds: list[float]


class Result(Struct, frozen=True, kw_only=True):
    """One workload on one server."""

    workload: str
    input_len: int  # As the server counted it.
    output_len: int
    concurrency: int
    num_prompts: int
    url: str
    model: str
    figures: dict[str, Figure]
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]


def run_round(server: Server, workload: Workload, token_ids: range) -> list[Stream]:
    prompts = [draw_prompt(workload, token_ids) for _ in range(workload.num_prompts)]
    # Unlike ThreadPoolExecutor, this pool does not wait for the other streams after a failure or Ctrl-C.
    with ThreadPool(workload.concurrency) as pool:
        return list(pool.imap_unordered(lambda prompt: server.complete(prompt, workload.output_len), prompts))


def measure(servers: Sequence[Server], workload: Workload, token_ids: range, repeat: int) -> list[Result]:
    """Taking turns exposes all servers to the same drift in the machine's speed."""
    rounds: list[list[list[Stream]]] = [[] for _ in servers]
    for number in range(1, repeat + 1):
        for server, its_rounds in zip(servers, rounds, strict=True):
            print(f"{workload.name} {number}/{repeat}: {server.url}", file=sys.stderr)
            its_rounds.append(run_round(server, workload, token_ids))
    return [
        summarize(workload, server.url, server.model, its_rounds, baseline=rounds[0])
        for server, its_rounds in zip(servers, rounds, strict=True)
    ]


def summarize(
    workload: Workload, url: str, model: str, rounds: list[list[Stream]], baseline: list[list[Stream]]
) -> Result:
    figures = {}
    for name, rate in workload.figures.items():
        rates = list(map(rate, rounds))
        figures[name] = Figure(tokens_per_second=max(rates), ratio=max(rates) / max(map(rate, baseline)), rounds=rates)
    streams = [stream for one_round in rounds for stream in one_round]
    return Result(
        workload=workload.name,
        input_len=streams[0].prompt_tokens,
        output_len=workload.output_len,
        concurrency=workload.concurrency,
        num_prompts=workload.num_prompts,
        url=url,
        model=model,
        figures=figures,
        first_token_ms=percentiles_ms(first_token_times(streams)),
        inter_token_ms=percentiles_ms(inter_token_times(streams)),
    )
