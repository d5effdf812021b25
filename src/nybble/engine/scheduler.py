"""Continuous batching (Orca; Yu et al., 2022) with chunked prefill (Sarathi-Serve; Agrawal et al., 2024).

    add ──> waiting ── admission ──> running ──> finish
               ^───── preemption ───────┘

There is no prefill phase and no decode phase. Each step shares a budget of `max_num_batched_tokens` among the sequences
that have tokens to compute: first the running ones, then those that it admits. When the KV cache is full, the last
running sequence is preempted, and later recomputed. Where an image's tokens attend to each other in both directions, no
chunk ends inside one.

Under async scheduling or pipeline parallelism, a step is scheduled while earlier ones are still in flight. So a block
is freed, or put in the prefix cache, only once the steps that write to it have returned.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from math import ceil
from operator import attrgetter, gt

from msgspec.structs import replace

from nybble.core.messages import EngineOutput, Request, SchedulerStats
from nybble.core.multimodal import overlapping
from nybble.core.plan import Limits
from nybble.core.step import Chunk, ChunkResult, Step
from nybble.engine.encoder_cache import EncoderCacheManager
from nybble.engine.kv_cache import KVCacheManager, PrefixHit
from nybble.engine.lora import LoraSlotManager
from nybble.engine.prefill_budget import PrefillBudget
from nybble.engine.sequence import Sequence
from nybble.engine.spec_decode import Speculator

# A request is admitted only if it and all that are running could then decode this long without a preemption.
HEADROOM_STEPS = 16


@dataclass(slots=True)
class ScheduledStep:
    """The scheduler's own record of a step, from `schedule` until `update`."""

    began: float
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    num_tokens: int = 0
    has_prefill: bool = False
    runs_encoder: bool = False


