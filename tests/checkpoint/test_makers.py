"""Each format's maker packs a matrix. Nybble must read it exactly, and the tests' own packers must write the same.

GPTQModel has no wheel, so what only it writes (version 2, and words of 8 or 16 bits) is left to test_packing.py.
"""

import runpy
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from nybble.checkpoint.reader import open_checkpoint
from tests.support.checkpoints import RECIPES
from tests.support.packers import Recipe, quantization_config, quantize, stored_tensors
from tests.support.wheels import unpacked

OUTPUTS, INPUTS = 256, 384


def linear(weight):
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    layer.weight.data = weight.dequantize()
    return layer


def autoawq(weight, recipe):
    """Only the packer's file is run, since the package's `__init__` needs an older transformers. So for AutoGPTQ."""
    folder, package = unpacked("packers") / "awq", ModuleType("awq")
    package.__path__ = [str(folder)]
    with patch.dict(sys.modules, {"awq": package, "awq.modules.triton.gemm": None}):
        packer = runpy.run_path(str(folder / "modules/linear/gemm.py"))["WQLinear_GEMM"]
    scales, zeros = weight.scales.T.float(), weight.zeros.T
    return packer.from_linear(linear(weight), recipe.bits, recipe.group_size, scales=scales, zeros=zeros).state_dict()


def autogptq(weight, recipe):
    packer = runpy.run_path(str(unpacked("packers") / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py"))["QuantLinear"]
    layer = packer(recipe.bits, recipe.group_size, INPUTS, OUTPUTS, bias=False)
    layer.pack(linear(weight), weight.scales.float(), weight.zeros.float(), weight.group_index.int())
    return layer.state_dict() | {"scales": layer.scales.half()}


def compressed_tensors(weight, recipe):
    config = QuantizationConfig.model_validate(quantization_config(recipe))
    given = {"weight": weight.dequantize(), "weight_scale": weight.scales.float()}
    given["weight_zero_point"] = (weight.zeros - 2 ** (recipe.bits - 1)).to(torch.int8)
    packed = BaseCompressor.get_value_from_registry(config.format).compress(given, config.config_groups["group_0"])
    return packed | {"weight_scale": weight.scales}


def transformers_fp8(weight, recipe):
    config = FineGrainedFP8Config(weight_block_size=(recipe.group_size, recipe.group_size))
    packed = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"layer.weight": weight.dequantize()})
    return {name.removeprefix("layer."): tensor for name, tensor in packed.items()}


@pytest.mark.parametrize(
    ("maker", "weight_format"),
    [
        (autoawq, "awq"),
        *((autogptq, name) for name in ("gptq", "gptq-8bit", "gptq-actorder", "gptq-channel")),
        (autogptq, Recipe("gptq", bits=2, group_size=32, act_order=True)),
        (autogptq, Recipe("gptq", bits=3, symmetric=False, act_order=True)),
        (autogptq, Recipe("gptq", bits=3, group_size=-1)),
        *((compressed_tensors, name) for name in ("ct", "ct-asymmetric", "ct-8bit", "ct-per-row")),
        (transformers_fp8, "fp8"),
    ],
)
def test_what_the_maker_packs(tmp_path, maker, weight_format):
    recipe = RECIPES.get(weight_format, weight_format)
    weight = quantize(torch.randn(OUTPUTS, INPUTS, generator=torch.Generator().manual_seed(0)), recipe)
    theirs = {name: tensor.cpu().contiguous() for name, tensor in maker(weight, recipe).items()}
    # The FP8 quantizer computes its scales again, as a reciprocal, which may change their last bit.
    tolerance = {"rtol": 1e-6 if recipe.method == "fp8" else 0, "atol": 0}

    save_file({f"layer.{name}": tensor for name, tensor in theirs.items()}, tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(tmp_path, {"quantization_config": quantization_config(recipe)}, dummy=False)
    read = checkpoint.read_linear("layer", INPUTS, OUTPUTS, False)
    torch.testing.assert_close(read.dequantize(), weight.dequantize(), **tolerance)

    ours = stored_tensors(weight, recipe)
    assert {name: each.dtype for name, each in ours.items()} == {name: each.dtype for name, each in theirs.items()}
    for name in ours:
        torch.testing.assert_close(ours[name].double(), theirs[name].double(), **tolerance)
