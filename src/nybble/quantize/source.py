"""The float model to quantize: its layers block by block, its weights, and which of them get 4 bits."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from nybble.checkpoint.files import fetch_weights, locate
from nybble.checkpoint.folds import has_folds
from nybble.checkpoint.reader import StoredCheckpoint
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.core.weights import FloatWeight, IntegerWeight
from nybble.layers.base import Layer, Matrix, find_layers
from nybble.models.decoder import LanguageModel
from nybble.planning.inventory import take_inventory
from nybble.quantize.recipe import BITS, GROUP_SIZES

log = logging.getLogger(__name__)
Layers = list[tuple[str, Layer]]
Advance = Callable[[int], None]  # Tells the progress bar how many weights were just quantized.
_CODES_PER_WORD = 32 // BITS


class SourceModel:
    """The float model. It is built from the config alone, so a refusal costs no download. `open` gets the weights."""

    def __init__(self, settings: Settings, group_size: int) -> None:
        self.settings, self.files = settings, locate(settings.model, settings.revision, settings.download_dir)
        self.folder = Path(self.files.folder)
        if self.files.gguf:
            raise StartupError(
                f"{self.files.gguf} is a GGUF, which is served as it is. To quantize the model, give its float "
                "weights in safetensors."
            )
        inventory = take_inventory(settings, self.folder, from_config=True)
        if inventory.pooling:
            raise StartupError(
                f"{settings.model} gives vectors or scores, and only models that generate text are quantized. "
                "Serve it with --quantization int8 instead."
            )
        if not isinstance(inventory.model, LanguageModel):
            raise StartupError(
                f"Only native families are calibrated, and {settings.model} is {inventory.model.family}. Serve it with "
                "--quantization int4 or int8, or use a checkpoint that another tool has quantized."
            )
        if not inventory.checkpoint.format.can_round:
            raise StartupError(
                f"{settings.model} is quantized already ({inventory.checkpoint.format.description}). Give the float "
                "or FP8 model that it was made from."
            )
        self.model, self.float_type = inventory.model, cast(torch.dtype, getattr(torch, inventory.float_type))
        self.ties, self.has_folds = inventory.ties, has_folds(self.files, settings.hf_overrides, settings.download_dir)
        self.caches, self.has_states = inventory.caches, inventory.has_states
        self.blocks: list[Layers] = [[] for _ in range(self.model.config.num_hidden_layers)]
        for path, layer in find_layers(self.model, Layer):
            self.blocks[self.model.layer_of(path)].append((path, layer))
        self.matrices = [matrix for layers in self.blocks for matrix in matrices_of(layers)]
        self.has_experts = any(matrix.expert for matrix in self.matrices)
        self._to_quantize = _choose(self.matrices, group_size)
        self.quantized_count = weight_count(list(filter(self.is_quantized, self.matrices)))

    def open(self) -> None:
        fetch_weights(self.files, self.settings.download_dir)
        inventory = take_inventory(self.settings, self.folder, from_config=False)
        self.checkpoint, self.ties = cast(StoredCheckpoint, inventory.checkpoint), inventory.ties

    def is_quantized(self, matrix: Matrix) -> bool:
        return matrix.name in self._to_quantize

    def quantized_in(self, layers: Layers) -> list[Matrix]:
        return list(filter(self.is_quantized, matrices_of(layers)))

    def read(self, matrix: Matrix) -> FloatWeight:
        """Reads a whole matrix. Floats are a view of the file, and FP8 is dequantized."""
        name, shape = self.ties.get(matrix.name, matrix.name), (matrix.stored_inputs, matrix.outputs, matrix.bias)
        weight = self.checkpoint.read_linear(name, *shape, fused=matrix.fused)
        if not isinstance(weight, FloatWeight):
            weight = FloatWeight(weight.dequantize().to(self.float_type), weight.bias)
        if self.is_quantized(matrix) and not torch.stack(weight.values.aminmax()).isfinite().all():
            raise StartupError(
                f"{self.checkpoint.stored_name(name)} has values that are not finite. Download the model again, or "
                "if its training diverged, use an earlier checkpoint."
            )
        return weight

    def vector(self, name: str) -> Tensor:
        """Reads a vector in its stored type."""
        return self.checkpoint.tensors.read(self.checkpoint.stored_name(name)).clone()


@dataclass
class QuantizedBlock:
    """What quantizing has changed in one block, by the model's names. The rest is written as it was stored."""

    weights: dict[str, IntegerWeight] = field(default_factory=dict)
    floats: dict[str, FloatWeight] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)
    folds: dict[str, Tensor] = field(default_factory=dict)  # As `write_folds` takes them.


def matrices_of(layers: Layers) -> list[Matrix]:
    return [matrix for path, layer in layers for matrix in layer.matrices(path)]


def weight_count(matrices: list[Matrix]) -> int:
    return sum(matrix.inputs * matrix.outputs for matrix in matrices)


def _choose(every: list[Matrix], group_size: int) -> set[str]:
    """Names the matrices to quantize. Engines fuse those of one mixer or MLP, so these go all or none."""
    modules = defaultdict(list)
    for matrix in (matrix for matrix in every if matrix.fewest_bits == BITS):
        modules[(matrix.fused.module if matrix.fused else matrix.name).rpartition(".")[0]].append(matrix)

    def fits(matrix: Matrix, size: int) -> bool:
        return not matrix.inputs % size and not matrix.outputs % _CODES_PER_WORD

    smallest = min(GROUP_SIZES)
    odd = [name for name, matrices in modules.items() if not all(fits(matrix, smallest) for matrix in matrices)]
    chosen = [matrix for name in modules.keys() - odd for matrix in modules[name]]
    if not chosen:
        raise StartupError(
            f"No group size divides this model's widths: 4-bit files need multiples of {smallest}. Serve it with "
            "--quantization int4, which takes any width."
        )
    if misfits := [matrix for matrix in chosen if not fits(matrix, group_size)]:
        misfit = min(misfits, key=lambda matrix: matrix.name)
        best = max(size for size in GROUP_SIZES if all(fits(matrix, size) for matrix in chosen))
        raise StartupError(
            f"Groups of {group_size} do not divide the {misfit.inputs:,} inputs of {misfit.name}. "
            f"Use --group-size {best}."
        )
    if odd:
        others = f", and so do {len(odd) - 1:,} more like it" if len(odd) > 1 else ""
        log.warning("No group size divides the widths of %s, so it stays in floats%s.", odd[0], others)
    return {matrix.name for matrix in chosen}
