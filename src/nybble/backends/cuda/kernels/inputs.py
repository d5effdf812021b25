"""What some weights need done to the input of their product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda import layout
from nybble.backends.cuda.kernels.common import Pointer, Scalar
from nybble.backends.cuda.kernels.unpack import STEP

_ROWS = 8
_LARGEST_FP8 = tl.constexpr(448.0)


def gather(x: Tensor, order: Tensor, slots: Tensor | None = None, rows_per_input: int = 1) -> Tensor:
    """Puts the columns in a weight's order. With `slots`, each row of the result has its own weight of a stack.

    `slots` is [projections, rows], and within a projection, runs of `rows_per_input` rows read one row of `x`.
    """
    rows, inputs = len(x) if slots is None else slots.numel(), order.shape[1]
    y = x.new_empty(rows, inputs)
    grid = triton.cdiv(rows, _ROWS), triton.cdiv(inputs, layout.STEP)
    _gather[grid](x, order, slots, y, rows, len(x), rows_per_input, inputs, x.stride(0), ROWS=_ROWS)
    return y


@triton.jit(do_not_specialize=["rows", "x_rows"])
def _gather(
    x: Pointer, order: Pointer, slots: Pointer, y: Pointer,
    rows: Scalar, x_rows: Scalar, rows_per_input: Scalar, inputs: Scalar, x_stride: Scalar, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    slot = row * 0 if slots is None else tl.load(slots + row, row < rows, -1).to(tl.int64)
    is_wanted = (row < rows) & (k < inputs) & (slot >= 0)
    column = tl.load(order + slot * inputs + k, is_wanted, -1)
    values = tl.load(x + row // rows_per_input % x_rows * x_stride + column, column >= 0, 0.0)
    tl.store(y + row * inputs + k, values, is_wanted)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes, and a scale for each step of each row. A step with NaN or infinity gets a scale of NaN."""
    rows, inputs = x.shape
    steps = triton.cdiv(inputs, layout.STEP)
    codes = x.new_empty(rows, steps * layout.STEP, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, steps, dtype=torch.float32)
    _round_to_fp8[triton.cdiv(rows, _ROWS), steps](x, codes, scales, rows, inputs, x.stride(0), ROWS=_ROWS)
    return codes, scales


@triton.jit(do_not_specialize=["rows"])
def _round_to_fp8(
    x: Pointer, codes: Pointer, scales: Pointer, rows: Scalar, inputs: Scalar, x_stride: Scalar, ROWS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    step, steps, k = tl.program_id(1), tl.num_programs(1), tl.arange(0, STEP)[None, :]
    values = tl.load(x + row * x_stride + step * STEP + k, (row < rows) & (step * STEP + k < inputs), 0.0).to(
        tl.float32
    )
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-20) / _LARGEST_FP8
    tl.store(codes + (row * steps + step) * STEP + k, (values / scale).to(tl.float8e4nv), row < rows)
    tl.store(scales + row * steps + step, scale + tl.sum(values * 0, 1, keep_dims=True), row < rows)
