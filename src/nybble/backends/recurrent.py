"""The reference's recurrent operations, each as the step that takes a state from one token to the next.

`scan` gives every sequence the state in its slot of `batch.state_reads`, and stores the state after each token in that
token's slot of `batch.state_writes`. So one forward pass can start from a snapshot, take snapshots, and keep a state
for each draft token, with no copies. A sequence may overwrite the slot that it read. No slot is written twice in a
step, and no sequence reads a slot that another writes.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from nybble.core.batch import NO_SLOT, Batch

UNIT_LENGTH_EPSILON = 1e-6  # Added to the sum of squares of a query or a key of the delta rule.


def scan(step: Callable[..., tuple[Tensor, Tensor]], states: Tensor, batch: Batch, *inputs: Tensor) -> Tensor:
    """Runs `step(state, *rows)`, which returns the next state and an output, on each token's rows of the inputs."""
    assert batch.state_reads is not None and batch.state_writes is not None
    tokens, outputs = zip(batch.state_writes.tolist(), *(x.float() for x in inputs), strict=True), []
    for (new, _), read in zip(batch.lengths, batch.state_reads.tolist(), strict=False):
        state = states.new_zeros(states.shape[1:]) if read == NO_SLOT else states[read]
        for _ in range(new):
            write, *rows = next(tokens)
            state, output = step(state, *rows)
            outputs.append(output.flatten())
            if write != NO_SLOT:
                states[write] = state
    return torch.stack(outputs).to(inputs[0].dtype)


def conv_step(weight: Tensor, earlier: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A depthwise convolution's state is its last inputs, oldest first."""
    window = torch.cat([earlier, x[None]])
    return window[1:], (window * weight).sum(0)


def delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The state maps keys to values. It decays, and then its value for `k` moves a share `beta` of the way to `v`."""
    q, k = (_by_head(x, state) for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(1, keepdim=True) + UNIT_LENGTH_EPSILON) for x in (q, k))
    state = state * decay[:, None, None]
    error = v.view(len(state), 1, -1) - (k * state).sum(1, keepdim=True)
    state = state + k * (beta[:, None, None] * error)
    return state, (q * state).sum(1) * state.shape[1] ** -0.5


def ssm_step(
    skip: Tensor, state: Tensor, x: Tensor, b: Tensor, c: Tensor, decay: Tensor, dt: Tensor
) -> tuple[Tensor, Tensor]:
    """The state decays, takes in `x` through `b`, and is read through `c`."""
    x = x.view(len(state), 1, -1)
    state = state * decay[:, None, None] + _by_head(b, state) * (dt[:, None, None] * x)
    return state, (_by_head(c, state) * state).sum(1) + skip[:, None] * x[:, 0]


def time_steps(dt: Tensor, dt_bias: Tensor) -> Tensor:
    return functional.softplus(dt.float() + dt_bias)


def _by_head(keys: Tensor, state: Tensor) -> Tensor:
    """Gives each head of the state its group's key, as a column."""
    heads, size, _ = state.shape
    groups = len(keys) // size
    return keys.view(groups, 1, size).expand(-1, heads // groups, -1).reshape(heads, size, 1)
