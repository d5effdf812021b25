"""A program that compiles, for Hopper, the forms of kernels that no deployment in `test_compiled.py` reaches.

It prints them as JSON, and beside them the int4 product without its wait, which has the race.
"""

import json
from itertools import cycle, product
from unittest.mock import patch

import torch
import triton

from nybble.backends.cuda import layout, tiles
from nybble.backends.cuda.kernels import attention, matmul
from nybble.backends.cuda.packing import Matrices
from nybble.core.batch import KVCache
from nybble.runner.input_batch import InputBatch
from tests.support.cuda.compiled_gpu import Compiler, gpu
from tests.support.rehearsal import MetaMemory

HOPPER = gpu(90)
HALVES = torch.float16, torch.bfloat16
INPUTS, OUTPUTS, EXPERTS = 8192, 8192, 8


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def multiply(form, dtype, rows, group_size, *, has_experts):
    steps = 1, OUTPUTS // layout.PANEL, INPUTS // layout.STEP, layout.PANEL
    values, headers = empty(*steps, 16 if form == "int4" else 32), empty(*steps, layout.STEP // group_size)
    weight = Matrices(form=form, inputs=INPUTS, outputs=OUTPUTS, values=values, headers=headers, result_type=dtype)
    grouping = matmul.Grouping(empty(EXPERTS), empty(EXPERTS, rows), empty(EXPERTS)) if has_experts else None
    x, y = empty(rows, INPUTS, dtype=dtype), empty(rows * (EXPERTS if has_experts else 1), OUTPUTS, dtype=dtype)
    matmul.Matmul(HOPPER, x.device)(x, weight, y, grouping)


def attend(size, dtype, *, in_bytes, window):
    pages = empty(8, 4, 16, size, dtype=torch.int8 if in_bytes else dtype)
    cache = KVCache(pages, pages, empty(8, 4, 16, 2, dtype=torch.float32) if in_bytes else None)
    batch = InputBatch(tokens=64, sequences=8, context_length=128, block_size=16, memory=MetaMemory()).batch
    attention.paged_attention(HOPPER, empty(64, 16, size, dtype=dtype), cache, batch, 0.1, window=window)


def compile_other_forms():
    """Each form meets each tile. Types, group sizes and experts take turns, since every mix would take minutes."""
    turns = zip(cycle(product(HALVES, (False, True))), cycle((32, 64, 128)))
    for tile, form in product(tiles._HOPPER_PRODUCTS, ("int4", "int8", "widened")):
        (dtype, has_experts), group_size = next(turns)
        multiply(form, dtype, tile.rows, group_size, has_experts=has_experts)
    attend(64, torch.float16, in_bytes=False, window=None)
    attend(256, torch.bfloat16, in_bytes=True, window=1024)
    x = empty(1024, 16 * 64, dtype=torch.float16)
    attention.segment_attention(HOPPER, x, x, x, empty(4), 64)


@triton.jit
def without_waiting(sums):
    return sums


def compile_without_the_wait():
    fresh = triton.jit(matmul._matmul.fn)  # A kernel that has been compiled keeps the helpers that it had then.
    with patch.multiple(matmul, await_dot=without_waiting, _matmul=fresh):
        multiply("int4", torch.float16, 64, 128, has_experts=False)


if __name__ == "__main__":
    compiler = Compiler(90)
    compile_other_forms()
    compile_without_the_wait()
    *forms, without_the_wait = compiler.report()
    print(json.dumps({"triton": triton.__version__, "forms": forms, "without_the_wait": without_the_wait}))
