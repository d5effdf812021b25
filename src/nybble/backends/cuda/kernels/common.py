"""What several kernels need: programmatic dependent launch, and finding a program's work at replay."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

# What an argument is, for the reader. To Triton all three are tensors.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor


def block_size(size: int, least: int = 1) -> int:
    """Triton's blocks are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def overlapped(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """`kernel[grid]` with programmatic dependent launch (PDL): from Hopper on, it may start before earlier ones end.

    Every program must call `await_inputs` before it returns, writes, or reads what an earlier kernel may have written.
    """
    return partial(kernel[grid], launch_pdl=cuda_capability_geq(9))


@triton.jit
def await_inputs() -> None:
    """Lets the next kernel start, and waits for the one before, which in turn has waited for all before it."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers: Block) -> None:
    """Starts to bring these addresses into the L2 cache. That is safe before `await_inputs`."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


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


@triton.jit
def zero_rows(columns: Block, exists: Block, start: Scalar, stop: Scalar, width: Scalar) -> None:
    """For the rows that pad a CUDA graph. The programs along the grid's second axis take them in turns."""
    for row in range(start + tl.program_id(1), stop, tl.num_programs(1)):
        tl.store(columns + tl.cast(row, tl.int64) * width, 0.0, exists)


@triton.jit
def await_dot(sums: Block) -> Block:
    """The result of a `tl.dot`, once the tensor cores have finished it. For a dot whose first operand is in registers.

    On Hopper, Triton lets a dot run on into the loop's next iteration if nothing else reads its result. The assemblers
    of Triton 3.6 to 3.8 then overwrite the registers that it is still reading. This copy is a reader that Triton cannot
    see through, and the assembler makes no instruction of it.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], tl.float32, is_pure=True, pack=1)
