"""Kernels at real shapes, as work that can be timed."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from benchmarks.cuda.recurrent import Convolution, DeltaRule, Ssm, step_of
from nybble.backends.cuda import driver, packing
from nybble.backends.cuda.kernels import attention, mla
from nybble.backends.operands import Expert, LatentHeads
from nybble.backends.registry import create_backend
from nybble.checkpoint.dummy import DummyWeights
from nybble.core.settings import Settings
from nybble.core.specs import AttentionSpec, FloatType, MLAAttentionSpec, WeightSpec
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight
from nybble.planning.devices import assign_devices, detect_host
from nybble.runner.input_batch import InputBatch

Calls = Sequence[Callable[[], Tensor]]

_COLD_BYTES = 512 * 2**20  # Ten times an H100's L2 cache. So much is read before anything is read again.
_ROUNDS, _ROUND_SECONDS = 5, 0.005
_MOST_COPIES = 64
_BLOCK_SIZE = 16


def int4(inputs: int, outputs: int) -> WeightSpec:
    return WeightSpec(inputs=inputs, outputs=outputs, element="int4", group_size=128)


class Bench:
    def __init__(self, dtype: FloatType, *, small: bool) -> None:
        settings = Settings(model="", device="cuda")
        [device] = assign_devices(settings, [detect_host(settings)])
        self.backend, self.gpu, self._dtype, self._small = create_backend(device, dtype), device.gpu, dtype, small
        self._device = self.backend.memory.device

    def seconds(self, calls: Calls) -> float:
        """For one call: the median of some rounds. They are replayed as a graph, so Python's time is left out."""
        replay, result = driver.Recorder().record(lambda: [call() for call in calls][-1])

        def run(times: int) -> float:
            start = time.perf_counter()
            for _ in range(times):
                replay()
            self.backend.memory.download(result.flatten()[:1])()
            return (time.perf_counter() - start) / times

        run(1)
        if not result.isfinite().all():
            raise FloatingPointError("A kernel's result is not finite.")
        times = math.ceil(_ROUND_SECONDS / run(1))
        return statistics.median(run(times) for _ in range(1 if self._small else _ROUNDS)) / len(calls)

    def bandwidth(self) -> float:
        """Of a copy, counting what is read and what is written."""
        x = self._noise(2**10 if self._small else _COLD_BYTES)
        return 2 * x.nbytes / self.seconds([partial(torch.empty_like(x).copy_, x)])

    def products(self, spec: WeightSpec, kernel: str) -> Callable[[int], Calls]:
        """Takes a count of rows. With no `kernel`, a float weight goes straight to cuBLAS."""
        if self._small:
            spec = structs.replace(spec, inputs=128, outputs=64)
        if not kernel:
            first = self._noise(spec.outputs, spec.inputs) / spec.inputs**0.5
            weights = [first.clone() for _ in range(self._copies(first.nbytes))]
            multiply = torch.nn.functional.linear
        else:
            first = self.backend.pack(DummyWeights().weight("", spec, bias=False), kernel)
            copies = range(self._copies(first.nbytes))
            weights = [packing.stack([first]) for _ in copies]
            multiply = self.backend.linear

        def calls(rows: int) -> Calls:
            rows = min(rows, 17) if self._small else rows
            x = self._noise(rows, spec.inputs)
            return [partial(multiply, x, weight) for weight in weights]

        return calls

    def experts(self, count: int, top_k: int, hidden: int, width: int) -> Callable[[int], tuple[Calls, float]]:
        """Takes a count of tokens, which choose at random. Also returns the bytes of weights that a call reads."""
        if self._small:
            count, top_k, hidden, width = 4, 2, 128, 64
        up, down = (
            self.backend.pack(DummyWeights().weight("", int4(*shape), bias=False), "w4a16")
            for shape in ((hidden, width), (width, hidden))
        )
        size = sum(each.nbytes for each in (up, up, down))
        layer = self.backend.pack_experts([Expert(up, up, down)] * count)

        def calls(tokens: int) -> tuple[Calls, float]:
            tokens = 1 if self._small else tokens
            x, weights = self._noise(tokens, hidden), torch.rand(tokens, top_k, device=self._device)
            draws = range(self._copies(size * min(count, tokens * top_k)))
            chosen = [torch.rand(tokens, count).topk(top_k).indices.int().to(self._device) for _ in draws]
            read = statistics.mean(len(each.unique()) for each in chosen)
            return [partial(self.backend.experts, x, each, weights, layer) for each in chosen], size * read

        return calls

    def attention(
        self, spec: AttentionSpec | MLAAttentionSpec, heads: int, sequences: int, context: int, new: int = 1
    ) -> tuple[Calls, int]:
        """Over blocks in a random order. Also returns the bytes of the cache that a call reads."""
        if self._small:
            sequences, context, new = min(sequences, 2), 128 if new > 128 else 32, 128 if new > 128 else min(new, 9)
            heads = spec.heads if isinstance(spec, AttentionSpec) else 1
        blocks, memory = sequences * context // _BLOCK_SIZE, self.backend.memory
        tables = torch.randperm(blocks).view(sequences, -1).tolist()
        chunks = [Chunk(request_id=0, start=context - new, token_ids=[0] * new, blocks=table) for table in tables]
        buffers = InputBatch(
            tokens=sequences * new, sequences=sequences, context_length=context, block_size=_BLOCK_SIZE, memory=memory
        )
        batch = buffers.batch.first(buffers.fill(chunks))
        buffers.send()
        allocate = partial(self.backend.allocate_kv_cache, spec, blocks, _BLOCK_SIZE, self._dtype)
        kv_caches = [allocate()]
        size = kv_caches[0].keys.nbytes + kv_caches[0].values.nbytes
        kv_caches += [allocate() for _ in range(1, self._copies(size))]
        for cache in kv_caches:
            cache.keys.normal_(), cache.values.normal_()
        queries = self._noise(sequences * new, heads, cache.keys.shape[3])
        if isinstance(spec, AttentionSpec):
            return [
                partial(attention.paged_attention, self.gpu, queries, each, batch, 0.08) for each in kv_caches
            ], size
        shape = LatentHeads(cache=spec, qk_nope_head_dim=128, value_size=128, interleaved=True)
        kv_b_proj = self.backend.pack_kv_b_proj(FloatWeight(self._noise(heads * 256, spec.latent_size) / 24), shape)
        attend = partial(mla.attend, self.gpu, self.backend._matmul, self._noise(len(queries), heads, 128), queries)
        return [partial(attend, kv_b_proj, each, batch, 0.08) for each in kv_caches], size

    def recurrent(self, layer: Convolution | DeltaRule | Ssm, sequences: int, new: int = 1) -> tuple[Calls, int]:
        """Each sequence updates its state in place. Also returns the bytes of states that a call reads and writes."""
        if self._small:
            sequences, new = min(sequences, 2), min(new, 17)
            layer = Convolution(64, 4) if isinstance(layer, Convolution) else type(layer)(1, 1, 16, 16)
        batch = step_of([(new, slot, {new: slot}) for slot in range(sequences)], self.backend.memory)
        x, first = self._noise(sequences * new, layer.width), self._noise(sequences, *layer.state_shape).float()
        run = layer.on(self.backend)
        return [partial(run, x, first.clone(), batch) for _ in range(self._copies(first.nbytes))], 2 * first.nbytes

    def _copies(self, size: int) -> int:
        return 1 if self._small else min(_MOST_COPIES, max(2, math.ceil(_COLD_BYTES / size)))

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.backend.dtype, device=self._device)
