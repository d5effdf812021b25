"""The model loader: one rank's weights are read, sharded, fused and packed, a layer at a time."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace

import torch
from msgspec import msgpack
from torch import Tensor
from xxhash import xxh3_128

from nybble.backends.base import Backend
from nybble.backends.communicator import Communicator
from nybble.backends.operands import LatentHeads, Packed
from nybble.backends.registry import kernels_of
from nybble.checkpoint.reader import Checkpoint
from nybble.core.devices import Span
from nybble.core.errors import StartupError
from nybble.core.plan import Plan, RankPlan, WeightShard
from nybble.core.specs import WeightSpec
from nybble.core.weights import FloatWeight, IntegerWeight, Weight, join
from nybble.layers.base import Layer, Matrix, PackedRun, Shortlist, Units, find_layers
from nybble.models.base import Model
from nybble.planning.partition import split_units
from nybble.runner.self_check import check_linear


def load_weights(
    model: Model,
    checkpoint: Checkpoint,
    plan: Plan,
    rank: int,
    backend: Backend,
    communicator: Communicator,
    on_layer: Callable[[str], None] = lambda path: None,
) -> bytes:
    """Gives the layers their weights. Returns a digest of the config and of every value that this rank has read."""
    loader = _RankLoader(checkpoint, plan.ranks[rank], plan.layout.shards, plan.ties, backend)
    model.limit_context(plan.limits.context_length)
    for path, layer in find_layers(model, Layer):
        layer.attach(backend, communicator)
        if model.layer_of(path) in range(*plan.ranks[rank].layers):
            on_layer(path)
            layer.load(path, loader)
    checkpoint.refuse_changes()
    return xxh3_128(msgpack.encode((model.config, loader.digests), order="deterministic")).digest()


class _RankLoader:
    """The `WeightLoader` of one rank."""

    def __init__(
        self, checkpoint: Checkpoint, plan: RankPlan, shards: int, ties: dict[str, str], backend: Backend
    ) -> None:
        self.num_shards = shards
        self._checkpoint, self._plan, self._ties, self._backend = checkpoint, plan, ties, backend
        self._shards = {name: shard for shard in plan.weights for name in shard.names}
        self._round = kernels_of(plan.device).create_rounder(plan.device)
        self._tables: dict[str, Packed] = {}
        self._checked: set[tuple[str, WeightSpec, int, bool]] = set()
        self.digests: dict[str, bytes] = {}  # By name in the checkpoint.

    def outputs(self, matrix: Matrix) -> Span | None:
        shard = self._shards.get(matrix.name)
        return shard.part.outputs if shard else None

    def span_of(self, units: Units) -> Span:
        return split_units(units, self._plan.place.shard, self.num_shards)

    def linears(self, matrices: list[Matrix]) -> list[PackedRun]:
        runs: list[tuple[Matrix, list[Weight]]] = []
        for matrix in matrices:
            weight = self._read(matrix, self._shards[matrix.name])
            if runs and runs[-1][1][0].can_join(weight):
                runs[-1][1].append(weight)
            else:
                runs.append((matrix, [weight]))
        return [
            PackedRun(self._pack(join(parts), first, self._shards[first.name]), [part.outputs for part in parts])
            for first, parts in runs
        ]

    def table(self, matrix: Matrix) -> Packed:
        if (source := self._source(matrix)) not in self._tables:
            self._tables[source] = self._read_table(matrix, self._shards[matrix.name])
        return self._tables[source]

    def shortlist(self, matrix: Matrix) -> Shortlist | None:
        if not (shard := self._plan.shortlist):
            return None
        own, whole = self.table(matrix), self._plan.whole_head
        copy = self._backend.copy_head(own, shard.spec.group_size)
        return Shortlist(copy, self._read_table(matrix, whole) if whole else own)

    def kv_b_proj(self, matrix: Matrix, heads: LatentHeads) -> Packed:
        shard = self._shards[matrix.name]
        weight = self._read(matrix, shard)
        if weight.bias is not None:
            raise StartupError(f"{matrix.name} has a bias, which latent attention cannot use. Quantize it again.")
        assert isinstance(weight, FloatWeight)
        return self._backend.pack_kv_b_proj(weight, heads)

    def vector(self, name: str, size: int | tuple[int, ...]) -> Tensor:
        values = self._checkpoint.read_vector(name, size)
        self.digests[name] = _digest(values)
        return self._backend.memory.upload(values)

    def optional_vector(self, name: str, size: int) -> Tensor | None:
        is_needed = self._checkpoint.has_added(name) and self._checkpoint.read_vector(name, size).any()
        return self.vector(name, size) if is_needed else None

    def _source(self, matrix: Matrix) -> str:
        return self._ties.get(matrix.name, matrix.name)

    def _read(self, matrix: Matrix, shard: WeightShard) -> Weight:
        shape = matrix.stored_inputs, matrix.outputs, matrix.bias
        source = self._source(matrix)
        weight = self._checkpoint.read_linear(source, *shape, shard.part, fused=matrix.fused)
        self.digests[source] = _digest(weight)
        if not shard.has_bias:
            weight = replace(weight, bias=None)
        if shard.spec.is_integer and not isinstance(weight, IntegerWeight):
            return self._round(weight, shard.spec.bits, shard.spec.group_size)
        if shard.spec.is_float and not isinstance(weight, FloatWeight):
            return FloatWeight(weight.dequantize().to(getattr(torch, shard.spec.element)), weight.bias)
        return weight

    def _read_table(self, matrix: Matrix, shard: WeightShard) -> Packed:
        weight = self._read(matrix, shard)
        if isinstance(weight, FloatWeight):
            table = self._backend.pack_table(weight)
        else:
            table = self._backend.as_table(self._backend.pack(weight, shard.kernel))
        self._check(weight, table, matrix, shard)
        return table

    def _pack(self, weight: Weight, matrix: Matrix, shard: WeightShard) -> Packed:
        packed = self._backend.pack(weight, shard.kernel)
        self._check(weight, packed, matrix, shard)
        return packed

    def _check(self, weight: Weight, packed: Packed, matrix: Matrix, shard: WeightShard) -> None:
        case = shard.kernel, shard.spec, weight.outputs, weight.bias is None
        if case not in self._checked:
            self._checked.add(case)
            on_gpu = self._plan.device.gpu is not None
            check_linear(self._backend, weight, packed, shard.kernel, self._source(matrix), on_gpu=on_gpu)


def _digest(value: object) -> bytes:
    """XXH3 of a tensor or of a weight's fields. It runs at the memory's speed, which a cryptographic hash would not."""
    if isinstance(value, Tensor):
        stored = value.T if value.dim() == 2 and value.T.is_contiguous() else value  # Spares a slow copy.
        return xxh3_128(stored.contiguous().flatten().view(torch.uint8).numpy().data).digest()
    if isinstance(value, tuple):
        return b"".join(map(_digest, value))
    return b"".join(map(_digest, vars(value).values())) if is_dataclass(value) else repr(value).encode()
