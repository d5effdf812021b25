"""The batched sampler, where tokens are sampled on every device.

Each running request has a slot, whose token counts and logit bias stay on the device. A token depends on its logits,
its request's options and its position, and on nothing else. No method here waits for the device.
"""

import hashlib
import logging
import math
import struct
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble.backends.base import Backend
from nybble.backends.sampling import IN_PROMPT, ONE_OUTPUT, SEED_BITS, ExactLogits, SamplerState, SamplingMetadata
from nybble.core.messages import Fault, Request, Sampling
from nybble.runner.grammar_compiler import GrammarError
from nybble.runner.structured_output import GrammarState

logger = logging.getLogger(__name__)
_LEAST_WEIGHT = 1e-37  # Beside the best token's 1. Any less is 0 in float32.
_SEEDS = SamplingMetadata._fields.index("seed_low")


class SamplerRequest:
    """What the host keeps of a running request: its slot, and the rules that follow its tokens."""

    def __init__(self, request: Request, slot: int, vocabulary_size: int) -> None:
        self.request, self.slot, self.is_running = request, slot, True
        self.sampling = sampling = request.sampling
        self.grammar = GrammarState(request) if sampling.grammar else None
        self.tokens = request.prompt + request.output
        self.has_host_rules = bool(sampling.bad_words or sampling.min_tokens or sampling.penalty_window)
        self.has_penalties = sampling.repetition_penalty != 1 or bool(
            sampling.frequency_penalty or sampling.presence_penalty
        )
        self._window_start = max(0, len(self.tokens) - sampling.penalty_window)
        # An id past the vocabulary would address the next row's logits.
        self._stops = [each for each in sampling.stop_token_ids + sampling.end_token_ids if each < vocabulary_size]
        self._bad_word_ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *beginning, last in sampling.bad_words:
            if last < vocabulary_size:
                self._bad_word_ends[tuple(beginning)].append(last)
        self._beginning_lengths = set(map(len, self._bad_word_ends))

    def append(self, token_id: int) -> None:
        """Takes in a sampled token, once the host has it."""
        self.tokens.append(token_id)
        if self.grammar:
            self.grammar.advance(token_id)

    def token_counts(self) -> Counter[int]:
        """The counts that its slot starts with. A window counts the prompt's tokens as output, as llama.cpp's does."""
        counts = Counter(self.tokens[self._window_start :] if self.sampling.penalty_window else self.request.output)
        counts = Counter({token: count * ONE_OUTPUT for token, count in counts.items()})
        if self.sampling.repetition_penalty != 1 and not self.sampling.penalty_window:
            counts.update(dict.fromkeys(self.request.prompt, IN_PROMPT))
        return counts

    def forbidden(self, position: int) -> list[int]:
        """The tokens that would end the request before `min_tokens`, or complete a bad word within its output."""
        prompt_length, end = len(self.request.prompt), len(self.tokens)
        found = self._stops[:] if position < prompt_length + self.sampling.min_tokens else []
        for length in self._beginning_lengths:
            if length <= end - prompt_length:
                found += self._bad_word_ends.get(tuple(self.tokens[end - length :]), ())
        return found

    def slide_window(self, position: int) -> list[int]:
        """Returns the tokens that stop counting at that position. Async scheduling is never so far ahead as those."""
        if not (window := self.sampling.penalty_window):
            return []
        start, self._window_start = self._window_start, max(0, position - window)
        return self.tokens[start : self._window_start]


