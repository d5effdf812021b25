"""Speculative decoding (Leviathan et al., 2023): where draft tokens come from, and how many to draft.

Draft tokens are appended to a sequence's chunk. The runner verifies them: it samples at each drafted position as if
there were no draft, and stops after the first mismatch. So no answer changes, and there is no rejection sampler.

N-gram drafts are made here, for the step that is being scheduled. A model's are made by runner/drafter.py at the end of
the step before, so they are asked for a step ahead.
"""

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, count, islice, repeat, takewhile
from operator import itemgetter, mul
from statistics import median

from nybble.core.plan import USUAL_ACCEPTANCE, DraftLimits
from nybble.core.step import Chunk
from nybble.engine.sequence import Sequence, is_stop_token

_PRIOR_WEIGHT = 4  # An acceptance rate's prior counts as so many draft tokens.
_DECAY = 0.97
# The first acceptance rates of an n-gram match that is 1 token long, 2 or 3, 4 to 7, and so on.
_NGRAM_PRIORS = 0.1, 0.4, 0.65, 0.8, 0.9, 0.95
_SUREST_LENGTH = 2 ** (len(_NGRAM_PRIORS) - 1)
# In the first of so many steps, even a drafter that has backed off proposes a token, and in the last, none does.
# Otherwise its acceptance rate, or the time of a step without it, might never be measured again.
_PROBE_INTERVAL = 32
_KEPT_COSTS, _PRIOR_COSTS = 31, 5
# A cost of verifying that ruled out all drafts would never be measured again, and one near 0 would let in noise.
_LEAST_COST, _MOST_COST = 0.1, 0.85

Drafts = dict[Sequence, list[int]]


@dataclass
class _Proposal:
    """The drafter's latest draft for a sequence, and how good its drafts have been."""

    rate: "AcceptanceRate"
    start: int = 0
    draft: list[int] = field(default_factory=list)

    def update(self, tokens: list[int]) -> None:
        """Compares the draft with any tokens that have come since. That works even if it was never verified."""
        if len(tokens) > self.start:
            for drafted, token in zip(self.draft, tokens[self.start : self.start + len(self.draft)], strict=False):
                self.rate.record(drafted == token)
                if drafted != token:
                    break
            self.draft = []


class Speculator:
    """Dynamic speculation length: drafts as many tokens for each sequence as raise the step's tokens per second.

    If there are both n-grams and a drafter, each sequence gets whichever is more likely to be right.
    """

    def __init__(self, limits: DraftLimits) -> None:
        self.cost, self._limits = DraftCost(limits.usual_cost, limits.drafter_cost), limits
        self._ngrams = NgramProposer(*limits.match_lengths)
        # A sequence starts from the drafter's rate over all requests, so not each has to find out that it is poor.
        overall = AcceptanceRate(USUAL_ACCEPTANCE)
        self._proposals = defaultdict[Sequence, _Proposal](lambda: _Proposal(AcceptanceRate(overall.value, overall)))
        self._steps = count()

    def draft(self, batch: list[Sequence]) -> Drafts:
        """The drafts for a step that only decodes."""
        if len(batch) > self._limits.most_streams:
            return {}
        room, drafts, rates = self._limits.max_num_batched_tokens - len(batch), Drafts(), {}
        for sequence in batch:
            proposal = self._proposals[sequence]
            proposal.update(sequence.tokens)
            most = sequence.length_after(self._limits.most_tokens) - sequence.length if sequence.may_draft else 0
            if proposal.draft and not self._prefers_ngrams(sequence):
                drafts[sequence] = proposal.draft[: min(most, room)]
                room -= len(drafts[sequence])
            else:
                rates[sequence] = islice(self._ngrams.acceptance_rates(sequence), most)
        for sequence, tokens in _draft_lengths(rates, len(batch), self.cost.estimate(len(batch), False), room).items():
            drafts[sequence] = self._ngrams.propose(sequence, tokens)
        for sequence, draft in drafts.items():
            allocated = sequence.cache.allocate_lookahead(sequence.length, len(draft), spare_blocks=len(batch))
            drafts[sequence] = _before_any_stop(sequence, draft[:allocated])
        return drafts

    def wanted_next(self, chunks: Mapping[Sequence, Chunk]) -> Counter[Sequence]:
        """How many tokens the drafter is to propose after each of a step's chunks, which all sample."""
        limits, rates = self._limits, {}
        if not limits.drafter_tokens or len(chunks) > limits.most_streams:
            return Counter()
        for sequence, chunk in chunks.items():
            if sequence.may_draft and not self._prefers_ngrams(sequence):
                end = min(sequence.length_after(chunk.drafted + 1 + limits.drafter_tokens), limits.context_length)
                if (most := min(limits.drafter_tokens, end - chunk.stop - 1)) > 0:
                    rates[sequence] = repeat(self._proposals[sequence].rate.value, most)
        room = limits.max_num_batched_tokens - len(chunks)
        counts = _draft_lengths(rates, len(chunks), self.cost.estimate(len(chunks), True), room)
        if (step := next(self._steps) % _PROBE_INTERVAL) == 0:
            return counts | Counter(rates.keys())
        return counts if step < _PROBE_INTERVAL - 1 else Counter()

    def receive(self, sequence: Sequence, draft: list[int]) -> None:
        """Takes the draft that was wanted, which follows the sequence's tokens. None at all counts as a miss."""
        proposal = self._proposals[sequence]
        proposal.update(sequence.tokens)
        proposal.start, proposal.draft = len(sequence.tokens), draft
        if not draft:
            proposal.rate.record(is_accepted=False)

    def forget(self, sequence: Sequence) -> None:
        self._ngrams.forget(sequence)
        self._proposals.pop(sequence, None)

    def _prefers_ngrams(self, sequence: Sequence) -> bool:
        return next(self._ngrams.acceptance_rates(sequence), 0) > self._proposals[sequence].rate.value


