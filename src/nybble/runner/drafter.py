"""The drafter: a draft model or a draft head, which follows each step and proposes draft tokens for the next.

Its KV cache has the target's block numbers, and any recurrent states have the target's slots. So prefix caching and
preemption need nothing from it, as long as it computes each block before the scheduler caches that. Until a block is
full or a draft is wanted, its rows wait in a backlog, so it costs little to back off.

A head's row reads the token after it. So after a prefix hit, the last shared row may have seen another request's
token. That can only change a draft.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from msgspec.structs import replace
from torch import Tensor

from nybble.backends.base import Backend, Replay
from nybble.backends.communicator import Communicator
from nybble.core.batch import Batch
from nybble.core.errors import StartupError
from nybble.core.messages import Request
from nybble.core.plan import Plan
from nybble.core.step import Chunk, ChunkResult, Lookahead
from nybble.models.base import Model
from nybble.models.draft_heads import DraftHead
from nybble.runner import self_check
from nybble.runner.input_batch import InputBatch, with_rows
from nybble.runner.kv_cache import allocate_kv_caches
from nybble.runner.sampler import Sampler

_FAILED = -1


@dataclass
class _Rows:
    """Consecutive rows of one request that the drafter has yet to compute."""

    chunk: Chunk
    target_states: list[Tensor] = field(default_factory=list)  # For a head, in pieces.


class Drafter:
    """Runs on the leader, and if it is sharded, on the other shards of the last stage too."""

    def __init__(
        self,
        model: Model,
        target: Model,
        plan: Plan,
        rank: int,
        backend: Backend,
        communicator: Communicator,
        *,
        eager: bool,
    ) -> None:
        """`plan` is the whole model's, and `rank` is this one's number in `plan.draft`."""
        lm_head = model.lm_head or target.lm_head
        assert plan.draft and plan.limits.drafting and lm_head
        self._model, self._lm_head, self._plan, self._rank = model, lm_head, plan.draft, rank
        self._backend, self._communicator, self._drafting = backend, communicator, plan.limits.drafting
        self._limits, self._own = limits, own = plan.draft.limits, plan.draft.ranks[rank]
        self.head = head = model if isinstance(model, DraftHead) else None
        self._has_mrope = bool(head and any(head.config.rotary_axes()))
        self._vocabulary_size = plan.vocabulary_size
        self._token_ids = None if not head or head.token_ids is None else backend.memory.upload(head.token_ids)
        self._inputs = InputBatch(
            tokens=limits.max_num_batched_tokens,
            sequences=limits.max_num_seqs,
            context_length=limits.context_length,
            block_size=limits.block_size,
            with_states=self._drafting.has_states,
            hidden_size=model.config.hidden_size if head else 0,
            with_logit_rows=own.device.gpu is None,
            memory=backend.memory,
            dtype=backend.dtype,
        )
        batch, kv_caches = self._inputs.batch, allocate_kv_caches(backend, own, limits, plan.draft.kv_cache_dtype)

        def forward(batch: Batch) -> Tensor:
            hidden: Tensor = model.model.forward(batch, kv_caches, own.layers)
            return hidden

        self._eager: Replay = lambda tokens: forward(batch.first(tokens))
        self._forward = self._eager if eager else backend.capture(forward, batch)
        self._backlog: dict[int, _Rows] = {}  # By request.

    def check(self) -> None:
        """Runs the kernels' self-test, warms up on one token, and compares any CUDA graphs with eager calls."""
        self_check.check_layers(self._model, self._plan, self._rank, self._backend, set())
        if has_graphs := self._own.graph_tokens > 0:
            sizes = {self._limits.max_num_batched_tokens, *self_check.step_sizes(self._backend, self._limits)}
            for tokens in sorted(sizes, reverse=True):
                self._forward(tokens)
        found = self._run([Chunk(request_id=0, start=0, token_ids=[0], blocks=[0])], None, {})
        if not self._backend.memory.download(found)().isfinite().all():
            raise StartupError("its results are not finite. Try --dtype bfloat16, or speculate by ngram.")
        if has_graphs:
            self_check.compare(found, self._eager(1), "captured step", "one token", remedy="add --enforce-eager")

    def forget(self, request_id: int) -> None:
        self._backlog.pop(request_id, None)

    def follow(
        self,
        chunks: Sequence[Chunk],
        results: list[ChunkResult],
        target_states: Tensor,
        requests: Mapping[int, Request],
        sampler: Sampler | None,
    ) -> list[ChunkResult]:
        """Takes in a step, and adds drafts to its results. Only the leader has those, and a sampler."""
        began, size = time.perf_counter(), self._limits.block_size
        waiting = sum(len(each.chunk.token_ids) for each in self._backlog.values())
        if waiting + len(target_states) + len(chunks) > self._limits.max_num_batched_tokens:
            self._catch_up(requests)
        wanted, is_due = dict[int, Lookahead](), self._drafting.has_states  # A state's slot is lent for one step.
        for (row, chunk), outcome in zip(with_rows(chunks), self._outcomes(chunks, results), strict=True):
            if outcome is None or chunk.start >= self._drafting.context_length:
                self.forget(chunk.request_id)
                continue
            accepted, sampled = outcome
            computed = len(chunk.token_ids) - chunk.drafted + accepted
            following = sampled if chunk.samples else _token_at(requests[chunk.request_id], chunk.stop)
            self._add_rows(chunk, computed, following, target_states[row : row + computed])
            is_due |= chunk.start % size + computed >= size
            if chunk.lookahead:
                wanted[chunk.request_id] = chunk.lookahead
        if not wanted:
            if is_due:
                self._catch_up(requests)
            elif self.head:  # The next step overwrites the target's result.
                for rows in filter(None, (self._backlog.get(chunk.request_id) for chunk in chunks)):
                    rows.target_states[-1] = rows.target_states[-1].clone()
            return results
        drafts = self._propose(wanted, requests, sampler)
        seconds = (time.perf_counter() - began) / len(drafts)
        return [
            replace(result, next_draft=drafts[chunk.request_id], draft_seconds=seconds)
            if chunk.request_id in drafts
            else result
            for chunk, result in zip(chunks, results, strict=False)
        ]

    def _outcomes(self, chunks: Sequence[Chunk], results: list[ChunkResult]) -> list[tuple[int, int] | None]:
        """How many of each chunk's draft tokens were accepted, and the token sampled last. None is for a fault."""
        pairs = [[_FAILED if each.fault else each.accepted, (each.token_ids or [0])[-1]] for each in results]
        if self._plan.layout.shards > 1:
            memory = self._backend.memory
            shared = memory.upload(torch.tensor(pairs or [[0, 0]] * len(chunks), dtype=torch.int32))
            self._communicator.broadcast(shared)
            pairs = memory.download(shared)().tolist()
        return [None if accepted == _FAILED else (accepted, token) for accepted, token in pairs]

    def _add_rows(self, chunk: Chunk, computed: int, following: int, target_states: Tensor) -> None:
        """Puts a chunk's first `computed` rows in the backlog. A draft model needs one more to start a draft."""
        token_ids, stop, lookahead = [*chunk.token_ids[:computed], following], chunk.start + computed, chunk.lookahead
        token_ids = token_ids[1:] if self.head else token_ids if lookahead else token_ids[:-1]
        writes = {length: slot for length, slot in chunk.state_writes.items() if length <= stop}
        earlier = self._backlog.get(chunk.request_id)
        own = Chunk(
            request_id=chunk.request_id,
            start=earlier.chunk.start if earlier else chunk.start,
            token_ids=earlier.chunk.token_ids + token_ids if earlier else token_ids,
            blocks=lookahead.blocks if lookahead else chunk.blocks,
            state_read=chunk.state_read,
            state_writes=writes | {stop + 1: lookahead.state_slot} if lookahead else writes,
        )
        states = [*(earlier.target_states if earlier else ()), target_states] if self.head else []
        self._backlog[chunk.request_id] = _Rows(own, states)

    def _catch_up(self, requests: Mapping[int, Request]) -> tuple[list[Chunk], Tensor]:
        """Computes the backlog. Returns its chunks, and the hidden state at the end of each."""
        backlog, self._backlog = self._backlog.values(), {}
        chunks, states = [rows.chunk for rows in backlog], [piece for rows in backlog for piece in rows.target_states]
        if not chunks:
            return [], torch.empty(0)
        return chunks, self._run(chunks, self.head.fuse(torch.cat(states)) if self.head else None, requests)

    def _propose(
        self, wanted: Mapping[int, Lookahead], requests: Mapping[int, Request], sampler: Sampler | None
    ) -> dict[int, list[int]]:
        """Drafts a token a pass, for all the requests at once. A draft ends early if no token could be sampled."""
        drafts: dict[int, list[int]] = {id: [] for id in wanted}
        chunks, hidden = self._catch_up(requests)
        chunks, hidden = self._select(chunks, hidden, [chunk.request_id in wanted for chunk in chunks])
        while chunks:
            tokens, following, goes_on = self._sample(chunks, hidden, sampler), [], []
            for chunk, token in zip(chunks, tokens, strict=True):
                draft, (most, _, slot) = drafts[chunk.request_id], wanted[chunk.request_id]
                draft.append(token)
                state = {"state_read": slot, "state_writes": {chunk.stop + 1: slot}}
                following.append(replace(chunk, start=chunk.stop, token_ids=[token], **state))
                goes_on.append(token >= 0 and len(draft) < most)
            chunks, hidden = self._select(following, hidden, goes_on)
            if chunks:
                hidden = self._run(chunks, hidden, requests)
        if sampler:
            sampler.take_back(drafts)
        return {id: [token for token in draft if token >= 0] for id, draft in drafts.items()}

    def _run(self, chunks: list[Chunk], states: Tensor | None, requests: Mapping[int, Request]) -> Tensor:
        """One forward pass, with a head's hidden `states`. Returns the result's row for the end of each chunk."""
        # One vocabulary may have more special tokens than the other. A substitute can only make a draft worse.
        size = self._drafting.vocabulary_size
        known = [replace(each, token_ids=[id if id < size else 0 for id in each.token_ids]) for each in chunks]
        tokens, buffer = self._inputs.fill(known), self._inputs.batch.hidden_states
        if self._has_mrope and requests:
            self._inputs.place_positions(chunks, requests)
        self._inputs.send()
        if buffer is not None and states is not None:
            buffer[:tokens] = states
        ends = torch.tensor(list(accumulate(len(chunk.token_ids) for chunk in chunks))) - 1
        return self._forward(tokens).index_select(0, self._backend.memory.upload(ends))

    def _select(self, chunks: list[Chunk], hidden: Tensor, is_kept: list[bool]) -> tuple[list[Chunk], Tensor]:
        kept = [index for index, each in enumerate(is_kept) if each]
        if 0 < len(kept) < len(chunks):
            hidden = hidden.index_select(0, self._backend.memory.upload(torch.tensor(kept)))
        return [chunks[index] for index in kept], hidden

    def _sample(self, chunks: list[Chunk], hidden: Tensor, sampler: Sampler | None) -> list[int]:
        """Samples with each request's own options and random numbers, so it agrees with the target where it can."""
        lm_head, memory = self._lm_head, self._backend.memory
        hidden = self.head.before_lm_head(hidden) if self.head else hidden
        logits = lm_head.forward(hidden) if lm_head.shortlist is None else lm_head.estimate(hidden)
        if sampler:
            is_alike = self._token_ids is None and logits.shape[1] == self._vocabulary_size
            exact = lm_head.exact(hidden) if is_alike and lm_head.shortlist is not None else None
            logits = logits.float().contiguous() if is_alike else self._in_targets_vocabulary(logits.float())
            positions = [chunk.stop + (self.head is not None) for chunk in chunks]
            tokens = sampler.sample_drafts(logits, [chunk.request_id for chunk in chunks], positions, exact)
        else:
            tokens = memory.upload(torch.zeros(len(chunks), dtype=torch.int32))
        self._communicator.broadcast(tokens)
        return list(memory.download(tokens)().tolist())

    def _in_targets_vocabulary(self, logits: Tensor) -> Tensor:
        spread = logits.new_full((len(logits), self._vocabulary_size), -math.inf)
        if self._token_ids is not None:
            return spread.index_copy_(1, self._token_ids, logits)
        shared = self._drafting.vocabulary_size
        spread[:, :shared] = logits[:, :shared]
        return spread


def _token_at(request: Request, position: int) -> int:
    """A token that a request was admitted with. One that only scores its prompt has none after that."""
    in_output = position - len(request.prompt)
    return request.prompt[position] if in_output < 0 else (request.output[in_output : in_output + 1] or [0])[0]
