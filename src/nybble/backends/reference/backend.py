"""Every operation in plain float32 PyTorch."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from nybble.backends.pages import untouched_zeros
from nybble.backends.protocol import Activation, Forward, Replay
from nybble.backends.threads import torch_threads
from nybble.core.batch import NO_TOKEN, Batch, PagedCache
from nybble.core.plan import CacheSpec, FloatType
from nybble.core.weights import FloatWeight, Weight

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
}


class ReferenceBackend:
    def __init__(self, threads: int = 1) -> None:
        self._threads = threads

    def pack(self, weight: Weight, kernel: str = "reference") -> FloatWeight:
        return FloatWeight(weight.dequantize(), weight.bias)

    def pack_table(self, weight: FloatWeight) -> FloatWeight:
        return self.pack(weight)

    def allocate_cache(self, spec: CacheSpec, blocks: int, block_size: int, dtype: FloatType) -> PagedCache:
        shape = (blocks, block_size, spec.heads, spec.head_size)
        return PagedCache(untouched_zeros(shape, getattr(torch, dtype)), untouched_zeros(shape, getattr(torch, dtype)))

    def embed(self, token_ids: Tensor, table: FloatWeight) -> Tensor:
        return table.values[token_ids].masked_fill_((token_ids == NO_TOKEN)[:, None], 0)

    def linear(self, x: Tensor, weight: FloatWeight) -> Tensor:
        return functional.linear(x, weight.values, weight.bias)

    def linear_rows(self, x: Tensor, table: FloatWeight, rows: Tensor) -> Tensor:
        return functional.linear(x, table.values[rows])

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x.unflatten(1, (-1, len(weight))), [len(weight)], weight, epsilon).flatten(1)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.rms_norm(total, weight, epsilon), total

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, [len(weight)], weight, bias, epsilon)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def rotation(self, positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = positions[:, axes].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * scale

    def rotate_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Tensor, cache: PagedCache, batch: Batch
    ) -> Tensor:
        largest = torch.finfo(cache.keys.dtype).max
        for pages, new in (cache.keys, _rotate(keys, rotation)), (cache.values, values):
            pages.view(-1, new.shape[1])[batch.slots] = new.clamp(-largest, largest).to(pages.dtype)
        return _rotate(queries, rotation)

    def paged_attention(
        self, queries: Tensor, cache: PagedCache, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        _, block_size, _, head_size = cache.keys.shape
        outputs: list[Tensor] = []
        while len(queries):
            sequence = len(outputs)
            new, length = int(batch.query_lengths[sequence]), int(batch.context_lengths[sequence])
            blocks = batch.block_tables[sequence, : math.ceil(length / block_size)]
            q = queries[:new].unflatten(1, (-1, head_size))
            k, v = (pages[blocks].flatten(0, 1)[:length].float() for pages in (cache.keys, cache.values))
            own, other = torch.arange(length - new, length)[:, None], torch.arange(length)
            visible = (other <= own) & (other > own - (window or length))
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
            attended = functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
            outputs.append(attended[0].transpose(0, 1).flatten(1))
            queries = queries[new:]
        return torch.cat(outputs)

    def segment_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Tensor | None, lengths: Tensor, head_size: int
    ) -> Tensor:
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        by_head = (x.unflatten(1, (-1, head_size)).transpose(0, 1)[None] for x in (queries, keys, values))
        segments = zip(*(x.split(lengths.tolist(), 2) for x in by_head), strict=True)
        attended = torch.cat([functional.scaled_dot_product_attention(*segment) for segment in segments], 2)
        return attended[0].transpose(0, 1).flatten(1)

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        best = values.topk(k)
        return best.values, best.indices.int()

    def capture(self, forward: Forward, batch: Batch) -> Replay:
        return lambda tokens: forward(batch.first(tokens))

    def stepping(self) -> AbstractContextManager[None]:
        return torch_threads(self._threads)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, 2)
    first, second = x.unflatten(1, (-1, rotation.shape[1])).chunk(2, 2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 2).flatten(1)
