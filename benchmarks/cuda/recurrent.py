"""The recurrent operations with made-up parameters, all in one form: from a row of inputs and states to outputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.backends.base import Backend
from nybble.backends.memory import Memory
from nybble.core.batch import Batch
from nybble.core.step import Chunk
from nybble.runner.input_batch import InputBatch
from nybble.runner.kernel_tests import noise

Operation = Callable[[Tensor, Tensor, Batch], Tensor]


class Convolution(NamedTuple):
    width: int
    length: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.length - 1, self.width

    def on(self, backend: Backend) -> Operation:
        weight, bias = map(backend.memory.upload, (noise(self.width, self.length), noise(self.width, seed=1)[0]))
        return lambda x, states, batch: backend.causal_conv1d(x, weight, bias, "silu", states, batch)


class Scan(NamedTuple):
    heads: int
    groups: int  # Of heads that share their keys.
    key_size: int
    value_size: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_size, self.value_size

    @property
    def widths(self) -> list[int]:
        """Of the values, the keys, the queries, the time steps and the delta rule's beta."""
        return [self.heads * self.value_size, *[self.groups * self.key_size] * 2, self.heads, self.heads]

    @property
    def width(self) -> int:
        return sum(self.widths)

    def parameters(self, backend: Backend) -> list[Tensor]:
        """The rates, the time steps' bias and the skip. The first head remembers long, and the last forgets fast."""
        return [backend.memory.upload(x) for x in (-torch.logspace(-2, 0.5, self.heads), *noise(self.heads, 2))]


class DeltaRule(Scan):
    def on(self, backend: Backend) -> Operation:
        rates, dt_bias, _ = self.parameters(backend)

        def run(x: Tensor, states: Tensor, batch: Batch) -> Tensor:
            values, keys, queries, dt, beta = x.split(self.widths, 1)
            return backend.gated_delta_rule(queries, keys, values, dt, beta, rates, dt_bias, states, batch)

        return run


class Ssm(Scan):
    def on(self, backend: Backend) -> Operation:
        rates, dt_bias, skip = self.parameters(backend)

        def run(x: Tensor, states: Tensor, batch: Batch) -> Tensor:
            values, b, c, dt, _ = x.split(self.widths, 1)
            return backend.ssm_scan(values, b, c, dt, rates, dt_bias, skip, (0.0, math.inf), states, batch)

        return run


def step_of(
    sequences: Sequence[tuple[int, int, dict[int, int]]], memory: Memory, tokens: int = 0, seats: int = 0
) -> Batch:
    """Each sequence is its new tokens, the slot that it reads, and the slots that it writes after so many tokens."""
    chunks = [
        Chunk(request_id=0, start=0, token_ids=[0] * new, blocks=[0], state_read=read, state_writes=writes)
        for new, read, writes in sequences
    ]
    tokens, seats = tokens or sum(new for new, _, _ in sequences), seats or len(sequences)
    buffers = InputBatch(
        tokens=tokens, sequences=seats, context_length=tokens, block_size=tokens, with_states=True, memory=memory
    )
    buffers.fill(chunks)
    buffers.send()
    return buffers.batch
