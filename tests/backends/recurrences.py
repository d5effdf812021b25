"""The recurrent operations with random weights, each on rows of all its inputs side by side, and steps for them."""

import math

import torch

from nybble.core.step import NO_SLOT, Chunk
from nybble.runner.input_batch import InputBatch


class Conv:
    def __init__(self, channels, length, activation, biased):
        self.width, self.shape, self.activation = channels, (length - 1, channels), activation
        self.weight, self.bias = torch.randn(length, channels) / length, torch.randn(channels) if biased else None

    def __call__(self, backend, x, states, batch):
        return backend.causal_conv1d(x, self.weight, self.bias, self.activation, states, batch)


class DeltaRule:
    def __init__(self, key_heads, heads, key_size, value_size):
        self.widths = [key_heads * key_size] * 2 + [heads * value_size, heads, heads]
        self.width, self.shape = sum(self.widths), (heads, key_size, value_size)
        self.rates, self.dt_bias = -torch.logspace(-2, 0.5, heads), torch.randn(heads)

    def __call__(self, backend, x, states, batch):
        return backend.gated_delta_rule(*x.split(self.widths, 1), self.rates, self.dt_bias, states, batch)


class Ssm:
    def __init__(self, groups, heads, state_size, head_size, dt_limit=(0.0, math.inf)):
        self.widths = [heads * head_size, groups * state_size, groups * state_size, heads]
        self.width, self.shape, self.dt_limit = sum(self.widths), (heads, state_size, head_size), dt_limit
        self.vectors = -torch.logspace(-2, 0.5, heads), torch.randn(heads) - 1, torch.randn(heads)

    def __call__(self, backend, x, states, batch):
        return backend.ssm_scan(*x.split(self.widths, 1), *self.vectors, self.dt_limit, states, batch)


def chunk(tokens, read, writes):
    """`writes` has the slots for the states after so many of the chunk's tokens."""
    start = 0 if read == NO_SLOT else 5
    places = {"state_read": read, "state_writes": {start + length: slot for length, slot in writes.items()}}
    return Chunk(request_id=0, start=start, token_ids=[0] * tokens, blocks=[0], **places)


def buffers_for(tokens, sequences):
    return InputBatch(tokens=tokens, sequences=sequences, context_length=4096, block_size=4096, with_states=True)


def batch_of(chunks):
    """It has spare sequences, which are left over from a step that read slot 0."""
    buffers = buffers_for(sum(len(each.token_ids) for each in chunks) + 3, len(chunks) + 3)
    buffers.fill([chunk(1, 0, {})] * (len(chunks) + 3))
    return buffers.batch.first(buffers.fill(chunks))


def states_for(operation, chunks):
    """Only the slots that are read hold numbers. Nothing uses the first and the last."""
    slots = max(slot for each in chunks for slot in (each.state_read, *each.state_writes.values())) + 2
    states = torch.full((slots, *operation.shape), math.nan)
    for slot in {each.state_read for each in chunks} - {NO_SLOT}:
        states[slot].normal_()
    return states
