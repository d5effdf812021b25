"""Norms, activations and the embedding. They compute in float32, whatever the activations' type."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar, await_inputs, block_size, overlapped

_VALUES = 1024  # For one program, where rows are short.


def norm(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    *,
    size: int = 0,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm of `x + residual`, and that sum. A bias makes it a LayerNorm.

    Each run of `size` values is normalized by itself. By default a run is as long as the weight.
    """
    size = size or len(weight)
    y, block, runs = x.new_empty(x.shape), block_size(size), x.numel() // size
    total, at_once = x if residual is None else x.new_empty(x.shape), max(1, _VALUES // block)
    overlapped(_norm, (triton.cdiv(runs, at_once),))(
        *(x, residual, gate, weight, bias, y, total, runs, epsilon),
        *(0 if each is None else each.stride(0) for each in (x, residual, gate)),
        GATE_FIRST=gate_first,
        SHARES_WEIGHT=size == len(weight),
        RUNS_IN_ROW=x.shape[1] // size,
        SIZE=size,
        RUNS=at_once,
        BLOCK=block,
        num_warps=_warps(block),
    )
    return y, total


@triton.jit(do_not_specialize=["runs"])
def _norm(
    x: Pointer, residual: Pointer, gate: Pointer, weight: Pointer, bias: Pointer, y: Pointer, total: Pointer,
    runs: Scalar, epsilon: Scalar, x_stride: Scalar, residual_stride: Scalar, gate_stride: Scalar,
    GATE_FIRST: tl.constexpr, SHARES_WEIGHT: tl.constexpr,
    RUNS_IN_ROW: tl.constexpr, SIZE: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    run, index = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None], tl.arange(0, BLOCK)[None, :]
    row, column, exists = run // RUNS_IN_ROW, run % RUNS_IN_ROW * SIZE + index, (run < runs) & (index < SIZE)
    factors = tl.load(weight + (index if SHARES_WEIGHT else column), index < SIZE, 0.0)
    await_inputs()
    values = tl.load(x + row * x_stride + column, exists, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + column, exists, 0.0).to(tl.float32)
        tl.store(total + run * SIZE + index, values, exists)
    if gate is not None:
        gates = activate(tl.load(gate + row * gate_stride + column, exists, 0.0).to(tl.float32), "silu")
        if GATE_FIRST:
            values *= gates
        else:
            factors *= gates
    if bias is not None:
        values = tl.where(exists, values - tl.sum(values, 1, keep_dims=True) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon) * factors
    if bias is not None:
        values += tl.load(bias + index, index < SIZE, 0.0)
    tl.store(y + run * SIZE + index, values, exists)


def square_sums(x: Tensor, column: int, columns: int) -> Tensor:
    y, block = x.new_empty(len(x), columns, dtype=torch.float32), block_size(x.shape[1])
    constants = {"WIDTH": x.shape[1], "COLUMNS": columns, "BLOCK": block, "COLUMN_BLOCK": block_size(columns)}
    overlapped(_square_sums, (len(x),))(x, y, column, x.stride(0), **constants, num_warps=_warps(block))
    return y


@triton.jit(do_not_specialize=["own"])
def _square_sums(
    x: Pointer, y: Pointer, own: Scalar, x_stride: Scalar,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, COLUMN_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, index, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, COLUMN_BLOCK)
    await_inputs()
    values = tl.load(x + row * x_stride + index, index < WIDTH, 0.0).to(tl.float32)
    tl.store(y + row * COLUMNS + column, tl.where(column == own, tl.sum(values * values, 0), 0.0), column < COLUMNS)


def divide_by_rms(x: Tensor, sums: Tensor, weight: Tensor, size: int, epsilon: float) -> Tensor:
    y, width = x.new_empty(x.shape), x.shape[1]
    overlapped(_divide_by_rms, (len(x), triton.cdiv(width, _VALUES)))(
        x, sums, weight, y, width, x.stride(0), sums.stride(0), float(size), epsilon, BLOCK=_VALUES
    )
    return y


@triton.jit(do_not_specialize=["sums_stride"])
def _divide_by_rms(
    x: Pointer, sums: Pointer, weight: Pointer, y: Pointer, width: Scalar, x_stride: Scalar, sums_stride: Scalar,
    size: Scalar, epsilon: Scalar, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    values = tl.load(x + row * x_stride + column, column < width, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.load(sums + row * sums_stride) / size + epsilon)
    tl.store(y + row * width + column, values * tl.load(weight + column, column < width, 0.0), column < width)


def _warps(block: int) -> int:
    return min(16, max(4, block // 512))


def apply(
    operation: str,
    a: Tensor,
    b: Tensor | None = None,
    factor: float = 1.0,
    *,
    limit: float = math.inf,
    offset: float = 0.0,
) -> Tensor:
    """The operation may be "add", "scale", "soft_cap" at `factor`, or an activation, which with `b` is `glu`."""
    y, (rows, width) = a.new_empty(a.shape), a.shape
    block = min(_VALUES, block_size(width))
    overlapped(_apply, (triton.cdiv(rows, _VALUES // block), triton.cdiv(width, block)))(
        *(a, b, y, rows, width, a.stride(0), 0 if b is None else b.stride(0), float(factor)),
        OPERATION=operation,
        LIMIT=limit,
        OFFSET=offset,
        ROWS=_VALUES // block,
        BLOCK=block,
    )
    return y


@triton.jit(do_not_specialize=["rows"])
def _apply(
    a: Pointer, b: Pointer, y: Pointer, rows: Scalar, width: Scalar, a_stride: Scalar, b_stride: Scalar, factor: Scalar,
    OPERATION: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = (row < rows) & (column < width)
    await_inputs()
    values = tl.load(a + row * a_stride + column, exists, 0.0).to(tl.float32)
    if b is not None:
        others = tl.load(b + row * b_stride + column, exists, 0.0).to(tl.float32)
    if OPERATION == "add":
        values += others
    elif OPERATION == "scale":
        values *= factor
    elif OPERATION == "soft_cap":
        values = tl.where(tl.abs(values) < float("inf"), capped(values, factor), values)
    elif b is not None:
        values = glu(values, others, OPERATION, LIMIT, OFFSET)
    else:
        values = activate(values, OPERATION)
    tl.store(y + row * width + column, values, exists)


def scale_by_position(x: Tensor, positions: Tensor, beta: float, length: int) -> Tensor:
    y, width = x.new_empty(x.shape), x.shape[1]
    overlapped(_scale_by_position, (len(x), triton.cdiv(width, _VALUES)))(
        x, positions, y, width, x.stride(0), positions.stride(0), float(beta), LENGTH=length, BLOCK=_VALUES
    )
    return y


@triton.jit
def _scale_by_position(
    x: Pointer, positions: Pointer, y: Pointer, width: Scalar, x_stride: Scalar, position_stride: Scalar, beta: Scalar,
    LENGTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    factor = 1 + beta * tl.log((1 + tl.load(positions + row * position_stride) // LENGTH).to(tl.float32))
    values = tl.load(x + row * x_stride + column, column < width, 0.0).to(tl.float32)
    tl.store(y + row * width + column, values * factor, column < width)


@triton.jit
def capped(x: Block, cap: Scalar) -> Block:
    """`cap * tanh(x / cap)`. The GPU's own tanh has only 11 bits, and scores are exponents."""
    return 2 * cap * tl.sigmoid(x * (2 / cap)) - cap


@triton.jit
def glu(gate: Block, up: Block, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr) -> Block:
    """A gated linear unit, as `ExpertActivation` defines it. NaN passes through the clamps."""
    if float("inf") > LIMIT:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if OFFSET != 0:
        up += OFFSET
    return activate(gate, ACTIVATION) * up


@triton.jit
def activate(x: Block, ACTIVATION: tl.constexpr) -> Block:
    if ACTIVATION == "identity":
        y = x
    elif ACTIVATION == "sigmoid":
        y = tl.sigmoid(x)
    else:
        gate = _gate(x, ACTIVATION)
        y = tl.where(gate == 0, 0.0, x * gate)  # Minus infinity gives 0.
    return y


@triton.jit
def _gate(x: Block, ACTIVATION: tl.constexpr) -> Block:
    """What an activation multiplies its input by."""
    if ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "quick_gelu":
        gate = tl.sigmoid(1.702 * x)
    elif ACTIVATION == "relu2":
        gate = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    else:
        tl.static_assert(ACTIVATION == "silu")
        gate = tl.sigmoid(x)
    return gate


def embed(token_ids: Tensor, table: Tensor, before: int, y: Tensor) -> None:
    block = min(_VALUES, block_size(y.shape[1]))
    grid = triton.cdiv(len(y), _VALUES // block), triton.cdiv(y.shape[1], block)
    _embed[grid](token_ids, table, y, len(y), before, *table.shape, ROWS=_VALUES // block, BLOCK=block)


@triton.jit(do_not_specialize=["tokens"])
def _embed(
    token_ids: Pointer, table: Pointer, y: Pointer, tokens: Scalar, before: Scalar, held: Scalar, width: Scalar,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = tl.load(token_ids + token, token < tokens, -1).to(tl.int64) - before
    values = tl.load(table + row * width + column, (row >= 0) & (row < held) & (column < width), 0.0)
    tl.store(y + token * width + column, values, (token < tokens) & (column < width))
