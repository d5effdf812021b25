"""A program that compiles, for Hopper, the forms of kernels that no deployment in `test_compiled.py` reaches.

It prints them as JSON, and beside them the int4 product without its wait, which has the race. Given a
capability and some names from `weight_forms.py`, it compiles those for that GPU instead. Given a capability and
"options", it compiles the largest heads, and the options of attention and of experts.
"""

import json
import sys
from dataclasses import replace
from itertools import cycle, product
from unittest.mock import patch

import torch
import triton

from nybble.backends.cuda import layout, packing, tiles
from nybble.backends.cuda.kernels import attention, matmul, quantization
from nybble.backends.operands import ExpertActivation
from nybble.checkpoint.dummy import DummyWeights
from nybble.core.batch import KVCache
from nybble.core.specs import WeightSpec
from nybble.runner.input_batch import InputBatch
from tests.support.cuda.compiled_gpu import Compiler, gpu
from tests.support.rehearsal import MetaMemory
from tests.support.weight_forms import form_spec

HOPPER = gpu(90)
HALVES = torch.float16, torch.bfloat16
INPUTS, OUTPUTS, EXPERTS = 8192, 8192, 8


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(spec, dtype):
    """Only its form matters to the compiler, so a small weight stands for a large one."""
    weight = packing.pack(DummyWeights().weight("", spec, bias=False), "a16", dtype, torch.device("meta"))
    return replace(weight, inputs=INPUTS, outputs=OUTPUTS)


def plain(element, group_size):
    return WeightSpec(inputs=512, outputs=layout.PANEL, element=element, group_size=group_size)


def multiply(spec, dtype, rows, *, has_experts, capability=90):
    grouping = matmul.Grouping(empty(EXPERTS), empty(EXPERTS, rows), empty(EXPERTS)) if has_experts else None
    x, y = empty(rows, INPUTS, dtype=dtype), empty(rows * (EXPERTS if has_experts else 1), OUTPUTS, dtype=dtype)
    matmul.Matmul(gpu(capability), x.device)(x, packed(spec, dtype), y, grouping)


def attend(size, dtype, *, in_bytes, window, capability=90, **options):
    pages = empty(8, 4, 16, size, dtype=torch.int8 if in_bytes else dtype)
    cache = KVCache(pages, pages, empty(8, 4, 16, 2, dtype=torch.float32) if in_bytes else None)
    batch = InputBatch(tokens=64, sequences=8, context_length=128, block_size=16, memory=MetaMemory()).batch
    attention.paged_attention(
        gpu(capability), empty(64, 16, size, dtype=dtype), cache, batch, 0.1, window=window, **options
    )


def compile_other_forms():
    """Each form meets each tile. Types, group sizes and experts take turns, since every mix would take minutes."""
    turns = zip(cycle(product(HALVES, (False, True))), cycle((32, 64, 128)))
    for tile, element in product(tiles._HOPPER_PRODUCTS, ("int4", "int8", "fp8")):
        (dtype, has_experts), group_size = next(turns)
        multiply(plain(element, group_size), dtype, tile.rows, has_experts=has_experts)
    attend(64, torch.float16, in_bytes=False, window=None)
    attend(256, torch.bfloat16, in_bytes=True, window=1024)
    x = empty(1024, 16 * 64, dtype=torch.float16)
    attention.segment_attention(HOPPER, x, x, x, empty(4), 64)


def compile_weight_forms(capability, names):
    """Tiles, types and experts take turns. The first form is also an embedding."""
    specs = [form_spec(name, 512, layout.PANEL) for name in names]
    for spec, rows, dtype, has_experts in zip(
        specs, cycle((16, 32, 64, 128)), cycle([*HALVES, HALVES[1]]), cycle((0, 0, 0, 0, 1))
    ):
        multiply(spec, dtype, rows, has_experts=has_experts, capability=capability)
    quantization.embed(empty(5), packed(specs[0], HALVES[1]), 0, empty(5, INPUTS, dtype=HALVES[1]))


def compile_options(capability):
    """With Gemma 4's heads, an encoder's window and bias, and gpt-oss's experts."""
    dtype, own = torch.bfloat16, gpu(capability)
    options = {"capability": capability, "soft_cap": 50.0, "sinks": empty(16, dtype=torch.float32), "ahead": empty(64)}
    attend(512, dtype, in_bytes=False, window=None, **options)
    if own == HOPPER:  # Only these smaller heads are multiplied by wgmma.
        attend(256, dtype, in_bytes=False, window=1024, **options)
        x, bias = empty(1024, 16 * 64, dtype=dtype), empty(16, 257, dtype=torch.float32)
        attention.segment_attention(own, x, x[:, :256], x[:, :256], empty(4), 64, window=65, bias=bias)
    weight = packed(form_spec("mxfp4", 512, layout.PANEL), dtype)
    weight = replace(weight, inputs=2880, outputs=5760, bias=empty(EXPERTS, 5760, dtype=dtype))
    x, grouping = empty(128, 2880, dtype=dtype), matmul.Grouping(empty(EXPERTS), empty(EXPERTS, 128), empty(EXPERTS))
    y, clamped = empty(128 * EXPERTS, 2880, dtype=dtype), ExpertActivation("quick_gelu", limit=7.0, offset=1.0)
    matmul.Matmul(own, x.device)(x, weight, y, grouping, clamped)


@triton.jit
def without_waiting(sums):
    return sums


def compile_without_the_wait():
    fresh = triton.jit(matmul._matmul.fn)  # A kernel that has been compiled keeps the helpers that it had then.
    with patch.multiple(matmul, await_dot=without_waiting, _matmul=fresh):
        multiply(plain("int4", 128), torch.float16, 64, has_experts=False)


def main(capability="90", *names):
    compiler, report = Compiler(int(capability)), {"triton": triton.__version__}
    if names == ("options",):
        compile_options(int(capability))
        return report | {"forms": compiler.report()}
    if names:
        compile_weight_forms(int(capability), names)
        return report | {"forms": compiler.report()}
    compile_other_forms()
    compile_without_the_wait()
    *forms, without_the_wait = compiler.report()
    return report | {"forms": forms, "without_the_wait": without_the_wait}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
