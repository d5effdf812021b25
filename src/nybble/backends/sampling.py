"""The state and options of the `sample` operation, and its reference, which the C++ and Triton kernels follow.

The draw is the Gumbel-max trick, in the form of a race: each token has an exponential waiting time, which is divided
by its probability, and the soonest wins. So the winner depends on no sum over the vocabulary, and the logits of tokens
that are far behind need not be exact.

Sampling needs nothing from the host that depends on the token before, so it can be queued before that is known.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

NOT_FINITE, NO_TOKEN_LEFT = -1, -2  # What `sample` returns in place of a token.
IN_PROMPT, ONE_OUTPUT = 1, 2  # A token's count is ONE_OUTPUT for each time that it was sampled, plus any IN_PROMPT.
SEED_BITS = 24  # As many as float32 holds.
MIXERS = 0x7FEB352D, 0x21F0AAAD, 0x735A2D97  # Of the hash, from Chris Wellons's search for integer hashes.
TO_UNIT = 2.0**-31 * (1 - 2.0**-23)  # Takes 31 bits to less than 1, even after rounding.
_LARGEST = torch.finfo(torch.float32).max


class SamplerState(NamedTuple):
    """What a device keeps for sampling, with a row for each running request's slot."""

    token_counts: Tensor  # [slots, vocabulary], int32. A row is used only if its request has a penalty.
    logit_bias: Tensor  # [slots, vocabulary], float32. A row is used only with `has_bias`. Minus infinity forbids.
    last_tokens: Tensor  # [slots], int32: the token that was sampled last.


class SamplingMetadata(NamedTuple):
    """The options for one row of logits, as a row of float32, in the order in which they apply."""

    has_bias: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    inverse_temperature: float
    max_gap: float  # Min-p, as how far below the largest logit a token's may be.
    top_k: float  # 1 is greedy, and takes the first of equals. Otherwise equals stay or go together, as for top-p.
    top_p: float
    seed_low: float  # Two integers of SEED_BITS bits each, which give every token its random number.
    seed_high: float


class ExactLogits(NamedTuple):
    """What gives the logits that a shortlist only estimates."""

    hidden: Tensor
    table: Any  # The LM head, as its back end has packed it.
    soft_cap: float | None = None


def apply_penalties(logits: Tensor, slots: Tensor, metadata: Tensor, state: SamplerState) -> Tensor:
    """Returns the logits after the bias, and the repetition, frequency and presence penalties. The order is vLLM's."""
    has_bias, repetition, frequency, presence, *_ = metadata.split(1, 1)
    bias, counts = state.logit_bias[slots].where(has_bias != 0, 0), state.token_counts[slots]
    logits, outputs = (logits + bias).masked_fill(bias == -math.inf, -math.inf), counts // ONE_OUTPUT
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition).clamp(-_LARGEST, _LARGEST)
    logits = torch.where((counts > 0) & logits.isfinite(), repeated, logits)
    return torch.where(outputs > 0, logits - (outputs * frequency + presence), logits)


def waiting_times(seed_low: Tensor, seed_high: Tensor, size: int) -> Tensor:
    """An exponential random number for each row and token, from a hash of 32 bits."""

    def folded(x: Tensor, bits: int) -> Tensor:
        return x ^ (x >> bits & (1 << 32 - bits) - 1)

    x = (torch.arange(size, dtype=torch.int32, device=seed_low.device) + seed_low.int()) * MIXERS[0]
    x = (folded(x, 16) + seed_high.int()) * MIXERS[1]
    x = folded(folded(x, 15) * MIXERS[2], 15) & 2**31 - 1
    return -((x.float() + 0.5) * -TO_UNIT).log1p()


def sample(logits: Tensor, slots: Tensor, metadata: Tensor, state: SamplerState) -> Tensor:
    """Sorts each row, to find the cut that min-p, top-k and top-p make in the logits' gaps to the largest."""
    _, repetition, frequency, presence, inverse_temperature, max_gap, top_k, top_p, low, high = metadata.split(1, 1)
    logits = apply_penalties(logits, slots, metadata, state)
    best = logits.amax(1, keepdim=True)
    gaps = (best - logits).nan_to_num(0, math.inf)
    rising = gaps.sort().values
    cut = max_gap.minimum(rising.gather(1, top_k.long() - 1))

    def weights_within(gaps: Tensor, cut: Tensor) -> Tensor:
        return torch.where(gaps <= cut, (-gaps * inverse_temperature).exp(), 0)

    weights = weights_within(rising, cut)
    running = torch.where(weights > 0, weights.cumsum(1), -1)  # A GPU's running sums may fall a little.
    nucleus_end = (running >= top_p * running.amax(1, keepdim=True)).float().argmax(1, keepdim=True)
    cut = torch.where(top_p < 1, cut.minimum(rising.gather(1, nucleus_end)), cut)
    del weights, running, rising
    speeds = weights_within(gaps, cut) / waiting_times(low, high, logits.shape[1])
    tokens = torch.where(top_k == 1, logits, speeds).argmax(1, keepdim=True)
    tokens = tokens.where(best.isfinite(), torch.where(best == -math.inf, NO_TOKEN_LEFT, NOT_FINITE))[:, 0].int()

    has_penalties = ((repetition != 1) | (frequency != 0) | (presence != 0))[:, 0]
    state.last_tokens[slots] = tokens.clamp(min=0)
    state.token_counts[slots, tokens.clamp(min=0)] += has_penalties.int() * ONE_OUTPUT
    return tokens
