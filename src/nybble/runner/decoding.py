"""From a step's hidden states to each chunk's token and logprobs."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from nybble.backends.protocol import Backend
from nybble.core.messages import Fault, TokenLogprobs
from nybble.core.plan import LOGIT_ROWS
from nybble.core.step import Chunk, ChunkResult
from nybble.layers.vocabulary import Head
from nybble.runner.sampler import NoTokenLeftError, Sampler, score

logger = logging.getLogger(__name__)
NOT_FINITE = Fault(
    "The model's logits are not finite for this request. If its keys or values outgrow a float16 cache, start with "
    "--dtype bfloat16. Otherwise its weights are damaged."
)


@dataclass
class _Outcome:
    sampler: Sampler
    token_id: int | None = None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    fault: Fault | None = None


@dataclass(frozen=True)
class _Use:
    """A row of hidden states, and what one request does with its logits."""

    row: int
    outcome: _Outcome
    consume: Callable[[Tensor], None]


def decode(
    hidden: Tensor, chunks: Sequence[Chunk], samplers: Mapping[int, Sampler], head: Head, backend: Backend
) -> list[ChunkResult]:
    def score_prompt(outcome: _Outcome, position: int, logits: Tensor) -> None:
        request = outcome.sampler.request
        count = request.sampling.prompt_logprobs or 0
        outcome.prompt_logprobs.append(score(logits, request.prompt[position + 1], count, backend))

    def sample(outcome: _Outcome, logits: Tensor) -> None:
        outcome.token_id, outcome.logprobs = outcome.sampler.sample(logits)

    def sample_from_estimate(outcome: _Outcome, row: int, estimate: Tensor) -> None:
        outcome.token_id = outcome.sampler.sample_from_estimate(estimate, partial(head.rescore, hidden[row]))

    outcomes = [_Outcome(samplers[chunk.request_id]) for chunk in chunks]
    exact: list[_Use] = []
    estimated: list[_Use] = []
    last_row, row_sums = -1, hidden.sum(1).tolist()
    for chunk, outcome in zip(chunks, outcomes, strict=True):
        to_row = last_row + 1 - chunk.start
        last_row += len(chunk.token_ids)
        if not math.isfinite(sum(row_sums[chunk.start + to_row : last_row + 1])):
            outcome.fault = NOT_FINITE  # Found in the step that wrote them, such blocks are never shared.
        exact += (_Use(at + to_row, outcome, partial(score_prompt, outcome, at)) for at in range(*chunk.scored))
        if chunk.samples and head.shortlist is not None and outcome.sampler.can_use_shortlist:
            estimated.append(_Use(last_row, outcome, partial(sample_from_estimate, outcome, last_row)))
        elif chunk.samples:
            exact.append(_Use(last_row, outcome, partial(sample, outcome)))

    for uses, project in (exact, head.forward), (estimated, head.estimate):
        for use, logits in _in_slices(uses, hidden, project):
            use.outcome.fault = use.outcome.fault or _fault_of(use.consume, logits)
    return [
        ChunkResult(fault=outcome.fault)
        if outcome.fault
        else ChunkResult(token_id=outcome.token_id, logprobs=outcome.logprobs, prompt_logprobs=outcome.prompt_logprobs)
        for outcome in outcomes
    ]


def lend_logits(hidden: Tensor, chunks: Sequence[Chunk], head: Head) -> None:
    """On the other shards of the last stage: their parts of the logits, in the order that `decode` asks for them."""
    rows, end = [], 0
    for chunk in chunks:
        end += len(chunk.token_ids)
        rows += [end + position - chunk.stop for position in range(*chunk.scored)] + [end - 1] * chunk.samples
    for start in range(0, len(rows), LOGIT_ROWS):
        head.forward(hidden[rows[start : start + LOGIT_ROWS]])


def _in_slices(uses: list[_Use], hidden: Tensor, project: Callable[[Tensor], Tensor]) -> Iterator[tuple[_Use, Tensor]]:
    for start in range(0, len(uses), LOGIT_ROWS):
        some = uses[start : start + LOGIT_ROWS]
        yield from zip(some, project(hidden[[use.row for use in some]]), strict=True)


def _fault_of(consume: Callable[[Tensor], None], logits: Tensor) -> Fault | None:
    """Whatever goes wrong here belongs to one request, and ends no other."""
    try:
        consume(logits)
    except NoTokenLeftError:
        return Fault("allowed_token_ids, bad_words and min_tokens together leave no token. Loosen one.", callers=True)
    except FloatingPointError:
        return NOT_FINITE
    except Exception:
        logger.exception("Sampling failed for one request")
        return Fault("Sampling failed. The server's log has the details.")
    return None
