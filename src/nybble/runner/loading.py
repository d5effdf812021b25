"""Binds a model to one rank. Weights are read, cut, joined and packed a layer at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from nybble.backends.protocol import Backend, Communicator, LatentHeads, Packed
from nybble.checkpoint.reader import Checkpoint
from nybble.core.errors import StartupError
from nybble.core.plan import RankPlan, Share, WeightSpec
from nybble.core.rounding import round_to_integers
from nybble.core.weights import FloatWeight, IntegerWeight, Weight, join
from nybble.layers.base import Layer, Matrix, PackedRun, find_layers
from nybble.models.decoder import LanguageModel
from nybble.runner.self_check import check_linear


def bind(
    model: LanguageModel, checkpoint: Checkpoint, plan: RankPlan, backend: Backend, communicator: Communicator
) -> None:
    loader = _RankLoader(checkpoint, plan, backend)
    for path, layer in find_layers(model, Layer):
        layer.backend, layer.communicator = backend, communicator
        layer.load(path, loader)


class _RankLoader:
    def __init__(self, checkpoint: Checkpoint, plan: RankPlan, backend: Backend) -> None:
        self._checkpoint, self._plan, self._backend = checkpoint, plan, backend
        self._tables: dict[str, Packed] = {}
        self._checked: set[tuple[str, WeightSpec, int]] = set()

    def linears(self, matrices: list[Matrix]) -> list[PackedRun]:
        runs: list[tuple[Share, list[Weight]]] = []
        for matrix in matrices:
            share = self._plan.shares[matrix.name]
            weight = self._read(matrix, share)
            if runs and runs[-1][1][0].can_join(weight):
                runs[-1][1].append(weight)
            else:
                runs.append((share, [weight]))
        return [PackedRun(self._pack(join(parts), share), [part.outputs for part in parts]) for share, parts in runs]

    def table(self, matrix: Matrix) -> Packed:
        share = self._plan.shares[matrix.name]
        if share.source not in self._tables:
            weight = self._read(matrix, share)
            self._tables[share.source] = (
                self._backend.pack_table(weight) if isinstance(weight, FloatWeight) else self._pack(weight, share)
            )
        return self._tables[share.source]

    def shortlist(self, matrix: Matrix) -> Packed | None:
        share = self._plan.shortlist
        return share and self._pack(self._read(matrix, share), share)

    def expansion(self, matrix: Matrix, heads: LatentHeads) -> Packed:
        share = self._plan.shares[matrix.name]
        weight = self._read(matrix, share)
        if weight.bias is not None:
            raise StartupError(f"{share.source} has a bias, which latent attention cannot use. Quantize it again.")
        if not isinstance(weight, FloatWeight):
            weight = FloatWeight(weight.dequantize().to(getattr(torch, share.spec.element)))
        return self._backend.pack_expansion(weight, heads)

    def vector(self, name: str, size: int) -> Tensor:
        return self._checkpoint.read_vector(name, size)

    def _read(self, matrix: Matrix, share: Share) -> Weight:
        weight = self._checkpoint.read_linear(share.source, matrix.stored_inputs, matrix.outputs, matrix.bias)
        weight = weight.cut_outputs(share.outputs).cut_inputs(share.inputs)
        if not share.has_bias:
            weight = replace(weight, bias=None)
        if share.spec.is_integer and not isinstance(weight, IntegerWeight):
            return round_to_integers(weight, share.spec.bits, share.spec.group_size, self._plan.device.threads)
        return weight

    def _pack(self, weight: Weight, share: Share) -> Packed:
        packed = self._backend.pack(weight, share.kernel)
        case = share.kernel, share.spec, weight.outputs
        if case not in self._checked:
            self._checked.add(case)
            check_linear(self._backend, weight, packed, share)
        return packed
