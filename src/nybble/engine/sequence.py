"""One request inside the engine: its tokens, how many of them are computed, and when it is finished."""

import time
from typing import Literal

from msgspec.structs import replace

from nybble.core.adapters import NO_ADAPTER
from nybble.core.messages import EngineOutput, Request, Sampling, TokenLogprobs
from nybble.core.plan import Limits
from nybble.core.step import PLACEHOLDER_TOKEN, Chunk, ChunkResult
from nybble.engine.kv_cache import KVCacheManager, PrefixHit, SequenceCache


class Sequence:
    """The scheduler's state of one request. Prefill, decode and recomputation after a preemption all close one gap:

    0 ........ num_computed ........ num_scheduled ........ length
      in the KV cache      in flight             pending

    The chunk that closes the gap samples a token, which opens it again by one. Under async scheduling, that token
    counts as soon as the chunk is scheduled, and is a placeholder until the chunk returns. Draft tokens count for
    nothing until then. Those that are accepted are appended, and are in the KV cache already.
    """

    def __init__(self, request: Request, arrival: int, kv_cache: KVCacheManager, limits: Limits) -> None:
        self.request, self.arrival = request, arrival
        self.order = (request.priority if limits.by_priority else 0, arrival)  # The lowest is served first.
        self.tokens = request.prompt + request.output
        self.cache = SequenceCache(kv_cache, self.tokens, request)
        self.num_computed = self.num_scheduled = self.num_placeholders = 0
        self.prefill_length = 0  # The tokens that missed the prefix cache when it was last admitted.
        self.adapter_slot = NO_ADAPTER
        self.has_started = False  # It has been admitted before, though it may have been preempted since.
        self.is_finished = False  # Or cancelled. Its chunks may still be in flight.
        self.may_draft = True
        self._is_async = limits.async_scheduling and not request.sampling.needs_history
        self._cached_tokens = 0
        self._arrived_at, self._queued_seconds = time.monotonic(), 0.0
        self._pooled: list[bytes] = []
        self._prompt_logprobs: list[TokenLogprobs] = []
        # A request that brings output has had its first `EngineOutput`, and the prompt's logprobs with it.
        wants_logprobs = request.sampling.prompt_logprobs is not None and not request.output
        self._logprobs_wanted = len(request.prompt) - 1 if wants_logprobs else 0

    @property
    def length(self) -> int:
        """The prompt and the output, with any token that is still being sampled."""
        return len(self.tokens) + self.num_placeholders

    @property
    def num_pending(self) -> int:
        return self.length - self.num_scheduled

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_decoding(self) -> bool:
        """Whether it has output, and at most its newest token is left to schedule."""
        return self.num_generated + self.num_placeholders > 0 and self.num_pending <= 1

    def length_after(self, steps: int) -> int:
        """The most tokens that it can have in the KV cache after so many decode steps."""
        # A request's final token is sampled, but never computed.
        steps_left = self.request.sampling.max_tokens - self.num_generated - self.num_placeholders - 1
        return self.length + max(0, min(steps, steps_left))

    def find_prefix(self) -> PrefixHit:
        """Looks in the prefix cache, up to the first token whose hidden state is needed to sample, score or pool."""
        if self.request.pooling not in ([], ["lasttoken"]):
            return self.cache.find_prefix(0)
        scored = len(self._prompt_logprobs)
        return self.cache.find_prefix(scored if scored < self._logprobs_wanted else len(self.tokens) - 1)

    def start(self, hit: PrefixHit) -> Request:
        """Allocates KV cache for all its tokens, and returns the request as the runner needs it, with its output."""
        self.cache.start(hit)
        self.cache.allocate_slots(self.length, hit.length)
        self.num_computed = self.num_scheduled = hit.length
        self.prefill_length = self.num_pending
        self._pooled.clear()
        if not self.has_started:
            self.has_started = True
            self._cached_tokens, self._queued_seconds = hit.length, time.monotonic() - self._arrived_at
        # The adapter is left out, since each chunk names its slot.
        return replace(self.request, output=self.tokens[len(self.request.prompt) :], adapter=None)

    def next_chunk(self, stop: int) -> Chunk:
        """Schedules the pending tokens up to `stop`."""
        start, self.num_scheduled = self.num_scheduled, stop
        score_from, score_to = max(start, len(self._prompt_logprobs)), min(stop, self._logprobs_wanted)
        chunk = Chunk(
            request_id=self.request.id,
            start=start,
            token_ids=self.tokens[start:stop] or [PLACEHOLDER_TOKEN],
            samples=not self.num_pending and self.request.sampling.max_tokens > 0,
            scored=(score_from, score_to) if score_from < score_to else (0, 0),
            adapter_slot=self.adapter_slot,
        )
        if chunk.samples and self._is_async and self.length_after(1) > self.length:
            self.num_placeholders += 1
        return self.cache.place(chunk)

    def update(self, result: ChunkResult) -> list[EngineOutput]:
        """Takes in the result of the chunk that ends at `num_computed`, and returns the outputs for the caller.

        Each token has an output of its own, so that not even the pieces of a stream show whether it had drafts.
        """
        if result.fault is not None:
            return [EngineOutput(request_id=self.request.id, finish="error", fault=result.fault)]
        self._prompt_logprobs += result.prompt_logprobs
        if result.pooled:
            self._pooled.append(result.pooled)
        outputs = []
        if self.num_computed >= len(self.tokens):
            self.num_placeholders = max(0, self.num_placeholders - 1)
            for index in range(max(1, len(result.token_ids))):  # One that only scores or pools has an output too.
                outputs.append(self._output(result.token_ids[index : index + 1], result.logprobs[index : index + 1]))
        self.num_computed += result.accepted
        self.num_scheduled += result.accepted
        self.cache.update(self.num_computed, self.num_scheduled)
        return outputs

    def _output(self, token_ids: list[int], logprobs: list[TokenLogprobs]) -> EngineOutput:
        is_first = not self.num_generated
        self.tokens += token_ids
        finish = finish_reason(self.request.sampling, self.num_generated, self.tokens[-1])
        return EngineOutput(
            request_id=self.request.id,
            token_ids=token_ids,
            logprobs=logprobs,
            prompt_logprobs=self._prompt_logprobs if is_first else [],
            cached_tokens=self._cached_tokens if is_first else 0,
            queued_seconds=self._queued_seconds if is_first else 0.0,
            pooled=b"".join(self._pooled),
            finish="stop" if self.request.pooling else finish,
        )


def is_stop_token(sampling: Sampling, token: int) -> bool:
    return token in sampling.stop_token_ids or (token in sampling.end_token_ids and not sampling.ignore_eos)


def finish_reason(sampling: Sampling, num_generated: int, last_token: int) -> Literal["stop", "length"] | None:
    if num_generated and is_stop_token(sampling, last_token):
        return "stop"
    return "length" if num_generated >= sampling.max_tokens else None
