"""Sequential calibration: runs the calibration set through one decoder block at a time, quantizing it on the way.

Only that block's weights are in memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, groupby, islice
from typing import cast

import torch
from msgspec import structs
from torch import Tensor

from nybble.backends import host
from nybble.backends.base import Backend
from nybble.backends.communicator import Communicator
from nybble.backends.cuda import driver
from nybble.backends.operands import LatentHeads, Packed
from nybble.backends.registry import create_backend, platform_of
from nybble.checkpoint.formats.base import QuantScheme
from nybble.core.batch import KVCache, LayerCache
from nybble.core.devices import Device, Span
from nybble.core.errors import StartupError
from nybble.core.specs import KVCacheSpec, SharedCacheSpec, StateSpec
from nybble.core.step import Chunk
from nybble.core.text import size_text
from nybble.core.weights import join
from nybble.layers.base import Matrix, PackedRun, Units
from nybble.planning.devices import assign_devices, detect_host, measure_free_memory
from nybble.quantize.folding import find_previous_ops
from nybble.quantize.gptq import low_precision_matmuls
from nybble.quantize.paired import BlockWork, NotQuantizedYet, PairedBackend, PairedExperts, PairedWeight
from nybble.quantize.samples import Samples
from nybble.quantize.source import Advance, Layers, QuantizedBlock, SourceModel, weight_count
from nybble.runner.input_batch import InputBatch

_KV_BLOCK_SIZE = 16
_TOKENS_AT_ONCE = 1024


class Calibrator:
    """Holds both models' activations for the calibration set, and takes them through the blocks in order."""

    def __init__(self, source: SourceModel, scheme: QuantScheme, samples: Samples, device: Device) -> None:
        self._source, self._scheme, self._batches = source, scheme, list(_in_batches(samples))
        self._streams: list[Tensor | None] = [None] * len(self._batches)  # The next block's inputs, on the host.
        # On the host too: each batch's KV cache of the layers that later ones read.
        self._shared: dict[int, dict[int, KVCache]] = {layer: {} for layer in _shared_layers(source)}
        self._backend = PairedBackend(device.threads, create_backend(device))
        for layers in source.blocks:
            for _, layer in layers:
                layer.attach(self._backend, cast(Communicator, _OneRank()))

    def quantize_block(self, block: int, advance: Advance) -> QuantizedBlock:
        """Quantizes a block. Each pass gets one weight further, so each is calibrated on the inputs it will have."""
        source, layers = self._source, self._source.blocks[block]
        device = self._backend.memory.device
        work = BlockWork(source, device, self._scheme, find_previous_ops(layers, source), QuantizedBlock(), advance)
        try:
            with self._backend.stepping(), _loaded(layers, work, self._backend):
                while waiting := self._pass(block):
                    waiting.quantize()
        except torch.OutOfMemoryError:
            raise StartupError("The GPU ran out of memory. Close what else uses it, or use --device cpu.") from None
        return work.result

    def _pass(self, block: int) -> PairedWeight | PairedExperts | None:
        """Runs all the batches. Returns the weights that stopped them, or None once they have passed the block."""
        waiting = None
        for number in range(len(self._batches)):
            try:
                with low_precision_matmuls():
                    self._streams[number] = self._forward(block, number).cpu()
            except NotQuantizedYet as stop:
                waiting = stop.weights
        return waiting

    def _forward(self, block: int, number: int) -> Tensor:
        """Runs a batch through one block. Each sample is in it twice, once for each model."""
        backend, decoder, free = self._backend, self._source.model.model, count()
        samples, stream = self._batches[number], self._streams[number]
        chunks = [
            Chunk(request_id=0, start=0, token_ids=each, blocks=list(islice(free, -(-len(each) // _KV_BLOCK_SIZE))))
            for each in 2 * samples
        ]
        buffers = InputBatch(
            tokens=2 * sum(map(len, samples)),
            sequences=len(chunks),
            context_length=max(map(len, samples)),
            block_size=_KV_BLOCK_SIZE,
            with_states=True,
            memory=backend.memory,
        )
        buffers.fill(chunks)
        buffers.send()
        batch = replace(buffers.batch, hidden_states=None if stream is None else backend.memory.upload(stream))
        cache = self._cache(block, number, next(free))
        after: Tensor = decoder.forward(batch, [cache], (block, block + 1))
        if block in self._shared and isinstance(cache, KVCache):
            self._shared[block][number] = KVCache(cache.keys.cpu(), cache.values.cpu())
        return after

    def _cache(self, block: int, number: int, kv_blocks: int) -> LayerCache:
        """Each sample is one chunk, so no recurrent state is read or written. The slot only gives its shape."""
        spec = self._source.caches[block]
        if isinstance(spec, SharedCacheSpec):
            kept = self._shared[spec.layer][number]
            return KVCache(*map(self._backend.memory.upload, (kept.keys, kept.values)))
        if isinstance(spec, KVCacheSpec):
            return self._backend.allocate_kv_cache(spec, kv_blocks, _KV_BLOCK_SIZE, "float32")
        return self._backend.allocate_states(spec, 1) if isinstance(spec, StateSpec) else None


def _shared_layers(source: SourceModel) -> set[int]:
    return {spec.layer for spec in source.caches if isinstance(spec, SharedCacheSpec)}


def _in_batches(samples: Samples) -> Iterator[Samples]:
    batch: Samples = []
    for sample in samples:
        if sum(map(len, batch)) + len(sample) > _TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(sample)
    yield batch


@contextmanager
def _loaded(layers: Layers, work: BlockWork, backend: Backend) -> Iterator[None]:
    """Gives a block's layers their weights, and then deletes whatever `load` added. Only the decoder is run."""
    run = [(path, layer, set(vars(layer))) for path, layer in layers if path.startswith("model")]
    for path, layer, _ in run:
        layer.load(path, _BlockLoader(work, backend))
    yield
    for _, layer, unloaded in run:
        for name in vars(layer).keys() - unloaded:
            delattr(layer, name)


class _BlockLoader:
    """The `WeightLoader` that gives a `PairedWeight` for each matrix to be quantized."""

    num_shards = 1

    def __init__(self, work: BlockWork, backend: Backend) -> None:
        self._work, self._source, self._backend = work, work.source, backend

    def outputs(self, matrix: Matrix) -> Span:
        return 0, matrix.outputs

    def span_of(self, units: Units) -> Span:
        return 0, units.number

    def linears(self, matrices: list[Matrix]) -> list[PackedRun]:
        runs = (list(run) for _, run in groupby(matrices, self._source.is_quantized))
        return [PackedRun(self._joined(run), [matrix.outputs for matrix in run]) for run in runs]

    def _joined(self, matrices: list[Matrix]) -> Packed:
        if self._source.is_quantized(matrices[0]):
            return PairedWeight(matrices, self._work)
        return self._backend.pack(join(list(map(self._source.read, matrices))), "reference")

    def table(self, matrix: Matrix) -> Packed:
        return self._source.read(matrix)

    def shortlist(self, matrix: Matrix) -> None:
        return None

    def kv_b_proj(self, matrix: Matrix, heads: LatentHeads) -> Packed:
        return self._backend.pack_kv_b_proj(self._source.read(matrix), heads)

    def optional_vector(self, name: str, size: int) -> Tensor | None:
        return None  # Only formats that are never quantized again have any.

    def vector(self, name: str, size: int | tuple[int, ...]) -> Tensor:
        return self._backend.memory.upload(self._source.vector(name).float())


class _OneRank:
    """The communicator of a rank that holds the whole model."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x


def choose_device(source: SourceModel, tokens: int) -> Device:
    """Picks an NVIDIA GPU or the CPU, and refuses if a block would not fit. An NPU has no Cholesky factorization."""
    asked, here = source.settings.device_kind, host.describe()
    threads = min(here.cores, torch.get_num_threads())  # The second follows OMP_NUM_THREADS.
    device = Device(kernels="reference", threads=threads, free_bytes=here.free_bytes)
    if asked == "cuda" or (asked is None and driver.count_gpus()):
        gpu = assign_devices(source.settings, [detect_host(source.settings)])[0].gpu
        device = measure_free_memory(Device(kind="cuda", kernels="reference", gpu=gpu, threads=threads, free_bytes=0))
    if source.has_states:
        kernels = platform_of(device.kind).select_kernels(source.settings, [here], [device.gpu] if device.gpu else [])
        device = structs.replace(device, kernels=kernels)
    streams, block = _stream_bytes(source, tokens), _block_bytes(source)
    if device.gpu and block > device.free_bytes:
        raise StartupError(
            f"Calibrating one layer needs about {size_text(block)}, and the {device.gpu.name} has "
            f"{size_text(device.free_bytes)} free. Use --device cpu, or --method rtn."
        )
    if (on_host := streams + (0 if device.gpu else block)) > here.free_bytes:
        raise StartupError(
            f"Calibrating needs about {size_text(on_host)}, {size_text(streams)} of it for the text's activations, "
            f"and {size_text(here.free_bytes)} is free. Lower --samples, or use --method rtn."
        )
    return device


def _stream_bytes(source: SourceModel, tokens: int) -> int:
    """The host's memory for both models' residual streams and shared caches, and for two copies of experts' inputs."""
    shared = (source.caches[layer] for layer in _shared_layers(source))
    width = source.model.stream_width(0) + sum(spec.width for spec in shared if isinstance(spec, KVCacheSpec))
    return 2 * tokens * (width + 2 * source.has_experts * source.model.config.hidden_size) * 4


def _block_bytes(source: SourceModel) -> int:
    """The memory for a block's weights before and after, copies of the largest and of its Hessian, and one pass."""
    blocks = [source.quantized_in(layers) for layers in source.blocks]
    matrices = [matrix for block in blocks for matrix in block]
    widest, largest = max(each.inputs for each in matrices), max(weight_count([each]) for each in matrices)
    weights = max(map(weight_count, blocks)) * (2 * source.float_type.itemsize + 1)
    return weights + 4 * (5 * widest**2 + 12 * largest + 8 * _TOKENS_AT_ONCE * widest)
