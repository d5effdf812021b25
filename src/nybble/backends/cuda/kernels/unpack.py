"""From a step of packed codes to weights, in registers."""

import triton
import triton.language as tl

from nybble.backends.cuda import layout
from nybble.backends.cuda.kernels.common import Block, Pointer, Scalar

PANEL, STEP = tl.constexpr(layout.PANEL), tl.constexpr(layout.STEP)


@triton.jit
def step_pointers(
    base: Pointer, first: Scalar, last: Scalar, steps: Scalar, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr
) -> Block:
    """The first step of OUTPUTS outputs from the panel `first` on, at WIDTH values each. None is past the `last`."""
    index = tl.arange(0, OUTPUTS)
    panel = tl.minimum(first + index // PANEL, last).to(tl.int64)
    return base + ((panel * steps * PANEL + index % PANEL) * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def unpack(words: Block, headers: Block, FORM: tl.constexpr, TYPE: tl.constexpr) -> Block:
    """Returns [outputs, STEP] weights.

    Nothing is converted from an integer. A code is set into the mantissa of 1024, as a float16, or of 128, as a
    bfloat16, two at a time. The zero point is treated alike, so that their difference is exact.
    """
    BITS: tl.constexpr = 4 if FORM == "int4" else 8
    HALF: tl.constexpr = tl.bfloat16 if FORM == "int4" and tl.bfloat16 == TYPE else tl.float16
    OFFSET: tl.constexpr = 0x4300 if tl.bfloat16 == HALF else 0x6400
    outputs: tl.constexpr = words.shape[0]
    by_group: tl.constexpr = outputs, headers.shape[1], STEP // headers.shape[1]

    by_thread = words.reshape(outputs, 4, BITS).permute(0, 2, 1)
    pairs = by_thread[:, :, None, :] >> (BITS * tl.arange(0, 16 // BITS))[None, None, :, None]
    if FORM == "widened":  # An e4m3 code's bits, moved into a float16, are 1/256 of its value.
        codes = _halves(pairs << 7, 0x3F803F80, (pairs & 0x00800080) << 8).to(HALF, bitcast=True).reshape(by_group)
        scales = headers.to(tl.float32, bitcast=True) * 256
    else:
        codes = _halves(pairs, (2**BITS - 1) * 0x10001, OFFSET * 0x10001).to(HALF, bitcast=True).reshape(by_group)
        codes -= (headers & 0xFF | OFFSET).to(tl.int16).to(HALF, bitcast=True)[:, :, None]
        scales = (headers & -0x100).to(tl.float32, bitcast=True)
    if HALF == TYPE:
        weights = codes * scales.to(TYPE)[:, :, None]
    else:
        weights = (codes.to(tl.float32) * scales[:, :, None]).to(TYPE)
    return weights.reshape(outputs, STEP)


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
