"""The engine's loop, which vLLM calls `EngineCore`: schedule a step, execute it, and update the requests."""

import time
from collections.abc import Callable

from nybble.core.messages import Command, EngineOutput, Fault, Request, StepReport
from nybble.core.plan import Limits
from nybble.core.step import Executor
from nybble.engine.scheduler import Scheduler
from nybble.engine.sequence import finish_reason


class Engine:
    """A scheduler and the executor of its steps. Call `accept` between steps, and `step` while it is `busy`."""

    def __init__(self, limits: Limits, executor: Executor, clock: Callable[[], float] = time.perf_counter) -> None:
        self._limits, self._executor = limits, executor
        self._scheduler = Scheduler(limits, clock)
        self._unscheduled: dict[int, EngineOutput] = {}  # Answers that needed no step, kept for the next report.

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or bool(self._unscheduled)

    def accept(self, command: Command) -> None:
        """Adds or cancels a request. A `Request` replaces any live one that has its id."""
        self._scheduler.finish(command.id)
        self._unscheduled.pop(command.id, None)
        if isinstance(command, Request):
            if output := self._answer_at_once(command):
                self._unscheduled[command.id] = output
            else:
                self._scheduler.add(command)

    def step(self) -> StepReport:
        """Fills the executor's queue, then waits for the oldest step in it."""
        scheduler = self._scheduler
        while len(scheduler.in_flight) < self._executor.depth and (step := scheduler.schedule()):
            self._executor.submit(step)
        outputs, step_tokens = list(self._unscheduled.values()), 0
        self._unscheduled.clear()
        if scheduler.in_flight:
            step_tokens = scheduler.in_flight[0].num_tokens
            outputs += scheduler.update(self._executor.collect())
        return StepReport(outputs, scheduler.stats(step_tokens))

    def _answer_at_once(self, request: Request) -> EngineOutput | None:
        """Rejects what would block the queue for ever, and finishes what was resumed with nothing left to do."""
        limits, prompt, max_tokens = self._limits, len(request.prompt), request.sampling.max_tokens
        longest = min(limits.context_length, limits.num_kv_blocks * limits.block_size)
        if not 0 < prompt <= longest - max_tokens:
            message = (
                f"A request needs a prompt, and at most {longest} tokens in all. "
                f"This one has {prompt} in its prompt and asks for {max_tokens} more."
            )
            return EngineOutput(request_id=request.id, finish="error", fault=Fault(message))
        if objection := limits.objection_to_image(max((item.tokens for item in request.mm_items), default=0)):
            return EngineOutput(request_id=request.id, finish="error", fault=Fault(f"An image {objection}"))
        if request.adapter and not limits.adapter_slots:
            fault = Fault(f"The engine has no slot for the adapter {request.adapter.name!r}. Use --enable-lora.")
            return EngineOutput(request_id=request.id, finish="error", fault=fault)
        if request.output and (finish := finish_reason(request.sampling, len(request.output), request.output[-1])):
            return EngineOutput(request_id=request.id, finish=finish)
        return None