class Sampler:
    """Samples the next token of many requests in one call of the back end."""

    def __init__(self, backend: Backend, slots: int, vocabulary_size: int) -> None:
        self.requests: dict[int, SamplerRequest] = {}
        self._backend, self._size = backend, vocabulary_size
        self._state = SamplerState(
            token_counts=backend.memory.reserve((slots, vocabulary_size), torch.int32),
            logit_bias=backend.memory.reserve((slots, vocabulary_size), torch.float32),
            last_tokens=backend.memory.reserve((slots,), torch.int32),
        )
        self._metadata = np.zeros((slots, len(SamplingMetadata._fields)), np.float32)
        self._free_slots = list(range(slots))

    def add_request(self, request: Request) -> None:
        """A request that fails here takes no slot."""
        sampling, slot = request.sampling, self._free_slots[-1]
        added = SamplerRequest(request, slot, self._size)
        self._metadata[slot] = _metadata(sampling, self._size)
        if added.has_penalties:
            self._write(self._state.token_counts[slot], 0, added.token_counts())
        if sampling.allowed_token_ids is not None:
            allowed = {token: sampling.logit_bias.get(token, 0) for token in sampling.allowed_token_ids}
            self._write(self._state.logit_bias[slot], -math.inf, allowed)
        elif sampling.logit_bias:
            self._write(self._state.logit_bias[slot], 0, sampling.logit_bias)
        self.requests[request.id] = added
        self._free_slots.pop()

    def remove_request(self, request_id: int) -> None:
        removed = self.requests.pop(request_id)
        removed.is_running = False
        self._free_slots.append(removed.slot)

    def last_tokens(self, request_ids: Sequence[int]) -> Tensor:
        """The token that each request sampled last, on the device. The host need not have it yet."""
        slots = np.array([self.requests[each].slot for each in request_ids], np.int32)
        return self._state.last_tokens.index_select(0, self._upload(slots))

    def apply_grammars(self, logits: Tensor, requests: Sequence[SamplerRequest]) -> dict[int, Fault]:
        """Masks each row to its request's grammar, once that mask is ready. Returns any faults, by row."""
        masks, faults = {}, {}
        for row, each in enumerate(requests):
            try:
                if each.grammar and (mask := each.grammar.mask()) is not None:
                    masks[row] = mask
            except Exception as error:
                faults[row] = fault_of(error)
        if masks:
            rows, bitmask = np.array(list(masks), np.int32), np.stack(list(masks.values()))
            self._backend.apply_token_bitmask(logits, self._upload(rows), self._upload(bitmask))
        return faults

    def sample(
        self,
        logits: Tensor,
        requests: Sequence[SamplerRequest],
        positions: Sequence[int],
        exact: ExactLogits | None = None,
    ) -> Tensor:
        """Returns each row's token for that position, on the device. It overwrites `logits`, which are contiguous.

        If they are only the shortlist's estimates, `exact` gives the true ones.
        """
        self._apply_host_rules(logits, requests, positions)
        return self._draw(logits, requests, positions, exact)

    def sample_drafts(
        self, logits: Tensor, request_ids: Sequence[int], positions: Sequence[int], exact: ExactLogits | None
    ) -> Tensor:
        """`sample` for a drafter, without grammars or the host's rules. Its tokens count until `take_back`."""
        return self._draw(logits, [self.requests[each] for each in request_ids], positions, exact)

    def take_back(self, drafts: Mapping[int, Sequence[int]]) -> None:
        """Uncounts all that `sample_drafts` gave each request. A failure was counted as the token 0."""
        penalized = [(each.slot, draft) for id, draft in drafts.items() if (each := self.requests[id]).has_penalties]
        self._uncount([slot * self._size + max(token, 0) for slot, draft in penalized for token in draft])

    def _draw(
        self, logits: Tensor, requests: Sequence[SamplerRequest], positions: Sequence[int], exact: ExactLogits | None
    ) -> Tensor:
        host_slots = np.array([each.slot for each in requests], np.int32)
        host_metadata = self._metadata[host_slots]
        host_metadata[:, _SEEDS:] = [
            seeds_at(each.sampling.seed, position) if each.sampling.temperature else (0, 0)
            for each, position in zip(requests, positions, strict=True)
        ]
        slots, metadata = self._upload(host_slots), self._upload(host_metadata)
        if exact:
            return self._backend.sample_by_shortlist(logits, slots, metadata, self._state, exact)
        return self._backend.sample(logits, slots, metadata, self._state)

    def _apply_host_rules(self, logits: Tensor, requests: Sequence[SamplerRequest], positions: Sequence[int]) -> None:
        """Applies `min_tokens` and bad words to the logits, and penalty windows to the token counts."""
        forbidden: list[int] = []
        expired: list[int] = []
        for row, each in enumerate(requests):
            if each.has_host_rules:
                forbidden += [row * self._size + token for token in each.forbidden(positions[row])]
                expired += [each.slot * self._size + token for token in each.slide_window(positions[row])]
        if forbidden:
            logits.view(-1).index_fill_(0, self._upload(np.array(forbidden)), -math.inf)
        self._uncount(expired)

    def _uncount(self, places: list[int]) -> None:
        if places:
            less = self._upload(np.full(len(places), -ONE_OUTPUT, np.int32))
            self._state.token_counts.view(-1).index_add_(0, self._upload(np.array(places)), less)

    def _write(self, row: Tensor, usual: float, exceptions: Mapping[int, float]) -> None:
        row.fill_(usual)
        if exceptions:
            values = self._backend.memory.upload(torch.tensor(list(exceptions.values()), dtype=row.dtype))
            row.index_copy_(0, self._upload(np.array(list(exceptions))), values)

    def _upload(self, x: NDArray[np.generic]) -> Tensor:
        return self._backend.memory.upload(torch.from_numpy(x))


def seeds_at(seed: int, position: int) -> tuple[int, int]:
    """Counter-based random numbers. With no state, a resumed request samples as it would have."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=2 * SEED_BITS // 8).digest()
    return divmod(int.from_bytes(digest, "little"), 1 << SEED_BITS)


def fault_of(error: Exception) -> Fault:
    """The fault that ends a request whose own work raised this, and ends no other."""
    if isinstance(error, GrammarError):
        return Fault(
            f"The output cannot go on under its grammar: {error}. Simplify the grammar or schema.", is_client_error=True
        )
    logger.error("Sampling failed for one request", exc_info=error)
    return Fault("Sampling failed. The server's log has the details.")


def _metadata(sampling: Sampling, vocabulary_size: int) -> SamplingMetadata:
    """All but the seeds, which are new at each position."""
    temperature, top_k = _within_float32(sampling.temperature), min(_top_k(sampling) or math.inf, vocabulary_size)
    return SamplingMetadata(
        has_bias=bool(sampling.logit_bias) or sampling.allowed_token_ids is not None,
        repetition_penalty=_within_float32(sampling.repetition_penalty),
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        inverse_temperature=1 / temperature,
        max_gap=abs(math.log(max(sampling.min_p, _LEAST_WEIGHT))) * temperature,
        top_k=top_k,
        top_p=_within_float32(sampling.top_p),
        seed_low=0,
        seed_high=0,
    )


def _top_k(sampling: Sampling) -> int:
    return sampling.top_k if sampling.temperature else 1


def _within_float32(positive: float) -> float:
    return min(max(positive, 1e-30), 1e30)
