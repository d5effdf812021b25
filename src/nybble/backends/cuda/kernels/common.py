"""What several kernels need."""

from typing import TypeAlias

import triton
import triton.language as tl

# What an argument is, for the reader. To Triton all three are tensors.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor


def block_size(size: int, least: int = 1) -> int:
    """Triton's blocks are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


@triton.jit
def locate(counts: Block, item: Scalar) -> tuple[Scalar, Scalar]:
    """Owners have so many items each, end to end. Returns an item's owner, and its number among that one's items.

    This is how a grid that is fixed at capture finds work that is known only at replay. An item past the last gets an
    owner past the last.
    """
    is_before = tl.cumsum(counts, 0) <= item
    return tl.sum(is_before.to(tl.int32), 0), item - tl.sum(tl.where(is_before, counts, 0), 0)


@triton.jit
def sum_before(counts: Block, owner: Scalar) -> Scalar:
    return tl.sum(tl.where(tl.arange(0, counts.shape[0]) < owner, counts, 0), 0)
