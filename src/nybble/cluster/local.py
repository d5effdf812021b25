"""The engine in this process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from nybble.backends.catalog import create_backend, find_device
from nybble.backends.protocol import Alone
from nybble.backends.threads import torch_threads
from nybble.checkpoint.config import read_config
from nybble.checkpoint.files import fetch_weights, lacks_weights
from nybble.checkpoint.formats import detect_format
from nybble.checkpoint.reader import open_checkpoint
from nybble.cluster.stopwatch import Stopwatch
from nybble.core.errors import StartupError
from nybble.core.messages import Command, ModelFiles, Ready, Report
from nybble.core.settings import Settings
from nybble.engine.core import Engine
from nybble.models.families import build_model
from nybble.planning.planner import make_plan
from nybble.planning.quantization import check_quantization
from nybble.runner.loading import bind
from nybble.runner.runner import Runner


class LocalEngine:
    def __init__(self, settings: Settings, files: ModelFiles, stopwatch: Stopwatch | None = None) -> None:
        """What the config alone rules out is refused before weights are downloaded; the rest, before one is read."""
        stopwatch = stopwatch or Stopwatch()
        folder, dummy = Path(files.folder), settings.load_format == "dummy"
        with stopwatch.phase("plan"):
            if settings.tensor_parallel_size != 1:
                raise StartupError("--tensor-parallel-size above 1 is not supported. One rank uses every core already.")
            config = read_config(folder, settings.hf_overrides)
            model = build_model(config, settings.media_limit)
            check_quantization(settings.quantization, detect_format(folder, config).name)
            device = find_device(settings)
        if not dummy and lacks_weights(files):
            # A trial on the config alone refuses a model that cannot fit before it is downloaded.
            make_plan(settings, model, open_checkpoint(folder, config, dummy=True), [device])
            with stopwatch.phase("download"):
                fetch_weights(files, settings.download_dir)
        with stopwatch.phase("plan"):
            checkpoint = open_checkpoint(folder, config, dummy=dummy, spellings=model.spellings)
            plan = make_plan(settings, model, checkpoint, [device])
        with stopwatch.phase("weights"), torch_threads(1):
            backend = create_backend(device)
            bind(model, checkpoint, plan.ranks[0], backend, Alone())
        with stopwatch.phase("capture and check"), backend.stepping():
            runner = Runner(model, plan, 0, backend, eager=settings.enforce_eager)
            runner.check()
        self.ready = Ready(plan, stopwatch.seconds)
        self._backend, self._runner = backend, runner
        self._engine = Engine(plan.limits, runner)

    @property
    def busy(self) -> bool:
        return self._engine.busy

    def send(self, commands: Sequence[Command]) -> None:
        for command in commands:
            self._engine.accept(command)

    def step(self) -> Report:
        with self.stepping():
            return self._engine.step()

    def reset(self) -> None:
        """Drops every request, and the prefix cache."""
        self._runner.forget_requests()
        self._engine = Engine(self.ready.plan.limits, self._runner)

    def stepping(self) -> AbstractContextManager[None]:
        """Every step enters this. Holding it around many steps saves setting the process up for each."""
        return self._backend.stepping()
