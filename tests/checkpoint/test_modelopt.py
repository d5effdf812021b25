"""ModelOpt calibrates and exports a tiny model. Nybble must read what ModelOpt's own dequantization gives.

The package is large and is no dependency, so this runs only where nvidia-modelopt is installed.
"""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from nybble.core.settings import Settings
from nybble.layers.base import Layer, find_layers
from nybble.planning.inventory import take_inventory
from tests.support.checkpoints import write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # It warns of every newer transformers.
DOWN, OUTPUTS, INPUTS = "model.layers.0.mlp.down_proj", 256, 384


@pytest.fixture
def quantization():
    return pytest.importorskip("modelopt.torch.quantization")


def export(quantization, model, config, folder):
    from modelopt.torch.export import export_hf_checkpoint

    quantization.quantize(model, copy.deepcopy(config), lambda model: model(torch.arange(384)[None]))
    export_hf_checkpoint(model, export_dir=folder)


def inventory(folder, *, from_config=False):
    return take_inventory(Settings(model=str(folder)), folder, from_config=from_config)


def quantized_forms(found):
    return {name: group.spec for group in found.groups if not group.spec.is_float for name, _, _ in group.members}


@pytest.mark.parametrize(
    ("preset", "kind", "blocks"),
    [
        ("FP8_DEFAULT_CFG", "FP8QTensor", None),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8QTensor", None),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "FP8QTensor", {-1: 128, -2: 128}),
        ("MXFP8_DEFAULT_CFG", "MXFP8QTensor", {-1: 32}),
        ("NVFP4_DEFAULT_CFG", "NVFP4QTensor", {-1: 16}),
        ("W4A8_NVFP4_FP8_CFG", "NVFP4QTensor", {-1: 32}),
        ("MXFP4_DEFAULT_CFG", "MXFP4QTensor", {-1: 32}),
        ("INT8_WEIGHT_ONLY_CFG", "INT8QTensor", None),
    ],
)
def test_what_modelopt_exports(tmp_path, quantization, preset, kind, blocks):
    model = write_tiny(tmp_path / "float", "llama", num_hidden_layers=1, hidden_size=OUTPUTS, intermediate_size=INPUTS)
    source = model.get_parameter(f"{DOWN}.weight").clone()
    export(quantization, model, getattr(quantization, preset), tmp_path)

    stored = load_file(tmp_path / "model.safetensors")
    scale = stored[f"{DOWN}.weight_scale"].squeeze()
    scale = scale.reshape(-1, 1) if scale.ndim == 1 or kind == "MXFP4QTensor" else scale
    packed = getattr(quantization.qtensor, kind)(source.shape, torch.float32, stored[f"{DOWN}.weight"])
    theirs = packed.dequantize(scale=scale, double_scale=stored.get(f"{DOWN}.weight_scale_2"), block_sizes=blocks)
    assert (theirs - source).norm() < 0.15 * source.norm()

    read = inventory(tmp_path)
    assert_close(read.checkpoint.read_linear(DOWN, INPUTS, OUTPUTS, False).dequantize(), theirs, rtol=4e-7, atol=0)
    assert quantized_forms(inventory(tmp_path, from_config=True)) == quantized_forms(read)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text", "nemotron_h"])
def test_a_mixed_export_with_a_quantized_cache_is_near_its_source(tmp_path, quantization, family):
    fp8 = [{"quantizer_name": f"*o_proj*{of}_quantizer", "cfg": {"num_bits": (4, 3)}} for of in ("weight", "input")]
    rules = quantization.NVFP4_DEFAULT_CFG["quant_cfg"] + fp8 + quantization.FP8_AFFINE_KV_CFG["quant_cfg"]
    model = write_tiny(tmp_path / "float", family)
    export(quantization, model, quantization.NVFP4_DEFAULT_CFG | {"quant_cfg": rules}, tmp_path)
    source, read = inventory(tmp_path / "float"), inventory(tmp_path)
    forms = quantized_forms(read)
    assert {spec.element for spec in forms.values()} == {"fp8", "int4"}
    assert quantized_forms(inventory(tmp_path, from_config=True)) == forms
    for m in (matrix for path, layer in find_layers(read.model, Layer) for matrix in layer.matrices(path)):
        shape = read.ties.get(m.name, m.name), m.stored_inputs, m.outputs, m.bias
        ours, exact = (each.checkpoint.read_linear(*shape, fused=m.fused).dequantize() for each in (read, source))
        assert (ours - exact).norm() < 0.12 * exact.norm()  # Rounding to FP4 costs about 0.1.
