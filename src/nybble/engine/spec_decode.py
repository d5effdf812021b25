"""Speculative decoding (Leviathan et al., 2023): the proposers of draft tokens, and how many tokens to draft.

Draft tokens are appended to a sequence's chunk. The runner verifies them: it samples at each drafted position as if
there were no draft, and stops after the first mismatch. So no answer changes, and there is no rejection sampler.
"""

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, count, islice, repeat, takewhile
from operator import itemgetter, mul
from statistics import median
from typing import Protocol

from msgspec.structs import replace

from nybble.core.messages import Request, Sampling
from nybble.core.plan import DraftLimits, Limits
from nybble.core.step import Chunk, Executor, Step
from nybble.engine.block_pool import BlockPool
from nybble.engine.cache_groups import StateSlots
from nybble.engine.sequence import Sequence, is_stop_token

_PRIOR_WEIGHT = 4  # An acceptance rate's prior counts as so many draft tokens.
_DECAY = 0.97
# The first acceptance rates of an n-gram match that is 1 token long, 2 or 3, 4 to 7, and so on.
_NGRAM_PRIORS = 0.1, 0.4, 0.65, 0.8, 0.9, 0.95
_SUREST_LENGTH = 2 ** (len(_NGRAM_PRIORS) - 1)
_MODEL_PRIOR = 0.9  # A rate decays back to this, which is above any cost. So a sequence that backed off tries again.
_KEPT_COSTS, _PRIOR_COSTS = 31, 5
# A cost that ruled out all drafts would never be measured again, and one near 0 would let in mere noise.
_LEAST_COST, _MOST_COST = 0.1, 0.85

Drafts = dict[Sequence, list[int]]


class Proposer(Protocol):
    """A source of draft tokens."""

    def acceptance_rates(self, sequence: Sequence) -> Iterator[float]:
        """For each token that it could draft now, the chance that it is accepted if all before it are."""

    def propose(self, counts: Mapping[Sequence, int], prefill_budget: int) -> Drafts:
        """Drafts up to so many tokens for each sequence, whose block table has room for them."""

    def forget(self, sequence: Sequence) -> None: ...


class Speculator:
    """Dynamic speculation length: drafts as many tokens for each sequence as raise the step's tokens per second."""

    def __init__(self, limits: Limits, drafting: DraftLimits, draft_model: Executor | None) -> None:
        self.cost, self._limits = DraftCost(drafting.usual_cost), drafting
        self.proposer: Proposer = (
            DraftModelProposer(draft_model, limits, drafting) if draft_model else NgramProposer(*drafting.match_lengths)
        )

    def draft(self, batch: list[Sequence], prefill_budget: int) -> Drafts:
        """The drafts for a step that only decodes."""
        if len(batch) > self._limits.most_streams:
            return {}
        counts = {
            sequence: allocated
            for sequence, tokens in self._draft_lengths(batch).items()
            if (allocated := sequence.cache.allocate_lookahead(sequence.length, tokens, spare_blocks=len(batch)))
        }
        drafts = self.proposer.propose(counts, prefill_budget) if counts else {}
        return {sequence: _before_any_stop(sequence, draft) for sequence, draft in drafts.items()}

    def _draft_lengths(self, batch: list[Sequence]) -> Counter[Sequence]:
        """Takes the likeliest tokens, until the next would add a smaller share to the output than to the time."""
        cost = self.cost.estimate(len(batch))
        candidates = [(chance, sequence) for sequence in batch for chance in self._chances(sequence, cost)]
        candidates.sort(key=itemgetter(0), reverse=True)
        counts: Counter[Sequence] = Counter()
        tokens = time = float(len(batch))
        for chance, sequence in candidates[: self._limits.max_num_batched_tokens - len(batch)]:
            if chance / tokens <= cost / time:
                break
            tokens, time = tokens + chance, time + cost
            counts[sequence] += 1
        return counts

    def _chances(self, sequence: Sequence, least: float) -> Iterator[float]:
        """The chance that each token of a draft is accepted, for as long as that is above `least`."""
        if not sequence.may_draft:
            return iter(())
        most = sequence.length_after(self._limits.most_tokens) - sequence.length
        chances = accumulate(islice(self.proposer.acceptance_rates(sequence), most), mul)
        return takewhile(lambda chance: chance > least, chances)


