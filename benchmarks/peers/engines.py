"""How each engine is started, given work, and ended."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.peers.record import NYBBLE
from benchmarks.servers import NYBBLE_SERVER, child, exited, launched
from nybble.bench.rounds import MeasuredServer, draw_prompt, run_round
from nybble.bench.workloads import Stream, Workload
from nybble.client import connect
from nybble.core.settings import Settings

CACHE_TOKENS = 8192


class Running(NamedTuple):
    run_round: Callable[[Workload, range], list[Stream]]
    process: psutil.Process | None = None


class Engine(NamedTuple):
    name: str
    origin: str  # A command or a URL.
    start: Callable[[Path], AbstractContextManager[Running]]  # Takes the file for its log.
    is_launched: bool = True
    takes_images: bool = True


def nybble(model: str, flags: Sequence[str]) -> Engine:
    blocks = CACHE_TOKENS // Settings(model=model).block_size
    command = [*NYBBLE_SERVER, model, "--num-gpu-blocks-override", str(blocks), *flags]
    return server(NYBBLE, command)


def llama_cpp(binary: str, gguf: str, threads: int, flags: Sequence[str]) -> Engine:
    # A slot for each concurrent request, all in one cache, and no copies of old prompts kept beside it.
    command = [binary, "-m", gguf, "-t", str(threads), "-np", "16", "-c", str(CACHE_TOKENS), "-kvu", "--cache-ram", "0"]
    return server("llama.cpp", [*command, *flags])


def server(name: str, command: list[str]) -> Engine:
    return Engine(name, " ".join(command), partial(_serving, command))


def openvino(python: str, model: str, threads: int) -> Engine:
    command = [python, str(Path(__file__).with_name("openvino_child.py")), model, str(threads), str(CACHE_TOKENS)]
    return Engine("OpenVINO", " ".join(command), partial(_piped, command), takes_images=False)


def at_url(name: str, url: str) -> Engine:
    @contextmanager
    def connected(_: Path) -> Iterator[Running]:
        with connect(None) as http:
            yield Running(partial(run_round, MeasuredServer(http, url, None)))

    return Engine(name, url, connected, is_launched=False)


@contextmanager
def _serving(command: list[str], log: Path) -> Iterator[Running]:
    with connect(None) as http, launched(command, log) as (process, url):
        yield Running(partial(run_round, MeasuredServer(http, url, None)), process)


@contextmanager
def _piped(command: list[str], log: Path) -> Iterator[Running]:
    """Runs an engine that has no server: a round goes in as a line of JSON, and its streams come back as one."""

    def requests(workload: Workload | None, token_ids: range) -> list[dict[str, Any]]:
        return [
            {**draw_prompt(workload, token_ids).fields, "max_new_tokens": workload.output_len}
            for _ in range(workload.num_prompts if workload else 0)
        ]

    def run_there(workload: Workload, token_ids: range) -> list[Stream]:
        job = {"requests": requests(workload, token_ids), "bystanders": requests(workload.bystander, token_ids)}
        with suppress(BrokenPipeError):
            process.stdin.write(f"{json.dumps(job)}\n".encode())
        if not (line := process.stdout.readline()):
            raise exited(process, log)
        return [Stream(**fields) for fields in json.loads(line)]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with child(command, log, env=os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}, **pipes) as process:
        yield Running(run_there, psutil.Process(process.pid))
