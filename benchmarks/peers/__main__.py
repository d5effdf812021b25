"""Launches Nybble beside the peers that are named, gives them turns at the same work, and prints the ratios."""

import argparse
import platform
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.peers import engines
from benchmarks.peers.comparison import Comparison
from benchmarks.peers.record import Record
from nybble.backends import host
from nybble.bench.workloads import NAMED
from nybble.cli.bench import DEFAULT_TOKEN_IDS
from nybble.core.errors import NybbleError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCH, EMBEDDINGS = "launch", "embeddings"
DEFAULT_ROUNDS = {"decode": 5, "plain_decode": 3, "few": 3, "prefill": 3, "crowd": 3, "long": 1, "gap": 1, LAUNCH: 2}
USUAL_ROUNDS = DEFAULT_ROUNDS | {"picture": 2, "photo": 2, EMBEDDINGS: 9}  # These need other kinds of model.


def whole_number(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"takes a whole number from {least}, not {text!r:.200}")
        return int(text)

    return read


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", nargs="?", help=f"Nybble's checkpoint (default: {DEFAULT_MODEL}, in int4)")
    add("--quantization", help="as for `nybble serve`")
    add("--nybble-flags", type=shlex.split, default=[], metavar="'FLAGS'", help="more flags for `nybble serve`")
    add("--llama-cpp", nargs=2, metavar=("SERVER", "GGUF"), help="a llama-server binary, and its model")
    add("--llama-cpp-flags", type=shlex.split, default=[], metavar="'FLAGS'", help="more flags, such as --mmproj")
    add("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"), help="a Python with openvino-genai, and its model")
    add(
        "--server",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "'COMMAND'"),
        help="any server that takes --host and --port and has /health, such as a fork of llama.cpp",
    )
    add("--url", nargs=2, action="append", default=[], metavar=("NAME", "URL"), help="a server that is already up")
    add(
        "--workload",
        nargs="+",
        type=workload_and_rounds,
        default=[(name, None) for name in DEFAULT_ROUNDS],
        metavar="NAME[:ROUNDS]",
        help=f"of {' '.join(f'{name}:{rounds}' for name, rounds in USUAL_ROUNDS.items())} (default: up to {LAUNCH}). "
        f"{EMBEDDINGS} runs benchmarks.embeddings, which has its own model and peers",
    )
    add("--repeat", type=whole_number(1), metavar="N", help="rounds of each workload that does not give its own")
    add(
        "--token-ids",
        nargs=2,
        type=whole_number(0),
        default=DEFAULT_TOKEN_IDS,
        metavar=("FROM", "TO"),
        help="as `nybble bench`",
    )
    add("--title", help="the model's name in the table and the chart")
    add("--output", type=Path, default=Path("build/bench/results.json"), help="the JSON file; logs go beside it")
    add("--no-kernels", action="store_true", help="leave out each kernel's share of the machine's ceilings")
    options = parser.parse_args(words)
    if options.llama_cpp_flags and not options.llama_cpp:
        parser.error("--llama-cpp-flags needs --llama-cpp")
    if not range(*options.token_ids):
        parser.error("--token-ids needs FROM < TO")
    if not options.model:
        options.model, options.quantization = DEFAULT_MODEL, options.quantization or "int4"
    return options


def workload_and_rounds(text: str) -> tuple[str, int | None]:
    name, has_rounds, rounds = text.partition(":")
    if name not in USUAL_ROUNDS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(USUAL_ROUNDS)}")
    return name, whole_number(1)(rounds) if has_rounds else None


def chosen_engines(options: argparse.Namespace, threads: int) -> list[engines.Engine]:
    quantization = ["--quantization", options.quantization] if options.quantization else []
    chosen = [engines.nybble(options.model, quantization + options.nybble_flags)]
    if options.llama_cpp:
        chosen.append(engines.llama_cpp(*options.llama_cpp, threads, options.llama_cpp_flags))
    if options.openvino:
        chosen.append(engines.openvino(*options.openvino, threads))
    named = [engines.server(name, shlex.split(command)) for name, command in options.server]
    for engine in *named, *(engines.at_url(name, url) for name, url in options.url):
        if not re.fullmatch(r"[\w .+-]+", engine.name) or engine.name in (other.name for other in chosen):
            raise NybbleError(f"A peer needs a plain name that no other engine has, and {engine.name!r} is not one.")
        chosen.append(engine)
    return chosen


def processor_name() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return name[1] if name else platform.machine()


def compare(options: argparse.Namespace, rounds: Mapping[str, int]) -> Record:
    machine = host.describe()
    chosen = chosen_engines(options, machine.cores)
    record = Record(
        title=options.title or Path(options.model).name,
        machine=", ".join([f"{machine.cores} cores of {processor_name()}", *machine.instruction_sets[:1]]),
        engines={engine.name: engine.origin for engine in chosen},
    )
    options.output.parent.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(chosen, range(*options.token_ids), record, options.output)
    comparison.run_workloads([(workload, rounds[workload.name]) for workload in NAMED if workload.name in rounds])
    comparison.run_launches(rounds.get(LAUNCH, 0))
    return record


def report(options: argparse.Namespace, rounds: Mapping[str, int]) -> bool:
    """Compares the engines and prints the table. Returns whether all went well."""
    try:
        record = compare(options, rounds)
    except (NybbleError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return False
    print("", record.table(), "", sep="\n")
    if record.idle_load:
        loads = ", ".join(f"{name} {load:.3f}" for name, load in record.idle_load.items())
        print(f"The most cores busy while idle: {loads}.")
    print(f"On {record.machine}. Saved in {options.output}.", *record.problems, sep="\nproblem: ", flush=True)
    return (options.no_kernels or run_benchmark("kernels")) and not record.problems


def run_benchmark(name: str, *words: str) -> bool:
    return subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *words]) == 0


def main(words: Sequence[str] | None = None) -> int:
    options = parse(words)
    rounds = {name: given or options.repeat or USUAL_ROUNDS[name] for name, given in options.workload}
    embedding_rounds = rounds.pop(EMBEDDINGS, 0)
    has_failed = bool(rounds) and not report(options, rounds)
    if embedding_rounds:
        has_failed |= not run_benchmark(EMBEDDINGS, "--rounds", str(embedding_rounds))
    return int(has_failed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinds, so that no engine is left behind.
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
