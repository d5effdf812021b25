"""The one-process engine: a scheduler, and the runner that executes its steps."""

from collections import deque
from collections.abc import Callable, Sequence

from nybble.core.messages import Command, EngineReady, ModelFiles, StepReport
from nybble.core.settings import Settings
from nybble.core.step import ChunkResult, Step
from nybble.engine.engine import Engine
from nybble.executor.ipc import WorkerContext
from nybble.executor.start import LoadedModel, load_model
from nybble.runner.grammar_compiler import GrammarCompiler
from nybble.runner.model_runner import ModelRunner

Broadcast = Callable[[Step], None]


class LocalEngine:
    """The engine in this process, on one device. `LLM` sends it requests and steps it. Nothing restarts it."""

    def __init__(self, settings: Settings, files: ModelFiles) -> None:
        context = WorkerContext()
        self._model = load_model(settings, files, context)
        self.ready = EngineReady(self._model.plan, context.phase_seconds)
        self._compiler = GrammarCompiler()
        self.reset()

    @property
    def busy(self) -> bool:
        return self._engine.busy

    def send(self, commands: Sequence[Command]) -> None:
        for command in commands:
            self._engine.accept(self._compiler.prepare(command))

    def step(self) -> StepReport:
        with self._model.backend.stepping():
            return self._engine.step()

    def reset(self) -> None:
        """Drops every request, and the prefix cache."""
        self._model.runner.forget_requests()
        self._engine = make_engine(self._model)

    def close(self) -> None:
        """Frees the model. Until it is told, PyTorch keeps a GPU's freed memory from other processes."""
        memory = self._model.backend.memory
        del self._engine, self._model
        with memory.in_use():
            memory.return_freed()


class RunnerExecutor:
    """The `Executor` of a runner in this process. One that `queues_steps` begins on `submit`, others on `collect`."""

    def __init__(self, runner: ModelRunner, depth: int = 1, broadcast: Broadcast | None = None) -> None:
        """`broadcast` sends a step to the other ranks, under tensor or pipeline parallelism."""
        self.depth, self._runner, self._broadcast = depth, runner, broadcast
        self._pending: deque[Callable[[], list[ChunkResult]]] = deque()

    def submit(self, step: Step) -> None:
        if self._broadcast:
            self._broadcast(step)
        runner = self._runner
        self._pending.append(runner.launch(step) if runner.queues_steps else lambda: runner.launch(step)())

    def collect(self) -> list[ChunkResult]:
        return self._pending.popleft()()


def make_engine(model: LoadedModel, broadcast: Broadcast | None = None) -> Engine:
    limits = model.plan.limits
    return Engine(limits, RunnerExecutor(model.runner, limits.steps_in_flight, broadcast))