def _draft_lengths(
    rates: Mapping[Sequence, Iterable[float]], streams: int, cost: float, room: int
) -> Counter[Sequence]:
    """Takes the likeliest tokens, until the next would add a smaller share to the output than to the time.

    `rates` has, for each token that could be drafted, the chance that it is accepted if all before it are.
    """
    candidates = [
        (chance, sequence)
        for sequence, own in rates.items()
        for chance in takewhile(lambda chance: chance > cost, accumulate(own, mul))
    ]
    candidates.sort(key=itemgetter(0), reverse=True)
    counts: Counter[Sequence] = Counter()
    tokens = time = float(streams)
    for chance, sequence in candidates[:room]:
        if chance / tokens <= cost / time:
            break
        tokens, time = tokens + chance, time + cost
        counts[sequence] += 1
    return counts


def _before_any_stop(sequence: Sequence, draft: list[int]) -> list[int]:
    """Cuts a draft short, so that only the last token of a chunk's result can finish a request."""
    return list(takewhile(lambda token: not is_stop_token(sequence.request.sampling, token), draft))


class AcceptanceRate:
    """A moving average of how often draft tokens of one kind are accepted."""

    def __init__(self, prior: float, overall: "AcceptanceRate | None" = None) -> None:
        """What it records also counts for the `overall` rate."""
        self._prior, self._overall = prior, overall
        self._accepted = self._drafted = 0.0

    @property
    def value(self) -> float:
        return (self._accepted + _PRIOR_WEIGHT * self._prior) / (self._drafted + _PRIOR_WEIGHT)

    def record(self, is_accepted: bool) -> None:
        self._accepted = self._accepted * _DECAY + is_accepted
        self._drafted = self._drafted * _DECAY + 1
        if self._overall:
            self._overall.record(is_accepted)


class DraftCost:
    """The time that a draft token adds to a step, in units of that step's time per sequence without drafts.

    It is near 0 while a step is memory-bound, and near 1 once it is compute-bound. It is found from neighbouring steps
    that differ only in their drafts, so neither a long context nor a busy machine bends it. The drafter's time to
    propose a token is kept apart, in the same units.
    """

    def __init__(self, to_verify: float, to_propose: float) -> None:
        """These are first guesses for a batch of one."""
        self._usual = to_verify, to_propose
        self._costs: dict[int, tuple[deque[float], deque[float]]] = {}  # For batches of about one size.
        self._last = 0, 0, 0.0

    def estimate(self, batch_size: int, with_drafter: bool) -> float:
        to_verify, to_propose = map(median, self._costs_for(batch_size))
        return min(max(to_verify, _LEAST_COST), _MOST_COST) + to_propose * with_drafter

    def record(self, batch_size: int, drafted: int, seconds: float, proposed: int, draft_seconds: float) -> None:
        """Takes in a step that verified `drafted` tokens. Of its time, `draft_seconds` went on `proposed` ones."""
        (to_verify, to_propose), seconds = self._costs_for(batch_size), seconds - draft_seconds
        (last_size, last_drafted, last_seconds), self._last = self._last, (batch_size, drafted, seconds)
        if batch_size == last_size and drafted != last_drafted:
            per_draft = (seconds - last_seconds) / (drafted - last_drafted)
            per_sequence = (seconds - per_draft * drafted) / batch_size
            to_verify.append(per_draft / per_sequence if per_sequence > 0 else 1)
        if proposed and seconds > 0:
            per_sequence = seconds / (batch_size + drafted * max(0, median(to_verify)))
            to_propose.append(draft_seconds / proposed / per_sequence)

    def _costs_for(self, batch_size: int) -> tuple[deque[float], deque[float]]:
        bucket = batch_size.bit_length()
        if bucket not in self._costs:
            to_verify, to_propose = self._usual
            priors = to_verify * batch_size / (1 + to_verify * (batch_size - 1)), to_propose
            first, second = (deque([prior] * _PRIOR_COSTS, _KEPT_COSTS) for prior in priors)
            self._costs[bucket] = first, second
        return self._costs[bucket]


class NgramProposer:
    """Prompt lookup decoding: where a sequence's last tokens have come before, what followed may follow again."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = shortest, longest
        self._matches: dict[Sequence, _Match] = {}

    def acceptance_rates(self, sequence: Sequence) -> Iterator[float]:
        if not any(self._lengths):
            return iter(())
        if sequence not in self._matches:
            self._matches[sequence] = _Match(sequence.tokens, *self._lengths)
        match = self._matches[sequence]
        match.update()
        return (match.rate(length).value for length in count(match.length)) if match.length else iter(())

    def propose(self, sequence: Sequence, tokens: int) -> list[int]:
        return self._matches[sequence].continuation(tokens)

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
