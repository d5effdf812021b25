"""One matrix product for every form of weight: dense, grouped by expert, or head by head. Sums are float32.

It computes the transpose, weights times activations. So the weights are the operand that the tensor cores take from
registers, where they are dequantized, and a few rows fill the narrow side of the instruction. Where tiles are too few
to fill the GPU, their inputs are split among programs (split-K).
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda import layout, tiles
from nybble.backends.cuda.kernels import quantization
from nybble.backends.cuda.kernels.common import (
    Block,
    Pointer,
    Scalar,
    await_dot,
    await_inputs,
    block_size,
    locate,
    overlapped,
    prefetch,
)
from nybble.backends.cuda.kernels.elementwise import activate, glu
from nybble.backends.cuda.kernels.quantization import PANEL, load_step, prefetch_step
from nybble.backends.cuda.packing import Matrices
from nybble.backends.operands import ExpertActivation
from nybble.core.devices import Gpu

_MOST_SPLITS = 16
_FEWEST_STEPS = 2  # Of one split.


@dataclass(frozen=True)
class Grouping:
    """Sends each row of a product to its own expert's weight. A row is one choice of an expert by a token."""

    counts: Tensor  # [experts]: how many rows each has.
    members: Tensor  # [experts, tokens]: which rows each has.
    slots: Tensor  # [experts]: where each one's weight is in the stack, or -1.


