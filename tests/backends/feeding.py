"""Feeds sequences to attention as a scheduler might."""

import math
import random

import pytest
import torch

from nybble.backends.ascend.limits import BLOCK_SIZE
from nybble.backends.host import instruction_sets
from nybble.core.step import Chunk
from nybble.runner.input_batch import InputBatch
from tests.backends.on_gpu import OnNpu

MOST_EMULATED_PRODUCTS = 10**7  # Each vector of them is a trap.


def is_emulated(backend):
    module_name = getattr(getattr(backend, "_module", None), "__name__", "")
    return module_name.endswith("vnni") and module_name.partition("._")[2].replace("_", "-") not in instruction_sets()


def feed(backend, attend, sequences, spec, rotary_size, *, block_size=16, dtype="float32", chunks=(10**6,)):
    """Feeds the sequences side by side, in chunks of random sizes, through a shuffled cache that is full of NaN."""
    products = sum(len(sequence) * sequence.numel() for sequence in sequences)
    if dtype.startswith("int") and products > MOST_EMULATED_PRODUCTS and is_emulated(backend):
        pytest.skip("too long for emulated VNNI")
    chance, block_size = random.Random(0), BLOCK_SIZE if isinstance(backend, OnNpu) else block_size
    needs = [math.ceil(len(sequence) / block_size) for sequence in sequences]
    free = random.Random(0).sample(range(sum(needs)), sum(needs))  # So the chunks do not depend on the block size.
    tables = [[free.pop() for _ in range(need)] for need in needs]
    cache = backend.allocate_kv_cache(spec, sum(needs), block_size, dtype)
    for pages in (cache.keys, cache.values) if cache.scales is None else (cache.scales,):
        pages.fill_(math.nan)
    lengths = [len(sequence) for sequence in sequences]
    buffers = InputBatch(tokens=sum(lengths), sequences=9, context_length=max(lengths), block_size=block_size)
    frequencies = 1000 ** -torch.linspace(0, 1, rotary_size // 2)
    axes = torch.zeros(len(frequencies), dtype=torch.int32)
    outputs = [[] for _ in sequences]
    done = [0] * len(sequences)
    while done != lengths:
        sizes = {i: min(chance.choice(chunks), n - done[i]) for i, n in enumerate(lengths) if done[i] < n}
        step = [Chunk(request_id=i, start=done[i], token_ids=[0] * n, blocks=tables[i]) for i, n in sizes.items()]
        batch = buffers.batch.first(buffers.fill(step))
        x = torch.cat([sequences[i][done[i] : done[i] + n] for i, n in sizes.items()])
        y = attend(x, backend.cos_sin(batch.positions, axes, frequencies, 1.1), cache, batch)
        for i, part in zip(sizes, y.split(list(sizes.values())), strict=True):
            outputs[i].append(part)
            done[i] += len(part)
    return [torch.cat(parts) for parts in outputs]
