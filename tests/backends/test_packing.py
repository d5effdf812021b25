"""Packing codes straight from a file's words, and rounding in native code."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from nybble.backends.cpu.backend import Rounder, kernel_module
from nybble.checkpoint.gguf.blocks import BLOCK_TYPES
from nybble.core.codes import BitPlane, BlockCodes, PackedCodes, as_bytes, from_interleaved_columns, from_rows
from nybble.core.rtn import quantize_rtn
from nybble.core.weights import FloatWeight, join
from tests.backends.random_weights import integer_weight
from tests.backends.sound_calls import all_calls
from tests.support.packers import AWQ_ORDER, pack

LAYOUTS = [("interleaved_columns", 4), ("rows", 4), ("rows", 8), ("transposed_rows", 4), ("transposed_rows", 8)]


def in_words(weight, layout):
    if layout == "interleaved_columns":
        codes = from_interleaved_columns(pack(weight.codes.long(), 4, AWQ_ORDER), (0, weight.outputs))
    else:
        words = pack(weight.codes.long().T, weight.bits).contiguous().T
        codes = from_rows(words.contiguous() if layout == "rows" else words, weight.bits, (0, weight.inputs))
    assert codes.layout == layout
    return replace(weight, codes=codes)


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
@pytest.mark.parametrize(
    ("inputs", "outputs", "group_size"), [(32, 8, 32), (256, 256, 128), (192, 1064, 64), (200, 24, 48)]
)
def test_words_are_packed_as_their_codes_would_be(cpu, layout, bits, inputs, outputs, group_size):
    weight = integer_weight(bits, inputs, outputs, group_size)
    assert torch.equal(cpu.pack(in_words(weight, layout), "w4a8").data, cpu.pack(weight, "w4a8").data)


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
@pytest.mark.parametrize("span", [(8, 32), (3, 30)])
def test_words_are_cut_and_joined_without_unpacking(cpu, layout, bits, span):
    first, second = integer_weight(bits, 128, 40, 64), integer_weight(bits, 128, 16, 64)
    joined = join([in_words(first, layout).cut_outputs(span), in_words(second, layout)])
    expected = join([first.cut_outputs(span), second])
    cuts_a_word = layout == "interleaved_columns" and span == (3, 30)
    assert isinstance(joined.codes, PackedCodes) != cuts_a_word
    assert torch.equal(joined.dequantize(), expected.dequantize())
    assert torch.equal(cpu.pack(joined, "w4a8").data, cpu.pack(expected, "w4a8").data)


def random_blocks(name, inputs, outputs):
    size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[name]]
    shape = outputs, inputs // size, block_bytes
    blocks = np.random.default_rng(outputs).integers(256, size=shape, dtype=np.uint8)
    blocks[(blocks & 0x7C) == 0x7C] ^= 0x40  # So that every scale is finite.
    return BLOCK_TYPES[name].read(blocks)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_gguf_blocks_are_packed_as_their_codes_would_be(cpu, name):
    weight = join([random_blocks(name, 512, 50).cut_outputs((3, 44)), random_blocks(name, 512, 30)])
    by_output = as_bytes(weight.codes)
    expected = cpu.pack(replace(weight, codes=by_output.contiguous()), "w4a8").data
    assert isinstance(weight.codes, BlockCodes) and torch.equal(cpu.pack(weight, "w4a8").data, expected)
    assert torch.equal(cpu.pack(replace(weight, codes=by_output), "w4a8").data, expected)
    alone = random_blocks(name, 512, 30)  # Its scales are still a row for each output.
    found = cpu.embed(torch.arange(30, dtype=torch.int32), cpu.pack(alone, "w4a8"))
    torch.testing.assert_close(found, alone.dequantize())


@pytest.mark.parametrize(
    "plane", [(3, 4, 16), (-1, 4, 16), (2, 3, 4), (2, 2, 8), (2, 4, 0), (2, 4, 2), (2, 4, 32), (2, 0, 16)], ids=str
)
def test_a_plane_that_does_not_fit_its_block_is_refused(cpu, plane):
    weight = random_blocks("Q4_0", 64, 5)
    with pytest.raises(ValueError, match=r"^layout "):
        cpu.pack(replace(weight, codes=replace(weight.codes, planes=(BitPlane(*plane),))), "w4a8")


def test_words_that_do_not_fit_their_layout_are_refused(instruction_set):
    module = kernel_module(instruction_set)
    kernels, layouts = module.Kernels(1), module.CodeLayout
    sound = all_calls(module, kernels)["pack_integers"].arguments  # Of 64 rows and 5 outputs.
    for layout, shape, dtype, problem in [
        (layouts.rows, (5, 8), np.uint32, "codes has the wrong shape"),
        (layouts.transposed_rows, (8, 5), np.uint32, "codes has the wrong shape"),
        (layouts.rows, (8, 5), np.uint8, "codes has the wrong type"),
        (layouts.interleaved_columns, (64, 1), np.uint32, "layout needs"),
    ]:
        with pytest.raises(ValueError, match=problem):
            kernels.pack_integers(*(sound | {"layout": layout, "codes": np.zeros(shape, dtype)}).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("inputs", [192, 100])
def test_native_rounding_gives_the_same_bits(instruction_set, dtype, bits, inputs):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(300, inputs, generator=generator) * torch.logspace(-9, 3, 300)[:, None]
    values[0], values[1], values[-1], values[-2] = 0, 1e-38, values[-1].abs(), -values[-2].abs()
    values[2] = (torch.arange(inputs) % 31 / 2 - 7) * (2**bits - 1) / 15  # Halfway between two codes.
    weight = FloatWeight(values.to(dtype), torch.ones(300))
    found, expected = Rounder(instruction_set, 3)(weight, bits, 64), quantize_rtn(weight, bits, 64)
    assert torch.equal(as_bytes(found.codes), expected.codes)
    assert torch.equal(found.scales, expected.scales) and torch.equal(found.zeros, expected.zeros)
    assert found.bias is weight.bias


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_rounding_does_not_hide_a_damaged_weight(instruction_set, value):
    values = torch.ones(128, 128).fill_diagonal_(value)
    finite = Rounder(instruction_set, 1)(FloatWeight(values), 4, 64).dequantize().isfinite()
    assert torch.equal(finite, ~torch.block_diag(*torch.ones(2, 64, 64)).bool())
