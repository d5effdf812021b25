"""Reads ggml's tensor types into the weight forms, exactly.

A row is a run of blocks, each with the codes and scales of 32 to 256 inputs. The codes stay where they are in the file,
as `BlockCodes`. Only the scales, which are far fewer, are unpacked here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from nybble.core.codes import BitPlane, BlockCodes, unpack_planes
from nybble.core.specs import E2M1, FloatType, WeightSpec
from nybble.core.weights import IntegerWeight

Blocks = NDArray[np.uint8]  # [outputs, blocks, bytes]
Array = NDArray[Any]

FLOAT_TYPES: dict[str, FloatType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_IQ4 = quants.IQ4_NL.kvalues


class Scales(NamedTuple):
    """The fields of an `IntegerWeight` of these names, each as [outputs, blocks, its values in a block]."""

    scales: Array
    offsets: Array | None = None
    super_scales: Array | None = None
    super_offsets: Array | None = None


@dataclass(frozen=True)
class BlockType:
    name: str
    form: WeightSpec  # Of any size.
    planes: tuple[BitPlane, ...]
    read_scales: Callable[[Blocks], Scales]

    def spec(self, inputs: int, outputs: int) -> WeightSpec:
        return structs.replace(self.form, inputs=inputs, outputs=outputs)

    def read(self, blocks: Blocks) -> IntegerWeight:
        size = GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][0]
        codes = BlockCodes((torch.from_numpy(blocks),), size, self.planes, is_signed=self.name == "Q8_0")
        return weight_of(self.form, codes, self.read_scales(blocks))


def weight_of(form: WeightSpec, codes: Tensor | BlockCodes, scales: Scales) -> IntegerWeight:
    fields: dict[str, Any] = {
        name: torch.from_numpy(np.ascontiguousarray(values)).flatten(1).T
        for name, values in scales._asdict().items()
        if values is not None
    }
    fields["scales"] = fields["scales"].view(getattr(torch, form.scale_type))  # NumPy has no bfloat16.
    return IntegerWeight(
        bits=form.bits,
        codes=codes,
        zeros=form.zero_point or 0,
        group_size=form.group_size,
        table=form.table,
        super_groups=form.super_groups,
        **fields,
    )


def half_at(blocks: Blocks, offset: int) -> Array:
    return blocks[..., offset : offset + 2].view(np.float16)


def factor_at(blocks: Array, offset: int) -> Array:
    """A super-block's factor. PyTorch widens float16 several times as fast as NumPy."""
    return torch.from_numpy(np.ascontiguousarray(half_at(blocks, offset))).float().numpy()


def _one_scale(blocks: Blocks) -> Scales:
    return Scales(half_at(blocks, 0))


def _scale_and_offset(blocks: Blocks) -> Scales:
    return Scales(half_at(blocks, 0), half_at(blocks, 2))


def _q2_k(blocks: Blocks) -> Scales:
    both = np.ascontiguousarray(blocks[..., :16])
    return Scales((both & 15).view(np.int8), (both >> 4).view(np.int8), factor_at(blocks, 80), -factor_at(blocks, 82))


def _q3_k(blocks: Blocks) -> Scales:
    scales = unpack_planes(blocks, 16, (BitPlane(96, 4, 8), BitPlane(104, 2, 4)))
    return Scales(scales.view(np.int8) - 32, super_scales=factor_at(blocks, 108))


def _q4_k(blocks: Blocks) -> Scales:
    """Eight scales and eight minima of 6 bits, in three words. Each operation serves the four bytes of a word.

    The first two words hold the first four of each. The last four have their low bits in the third word's nibbles, and
    their high bits at the top of the bytes of the first two.
    """
    words = blocks[..., 4:16].view(np.uint32)
    first, second, third = (np.ascontiguousarray(words[..., index]) for index in range(3))

    def eight(own: Array, nibbles: Array) -> Array:
        return np.stack([own & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | own >> 2 & 0x30303030], -1).view(np.int8)

    return Scales(eight(first, third), eight(second, third >> 4), factor_at(blocks, 0), -factor_at(blocks, 2))


def _q6_k(blocks: Blocks) -> Scales:
    return Scales(blocks[..., 192:208].view(np.int8), super_scales=factor_at(blocks, 208))


def _iq4_xs(blocks: Blocks) -> Scales:
    scales = unpack_planes(blocks, 8, (BitPlane(4, 4, 1), BitPlane(2, 2, 1)))
    return Scales(scales.view(np.int8) - 32, super_scales=factor_at(blocks, 0))


def _mxfp4(blocks: Blocks) -> Scales:
    """Powers of two, as the bits of bfloat16. They are halved, since the table is doubled."""
    halved = torch.tensor([2.0 ** (exponent - 128) for exponent in range(256)], dtype=torch.bfloat16)
    return Scales(halved.view(torch.int16).numpy()[blocks[..., :1]])


def _nvfp4(blocks: Blocks) -> Scales:
    halved = quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype(np.float16)
    return Scales(halved[blocks[..., :4]])


def _type(name: str, read_scales: Callable[[Blocks], Scales], *planes: tuple[int, int, int], **form: Any) -> BlockType:
    usual: dict[str, Any] = {"element": f"int{sum(bits for _, bits, _ in planes)}", "group_size": 32, "zero_point": 0}
    usual["scale_type"] = "int8" if "super_groups" in form else "float16"
    spec = WeightSpec(inputs=0, outputs=0, **usual | form)
    return BlockType(name, spec, tuple(BitPlane(*plane) for plane in planes), read_scales)


# Each type's planes are given as `BitPlane` has them: the offset, the bits, and the run.
BLOCK_TYPES = {
    each.name: each
    for each in (
        _type("Q4_0", _one_scale, (2, 4, 16), zero_point=8),
        _type("Q4_1", _scale_and_offset, (4, 4, 16), has_offsets=True),
        _type("Q5_0", _one_scale, (6, 4, 16), (2, 1, 1), zero_point=16),
        _type("Q5_1", _scale_and_offset, (8, 4, 16), (4, 1, 1), has_offsets=True),
        _type("Q8_0", _one_scale, (2, 8, 32), zero_point=128),
        _type("Q2_K", _q2_k, (16, 2, 32), group_size=16, super_groups=16, has_offsets=True),
        _type("Q3_K", _q3_k, (32, 2, 32), (0, 1, 32), group_size=16, super_groups=16, zero_point=4),
        _type("Q4_K", _q4_k, (16, 4, 32), super_groups=8, has_offsets=True),
        _type("Q5_K", _q4_k, (48, 4, 32), (16, 1, 32), super_groups=8, has_offsets=True),
        _type("Q6_K", _q6_k, (0, 4, 64), (128, 2, 32), group_size=16, super_groups=16, zero_point=32),
        _type("IQ4_NL", _one_scale, (2, 4, 16), table=_IQ4),
        _type("IQ4_XS", _iq4_xs, (8, 4, 16), super_groups=8, table=_IQ4),
        _type("MXFP4", _mxfp4, (1, 4, 16), table=E2M1, scale_type="bfloat16"),
        _type("NVFP4", _nvfp4, (4, 4, 8), group_size=16, table=E2M1),
    )
}
