"""Widens ggml's types of under 4 bits whose codes each stand for several weights: IQ1, IQ2, IQ3 and the ternary ones.

In each, a weight is a block's factor, times an odd scale for its group, times one of at most 16 levels. So each fits
the form of IQ4_XS with a table of its own, and nothing is rounded. The `gguf` package looks up the codebooks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gguf import quants
from gguf.constants import QK_K, GGMLQuantizationType

from nybble.checkpoint.gguf.blocks import Array, Blocks, BlockType, Scales, factor_at, weight_of
from nybble.core.codes import BitPlane, unpack_planes
from nybble.core.specs import WeightSpec
from nybble.core.weights import IntegerWeight

_BLOCKS_AT_ONCE = 512  # So that the package's temporary arrays stay in the CPU's cache.


@dataclass(frozen=True)
class CodebookType(BlockType):
    def read(self, blocks: Blocks) -> IntegerWeight:
        scales, table = self.read_scales(blocks), self.form.table or ()
        steps = (scales.scales * scales.super_scales).reshape(-1, self.form.super_groups, 1)
        code_of = np.zeros(256, np.uint8)
        code_of[np.array(table, np.int8).view(np.uint8)] = range(len(table))
        stored = blocks.reshape(len(steps), -1)
        codes = np.empty((len(steps), self.form.super_groups, self.form.group_size), np.uint8)
        for start in range(0, len(steps), _BLOCKS_AT_ONCE):
            part = slice(start, start + _BLOCKS_AT_ONCE)
            with np.errstate(invalid="ignore"):  # Where a step is 0, any code will do.
                values = quants.dequantize(stored[part], GGMLQuantizationType[self.name]).reshape(codes[part].shape)
                codes[part] = code_of[(values / steps[part]).astype(np.int8).view(np.uint8)]
        return weight_of(self.form, torch.from_numpy(codes).view(len(blocks), -1).T, scales)


def _type(
    name: str,
    levels: Sequence[int],
    group_size: int,
    stored_scales: Callable[[Blocks], Array],
    factor: Callable[[Blocks], Array],
) -> CodebookType:
    """A stored scale s stands for 2s + 1. Each level may have either sign."""
    table = (*levels, *(-level for level in levels), *[0] * (16 - 2 * len(levels)))
    form = WeightSpec(
        inputs=0,
        outputs=0,
        element="int4",
        group_size=group_size,
        table=table,
        zero_point=0,
        scale_type="int8",
        super_groups=QK_K // group_size,
    )
    return CodebookType(
        name, form, (), lambda blocks: Scales((2 * stored_scales(blocks) + 1).astype(np.int8), None, factor(blocks))
    )


def _factor(offset: int, divisor: int) -> Callable[[Blocks], Array]:
    return lambda blocks: factor_at(blocks, offset) / divisor


def _nibbles(offset: int, count: int) -> Callable[[Blocks], Array]:
    return lambda blocks: unpack_planes(blocks, count, [BitPlane(offset, 4, 1)])


def _no_scales(blocks: Blocks) -> Array:
    return np.zeros((*blocks.shape[:-1], 8), np.uint8)


def _iq1_m_scales(blocks: Blocks) -> Array:
    """Each of four words has four scales of 3 bits, and above them a quarter of the factor."""
    words = blocks[..., 48:].view(np.uint16)
    return np.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], -1).reshape(*blocks.shape[:-1], 16)


def _iq1_m_factor(blocks: Blocks) -> Array:
    return factor_at(blocks[..., 49::4] >> 4 | blocks[..., 51::4] & 0xF0, 0) / 8


_IQ1, _IQ2 = (1, 7, 9), quants.IQ2_XXS.grid_map  # IQ1's are -1, 0 and 1, each moved up or down by 1/8, in eighths.
CODEBOOK_TYPES = {
    each.name: each
    for each in (
        _type("IQ1_S", _IQ1, 32, lambda blocks: blocks[..., 35::2] >> 4 & 7, _factor(0, 8)),
        _type("IQ1_M", _IQ1, 16, _iq1_m_scales, _iq1_m_factor),
        _type("IQ2_XXS", _IQ2, 32, lambda blocks: blocks[..., 9::8] >> 4, _factor(0, 8)),
        _type("IQ2_XS", _IQ2, 16, _nibbles(66, 16), _factor(0, 8)),
        _type("IQ2_S", _IQ2, 16, _nibbles(74, 16), _factor(0, 8)),
        _type("IQ3_XXS", quants.IQ3_XXS.grid_map, 32, lambda blocks: blocks[..., 69::4] >> 4, _factor(0, 4)),
        _type("IQ3_S", quants.IQ3_S.grid_map, 32, _nibbles(106, 8), _factor(0, 1)),
        _type("TQ1_0", (1,), 32, _no_scales, _factor(52, 1)),
        _type("TQ2_0", (1, 2), 32, _no_scales, _factor(64, 1)),
    )
}
