"""Dequantizing weights in registers, and preparing activations for the weights that need it.

Triton decides whether all that happens in the tensor cores' layout, or passes through shared memory in a loop five
times as long. Codes must be shifted by `tl.arange`, which suits every GPU's layout, and headers without it.
tests/cuda/test_compiled.py checks the outcome.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda import layout
from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar, await_inputs, overlapped, prefetch
from nybble.backends.cuda.packing import Matrices

PANEL, STEP = tl.constexpr(layout.PANEL), tl.constexpr(layout.STEP)
_ROWS = 8
_LARGEST_FP8 = tl.constexpr(448.0)


@triton.jit
def _step_of(part: Pointer, panel: Block, output: Block, steps: Scalar, step: Scalar, WIDTH: tl.constexpr) -> Block:
    """[outputs, WIDTH]: where a step of each output is, in one of the parts of a packed weight."""
    part += (panel.to(tl.int64) * steps * PANEL + output % PANEL) * WIDTH
    return part[:, None] + tl.arange(0, WIDTH)[None, :] + step * (PANEL * WIDTH)


@triton.jit
def prefetch_step(
    values: Pointer, high_bits: Pointer, headers: Pointer,
    panel: Block, output: Block, steps: Scalar, step: Scalar, FORM: tl.constexpr,
) -> None:  # fmt: skip
    place = (panel.to(tl.int64) * steps + step) * PANEL + output % PANEL
    prefetch(values + place * (STEP * FORM.low_bits // values.dtype.element_ty.primitive_bitwidth))
    prefetch(headers + place * FORM.header_words)
    if FORM.high_bits:
        prefetch(high_bits + place * (4 * FORM.high_bits))


@triton.jit
def load_step(
    values: Pointer, high_bits: Pointer, headers: Pointer, supers: Pointer,
    panel: Block, output: Block, steps: Scalar, step: Scalar,
    FORM: tl.constexpr, TYPE: tl.constexpr, SCALED: tl.constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """Returns [outputs, STEP] codes less their zero points, or if SCALED, weights; and [outputs, groups] scales."""
    WIDTH: tl.constexpr = STEP if FORM.kind == "native" else 4 * FORM.low_bits
    words = tl.load(_step_of(values, panel, output, steps, step, WIDTH))
    header = _load_few(_step_of(headers, panel, output, steps, step, FORM.header_words))
    scales, offsets = _scales_and_offsets(_fields(header, FORM), FORM)
    if FORM.zero_point is None:
        bits = scales.to(tl.int32, bitcast=True)
        zeros, scales = (bits & 0xFF)[:, :, None], (bits & -0x100).to(tl.float32, bitcast=True)
    else:
        zeros = None
    if FORM.super_size:
        count, own = tl.cdiv(steps, FORM.super_steps), step // FORM.super_steps
        factors = _load_few(_step_of(supers, panel, output, count, own, FORM.super_words)).to(tl.float32, bitcast=True)
        super_scales, super_offsets = _scales_and_offsets(factors, FORM)
        by_block: tl.constexpr = words.shape[0], super_scales.shape[1], FORM.groups // super_scales.shape[1]
        scales = (scales.reshape(by_block) * super_scales[:, :, None]).reshape(scales.shape)
        offsets = (offsets.reshape(by_block) * super_offsets[:, :, None]).reshape(offsets.shape)

    if FORM.kind == "native":
        weights = words
    else:
        high = tl.load(_step_of(high_bits, panel, output, steps, step, 4 * FORM.high_bits)) if FORM.high_bits else words
        codes = _unpack(words, high, zeros, FORM, TYPE)
        if SCALED:
            WIDE: tl.constexpr = TYPE if codes.dtype == TYPE else tl.float32
            codes = codes.to(WIDE) * scales.to(WIDE)[:, :, None]
            if FORM.has_offsets:
                codes += offsets.to(WIDE)[:, :, None]
        weights = codes.to(TYPE).reshape(words.shape[0], STEP)
    return weights, scales


@triton.jit
def _load_few(pointers: Block) -> Block:
    """Each word is loaded twice. With fewer values than threads, Triton 3.6 would copy them 64 times over."""
    words, _ = tl.split(tl.load(pointers[:, :, None] + tl.zeros((1, 1, 2), tl.int32)))
    return words


@triton.jit
def _fields(words: Block, FORM: tl.constexpr) -> Block:
    """A header's scales and offsets, as [outputs, groups * fields] in float32."""
    if FORM.scale_type == "float32":
        fields = words.to(tl.float32, bitcast=True)
    else:
        moved = _shifted(words, 0, FORM.scale_bits, 32 // FORM.scale_bits)
        moved = moved.reshape(words.shape[0], FORM.groups * FORM.fields)
        if FORM.scale_type == "int8":
            fields = (moved << 24 >> 24).to(tl.float32)
        else:
            HALF: tl.constexpr = tl.float16 if FORM.scale_type == "float16" else tl.bfloat16
            fields = moved.to(tl.int16).to(HALF, bitcast=True).to(tl.float32)
    return fields


@triton.jit
def _scales_and_offsets(fields: Block, FORM: tl.constexpr) -> tuple[Block, Block]:
    """Without offsets, both are the scales."""
    scales, offsets = fields, fields
    if FORM.has_offsets:
        scales, offsets = tl.split(fields.reshape(fields.shape[0], fields.shape[1] // 2, 2))
    return scales, offsets


@triton.jit
def _unpack(words: Block, high: Block, zeros: Block, FORM: tl.constexpr, TYPE: tl.constexpr) -> Block:
    """Returns [outputs, groups, inputs] codes less their zero points, over 2**FORM.exponent.

    No code is converted from an integer (Kim et al., "Who Says Elephants Can't Run", 2022). It is set into the mantissa
    of a power of two, two codes at a time. The zero point is treated alike, so that their difference is exact.
    """
    HALF: tl.constexpr = tl.bfloat16 if FORM.bits < 8 and tl.bfloat16 == TYPE else tl.float16
    MANTISSA: tl.constexpr = 7 if tl.bfloat16 == HALF else 10
    BIAS: tl.constexpr = 127 if tl.bfloat16 == HALF else 15
    POWER: tl.constexpr = BIAS + MANTISSA - FORM.exponent << MANTISSA  # Its lowest bit is worth 2**-exponent.
    by_group: tl.constexpr = words.shape[0], FORM.groups, STEP // FORM.groups
    if FORM.table is not None:
        if tl.float32 == TYPE:
            bits = (
                _look_up(words, FORM, TYPE, 2).to(tl.int32) << 16 | _look_up(words, FORM, TYPE, 0).to(tl.int32) & 0xFFFF
            )
        else:
            bits = _look_up(words, FORM, TYPE, 0)
        codes = bits.to(TYPE, bitcast=True).reshape(by_group)
        if zeros is not None:
            codes -= (zeros.to(tl.float32) / 2**FORM.exponent).to(TYPE)
    elif FORM.kind == "widened":
        pairs = _by_thread(words, 8, 16)
        codes = _halves(pairs << 7, 0x3F803F80, (pairs & 0x00800080) << 8).to(HALF, bitcast=True).reshape(by_group)
    elif FORM.kind == "fp4":  # As the lowest bits of a float's exponent and the highest of its mantissa.
        magnitudes = _by_thread(words, 4, 16, MANTISSA - 1)
        bits = _halves(magnitudes, 0x70007 << MANTISSA - 1, _by_thread(words, 4, 16, 12) & -0x7FFF8000)
        codes = bits.to(HALF, bitcast=True).reshape(by_group) * 2.0 ** (BIAS - FORM.exponent)
    else:
        pairs, others = _by_thread(words, FORM.low_bits, 16), POWER * 0x10001
        if FORM.high_bits:
            MASK: tl.constexpr = (2**FORM.bits - 2**FORM.low_bits) * 0x10001
            others = _and_or(_by_thread(high, FORM.high_bits, 16, FORM.low_bits), MASK, others)
        codes = _halves(pairs, (2**FORM.low_bits - 1) * 0x10001, others).to(HALF, bitcast=True).reshape(by_group)
        if zeros is None:
            codes -= (2**MANTISSA + FORM.zero_point) / 2**FORM.exponent
        else:
            codes -= (zeros | POWER).to(tl.int16).to(HALF, bitcast=True)
    return codes


@triton.jit
def _by_thread(words: Block, BITS: tl.constexpr, SPAN: tl.constexpr, PLACE: tl.constexpr = 0) -> Block:
    """[outputs, places, threads]: each thread's words, shifted to bring each field below bit SPAN to that PLACE."""
    outputs: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1] // 4
    own = words.reshape(outputs, 4, WORDS).permute(0, 2, 1)
    right = (BITS * tl.arange(0, SPAN // BITS) - PLACE)[None, None, :, None]
    shifted = own[:, :, None, :] >> tl.maximum(right, 0) << tl.maximum(-right, 0)
    return shifted.reshape(outputs, WORDS * SPAN // BITS, 4)


@triton.jit
def _shifted(words: Block, FIRST: tl.constexpr, STRIDE: tl.constexpr, COUNT: tl.constexpr) -> Block:
    """Copies of the words, along new last axes, shifted right by FIRST, FIRST + STRIDE, and so on."""
    if COUNT > 1:
        even = _shifted(words, FIRST, 2 * STRIDE, COUNT // 2)
        copies = tl.join(even, _shifted(words, FIRST + STRIDE, 2 * STRIDE, COUNT // 2))
    else:
        copies = words >> FIRST
    return copies


@triton.jit
def _look_up(words: Block, FORM: tl.constexpr, TYPE: tl.constexpr, BYTE: tl.constexpr) -> Block:
    """Two bytes of each code's value, from that one on. The table is in registers, and four codes go at a time."""
    index = _by_thread(words & 0x77777777, 16, 32)
    side = _by_thread(words >> 1 & 0x44444444 | 0x32103210, 16, 32)  # A code's top bit picks a half of the table.
    low, high = _look_up_byte(index, side, FORM, TYPE, BYTE), _look_up_byte(index, side, FORM, TYPE, BYTE + 1)
    pair = (0x5140 + 0x2222 * tl.arange(0, 2))[None, None, :, None]
    return _halves(_permute(low[:, :, None, :], high[:, :, None, :], pair), -1, 0)


@triton.jit
def _look_up_byte(index: Block, side: Block, FORM: tl.constexpr, TYPE: tl.constexpr, BYTE: tl.constexpr) -> Block:
    first = _permute(_table_word(FORM, TYPE, BYTE, 0), _table_word(FORM, TYPE, BYTE, 4), index)
    return _permute(first, _permute(_table_word(FORM, TYPE, BYTE, 8), _table_word(FORM, TYPE, BYTE, 12), index), side)


@triton.constexpr_function
def _table_word(form: layout.PackedForm, dtype: tl.dtype, byte: int, first: int) -> int:
    """That byte of each of four values of the table."""
    return form.table_word(dtype.name, byte, first)


@triton.jit
def _permute(low: Block, high: Block, selectors: Block) -> Block:
    """Four of the eight bytes of two words. Each of the selectors' lowest four nibbles picks one."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def _and_or(words: Block, mask: Block, others: Block) -> Block:
    """`words & mask | others`, in one instruction."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [words, mask, others], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def _halves(words: Block, mask: Block, others: Block) -> Block:
    """The low and high halves of `words & mask | others`. Written with operators, it takes four instructions."""
    low, high = tl.inline_asm_elementwise(
        "{ .reg .b32 both; lop3.b32 both, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, both; }",
        "=h,=h,r,r,r",
        [words, mask, others],
        (tl.int16, tl.int16),
        is_pure=True,
        pack=1,
    )
    return tl.join(low, high)


def dequantize(weight: Matrices, first: int, slab: Tensor) -> None:
    """Fills a slab, [outputs, inputs], with a packed weight's outputs from that one on, in their stored order."""
    _launch_dequantize(weight, None, None, first, slab)


def embed(token_ids: Tensor, table: Matrices, before: int, y: Tensor) -> None:
    """Dequantizes each token's row. Other shards hold so many rows `before`, and some after, which give zeros."""
    _launch_dequantize(table, token_ids, table.order, -before, y)


def _launch_dequantize(weight: Matrices, rows: Tensor | None, order: Tensor | None, first: int, y: Tensor) -> None:
    grid = weight.values.shape[2], triton.cdiv(len(y), layout.PANEL)
    _dequantize[grid](*weight.parts, rows, order, y, first, weight.outputs, weight.inputs, *y.shape, FORM=weight.form)


@triton.jit(do_not_specialize=["first", "outputs", "rows"])
def _dequantize(
    values: Pointer, high_bits: Pointer, headers: Pointer, supers: Pointer, token_ids: Pointer, order: Pointer,
    y: Pointer, first: Scalar, outputs: Scalar, inputs: Scalar, rows: Scalar, width: Scalar, FORM: tl.constexpr,
) -> None:  # fmt: skip
    step, row = tl.program_id(0), tl.program_id(1) * PANEL + tl.arange(0, PANEL)
    wanted = first + (row if token_ids is None else tl.load(token_ids + row, row < rows, 0))
    output, k = tl.minimum(tl.maximum(wanted, 0), outputs - 1), step * STEP + tl.arange(0, STEP)
    weights, scales = load_step(
        values, high_bits, headers, supers, output // PANEL, output, tl.num_programs(0), step,
        FORM, y.dtype.element_ty, True,
    )  # fmt: skip
    if FORM.kind == "native":
        weights = weights.to(tl.float32) * scales
    if token_ids is not None:
        weights = tl.where((wanted == output)[:, None], weights, 0.0)
    exists = k < inputs
    if order is not None:
        k = tl.load(order + k, exists, -1)
        exists = k >= 0
    tl.store(y + row.to(tl.int64)[:, None] * width + k[None, :], weights, (row < rows)[:, None] & exists[None, :])


def gather(x: Tensor, order: Tensor, slots: Tensor | None = None, rows_per_input: int = 1) -> Tensor:
    """Puts the columns in the order of an act-order or padded weight.

    With `slots`, each row of the result has its own weight of a stack, and `rows_per_input` rows read one row of `x`.
    """
    rows, inputs = len(x) if slots is None else slots.numel(), order.shape[1]
    y = x.new_empty(rows, inputs)
    grid = triton.cdiv(rows, _ROWS), triton.cdiv(inputs, layout.STEP)
    overlapped(_gather, grid)(x, order, slots, y, rows, rows_per_input, inputs, x.stride(0), ROWS=_ROWS)
    return y


@triton.jit(do_not_specialize=["rows"])
def _gather(
    x: Pointer, order: Pointer, slots: Pointer, y: Pointer,
    rows: Scalar, rows_per_input: Scalar, inputs: Scalar, x_stride: Scalar, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    slot = row * 0 if slots is None else tl.load(slots + row, row < rows, -1).to(tl.int64)
    is_wanted = (row < rows) & (k < inputs) & (slot >= 0)
    column = tl.load(order + slot * inputs + k, is_wanted, -1)
    values = tl.load(x + row // rows_per_input * x_stride + column, column >= 0, 0.0)
    tl.store(y + row * inputs + k, values, is_wanted)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Dynamic FP8 quantization of activations. Returns codes, and a scale for each step of each row.

    A step with NaN or infinity gets a scale of NaN.
    """
    rows, inputs = x.shape
    steps = triton.cdiv(inputs, layout.STEP)
    codes = x.new_empty(rows, steps * layout.STEP, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, steps, dtype=torch.float32)
    overlapped(_round_to_fp8, (triton.cdiv(rows, _ROWS), steps))(
        x, codes, scales, rows, inputs, x.stride(0), ROWS=_ROWS
    )
    return codes, scales


@triton.jit(do_not_specialize=["rows"])
def _round_to_fp8(
    x: Pointer, codes: Pointer, scales: Pointer, rows: Scalar, inputs: Scalar, x_stride: Scalar, ROWS: tl.constexpr
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    step, steps, k = tl.program_id(1), tl.num_programs(1), tl.arange(0, STEP)[None, :]
    exists = (row < rows) & (step * STEP + k < inputs)
    values = tl.load(x + row * x_stride + step * STEP + k, exists, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-20) / _LARGEST_FP8
    tl.store(codes + (row * steps + step) * STEP + k, (values / scale).to(tl.float8e4nv), row < rows)
    tl.store(scales + row * steps + step, scale + tl.sum(values * 0, 1, keep_dims=True), row < rows)
