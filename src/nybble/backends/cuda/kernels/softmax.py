"""Attention's running softmax. Scores are in base 2, and no row of them is ever whole."""

import math

import triton
import triton.language as tl

from nybble.backends.cuda.kernels.common import Block

LOG2_E = math.log2(math.e)
SMALLEST_DOT = 16


@triton.jit
def begin(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tuple[Block, Block, Block]:
    """Each row's best score, total weight and weighted values. A row may see nothing of a tile, so none is -inf."""
    return tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, SIZE), tl.float32)


@triton.jit
def absorb(best: Block, total: Block, weighted: Block, scores: Block, values: Block) -> tuple[Block, Block, Block]:
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * fading[:, None], input_precision="ieee")
    return new_best, total * fading + tl.sum(weights, 1), weighted