class Scheduler:
    """Chooses the tokens of each step. Every step from `schedule` must be answered by one `update`, in order."""

    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self._limits, self._clock = limits, clock
        self._kv_cache = KVCacheManager(limits)
        self._prefill_budget = PrefillBudget(limits)
        self._speculator = limits.drafting and Speculator(limits.drafting)
        self._encoder_cache = EncoderCacheManager(limits)
        self._loras = LoraSlotManager(limits.adapter_slots)

        self.in_flight: deque[ScheduledStep] = deque()
        self._by_id: dict[int, Sequence] = {}
        self._waiting = RequestQueue()  # New, or preempted.
        self._running = RequestQueue()  # These hold blocks, and the runner knows them.
        self._released: list[int] = []  # Requests that have stopped running, which the next step tells the runner.
        self._did_not_fit: Sequence | None = None  # It is not tried again until blocks are freed.
        self._free_then: list[int] = []  # Each pool's free blocks at that time.
        self._num_arrivals = 0
        self._stats = SchedulerStats()

    @property
    def busy(self) -> bool:
        return bool(self._by_id or self._released or self.in_flight)

    def add(self, request: Request) -> None:
        """Queues a request, which must fit the limits when it runs alone, and have work left."""
        self._by_id[request.id] = sequence = Sequence(request, self._num_arrivals, self._kv_cache, self._limits)
        self._num_arrivals += 1
        self._waiting.add(sequence)

    def finish(self, request_id: int) -> None:
        """Removes a request that has finished or been cancelled, if it is live."""
        if sequence := self._by_id.pop(request_id, None):
            sequence.is_finished = True
            if not self._waiting.discard(sequence):
                self._stop_running(sequence)

    def schedule(self) -> Step | None:
        """Returns the next step, or None if there is nothing to do until a step returns or a request arrives."""
        if not self._allocate_or_preempt():
            return None
        step = ScheduledStep(began=self._clock())
        self._prefill_budget.begin_step(num_decodes=sum(each.is_decoding for each in self._running))
        self._encoder_cache.begin_step(self._running)

        self._schedule_running(step)
        admitted = self._schedule_waiting(step)
        if not (step.chunks or admitted or self._released):
            return None
        self._schedule_drafts(step)

        encoded, evicted = self._encoder_cache.end_step()
        released, self._released = self._released, []
        step.runs_encoder = bool(encoded)
        self.in_flight.append(step)
        return Step(list(step.chunks.values()), admitted, released, encoded, evicted, self._loras.end_step())

    def update(self, results: list[ChunkResult]) -> list[EngineOutput]:
        """Takes in the results of the oldest step in flight, and returns the new tokens."""
        step, outputs = self.in_flight.popleft(), []
        self._measure(step, results)
        for (sequence, chunk), result in zip(step.chunks.items(), results, strict=True):
            sequence.num_computed += len(chunk.token_ids) - chunk.drafted
            if result.fault:
                self._encoder_cache.forget(overlapping(sequence.request.mm_items, chunk.start, sequence.num_computed))
            if sequence.is_finished:
                self._free_unless_in_flight(sequence)
            elif result.fault and chunk.drafted:  # A wrong draft may be to blame. If not, the fault will come again.
                sequence.may_draft = False
                self._preempt(sequence)
            elif new := sequence.update(result):
                outputs += new
                if new[-1].finish:
                    self.finish(sequence.request.id)
                elif chunk.lookahead and self._speculator:
                    self._speculator.receive(sequence, result.next_draft)
        return outputs

    def stats(self, step_tokens: int) -> SchedulerStats:
        return replace(
            self._stats,
            running=len(self._running),
            waiting=len(self._waiting),
            cache_usage=self._kv_cache.usage,
            step_tokens=step_tokens,
            encoded_mm_items=self._encoder_cache.num_encoded,
        )

    # The parts of `schedule`, in order.

    def _allocate_or_preempt(self) -> bool:
        """Allocates KV cache for each running sequence's newest token. Returns False if that has to wait."""
        for sequence in self._running:  # Preemption only shortens the queue from its end, which a loop survives.
            while not sequence.cache.allocate_slots(sequence.length, sequence.num_scheduled):
                if self.in_flight:
                    return False  # Those steps may be using the victim's blocks, and may free enough by themselves.
                victim = self._running[-1]
                self._preempt(victim)
                if victim is sequence:
                    break
        return True

    def _schedule_running(self, step: ScheduledStep) -> None:
        """Shares the token budget among the running sequences, in order."""
        ready = self._micro_batch()[: self._limits.max_num_batched_tokens]
        for place, sequence in enumerate(ready, 1):
            # Reserving a token for each one behind keeps them decoding during a long prefill.
            self._schedule_chunk(step, sequence, reserved=len(ready) - place)

    def _micro_batch(self) -> list[Sequence]:
        """The running sequences that have tokens to compute, but only one pipeline stage's share of the decodes.

        A sequence decodes once per trip through the pipeline. If all went in one step, all stages but one would idle.
        """
        decodes_left, ready = ceil(len(self._running) / self._limits.stages), []
        for sequence in self._running:
            if (pending := sequence.num_pending) > 1:
                ready.append(sequence)
            elif pending and decodes_left:
                ready.append(sequence)
                decodes_left -= 1
        return ready

    def _schedule_chunk(self, step: ScheduledStep, sequence: Sequence, reserved: int = 0) -> None:
        """Chunked prefill: schedules as many of a sequence's pending tokens as the budgets allow, which may be none."""
        start, is_prefill = sequence.num_scheduled, not sequence.is_decoding
        left = self._limits.max_num_batched_tokens - step.num_tokens
        allowed = self._prefill_budget.allowance(sequence.prefill_length) if is_prefill else 1
        # An image that cannot be cut may overdraw the prefill budget and the reserve, or it could wait for ever.
        least = sequence.cache.shortest_stop(start) - start
        if not allowed or least > left:
            return
        tokens = max(least, min(sequence.num_pending, left - reserved, allowed))
        stop = self._encoder_cache.schedule(sequence.request.mm_items, start, sequence.cache.room_for(start + tokens))
        if stop > start:
            step.chunks[sequence] = sequence.next_chunk(stop)
            step.num_tokens += stop - start
            if is_prefill:
                step.has_prefill = True
                self._prefill_budget.spend(stop - start)

    def _schedule_waiting(self, step: ScheduledStep) -> list[Request]:
        """Admits waiting sequences. None overtakes the first in the queue, so a large request cannot starve.

        Only those that wait for a LoRA slot are skipped, and `LoraSlotManager` sees that they get one in the end.
        """
        admitted, skipped = [], 0
        while skipped < len(self._waiting) and len(self._running) < self._limits.max_num_seqs:
            if not (budget := self._limits.max_num_batched_tokens - step.num_tokens):
                break
            sequence = self._waiting[skipped]
            adapter = sequence.request.adapter
            if adapter and not self._loras.can_acquire(adapter, sequence.arrival, overtakes=skipped > 0):
                skipped += 1
                continue
            if (hit := self._check_admission(sequence, budget)) is None:
                break
            admitted.append(self._start_running(sequence, hit))
            step.has_prefill = True
            self._schedule_chunk(step, sequence)
        return admitted

    def _check_admission(self, sequence: Sequence, budget: int) -> PrefixHit | None:
        """Returns what the prefix cache has of a waiting sequence, or None if that must go on waiting."""
        if sequence is self._did_not_fit and not any(map(gt, self._kv_cache.num_free, self._free_then)):
            return None  # This spares a long prefix being looked up in every step.
        hit = sequence.find_prefix()
        if any(other.cache.will_extend(hit) for other in self._running):
            return None  # Waiting for a block is cheaper than computing it twice.
        prefill_length = len(sequence.tokens) - hit.length
        if not self._limits.chunked_prefill and prefill_length > budget:
            return None
        if not self._prefill_budget.allowance(prefill_length):
            return None
        others = [(each.cache, each.length_after(HEADROOM_STEPS)) for each in self._running]
        if not sequence.cache.fits(hit, sequence.length_after(HEADROOM_STEPS), others):
            self._did_not_fit, self._free_then = sequence, self._kv_cache.num_free
            return None
        return hit

    def _schedule_drafts(self, step: ScheduledStep) -> None:
        """Speculative decoding. Drafts are cheap only while a step is memory-bound, which one with a prefill is not."""
        if not self._speculator or not step.chunks:
            return
        batch = list(step.chunks)
        drafts = {} if step.has_prefill else self._speculator.draft(batch)
        for sequence, draft in drafts.items():
            if draft:
                step.chunks[sequence] = chunk = sequence.cache.place_draft(step.chunks[sequence], draft)
                step.num_tokens += chunk.drafted
        if all(chunk.samples for chunk in step.chunks.values()):  # So the next step may only decode.
            room = self._limits.max_num_batched_tokens - step.num_tokens  # The drafter may add a row for each.
            for sequence, tokens in islice(self._speculator.wanted_next(step.chunks).items(), room):
                step.chunks[sequence] = sequence.cache.place_lookahead(step.chunks[sequence], tokens, len(batch))

    # Moving a sequence between the queues.

    def _start_running(self, sequence: Sequence, hit: PrefixHit) -> Request:
        if self._limits.prefix_caching and not sequence.has_started:
            self._stats.prefix_queried_tokens += len(sequence.tokens)
            self._stats.prefix_hit_tokens += hit.length
        self._waiting.discard(sequence)
        self._running.add(sequence)
        if adapter := sequence.request.adapter:
            sequence.adapter_slot = self._loras.acquire(adapter, self._num_arrivals)
        return sequence.start(hit)

    def _preempt(self, sequence: Sequence) -> None:
        """Preemption by recomputation: frees a sequence's KV cache, and queues it again with its output so far."""
        self._stop_running(sequence)
        self._waiting.add(sequence)
        self._stats.preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        self._running.discard(sequence)
        self._released.append(sequence.request.id)
        if self._speculator:
            self._speculator.forget(sequence)
        if adapter := sequence.request.adapter:
            self._loras.release(adapter)
        self._free_unless_in_flight(sequence)

    def _free_unless_in_flight(self, sequence: Sequence) -> None:
        if sequence.num_computed == sequence.num_scheduled:
            sequence.cache.free()
            self._did_not_fit = None

    def _measure(self, step: ScheduledStep, results: list[ChunkResult]) -> None:
        """Learns the prefill budget, or the cost of drafts, from a step's time."""
        seconds = self._clock() - step.began
        if step.has_prefill and not step.runs_encoder:  # The time that images take says nothing of tokens.
            self._prefill_budget.record(step.num_tokens, seconds)
        if self._speculator and step.chunks and not step.has_prefill:
            drafts = [chunk.drafted for chunk in step.chunks.values() if chunk.drafted]
            proposed = sum(chunk.lookahead.tokens for chunk in step.chunks.values() if chunk.lookahead)
            draft_seconds = sum(result.draft_seconds for result in results)
            self._speculator.cost.record(len(step.chunks), sum(drafts), seconds, proposed, draft_seconds)
            self._stats.drafts += len(drafts)
            self._stats.drafted_tokens += sum(drafts)
            self._stats.accepted_tokens += sum(result.accepted for result in results)


class RequestQueue(list[Sequence]):
    """Sequences in the order in which they are served: first come, first served (FCFS), or by priority."""

    def add(self, sequence: Sequence) -> None:
        insort(self, sequence, key=attrgetter("order"))

    def discard(self, sequence: Sequence) -> bool:
        """Removes a sequence, and returns whether it was there."""
        place = bisect_left(self, sequence.order, key=attrgetter("order"))
        is_here = place < len(self) and self[place] is sequence
        if is_here:
            del self[place]
        return is_here
