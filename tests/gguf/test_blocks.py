"""Each tensor type, read as the engine reads it, against the `gguf` package's dequantizing, bit for bit."""

from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec import structs

from nybble.checkpoint.files import locate
from nybble.checkpoint.gguf import reader
from nybble.checkpoint.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from nybble.checkpoint.gguf.codebooks import CODEBOOK_TYPES
from nybble.checkpoint.gguf.stored import Stored
from nybble.checkpoint.reader import open_checkpoint
from nybble.core.codes import BlockCodes
from nybble.core.specs import MatrixSlice
from nybble.core.weights import join
from tests.support.gguf_files import dequantized, random_blocks
from tests.support.weight_forms import form_spec

OUTPUTS, INPUTS = 12, 768
ALL_TYPES = [*FLOAT_TYPES, *BLOCK_TYPES, *CODEBOOK_TYPES]
# Cuts between blocks, between groups within one block and across two, and inside groups.
SPANS = [(0, INPUTS), (256, 768), (64, 192), (192, 608), (0, 320), (40, 300)]


@pytest.fixture
def opened(tiny, tmp_path, monkeypatch):
    """Opens a file in which the tensor `x.weight` is the model's module `m`."""

    def open_one(tensors, **layout):
        path = tiny.changed(tensors=tensors).write(tmp_path / "model.gguf")
        folder = Path(locate(str(path)).folder)
        monkeypatch.setattr(
            reader, "name_tensors", lambda model, _: {"m.weight": Stored(model.tensor("x.weight"), **layout)}
        )
        return open_checkpoint(folder, {}, dummy=False)

    return open_one


def check_slices(checkpoint, expected):
    outputs, inputs = expected.shape
    spec = checkpoint.describe_linear("m", inputs, outputs, False)
    for rows, columns in zip([(0, outputs), (3, 7)] * 3, SPANS, strict=True):
        part = MatrixSlice(rows, columns)
        weight = checkpoint.read_linear("m", inputs, outputs, False, part)
        assert torch.equal(weight.dequantize(), expected[slice(*rows), slice(*columns)])
        if spec.is_integer:  # Groups that are cut are padded, which the plan counts apart.
            assert structs.replace(weight.spec, inputs=weight.inputs) == spec.cut(part)
    return spec


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_any_slice_of_an_expert_is_exact_and_as_described(opened, kind):
    stack = random_blocks(kind, (3, OUTPUTS, INPUTS))
    spec = check_slices(opened({"x.weight": (kind, stack)}, expert=1), dequantized(kind, stack[1]))
    if kind in BLOCK_TYPES:
        assert spec == form_spec(kind.lower(), INPUTS, OUTPUTS)
    assert spec.is_float == (kind in FLOAT_TYPES)


@pytest.mark.parametrize(
    ("kind", "run", "stays_quantized"),
    [("Q4_K", 128, True), ("Q6_K", 16, True), ("Q5_1", 64, True), ("NVFP4", 64, True), ("Q4_K", 16, False)],
)
def test_reordered_rows_and_columns(opened, kind, run, stays_quantized):
    content, generator = random_blocks(kind, (2 * OUTPUTS, INPUTS)), np.random.default_rng(0)
    rows = generator.permutation(2 * OUTPUTS)[:OUTPUTS].tolist()
    columns = generator.permutation(np.arange(INPUTS).reshape(-1, run)).ravel().tolist()
    checkpoint = opened({"x.weight": (kind, content)}, rows=rows, columns=columns)
    assert check_slices(checkpoint, dequantized(kind, content)[rows][:, columns]).is_integer == stays_quantized


def test_nvfp4_takes_each_experts_factor(opened):
    stack, factors = random_blocks("NVFP4", (3, OUTPUTS, INPUTS)), np.float32([2, 0.25, 8])
    checkpoint = opened({"x.weight": ("NVFP4", stack), "x.scale": ("F32", factors)}, expert=1)
    check_slices(checkpoint, dequantized("NVFP4", stack[1]) / 4)


@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0"])
def test_codes_stay_in_the_file_through_cuts_and_joins(opened, kind):
    content = random_blocks(kind, (OUTPUTS, INPUTS))
    checkpoint = opened({"x.weight": (kind, content)})
    parts = [
        checkpoint.read_linear("m", INPUTS, OUTPUTS, False, MatrixSlice(rows, (256, 768))) for rows in [(6, 12), (0, 5)]
    ]
    weight = join(parts).cut_outputs((4, 9))
    assert isinstance(weight.codes, BlockCodes)
    assert weight.codes.pieces[1].data_ptr() == parts[1].codes.pieces[0].data_ptr()
    assert torch.equal(weight.dequantize(), dequantized(kind, content)[[10, 11, 0, 1, 2], 256:])
