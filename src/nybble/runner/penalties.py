"""The masks, biases and penalties that one request puts on its logits."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from nybble.core.messages import Request

_LARGEST = torch.finfo(torch.float32).max


class BadWords:
    def __init__(self, request: Request) -> None:
        self.output = list(request.output)
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *beginning, last in request.sampling.bad_words:
            self._ends[tuple(beginning)].append(last)
        self._beginning_lengths = {len(beginning) for beginning in self._ends}

    def forbidden(self) -> list[int]:
        """The tokens that would complete one after `output`."""
        size = len(self.output)
        beginnings = (tuple(self.output[size - length :]) for length in self._beginning_lengths if length <= size)
        return [end for beginning in beginnings for end in self._ends.get(beginning, ())]


class Window:
    """The last tokens of a request, for penalties that count only those, as llama.cpp's do."""

    def __init__(self, request: Request) -> None:
        self._size = request.sampling.penalty_window
        self.tokens = deque((request.prompt + request.output)[-self._size :])
        self._start = len(request.prompt) + len(request.output) - len(self.tokens)

    @property
    def end(self) -> int:
        return self._start + len(self.tokens)

    def slide_to(self, position: int) -> list[int]:
        """Drops and returns the tokens that do not count for the draw at that position."""
        count = max(0, position - self._size - self._start)
        self._start += count
        return [self.tokens.popleft() for _ in range(count)]


class Penalties:
    def __init__(self, request: Request) -> None:
        self._sampling = sampling = request.sampling
        self._allowed = None if sampling.allowed_token_ids is None else _indices(sampling.allowed_token_ids)
        self._biased = _indices(sampling.logit_bias)
        self._biases = torch.tensor(list(sampling.logit_bias.values()), dtype=torch.float32)
        self._stops = _indices([*sampling.stop_token_ids, *sampling.end_token_ids])
        self._bad_words = BadWords(request)
        self._window = Window(request) if sampling.penalty_window else None
        self._counts = Counter(self._window.tokens if self._window else request.output)
        self._seen = set(self._counts)
        if sampling.repetition_penalty != 1 and not self._window:
            self._seen.update(request.prompt)

    def record(self, token_id: int) -> None:
        self._bad_words.output.append(token_id)
        self._seen.add(token_id)
        self._counts[token_id] += 1
        if self._window:
            self._window.tokens.append(token_id)
            for old in self._window.slide_to(self._window.end):
                self._counts[old] -= 1
                if not self._counts[old]:
                    del self._counts[old]
                    self._seen.remove(old)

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
        if len(self._bad_words.output) < sampling.min_tokens:
            logits[self._stops] = -math.inf
        if forbidden := self._bad_words.forbidden():
            logits[forbidden] = -math.inf


def _indices(values: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int64))
