"""The recurrences over many tokens at once, in PyTorch's float32 operators. Each is a `Recurrence` of segments.py.

The vendor's delta rule keeps its states in bfloat16 on these NPUs, and its convolution is for later ones.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from nybble.backends.ascend import limits
from nybble.backends.recurrent import UNIT_LENGTH_EPSILON

_LEAST_LOG_DECAY = -40  # Nothing is left after it. A lower one would cost the running sums their precision.


def convolve(
    weight: Tensor, finish: Callable[[Tensor], Tensor], earlier: Tensor, x: Tensor, is_token: Tensor
) -> tuple[Tensor, Tensor]:
    """A sum of shifted copies of the inputs. `is_token` is 1, or 0 for padding."""
    window, tokens = torch.cat([earlier, x], 1), x.shape[1]
    y = x * weight[-1]
    for shift in range(len(weight) - 1):
        y.addcmul_(window[:, shift : shift + tokens], weight[shift])
    if tokens == 1:
        return window[:, 1:], finish(y)
    last = is_token.sum(1, keepdim=True).long() + torch.arange(earlier.shape[1], device=x.device)[:, None]
    return window.gather(1, last.expand_as(earlier)), finish(y)


def delta_rule(
    state: Tensor, v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    size = state.shape[2]
    q, k = (x.unflatten(2, (-1, size)) for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(3, keepdim=True) + UNIT_LENGTH_EPSILON) for x in (q, k))
    return _linear_attention(state, q * size**-0.5, k, v.unflatten(2, (state.shape[1], -1)), log_decay, beta)


def selective_scan(
    skip: Tensor, state: Tensor, x: Tensor, b: Tensor, c: Tensor, log_decay: Tensor, dt: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba-2's scan is linear attention, with C for queries and B for keys: the state space duality (SSD)."""
    x, (b, c) = x.unflatten(2, (state.shape[1], -1)), (each.unflatten(2, (-1, state.shape[2])) for each in (b, c))
    state, y = _linear_attention(state, c, b, x * dt[..., None], log_decay, None)
    return state, torch.addcmul(y, x, skip[:, None])


def _linear_attention(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The state decays, takes in the outer product of `k` and `v`, and is read by `q`.

    With `beta` it is the delta rule, which takes in that share of what the state lacks of `v`. Inputs and outputs are
    [segments, tokens, heads, size], and the two gates have no last axis.
    """
    segments, tokens, heads, _ = v.shape
    length = min(tokens, limits.SCAN_CHUNK)

    def by_chunk(x: Tensor) -> Tensor:
        """Returns [chunks, segments * heads, tokens, size], in which the heads of a group each have its values."""
        x = x.unflatten(1, (-1, length)).permute(1, 0, 3, 2, 4)[:, :, :, None]
        return x.expand(-1, -1, -1, heads // x.shape[2], -1, -1).flatten(1, 3)

    inputs = [by_chunk(x) for x in (q, k, v, *(gate[..., None] for gate in (log_decay, beta) if gate is not None))]
    matrices = state.view(-1, *state.shape[2:])
    y = _one_token(matrices, *(x[0] for x in inputs)) if tokens == 1 else _chunkwise(matrices, *inputs)
    return state, y.view(-1, segments, heads, length, y.shape[-1]).permute(1, 0, 3, 2, 4).flatten(1, 2)


def _one_token(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None) -> Tensor:
    state *= log_decay.exp()
    state.addcmul_(k.mT, v if beta is None else beta * (v - k @ state))
    return q @ state


def _chunkwise(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None) -> Tensor:
    """Attention within all chunks at once, and then a recurrence from chunk to chunk, which updates `state`."""
    # A masked product would carry NaN to earlier tokens. So it is taken out, and put back from its token onwards.
    total = k.sum(3, keepdim=True) + v.sum(3, keepdim=True) + (log_decay if beta is None else log_decay + beta)
    spoiled = (0 * total).cumsum(2)
    k, v, log_decay = (x.nan_to_num(0, 0, 0) for x in (k, v, log_decay.clamp(min=_LEAST_LOG_DECAY)))

    sums = log_decay.cumsum(2)
    between, from_start = (sums - sums.mT).exp_().tril_(), sums.exp()
    recalled = None
    if beta is not None:
        # The WY representation (Yang et al., 2024): a chunk takes in v - recalled @ state, as if it had no delta rule.
        beta = beta.nan_to_num(0, 0, 0)
        mixing = _inverse((k @ k.mT).mul_(between).mul_(beta)) * beta.mT
        v, recalled = mixing @ v, mixing @ (k * from_start)
    scores, q, k = (q @ k.mT).mul_(between), q * from_start, k * between[:, :, -1, :, None]
    whole_decay, outputs = from_start[:, :, -1:] + spoiled[:, :, -1:], []
    for chunk in range(len(v)):
        taken = v[chunk] if recalled is None else torch.baddbmm(v[chunk], recalled[chunk], state, alpha=-1)
        outputs.append((q[chunk] @ state).baddbmm_(scores[chunk], taken))
        state.mul_(whole_decay[chunk]).baddbmm_(k[chunk].mT, taken)
    return torch.stack(outputs).add_(spoiled)


def _inverse(lower: Tensor) -> Tensor:
    """Inverts the identity plus what `lower` has below its diagonal, by blockwise inversion in blocks of 2, 4, 8...

    The Neumann series takes as few products, but its terms outgrow float32's precision where keys repeat.
    """
    identity, corners = _block_masks(lower.shape[-1], lower.device)
    inverse = identity - lower * corners[0]
    for corner in corners[1:]:
        inverse -= inverse @ (lower * corner) @ inverse
    return inverse


@cache
def _block_masks(size: int, device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """The identity, and for each size of block on the diagonal, the blocks' lower left quarters."""
    rows = torch.arange(size, dtype=torch.int32, device=device)
    halves = (rows // 2**level for level in range(size.bit_length() - 1))
    corners = [(half[:, None] == half + 1) & (half % 2 == 0) for half in halves]
    return (rows[:, None] == rows).float(), [corner.float() for corner in corners]
