"""Where AWQ's scales can be folded in each kind of layer, and the folding itself.

A matrix's inputs can be scaled if one operation makes them, and if they are in proportion to its outputs. Whatever only
multiplies them on the way, as a gate does, changes nothing. A layer that is not named here is quantized without scales.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nybble.layers.attention import Attention, SharedCacheAttention
from nybble.layers.base import Layer, Matrix, find_layers
from nybble.layers.delta_net import GatedDeltaNet
from nybble.layers.experts import Experts, MixtureShape
from nybble.layers.linear import ColumnLinear
from nybble.layers.mamba import Mamba2
from nybble.layers.mlp import GatedMlp, Mlp
from nybble.layers.short_conv import ShortConv
from nybble.models.decoder import DecoderLayer
from nybble.models.gemma4 import Gemma4Attention
from nybble.models.nemotron_h import NemotronHLayer
from nybble.quantize.source import Layers, QuantizedBlock, SourceModel

# Each reads its input through one `ColumnLinear` alone, unlike a mixture of experts or latent attention.
_SOLE_READERS = Attention, GatedMlp, Mlp, GatedDeltaNet, Mamba2, ShortConv


@dataclass(frozen=True)
class PreviousNorm:
    """The norm that makes a matrix's inputs."""

    name: str  # Of its weight.
    channels: Tensor  # For each input, the weight's value that multiplies it.
    offset: float = 0.0
    float_readers: Sequence[Matrix] = ()  # They have the same inputs, and are not quantized.

    def fold(self, scales: Tensor, block: QuantizedBlock, source: SourceModel) -> Tensor:
        """Divides its outputs by the scales. Returns them as applied, which the weight's stored type may round."""
        stored = source.vector(self.name)
        before = stored.float() + self.offset
        block.vectors[self.name] = (before / scales - self.offset).to(stored.dtype)
        after = block.vectors[self.name].float() + self.offset
        applied = torch.where(after != 0, before / after, scales)
        for matrix in self.float_readers:
            weight, of_inputs = source.read(matrix), applied[self.channels]
            block.floats[matrix.name] = replace(weight, values=(weight.values * of_inputs).to(weight.values.dtype))
            block.folds[f"{matrix.name}.inputs"] = of_inputs
        return applied


@dataclass(frozen=True)
class PreviousMatrix:
    """The matrix that makes another's inputs, and feeds nothing else."""

    name: str
    channels: Tensor  # For each input, the output that it comes from.
    is_squared: bool = False  # A squared ReLU lies between the two.

    def fold(self, scales: Tensor, block: QuantizedBlock, source: SourceModel) -> Tensor:
        """It has been quantized by now. Each of its outputs has scales of its own, so its codes stay as they are."""
        weight, divisors = block.weights[self.name], scales.sqrt() if self.is_squared else scales
        bias = None if weight.bias is None else weight.bias / divisors
        block.weights[self.name] = replace(weight, scales=weight.scales / divisors, bias=bias)
        block.folds[f"{self.name}.outputs"] = 1 / divisors
        return scales


PreviousOp = PreviousNorm | PreviousMatrix


def find_previous_ops(layers: Layers, source: SourceModel) -> dict[str, PreviousOp]:
    """Finds where each input's scales can be folded, by the name of the first quantized matrix that reads it."""
    return {
        name: op for path, layer in layers for name, op in (*_after_norms(path, layer, source), *_within(path, layer))
    }


def _after_norms(path: str, layer: Layer, source: SourceModel) -> Iterator[tuple[str, PreviousOp]]:
    """The inputs of a decoder layer's mixer and MLP."""
    readers = {}
    if isinstance(layer, DecoderLayer):
        readers = {"input_layernorm": layer.mixer_name, "post_attention_layernorm": "mlp"}
    elif isinstance(layer, NemotronHLayer):
        readers = {"norm": "mixer"}
    for norm_name, reader_name in readers.items():
        norm, reader = getattr(layer, norm_name), getattr(layer, reader_name)
        if isinstance(reader, _SOLE_READERS):
            [(name, linear)] = find_layers(reader, ColumnLinear)
            matrices = linear.matrices(f"{path}.{reader_name}.{name}")
            if first := next(filter(source.is_quantized, matrices), None):
                floats = [matrix for matrix in matrices if not source.is_quantized(matrix)]
                channels = torch.arange(norm.size)
                yield first.name, PreviousNorm(f"{path}.{norm_name}.weight", channels, norm.offset, floats)


def _within(path: str, layer: Layer) -> Iterator[tuple[str, PreviousOp]]:
    """The inputs of a layer's last matrix."""
    if isinstance(layer, Gemma4Attention | SharedCacheAttention):
        return  # Its values pass through a norm, or are another layer's.
    if isinstance(layer, Attention):
        cache = layer.shape.cache
        by_head = torch.arange(cache.heads * cache.head_size).view(cache.heads, -1)
        shared = by_head.repeat_interleave(layer.shape.query_heads // cache.heads, 0)
        yield f"{path}.o_proj", PreviousMatrix(f"{path}.v_proj", shared.flatten())
    elif isinstance(layer, GatedDeltaNet):
        shared = torch.arange(layer.shape.value_size).repeat(layer.shape.value_heads)  # All heads have one norm.
        yield f"{path}.out_proj", PreviousNorm(f"{path}.norm.weight", shared)
    elif isinstance(layer, Mamba2):
        yield f"{path}.out_proj", PreviousNorm(f"{path}.norm.weight", torch.arange(layer.out_proj.inputs))
    elif isinstance(layer, ShortConv):
        yield f"{path}.out_proj", PreviousMatrix(f"{path}.in_proj.c", torch.arange(layer.out_proj.inputs))
    elif isinstance(layer, GatedMlp):
        yield f"{path}.down_proj", PreviousMatrix(f"{path}.up_proj", torch.arange(layer.down_proj.inputs))
    elif isinstance(layer, Mlp) and layer.activation == "relu2":
        [up], [down] = layer.up.matrices(f"{path}.up"), layer.down.matrices(f"{path}.down")
        yield down.name, PreviousMatrix(up.name, torch.arange(down.inputs), is_squared=True)
    elif isinstance(layer, Experts) and _passes_scales(layer.shape):
        channels = torch.arange(layer.shape.width)
        for *_, up, down in layer.projections(path):
            yield down.name, PreviousMatrix(up.name, channels, is_squared=not layer.shape.gated)


def _passes_scales(shape: MixtureShape) -> bool:
    """Whether a factor on the up projection reaches the down projection. A clamp or an offset would not scale."""
    activation = shape.activation
    return (activation.limit == math.inf and not activation.offset) if shape.gated else activation.function == "relu2"
