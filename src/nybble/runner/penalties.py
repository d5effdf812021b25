"""The masks, biases and penalties that one request puts on its logits."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from nybble.core.messages import Request

_LARGEST = torch.finfo(torch.float32).max


class Penalties:
    def __init__(self, request: Request) -> None:
        self._sampling = sampling = request.sampling
        self._allowed = None if sampling.allowed_token_ids is None else _indices(sampling.allowed_token_ids)
        self._biased = _indices(sampling.logit_bias)
        self._biases = torch.tensor(list(sampling.logit_bias.values()), dtype=torch.float32)
        self._stops = _indices([*sampling.stop_token_ids, *sampling.end_token_ids])
        self._seen = {*request.prompt, *request.output} if sampling.repetition_penalty != 1 else set()
        self._output = list(request.output)
        self._counts = Counter(request.output)
        self._word_ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *beginning, last in sampling.bad_words:
            self._word_ends[tuple(beginning)].append(last)
        self._beginning_lengths = {len(beginning) for beginning in self._word_ends}

    def record(self, token_id: int) -> None:
        self._output.append(token_id)
        self._seen.add(token_id)
        self._counts[token_id] += 1

    def apply(self, logits: Tensor) -> None:
        """Changes `logits` in place. The order is vLLM's."""
        sampling = self._sampling
        if self._allowed is not None:
            kept = logits[self._allowed]
            logits.fill_(-math.inf)[self._allowed] = kept
        if sampling.logit_bias:
            logits[self._biased] += self._biases
        if sampling.repetition_penalty != 1:
            seen = _indices(self._seen)
            old = logits[seen].double()
            new = torch.where(old > 0, old / sampling.repetition_penalty, old * sampling.repetition_penalty)
            # However extreme the penalty, a finite logit stays finite.
            logits[seen] = torch.where(old.isfinite(), new.clamp(-_LARGEST, _LARGEST), old).float()
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = _indices(self._counts.values()).float()
            logits[_indices(self._counts)] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        if len(self._output) < sampling.min_tokens:
            logits[self._stops] = -math.inf
        for length in self._beginning_lengths:
            if length <= len(self._output) and (ends := self._word_ends.get(self._last(length))):
                logits[ends] = -math.inf

    def _last(self, length: int) -> tuple[int, ...]:
        return tuple(self._output[len(self._output) - length :])


def _indices(values: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int64))