class Matmul:
    """Launches the product, and holds the workspace of split-K."""

    def __init__(self, gpu: Gpu, device: torch.device) -> None:
        self._gpu = gpu
        counters, values = tiles.most_partial_sums(gpu)
        self._arrivals = torch.zeros(counters, dtype=torch.int32, device=device)
        self._partials = torch.empty(values, dtype=torch.float32, device=device)

    def __call__(
        self,
        x: Tensor,
        weight: Matrices,
        y: Tensor,
        grouping: Grouping | None = None,
        activation: ExpertActivation | None = None,
    ) -> None:
        """Fills `y`, which is contiguous. If it is half as wide as the outputs, their first half is the gate.

        With a grouping, `x` has a row for each row of `y`, or else one for each token. If `x` is [rows, heads, inputs],
        each head has its own weight of the stack.
        """
        rows, heads = len(y), x.shape[1] if x.dim() == 3 else 1
        experts, tokens = grouping.members.shape if grouping else (0, 0)
        usual_rows = triton.cdiv(rows // tokens * min(tokens, tiles.MOST_TOLD_APART), experts) if grouping else rows
        tile = tiles.matmul(self._gpu, usual_rows, weight.inputs * weight.outputs, float32=x.dtype == torch.float32)
        step = tiles.matmul_step(quantized=weight.form != layout.FLOATS)
        row_tiles = min(rows, triton.cdiv(rows, tile.rows) + experts)  # Each expert's last may be partly empty.
        count = row_tiles * triton.cdiv(weight.outputs, tile.columns)
        room = tile.occupancy * self._gpu.multiprocessors // (count * heads)
        splits = max(1, min(room, _MOST_SPLITS, weight.inputs // step // _FEWEST_STEPS))
        steps = triton.cdiv(weight.inputs, step)
        prefetched = tiles.PREFETCHED_BYTES * steps // (splits * weight.nbytes) if row_tiles == 1 else 0
        x, x_scales = quantization.round_to_fp8(x) if weight.form.kind == "native" else (x, None)
        overlapped(_matmul, (count, splits, heads))(
            *(x, x_scales, *weight.parts, weight.bias, y, self._partials, self._arrivals),
            *((grouping.counts, grouping.members, grouping.slots) if grouping else (None, None, None)),
            *(rows, tokens, rows // len(x), prefetched, weight.inputs, y.shape[-1]),
            *(x.stride(0), x.stride(1) if x.dim() == 3 else 0),
            FORM=weight.form,
            SCALES_SUMS=weight.form.groups == 1
            and not weight.form.has_offsets
            and tile.rows <= tiles.MOST_ROWS_TO_SCALE,
            ACTIVATION=activation,
            GATED=y.shape[-1] < weight.outputs,
            EXPERTS=experts,
            EXPERT_BLOCK=block_size(experts),
            ROWS=tile.rows,
            OUTPUTS=tile.columns,
            INPUTS=step,
            **tile.options,
        )


@triton.jit(do_not_specialize=["rows", "tokens", "rows_per_input", "prefetched"])
def _matmul(
    x: Pointer, x_scales: Pointer, values: Pointer, high_bits: Pointer, headers: Pointer, supers: Pointer,
    bias: Pointer, y: Pointer, partials: Pointer, arrivals: Pointer, counts: Pointer, members: Pointer, slots: Pointer,
    rows: Scalar, tokens: Scalar, rows_per_input: Scalar, prefetched: Scalar, inputs: Scalar, width: Scalar,
    x_stride: Scalar, head_stride: Scalar,
    FORM: tl.constexpr, SCALES_SUMS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one split of one tile. `width` is that of `y`, so half the weight's outputs if GATED."""
    COLUMNS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    tile, split, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    across = tl.cdiv(width, COLUMNS)
    # Programs that run together share weights and inputs through the L2 cache.
    row_tile, column_tile = tl.swizzle2d(tile // across, tile % across, tl.num_programs(0) // across, across, 8)
    if EXPERTS:
        await_inputs()
        each = tl.arange(0, EXPERT_BLOCK)
        expert, row_tile = locate(tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), ROWS), row_tile)
        slot = tl.load(slots + expert, expert < EXPERTS, -1)
        if slot < 0:
            return
        place = row_tile * ROWS + tl.arange(0, ROWS)
        is_row = place < tl.load(counts + expert)
        y_row = tl.load(members + expert.to(tl.int64) * tokens + place, is_row, 0)
        x_row = y_row // rows_per_input
    else:
        slot = head
        y_row = row_tile * ROWS + tl.arange(0, ROWS)
        x_row = y_row
        is_row = y_row < rows

    index, outputs = tl.arange(0, OUTPUTS), width * (OUTPUTS // COLUMNS)
    if not GATED:
        output = tl.minimum(column_tile * COLUMNS + index, width - 1)
    else:  # A thread holds outputs that are 8 apart, so it gets both a gate and what that multiplies.
        output = tl.minimum(column_tile * COLUMNS + index // 16 * 8 + index % 8, width - 1) + index // 8 % 2 * width
    stacked_output = slot.to(tl.int64) * outputs + output
    steps, k, splits = tl.cdiv(inputs, INPUTS), tl.arange(0, INPUTS), tl.num_programs(1)
    start, stop = steps * split // splits, steps * (split + 1) // splits
    if FORM.kind == "float":
        values += stacked_output * inputs
    else:
        panel = slot * tl.cdiv(outputs, PANEL) + output // PANEL
    if not EXPERTS:  # The weights can be on their way while the kernels before this one still make its input.
        for step in range(start, tl.minimum(stop, start + prefetched)):
            if FORM.kind == "float":
                prefetch(values + step * INPUTS)
            else:
                prefetch_step(values, high_bits, headers, panel, output, steps, step, FORM)
        await_inputs()

    x += x_row.to(tl.int64)[None, :] * x_stride + head * head_stride + k[:, None]
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(start, stop):
        is_input = k < inputs - step * INPUTS
        activations = tl.load(x + step * INPUTS, is_input[:, None] & is_row[None, :], 0.0)
        if FORM.kind == "float":
            weights = tl.load(values[:, None] + k[None, :] + step * INPUTS, is_input[None, :], 0.0)
            sums = tl.dot(weights.to(activations.dtype), activations, sums, input_precision="ieee")
        else:
            weights, scales = load_step(
                values, high_bits, headers, supers, panel, output, steps, step, FORM, activations.dtype, not SCALES_SUMS
            )
            if FORM.kind == "native":
                row_scales = tl.load(x_scales + x_row.to(tl.int64) * steps + step, is_row, 0.0)[None, :]
                sums += tl.dot(weights, activations) * (scales * row_scales)
            elif SCALES_SUMS:
                sums += tl.dot(weights, activations, input_precision="ieee") * scales
            else:
                sums = await_dot(tl.dot(weights, activations, sums, input_precision="ieee"))

    if bias is not None:
        sums += tl.load(bias + stacked_output, split == 0, 0.0).to(tl.float32)[:, None]
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    y += (y_row.to(tl.int64) * tl.num_programs(2) + head)[None, :] * width + column[:, None]
    exists = (column < width)[:, None] & is_row[None, :]
    if splits == 1:
        _finish(y, sums, exists, ACTIVATION, GATED)
    else:
        # Each split leaves its sums. The last to arrive adds them up, in order, and resets the counter.
        SIZE: tl.constexpr = OUTPUTS * ROWS
        AT_ONCE: tl.constexpr = max(1, 8192 // SIZE)
        tile += head * tl.num_programs(0)
        parts = partials + tile * splits * SIZE + index[:, None] + tl.arange(0, ROWS)[None, :] * OUTPUTS
        tl.store(parts + split * SIZE, sums, is_row[None, :])
        tl.debug_barrier()  # One thread does the counting, and every thread's stores must come before that.
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals + tile, 0)
            total = tl.zeros(sums.shape, tl.float32)
            for first in range(0, splits, AT_ONCE):
                for part in tl.static_range(AT_ONCE):
                    is_part = is_row[None, :] & (first + part < splits)
                    total += tl.load(parts + (first + part) * SIZE, is_part, 0.0, cache_modifier=".cg")
            _finish(y, total, exists, ACTIVATION, GATED)


@triton.jit
def _finish(y: Block, sums: Block, exists: Block, ACTIVATION: tl.constexpr, GATED: tl.constexpr) -> None:
    FUNCTION: tl.constexpr = None if ACTIVATION is None else ACTIVATION.function  # Triton 3.6 passes on no bare text.
    if GATED:
        OUTPUTS: tl.constexpr = sums.shape[0]
        ROWS: tl.constexpr = sums.shape[1]
        gate, up = tl.split(sums.reshape(OUTPUTS // 16, 2, 8, ROWS).permute(0, 2, 3, 1))
        sums = glu(gate, up, FUNCTION, ACTIVATION.limit, ACTIVATION.offset).reshape(OUTPUTS // 2, ROWS)
    elif ACTIVATION is not None:
        sums = activate(sums, FUNCTION)
    tl.store(y, sums, exists)


def with_cublas(x: Tensor, weight: Matrices, y: Tensor) -> None:
    """The product for many rows. A quantized weight is dequantized once, a slab at a time."""
    at_once = max(1, layout.SLAB_BYTES // (weight.inputs * x.element_size() * layout.PANEL)) * layout.PANEL
    slab = weight.values[0] if weight.headers is None else x.new_empty(min(at_once, weight.outputs), weight.inputs)
    for first in range(0, weight.outputs, len(slab)):
        part = slab[: weight.outputs - first]
        columns = slice(first, first + len(part))
        if weight.headers is not None:
            quantization.dequantize(weight, first, part)
        if weight.bias is None:
            torch.mm(x, part.T, out=y[:, columns])
        else:
            torch.addmm(weight.bias[0, columns], x, part.T, out=y[:, columns])