def _before_any_stop(sequence: Sequence, draft: list[int]) -> list[int]:
    """Cuts a draft short, so that only the last token of a chunk's result can finish a request."""
    return list(takewhile(lambda token: not is_stop_token(sequence.request.sampling, token), draft))


class AcceptanceRate:
    """A moving average of how often draft tokens of one kind are accepted."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._accepted = self._drafted = 0.0

    @property
    def value(self) -> float:
        return (self._accepted + _PRIOR_WEIGHT * self._prior) / (self._drafted + _PRIOR_WEIGHT)

    def record(self, is_accepted: bool) -> None:
        self.decay()
        self._accepted += is_accepted
        self._drafted += 1

    def decay(self) -> None:
        self._accepted *= _DECAY
        self._drafted *= _DECAY


class DraftCost:
    """The time that a draft token adds to a step, in units of that step's time per sequence without drafts.

    It is near 0 while a step is memory-bound, and near 1 once it is compute-bound. It is found from neighbouring steps
    that differ only in their drafts, so neither a long context nor a busy machine bends it.
    """

    def __init__(self, usual: float) -> None:
        """`usual` is a first guess for a batch of one."""
        self._usual = usual
        self._costs: dict[int, deque[float]] = {}  # For batches of about one size.
        self._last = 0, 0, 0.0

    def estimate(self, batch_size: int) -> float:
        return min(max(median(self._costs_for(batch_size)), _LEAST_COST), _MOST_COST)

    def record(self, batch_size: int, drafted: int, seconds: float) -> None:
        (last_size, last_drafted, last_seconds), self._last = self._last, (batch_size, drafted, seconds)
        if batch_size == last_size and drafted != last_drafted:
            per_draft = (seconds - last_seconds) / (drafted - last_drafted)
            per_sequence = (seconds - per_draft * drafted) / batch_size
            self._costs_for(batch_size).append(per_draft / per_sequence if per_sequence > 0 else 1)

    def _costs_for(self, batch_size: int) -> deque[float]:
        bucket = batch_size.bit_length()
        if bucket not in self._costs:
            prior = self._usual * batch_size / (1 + self._usual * (batch_size - 1))
            self._costs[bucket] = deque([prior] * _PRIOR_COSTS, _KEPT_COSTS)
        return self._costs[bucket]


class NgramProposer:
    """Prompt lookup decoding: where a sequence's last tokens have come before, what followed may follow again."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = shortest, longest
        self._matches: dict[Sequence, _Match] = {}

    def acceptance_rates(self, sequence: Sequence) -> Iterator[float]:
        if sequence not in self._matches:
            self._matches[sequence] = _Match(sequence.tokens, *self._lengths)
        match = self._matches[sequence]
        match.update()
        return (match.rate(length).value for length in count(match.length)) if match.length else iter(())

    def propose(self, counts: Mapping[Sequence, int], prefill_budget: int) -> Drafts:
        return {sequence: self._matches[sequence].continuation(tokens) for sequence, tokens in counts.items()}

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)


