"""From a step's hidden states to its results: the LM head, sampling, logprobs, and the verification of draft tokens.

The head runs on only the rows that need logits, a slice at a time, so memory does not grow with a prompt. A draft is
verified by sampling each of its positions as if there were no draft, until a token differs from it. So speculative
decoding needs no rejection sampler, and changes neither a token nor its probability.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nybble.backends import sampling
from nybble.backends.memory import Memory
from nybble.core import heap
from nybble.core.messages import Fault, Request
from nybble.core.step import Chunk, ChunkResult
from nybble.layers.vocabulary import LMHead
from nybble.runner.input_batch import non_finite_chunks, with_rows
from nybble.runner.logprobs import RANKING_COPIES, LogprobsOptions, gather_logprobs
from nybble.runner.sampler import Sampler

NOT_FINITE = Fault(
    "The model's logits are not finite for this request. If it runs in float16, it may have outgrown that: start "
    "with --dtype bfloat16. Otherwise its weights are damaged."
)
NO_TOKEN_LEFT = Fault(
    "allowed_token_ids, bad_words, min_tokens and any grammar together leave no token. Loosen one.",
    is_client_error=True,
)
_FAULTS = {sampling.NOT_FINITE: NOT_FINITE, sampling.NO_TOKEN_LEFT: NO_TOKEN_LEFT}

Item = TypeVar("Item")


class LogitsRow(NamedTuple):
    """A row of hidden states whose logits are for the token at `position`."""

    row: int
    chunk: int  # Its place in the step.
    position: int
    drafts: tuple[int, ...] = ()  # The draft tokens up to this row. It counts only if they were all sampled.


class SamplingStep:
    """One step's sampling, on the leader. Making it only queues work on the device, and `collect` does the waiting."""

    def __init__(
        self,
        sampler: Sampler,
        head: LMHead,
        logit_rows: int,
        hidden: Tensor,
        chunks: Sequence[Chunk],
        requests: Mapping[int, Request],
    ) -> None:
        self._uses_shortlist = _use_of_shortlist(head, chunks, requests)
        self._sampler, self._head, self._logit_rows, self._memory = sampler, head, logit_rows, head.backend.memory
        self._hidden, self._chunks = hidden, chunks
        self._requests = [sampler.requests[chunk.request_id] for chunk in chunks]
        self._results = [ChunkResult() for _ in chunks]
        self._faults: dict[int, Fault] = {}  # By chunk. Hidden states that are not finite outrank other causes.
        self._waits: list[Callable[[], None]] = []  # Each waits for some of the device's answers, and enters them.
        self._draft_logits: dict[LogitsRow, Tensor] = {}
        prompt_rows = _prompt_rows(chunks)
        self._scores_many = len(prompt_rows) > logit_rows
        for rows in _slices(prompt_rows, logit_rows):
            self._score_prompts(rows, head.forward(self._hidden_of(rows)).float())
        for rows in _slices_by_head(_sampled_rows(chunks), logit_rows, self._uses_shortlist):
            project = head.estimate if self._uses_shortlist[rows[0].chunk] else head.forward
            logits = project(self._hidden_of(rows)).float().contiguous()
            self._draft_logits |= {each: logits[index] for index, each in enumerate(rows) if each.drafts}
            if first := [index for index, each in enumerate(rows) if not each.drafts]:
                self._sample([rows[index] for index in first], _select(self._memory, logits, first))
        self._row_sums = self._memory.download(hidden.sum(1, dtype=torch.float32))

    def collect(self) -> list[ChunkResult]:
        """Returns each chunk's result. Drafts go a position at a time, since a token changes penalties and masks."""
        self._faults |= dict.fromkeys(non_finite_chunks(self._row_sums(), self._chunks), NOT_FINITE)
        while self._waits:
            while self._waits:
                self._waits.pop(0)()
            reached = list(filter(self._is_reached, self._draft_logits))
            for rows in _slices_by_head(reached, self._logit_rows, self._uses_shortlist):
                self._sample(rows, torch.stack([self._draft_logits.pop(each) for each in rows]))
        if self._scores_many:  # Each slice's small results may have kept glibc from using its logits' memory again.
            heap.return_freed_memory()
        for chunk, fault in self._faults.items():
            self._results[chunk] = ChunkResult(fault=fault)
        return self._results

    def _is_reached(self, row: LogitsRow) -> bool:
        """Whether the tokens so far are just the drafts before this row. A request may have ended since the launch."""
        is_live = row.chunk not in self._faults and self._requests[row.chunk].is_running
        return is_live and tuple(self._results[row.chunk].token_ids) == row.drafts

    def _hidden_of(self, rows: list[LogitsRow]) -> Tensor:
        return _select(self._memory, self._hidden, [each.row for each in rows])

    def _sample(self, rows: list[LogitsRow], logits: Tensor) -> None:
        """Queues a token for each row. Its logprobs are among the grammar's tokens, before any other processing."""
        requests = [self._requests[each.chunk] for each in rows]
        for index, fault in self._sampler.apply_grammars(logits, requests).items():
            self._faults.setdefault(rows[index].chunk, fault)
        scored = [index for index, each in enumerate(requests) if each.sampling.logprobs is not None]
        logprobs = _select(self._memory, logits, scored).log_softmax(1) if scored else None
        exact = self._head.exact(self._hidden_of(rows)) if self._uses_shortlist[rows[0].chunk] else None
        tokens = self._sampler.sample(logits, requests, [each.position for each in rows], exact)
        self._waits.append(partial(self._enter_tokens, rows, self._memory.download(tokens)))
        if logprobs is not None:
            own = _select(self._memory, tokens, scored).clamp(min=0).long()
            asked = (requests[index].sampling for index in scored)
            options = [LogprobsOptions(each.logprobs or 0, each.logprob_token_ids) for each in asked]
            self._score([rows[index] for index in scored], logprobs, own, options, "logprobs")

    def _enter_tokens(self, rows: list[LogitsRow], fetch: Callable[[], Tensor]) -> None:
        for (_, chunk, _, _), token_id in zip(rows, fetch().tolist(), strict=True):
            if token_id < 0:
                self._faults.setdefault(chunk, _FAULTS[token_id])
            elif chunk not in self._faults:
                self._results[chunk].token_ids.append(token_id)
                self._requests[chunk].append(token_id)

    def _score_prompts(self, rows: list[LogitsRow], logits: Tensor) -> None:
        tokens, options = [], []
        for _, chunk, position, _ in rows:
            asked = self._requests[chunk].sampling
            tokens.append(self._requests[chunk].tokens[position])
            options.append(LogprobsOptions(asked.prompt_logprobs or 0, distribution=asked.wants_distribution(position)))
        self._score(rows, logits.log_softmax(1), self._memory.upload(torch.tensor(tokens)), options, "prompt_logprobs")

    def _score(
        self, rows: list[LogitsRow], logprobs: Tensor, tokens: Tensor, options: list[LogprobsOptions], field: str
    ) -> None:
        """Queues each row's logprobs, which are to be added to that field of its chunk's result."""
        size = max(1, self._logit_rows // RANKING_COPIES)
        slices = zip(logprobs.split(size), tokens.split(size), _slices(options, size), strict=True)
        fetches = [gather_logprobs(self._head.backend, *each, size) for each in slices]

        def enter() -> None:
            fetched = (fetches.pop(0)() for _ in range(len(fetches)))  # Each frees its tensors, which may be large.
            for row, scores in zip(rows, chain.from_iterable(fetched), strict=True):
                if scores is None:
                    self._faults.setdefault(row.chunk, NOT_FINITE)
                else:
                    getattr(self._results[row.chunk], field).append(scores)

        self._waits.append(enter)


def compute_logits_shard(
    head: LMHead, logit_rows: int, hidden: Tensor, chunks: Sequence[Chunk], requests: Mapping[int, Request]
) -> None:
    """Computes a non-leader rank's shard of the logits, which the leader gathers."""
    uses_shortlist = _use_of_shortlist(head, chunks, requests)
    for rows in _slices(_prompt_rows(chunks), logit_rows):
        head.forward(_select(head.backend.memory, hidden, [each.row for each in rows]))
    for rows in _slices_by_head(_sampled_rows(chunks), logit_rows, uses_shortlist):
        project = head.estimate if uses_shortlist[rows[0].chunk] else head.forward
        project(_select(head.backend.memory, hidden, [each.row for each in rows]))


def _use_of_shortlist(head: LMHead, chunks: Sequence[Chunk], requests: Mapping[int, Request]) -> list[bool]:
    """For each chunk. Logprobs need every true logit."""
    return [bool(head.shortlist) and requests[each.request_id].sampling.logprobs is None for each in chunks]


def _slices_by_head(rows: list[LogitsRow], size: int, uses_shortlist: list[bool]) -> Iterator[list[LogitsRow]]:
    """Slices whose logits come either all from the true head, or all from its shortlist."""
    for kind in False, True:
        yield from _slices([each for each in rows if uses_shortlist[each.chunk] == kind], size)


def _prompt_rows(chunks: Sequence[Chunk]) -> list[LogitsRow]:
    """The rows whose logits give prompt logprobs."""
    return [
        LogitsRow(row + position - chunk.start, number, position + 1)
        for number, (row, chunk) in enumerate(with_rows(chunks))
        for position in range(*chunk.scored)
    ]


def _sampled_rows(chunks: Sequence[Chunk]) -> list[LogitsRow]:
    """The last row of each chunk that samples, or if it ends in a draft, the row before that and each row of it."""
    rows, end = [], 0
    for number, chunk in enumerate(chunks):
        end += len(chunk.token_ids)
        if chunk.samples:
            row, position = end - 1 - chunk.drafted, chunk.stop - chunk.drafted
            rows.append(LogitsRow(row, number, position))
            for count in range(1, chunk.drafted + 1):
                rows.append(LogitsRow(row + count, number, position + count, tuple(chunk.draft[:count])))
    return rows


def _slices(items: list[Item], size: int) -> Iterator[list[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _select(memory: Memory, x: Tensor, rows: list[int]) -> Tensor:
    """Those rows of `x`, which are in rising order."""
    return x if len(rows) == len(x) else x.index_select(0, memory.upload(torch.tensor(rows)))
