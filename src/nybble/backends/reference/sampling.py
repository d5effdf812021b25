"""Sampling a card's rows, by sorting them."""

import math

import torch
from torch import Tensor

from nybble.backends import draws

_LARGEST = torch.finfo(torch.float32).max


def draw(logits: Tensor, marks: Tensor, biases: Tensor, options: Tensor) -> Tensor:
    repetition, frequency, presence, masks_stops, sharpness, reach, top_k, top_p, chance = options.split(1, 1)
    logits, counts = logits + biases, marks // draws.ONCE
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition).clamp(-_LARGEST, _LARGEST)
    logits = torch.where(((marks & draws.SEEN != 0) | (counts > 0)) & logits.isfinite(), repeated, logits)
    logits -= counts * frequency + (counts > 0) * presence
    logits.masked_fill_((biases == -math.inf) | ((marks & draws.STOP != 0) & (masks_stops != 0)), -math.inf)

    best = logits.amax(1, keepdim=True)
    gaps = (best - logits).nan_to_num(0, math.inf)
    rising = gaps.sort().values
    cut = reach.minimum(rising.gather(1, top_k.long() - 1))

    def running_weight(gaps: Tensor, cut: Tensor) -> Tensor:
        return torch.where(gaps <= cut, (-gaps * sharpness).exp(), 0).cumsum(1, dtype=torch.float64)

    running = running_weight(rising, cut)
    cut = cut.minimum(rising.gather(1, torch.searchsorted(running, top_p * running[:, -1:])))
    running = running_weight(gaps, cut)
    drawn = torch.searchsorted(running, chance.clamp(min=1e-30) * running[:, -1:])
    tokens = torch.where(top_k == 1, logits.argmax(1, keepdim=True), drawn)
    fault = torch.where(best == -math.inf, draws.NO_TOKEN_LEFT, draws.NOT_FINITE)
    return torch.where(best.isfinite(), tokens, fault).squeeze(1).int()
