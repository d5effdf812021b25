"""Runs each workload on the engines alternately, and checks that each run was fair."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.peers import usage
from benchmarks.peers.engines import Engine, Running
from benchmarks.peers.record import NYBBLE, Figure, Record
from nybble.bench.workloads import TIME, WARM_UP, Stream, Workload
from nybble.core.errors import NybbleError

_TEMPLATE_SLACK = 0.01  # Engines frame an image with a few tokens more or less. One tile more is well above this.
_SHORTEST_WATCH_SECONDS = 1.0  # The system counts processor time in hundredths, so a briefer turn counts as this.


class Comparison:
    """Prints each figure as it comes, and keeps `record` saved at `path`, so a run that is cut short is not lost."""

    def __init__(self, engines: Sequence[Engine], token_ids: range, record: Record, path: Path) -> None:
        self._engines, self._token_ids, self._record, self._path = engines, token_ids, record, path
        self._running: dict[str, Running] = {}
        self._mebibytes: dict[str, float] = {}
        self._image_size: tuple[int, int] | None = None
        for engine in engines:
            self._log(engine).write_bytes(b"")

    def run_workloads(self, rounds: Sequence[tuple[Workload, int]]) -> None:
        """Runs the workloads. All the engines are up together, so that their runs are close in time."""
        if rounds:  # With a vision encoder, llama.cpp refuses token ids, even to warm up.
            self._image_size = rounds[0][0].image_size
        with ExitStack() as stack:
            for engine in self._engines:
                print(f"Starting {engine.name}: {engine.origin}", flush=True)
                self._running[engine.name], _ = stack.enter_context(self._started(engine))
            for workload, repeat in rounds:
                for _ in range(repeat):
                    for engine in self._engines:
                        if engine.takes_images or not workload.image_size:
                            self._take_turn(engine.name, workload)
        for name, mebibytes in self._mebibytes.items():
            self._note("memory", "MiB", name, mebibytes)

    def run_launches(self, repeat: int) -> None:
        """Times each engine's launch, alone on the machine, with its files already in the page cache."""
        for _ in range(repeat):
            for engine in (engine for engine in self._engines if engine.is_launched):
                launched = time.perf_counter()
                with self._started(engine) as (_, first):
                    self._note("launch", TIME, engine.name, 1000 * (first.arrivals[0] - launched))

    @contextmanager
    def _started(self, engine: Engine) -> Iterator[tuple[Running, Stream]]:
        with ExitStack() as stack:
            try:
                running = stack.enter_context(engine.start(self._log(engine)))
                warm_up = replace(WARM_UP, image_size=self._image_size if engine.takes_images else None)
                [first] = running.run_round(warm_up, self._token_ids)
            except NybbleError as error:
                raise NybbleError(f"{engine.name} did not start: {error}") from None
            if running.process:
                usage.settle(running.process)
            yield running, first

    def _take_turn(self, name: str, workload: Workload) -> None:
        running = self._running[name]
        try:
            with self._others_idle(name, workload):
                streams = running.run_round(workload, self._token_ids)
            if workload.image_size:
                self._check_image(name, streams[0].prompt_tokens)
            for figure, (unit, read) in workload.figures.items():
                self._note(figure, unit, name, read(streams))
            if running.process:  # Now, since the system may take pages from an engine while it waits for the others.
                self._mebibytes[name] = usage.mebibytes(running.process)
        except NybbleError as error:
            self._complain(f"{name} has no figure for a round of {workload.name}: {error}")
        if running.process:
            usage.settle(running.process)

    @contextmanager
    def _others_idle(self, name: str, workload: Workload) -> Iterator[None]:
        def spent() -> Mapping[str, float]:
            others = ((other, running.process) for other, running in self._running.items() if other != name)
            return {other: usage.processor_seconds(process) for other, process in others if process}

        before, started = spent(), time.perf_counter()
        yield
        seconds = max(time.perf_counter() - started, _SHORTEST_WATCH_SECONDS)
        for other, after in spent().items():
            load = (after - before[other]) / seconds
            self._record.idle_load[other] = max(load, self._record.idle_load.get(other, 0.0))
            if load > usage.IDLE_LOAD:
                self._complain(
                    f"{other} kept {load:.2f} cores busy during {name}'s round of {workload.name}, which skews that "
                    "figure. Turn off its threads' spinning, as with OMP_WAIT_POLICY=PASSIVE."
                )

    def _check_image(self, name: str, tokens: int) -> None:
        self._record.picture_tokens[name] = tokens
        ours = self._record.picture_tokens.get(NYBBLE, tokens)
        if abs(tokens - ours) > _TEMPLATE_SLACK * ours:
            raise NybbleError(
                f"its prompt has {tokens:,} tokens, and Nybble's {ours:,}. Make both cut the image up alike."
            )

    def _note(self, name: str, unit: str, engine: str, value: float) -> None:
        figure = self._record.figures.setdefault(name, Figure(unit))
        figure.add(engine, value)
        ratio = f"ratio so far {figure.ratios[engine]:.2f}" if engine in figure.ratios else ""
        print(f"{name:<13}{engine:<11}{value:>10,.1f} {unit:<7}{ratio}".rstrip(), flush=True)
        self._record.save(self._path)

    def _complain(self, problem: str) -> None:
        print(f"problem: {problem}", flush=True)
        self._record.problems.append(problem)
        self._record.save(self._path)

    def _log(self, engine: Engine) -> Path:
        return self._path.with_suffix(f".{engine.name}.log")
