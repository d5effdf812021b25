"""From a step's hidden states to each chunk's token and logprobs, on the host, a request at a time."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from nybble.core.messages import Fault, Request, TokenLogprobs
from nybble.core.step import Chunk, ChunkResult
from nybble.layers.vocabulary import Head
from nybble.runner.logits import NO_TOKEN_LEFT, NOT_FINITE, Use, find_faults, find_uses, in_slices, rows_of
from nybble.runner.sampler import NoTokenLeftError, Sampler, score

logger = logging.getLogger(__name__)
Pending = Callable[[], list[ChunkResult]]  # Waits for a step, and returns a result for each of its chunks.


@dataclass
class Outcome:
    """A chunk's result, while it is being put together."""

    fault: Fault | None
    token_id: int | None = None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    def result(self) -> ChunkResult:
        if self.fault:
            return ChunkResult(fault=self.fault)
        return ChunkResult(token_id=self.token_id, logprobs=self.logprobs, prompt_logprobs=self.prompt_logprobs)


class HostDecoding:
    def __init__(self, head: Head, logit_rows: int) -> None:
        self._head, self._logit_rows = head, logit_rows
        self._samplers: dict[int, Sampler] = {}

    def admit(self, request: Request) -> None:
        self._samplers[request.id] = Sampler(request, self._head.backend)

    def release(self, request_id: int) -> None:
        del self._samplers[request_id]

    def decode(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Pending:
        head, samplers = self._head, [self._samplers[chunk.request_id] for chunk in chunks]
        outcomes = [Outcome(fault) for fault in find_faults(hidden.sum(1).tolist(), chunks)]

        def consume(use: Use, logits: Tensor) -> None:
            outcome, sampler = outcomes[use.chunk], samplers[use.chunk]
            if is_estimated(use):
                outcome.token_id = sampler.sample_from_estimate(logits, partial(head.rescore, hidden[use.row]))
            elif use.draws:
                outcome.token_id, outcome.logprobs = sampler.sample(logits)
            else:
                token_id, count = sampler.request.prompt[use.position], sampler.request.sampling.prompt_logprobs or 0
                outcome.prompt_logprobs.append(score(logits, token_id, count, head.backend))

        def is_estimated(use: Use) -> bool:
            return use.draws and head.shortlist is not None and samplers[use.chunk].can_use_shortlist

        every = find_uses(chunks)
        for estimated, project in (False, head.forward), (True, head.estimate):
            for uses in in_slices([use for use in every if is_estimated(use) == estimated], self._logit_rows):
                for use, logits in zip(uses, project(rows_of(hidden, uses, head)), strict=True):
                    outcomes[use.chunk].fault = outcomes[use.chunk].fault or _fault_of(partial(consume, use, logits))
        return lambda: [outcome.result() for outcome in outcomes]


def _fault_of(consume: Callable[[], None]) -> Fault | None:
    """Whatever goes wrong here belongs to one request, and ends no other."""
    try:
        consume()
    except NoTokenLeftError:
        return NO_TOKEN_LEFT
    except FloatingPointError:
        return NOT_FINITE
    except Exception:
        logger.exception("Sampling failed for one request")
        return Fault("Sampling failed. The server's log has the details.")
    return None