class _Match:
    """An n-gram match: the last `length` of a sequence's tokens also came just before `end`."""

    def __init__(self, tokens: list[int], shortest: int, longest: int) -> None:
        self.end = self.length = 0
        self._tokens, self._shortest, self._longest = tokens, shortest, longest
        self._text = ""  # A character for each token, since strings are searched natively and need no index.
        self._rates = [AcceptanceRate(prior) for prior in _NGRAM_PRIORS]

    def rate(self, length: int) -> AcceptanceRate:
        return self._rates[min(length, _SUREST_LENGTH).bit_length() - 1]

    def continuation(self, tokens: int) -> list[int]:
        """The tokens after the match. If they run into the end of the sequence, they are a loop, and repeat."""
        period = self._tokens[self.end : self.end + tokens]
        return [period[index % len(period)] for index in range(tokens)]

    def update(self) -> None:
        """Takes in new tokens. They tell how good the match was even if nothing was drafted, so learning is free."""
        new = self._tokens[len(self._text) :]
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        for token in new:
            if not self.length:
                break
            is_hit = token == self._tokens[self.end]
            self.rate(self.length).record(is_hit)
            self.end, self.length = self.end + 1, self.length + 1 if is_hit else 0
        if not self.length:
            self._search()

    def _search(self) -> None:
        """Finds the longest match, and of equals the latest. Each search goes on from the one before."""
        text, wanted, before = self._text, self._shortest, len(self._text) - 1
        while wanted <= self._longest and (start := text.rfind(text[-wanted:], 0, before)) >= 0:
            self.end, self.length = start + wanted, wanted
            most = min(self.end, max(self._longest, _SUREST_LENGTH))
            while self.length < most and text[self.end - self.length - 1] == text[-self.length - 1]:
                self.length += 1
            wanted, before = self.length + 1, self.end - 1


@dataclass
class _DraftState:
    num_computed: int = 0  # In the draft model's KV cache, not counting the draft.
    draft: list[int] = field(default_factory=list)  # It follows the computed tokens.
    rate: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(_MODEL_PRIOR))
    slots: StateSlots | None = None  # If the draft model has recurrent layers.


