"""A weight's columns may be multiplied by any scales, if whatever makes its inputs is divided by the same."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nybble.layers.attention import Attention
from nybble.layers.experts import Experts
from nybble.layers.mlp import GatedMlp
from nybble.layers.norm import RmsNorm
from nybble.models.decoder import Block
from nybble.quantize.rounded import RoundedBlock
from nybble.quantize.source import Layers, Source


@dataclass(frozen=True)
class Fold:
    """What makes a matrix's inputs, and feeds nothing else: a norm's weight, or another matrix."""

    name: str
    channels: Tensor  # For each input, the output that it comes from.
    norm: RmsNorm | None = None


def find_folds(layers: Layers) -> dict[str, Fold]:
    """By the first of the matrices that share the input. A norm that a router or latent attention reads is left be."""
    folds = {}
    for path, layer in layers:
        if isinstance(layer, Block):
            for name, norm, reader, kind, first in (
                ("input_layernorm", layer.input_layernorm, layer.self_attn, Attention, "self_attn.q_proj"),
                ("post_attention_layernorm", layer.post_attention_layernorm, layer.mlp, GatedMlp, "mlp.gate_proj"),
            ):
                if isinstance(reader, kind):
                    folds[f"{path}.{first}"] = Fold(f"{path}.{name}.weight", torch.arange(norm.size), norm)
        elif isinstance(layer, Attention):
            cache = layer.shape.cache
            by_head = torch.arange(cache.heads * cache.head_size).view(cache.heads, -1)
            shared = by_head.repeat_interleave(layer.shape.query_heads // cache.heads, 0)
            folds[f"{path}.o_proj"] = Fold(f"{path}.v_proj", shared.flatten())
        elif isinstance(layer, GatedMlp):
            folds[f"{path}.down_proj"] = Fold(f"{path}.up_proj", torch.arange(layer.down_proj.inputs))
        elif isinstance(layer, Experts):
            matrices, channels = layer.matrices(path), torch.arange(layer.shape.width)
            folds |= {
                down.name: Fold(up.name, channels) for up, down in zip(matrices[1::3], matrices[2::3], strict=True)
            }
    return folds


def divide(fold: Fold, scales: Tensor, rounded: RoundedBlock, source: Source) -> Tensor:
    """Returns the scales that it really divided by, which a norm's stored type may have moved."""
    if fold.norm:
        stored, offset = source.vector(fold.name), fold.norm.offset
        rounded.vectors[fold.name] = ((stored.float() + offset) / scales - offset).to(stored.dtype)
        before, after = stored.float() + offset, rounded.vectors[fold.name].float() + offset
        return torch.where(after != 0, before / after, scales)
    # The matrix has been rounded by now. Each of its outputs has steps of its own, so its codes stay as they are.
    weight = rounded.weights[fold.name]
    bias = None if weight.bias is None else weight.bias / scales
    rounded.weights[fold.name] = replace(weight, scales=weight.scales / scales, bias=bias)
    rounded.folds[f"{fold.name}.outputs"] = 1 / scales
    return scales