class DraftModelProposer:
    """Drafts greedily with a small model, which has a runner of its own.

    Each of its layers uses the target model's block table of full attention. So only the slots of any recurrent
    states are allocated here. It prefills a sequence only once a draft is wanted, so that backing off costs nothing.
    """

    def __init__(self, executor: Executor, limits: Limits, drafting: DraftLimits) -> None:
        self._executor, self._limits, self._drafting, self._block_size = executor, limits, drafting, limits.block_size
        self._slot_pool = BlockPool(limits.state_slots) if drafting.has_states else None
        self._states: defaultdict[Sequence, _DraftState] = defaultdict(_DraftState)
        self._hashes: dict[int, bytes] = {}  # What each full block holds in this KV cache, if that is known.
        # Greedy sampling needs no history. So the runner gets dummy requests, with ids from 0, that any chunk may use.
        self._dummies, self._renews_dummies = 0, False

    def acceptance_rates(self, sequence: Sequence) -> Iterator[float]:
        state = self._states[sequence]
        self._check_last_draft(sequence, state)
        state.rate.decay()
        return repeat(state.rate.value, self._drafting.context_length - len(sequence.tokens))

    def propose(self, counts: Mapping[Sequence, int], prefill_budget: int) -> Drafts:
        """Drafts a token a step. A sequence whose prefill is over the budget gets its first draft later."""
        active = self._prefill(counts, prefill_budget)
        while active := self._with_slots([each for each in active if len(self._states[each].draft) < counts[each]]):
            drafts = {each: self._states[each].draft for each in active}
            active = self._run({each: (len(each.tokens) + len(ids) - 1, ids[-1:]) for each, ids in drafts.items()})
        return {sequence: list(self._states[sequence].draft) for sequence in counts}

    def forget(self, sequence: Sequence) -> None:
        if (state := self._states.pop(sequence, None)) and state.slots:
            state.slots.free()
        self._renews_dummies = True  # The runner keeps each token that a dummy has sampled, until that is released.

    def _with_slots(self, sequences: list[Sequence]) -> list[Sequence]:
        """As many of them as can keep the state after one more draft token."""
        return sequences[: self._slot_pool.num_free] if self._slot_pool else sequences

    def _check_last_draft(self, sequence: Sequence, state: _DraftState) -> None:
        """Compares a draft with the tokens that came. Accepted ones are in the KV cache, except the draft's last."""
        draft, state.draft, start, accepted = state.draft, [], state.num_computed, 0
        for drafted, token in zip(draft, sequence.tokens[start : start + len(draft)], strict=False):
            state.rate.record(drafted == token)
            if drafted != token:
                break
            accepted += 1
        if draft:
            self._advance(sequence, min(start + min(accepted, len(draft) - 1), len(sequence.tokens) - 1))

    def _prefill(self, counts: Mapping[Sequence, int], budget: int) -> list[Sequence]:
        """Catches up with the sequences' tokens, and returns those that got their first draft token.

        Those with the fewest go first, so that a new prompt holds up no other's drafts.
        """
        runs, ready = {}, list(filter(self._resume, counts))
        for sequence in sorted(ready, key=lambda each: len(each.tokens) - self._states[each].num_computed):
            start = self._states[sequence].num_computed
            if token_ids := sequence.tokens[start : start + budget]:
                runs[sequence] = start, token_ids
                budget -= len(token_ids)
        active = self._run(runs)
        for sequence, (start, token_ids) in runs.items():
            self._advance(sequence, start + len(token_ids))
        return active

    def _resume(self, sequence: Sequence) -> bool:
        """Skips the tokens that the draft model has cached. Returns False if there is no slot for their state."""
        state = self._states[sequence]
        if state.slots:
            return True
        if self._slot_pool and self._slot_pool.num_free < 2:
            return False
        for block, block_hash in sequence.cache.hashed_blocks(state.num_computed, len(sequence.tokens) - 1):
            if self._hashes.get(block) != block_hash:
                break
            state.num_computed += self._block_size - state.num_computed % self._block_size
        if self._slot_pool:
            state.slots = StateSlots(self._slot_pool, sequence.cache.hashes, self._limits)
            prefix = state.slots.longest_hit(state.num_computed // self._block_size)
            state.slots.start(prefix, sequence.cache.points)
            state.num_computed = prefix * self._block_size
        return True

    def _advance(self, sequence: Sequence, num_computed: int) -> None:
        state = self._states[sequence]
        self._hashes.update(sequence.cache.hashed_blocks(state.num_computed, num_computed))
        state.num_computed = num_computed
        if state.slots:
            state.slots.update(num_computed, num_computed)

    def _run(self, runs: Mapping[Sequence, tuple[int, list[int]]]) -> list[Sequence]:
        """Computes some tokens of each sequence from a position on. Returns those that got another draft token."""
        chunks = [self._chunk(dummy, sequence, *run) for dummy, (sequence, run) in enumerate(runs.items())]
        released = list(range(self._dummies)) if self._renews_dummies else []
        kept, self._renews_dummies = self._dummies - len(released), False
        admitted = [Request(id=dummy, prompt=[0], sampling=Sampling(max_tokens=1)) for dummy in range(kept, len(runs))]
        self._dummies = kept + len(admitted)
        self._executor.submit(Step(chunks, admitted, released))
        active = []
        for sequence, result in zip(runs, self._executor.collect(), strict=True):
            if result.token_ids and result.token_ids[0] < self._drafting.vocabulary_size:
                self._states[sequence].draft += result.token_ids
                active.append(sequence)
            elif result.token_ids or result.fault:
                sequence.may_draft = False
        return active

    def _chunk(self, dummy: int, sequence: Sequence, start: int, token_ids: list[int]) -> Chunk:
        stop = start + len(token_ids)
        blocks = sequence.cache.full.up_to(stop)
        for block in blocks[start // self._block_size :]:
            self._hashes.pop(block, None)
        # One vocabulary may have more special tokens than the other. A substitute can only make a draft worse.
        known = [token if token < self._drafting.vocabulary_size else 0 for token in token_ids]
        length, slots = len(sequence.tokens), self._states[sequence].slots
        chunk = Chunk(request_id=dummy, start=start, token_ids=known, blocks=blocks, samples=stop >= length)
        if not slots:
            return chunk
        writes = slots.allocate_drafts(start, 1) if stop > length else slots.allocate_writes(start, stop, length)
        return replace(chunk, state_read=slots.read(start), state_writes=writes)
